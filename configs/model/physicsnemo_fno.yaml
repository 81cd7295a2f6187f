# @package _global_
model:
  name: physicsnemo_fno
  _target_: physicsnemo.models.fno.FNO
  dimension: sample.dims
  latent_channels: 32
  num_fno_layers: 4
  num_fno_modes: 6
  padding: 4

optimizer:
  lr: 0.005
