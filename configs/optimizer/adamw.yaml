# With _target_, any other optimizer, whose arguments are the other keys.
lr: ???  # the peak, between a linear warm-up and a cosine decay; each model brings its own
weight_decay: null  # spares biases; by default 0.2, or with _target_ that optimizer's own
clip: 1.0  # the largest gradient norm, or null
