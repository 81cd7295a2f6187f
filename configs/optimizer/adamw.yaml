lr: ???  # the peak, between a linear warm-up and a cosine decay; each model brings its own
weight_decay: 0.2  # spares biases
clip: 1.0  # the largest gradient norm, or null
