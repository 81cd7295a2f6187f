# @package _global_
model:
  name: unet
  width: 16  # channels at full resolution; each level doubles them
  depth: 3  # halvings of the grid

optimizer:
  lr: 0.0015
