# Hourly 2 m temperatures of March 2019 over the UK, from ERA5. docs/command/forecasts.md has the commands and scores.
model: {name: unet, width: 16, depth: 2}
task: {name: forecast, history: 25, rollout: 6}  # so the model sees the changes of the same hours a day before
data:
  path: era5_t2m_uk_2019-03.nc
  forcings: [cos_zenith, time_of_day, latitude, longitude]
  split:
    train: [null, 2019-03-21]
    valid: [2019-03-22, 2019-03-25T18]
    test: [2019-03-25T19, null]  # the last fifth
optimizer: {lr: 0.003}
train: {epochs: 12}
