defaults:
  - optimizer: adamw
  - model: fno  # after the optimizer, whose learning rate it sets
  - task: regression
  - data: default
  - mesh: default
  - _self_

seed: 0

train:
  epochs: 20  # the learning rate's schedule spans these
  steps: null  # stop after this many steps, if that is sooner
  batch_size: 8  # over all ranks together
  gradient_weight: 4.0  # in the loss, of the error's differences between neighbours
  checkpoint_every: 1000  # in steps; the last step is always saved

run:
  dir: null  # runs/<model>-<task>-<date>-<time>
