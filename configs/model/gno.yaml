# @package _global_
model:
  name: gno
  width: 32
  depth: 4
  neighbors: 12
  radius: null

optimizer:
  lr: 0.01
