# @package _global_
model:
  name: custom
  _target_: null
  channels_last: false

optimizer:
  lr: 0.001
