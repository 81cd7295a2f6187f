# @package _global_
model:
  name: unet
  width: 16
  depth: 3

optimizer:
  lr: 0.0015
