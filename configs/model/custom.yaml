# @package _global_
model:
  name: custom
  _target_: null  # such as my_package.MyModel; any other model.* key is an argument of it
  channels_last: false

optimizer:
  lr: 0.001
