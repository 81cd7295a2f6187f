name: forecast
history: 4  # earlier frames that the model is given
