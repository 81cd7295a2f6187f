# @package _global_
model:
  name: fno
  modes: 5  # wavenumbers below this are kept, along each axis
  width: 28
  depth: 4
  padding: 0.25  # the share of zeros that keeps opposite edges apart; 0 for a periodic domain

optimizer:
  lr: 0.02
