# The defaults of the keys. Their types and meanings are in domain_parallel/training/config/sections.py.
defaults:
  - optimizer: adamw
  - model: fno  # after the optimizer, whose learning rate it sets
  - task: regression
  - data: default
  - mesh: default
  - _self_
  - _user_  # the user's own file, if there is one

seed: 0

loss:
  name: null
  weights: {}

schedule: {}

callbacks: null

forces:
  pressure: null
  shear: null
  directions: {}
  reference: 1
  normals: null

report:
  channels: []
  leads: []

train:
  epochs: 20
  steps: null
  batch_size: 8
  gradient_weight: 4.0
  checkpoint_every: 1000
  keep_checkpoints: 3
  validate_every: null
  patience: null
  init_from: null
  accumulate: 1
  precision: fp32
  tf32: null
  shard_parameters: false
  activation_checkpointing: false
  ema: null
  capture: true
  profile: false

run:
  dir: null
  timeout: 300
  debug: false
  tensorboard: false
