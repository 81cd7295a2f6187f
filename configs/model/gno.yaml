# @package _global_
model:
  name: gno
  width: 32
  depth: 4
  neighbors: 12  # the nearest points that a point hears from, itself included
  radius: null  # or all within this share of the longest side of the training points' box

optimizer:
  lr: 0.01
