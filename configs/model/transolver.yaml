# @package _global_
model:
  name: transolver
  width: 64
  depth: 4
  heads: 2
  slices: 64

optimizer:
  lr: 0.004
