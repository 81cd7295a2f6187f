# @package _global_
model:
  name: dit
  patch: 4  # points along each axis of a token
  width: 64
  depth: 4
  heads: 4
  window: null  # such as 7: tokens along each axis that a token attends to; by default all
  dilation: 1  # of the window, in every second block

optimizer:
  lr: 0.005
