# A small global emulator. In this folder:
#
#   python make_globe.py
#   domain-parallel train globe.yaml run.dir=runs/one_step
#   domain-parallel train globe.yaml run.dir=runs/tuned train.init_from=runs/one_step task.steps=4 optimizer.lr=0.0005 train.epochs=2
#   domain-parallel evaluate run.dir=runs/tuned output=scores.nc page=scores.html steps=12
#   domain-parallel predict run.dir=runs/tuned data.path=globe.nc start=last steps=40 output=forecast.nc
model:
  name: unet
  width: 16
  depth: 2

task:
  name: forecast
  history: 2
  rollout: 8

data:
  path: globe.nc
  select: {level: [500, 850]}
  time_step: 6h
  inputs: [z, t2m, orography]  # orography has no time, so it is only given
  forcings: [cos_zenith, time_of_day]
  diagnostics: [tp]
  bounds: {tp: [0, null]}
  split:
    train: [2020-01-01, 2020-02-29]
    valid: [2020-03-01, 2020-03-15]
    test: [2020-03-16, 2020-03-31]
  periodic: longitude
  latitude_weights: true

loss:
  name: mse
  weights: {z500: 2, tp: 0.5}

optimizer:
  lr: 0.004

train:
  epochs: 10
  patience: 3
