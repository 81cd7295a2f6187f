defaults:
  - optimizer: adamw
  - model: fno  # after the optimizer, whose learning rate it sets
  - task: regression
  - data: default
  - mesh: default
  - _self_
  - _user_  # the user's own file, if there is one

seed: 0

loss:  # with _target_, your own function or class, whose arguments are the other keys
  name: null  # sobolev, mse, l1 or relative_l2; by default sobolev, or for diffusion mse
  weights: {}  # by field or channel, such as {z:2,t850:0.5}; the others have 1

schedule: {}  # with _target_, a scheduler of torch's or your own in place of the cosine

callbacks: null  # a list of objects that hear of the steps, each with a _target_

forces:  # on a surface, integrated from its true and its predicted fields
  pressure: null  # the target that is the pressure
  shear: null  # the target that is the shear stress on the body; with a minus in front, the one on the fluid
  directions: {}  # vectors or their names, such as {drag:inflow}; by default drag along the first axis, lift along the last
  reference: 1  # what forces are divided by: a number, a case's number by name, or a list of such factors
  normals: null  # outward if they point into the fluid, else inward; by default the fluid is outside the body

report:
  channels: []  # those that get maps and curves, such as [t2m,z500]; by default the first of each field
  leads: []  # the steps ahead that get maps; by default the first and the last

train:
  epochs: 20  # the learning rate's schedule spans these
  steps: null  # stop after this many steps, if that is sooner
  batch_size: 8  # over all ranks together
  gradient_weight: 4.0  # in the loss, of the error's differences between neighbours
  checkpoint_every: 1000  # in steps; the last step is always saved
  keep_checkpoints: 3  # the newest ones
  validate_every: null  # in steps; by default once an epoch, if there is a validation split
  patience: null  # stop after this many validations in a row without a new best
  init_from: null  # the folder of an earlier run, whose weights and statistics this one starts from
  accumulate: 1  # micro-batches that a batch is computed in, one after the other
  precision: fp32  # or bf16, by autocast
  tf32: null  # whether a GPU rounds float32 products and convolutions to TF32; by default only convolutions, as in torch
  shard_parameters: false  # true: cut weights and optimizer state over all ranks; data or domain: over those only
  activation_checkpointing: false  # compute each block again in the backward pass
  ema: null  # the decay of an average of the weights, such as 0.999, which is then scored and exported
  capture: true  # whether steps are recorded once and then replayed, which spares the host most of its work
  profile: false  # whether each rank writes a trace of three steps, as <run.dir>/profile/rank<N>.json

run:
  dir: null  # runs/<model>-<task>-<date>-<time>; a folder that holds a run is resumed
  timeout: 300  # seconds of silence from a rank that end the job
  debug: false  # whether the ranks compare each op before they run it, which is slow
  tensorboard: false  # whether to log to <dir>/tensorboard too
