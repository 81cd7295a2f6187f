path: null
test_path: null
valid_path: null
split: {}
shuffle_split: false
select: {}
time_step: null
inputs: []
targets: []
forcings: []
diagnostics: []
conditions: []
bounds: {}
positions: null
cases: null
surface: null
area_weights: false
graph: null
axes: null
join: null
coarse_path: null
coarsen: 1
periodic: []
latitude_weights: false
limit_gb: 4

pde:
  grid: [48, 64]
  channels: null
  samples: 100
  points: 1000
