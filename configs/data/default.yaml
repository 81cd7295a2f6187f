path: null  # .pt, .npy, .nc or a folder of .npy files; without it, the embedded PDE data set
test_path: null  # without it, the last 20% is held out
inputs: []  # names of fields; by default x, or for a forecast the arrays with the most axes
targets: []  # names of fields, for regression; by default y
axes: null  # a letter for each axis, such as ntxy (n: sample, t: time, c: channel, x, y, z: grid)

pde:  # the embedded data set
  grid: [48, 64]
  samples: 100
