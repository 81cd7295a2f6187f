# @package _global_
model:
  name: sfno
  width: 32
  depth: 4
  scale: 3

optimizer:
  lr: 0.005
