# @package _global_
model:
  name: dit
  patch: 4
  width: 64
  depth: 4
  heads: 4
  window: null
  dilation: 1

optimizer:
  lr: 0.005
