# @package _global_
model:
  name: sfno
  width: 32
  depth: 4
  scale: 3  # the blocks work on a grid that is so many times coarser

optimizer:
  lr: 0.005
