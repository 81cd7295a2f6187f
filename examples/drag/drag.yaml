model:
  name: transolver
  width: 32
  depth: 2
  slices: 8
data:
  path: bodies
  cases: cases.csv
  positions: cell_centers
  inputs: [normals, speed]
  targets: [p, shear]
  area_weights: true
forces:
  pressure: p
  shear: shear
  directions: {drag: [1, 0, 0], lift: [0, 0, 1]}
optimizer:
  lr: 0.01
train:
  epochs: 40
  batch_size: 4
