# @package _global_
model:
  name: fno
  modes: 5
  width: 28
  depth: 4
  padding: 0.25

optimizer:
  lr: 0.02
