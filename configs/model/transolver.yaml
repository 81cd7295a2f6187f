# @package _global_
model:
  name: transolver
  width: 64
  depth: 4
  heads: 2
  slices: 64  # for each head: the parts of the domain that attend to each other

optimizer:
  lr: 0.004
