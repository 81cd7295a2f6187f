name: forecast
history: 4  # earlier frames that the model is given
steps: 1  # frames that it predicts in training, each from its own prediction of the one before
rollout: 6  # lead times that are scored, as far as the test split reaches
