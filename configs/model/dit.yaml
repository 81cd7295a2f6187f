# @package _global_
model:
  name: dit
  patch: 4  # points along each axis of a token
  width: 64
  depth: 4
  heads: 4

optimizer:
  lr: 0.005
