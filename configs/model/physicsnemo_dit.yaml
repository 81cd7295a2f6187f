# @package _global_
model:
  name: physicsnemo_dit
  _target_: physicsnemo.models.dit.DiT  # for 2-D grids that the patch size divides
  input_size: sample.grid
  patch_size: [4, 4]
  hidden_size: 64
  depth: 4
  num_heads: 4

optimizer:
  lr: 0.002
