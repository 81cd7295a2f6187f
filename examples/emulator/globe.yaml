# A small global emulator, which docs/tutorials/weather-emulator.md explains.
model:
  name: unet
  width: 16
  depth: 1

task:
  name: forecast
  history: 2  # the model is given the last two frames
  rollout: 4  # and is scored up to four steps ahead

data:
  path: globe.nc
  select: {level: [500, 850]}
  time_step: 6h
  inputs: [z, t2m, orography]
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
  lr: 0.008

train:
  epochs: 4
  batch_size: 16
