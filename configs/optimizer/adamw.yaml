lr: ???  # each model brings its own
weight_decay: null
clip: 1.0
