path: null  # a file, a folder or a glob; without it, the embedded PDE data set
test_path: null  # without it, the last 20% is held out
valid_path: null  # validation data, unless data.split has some
split: {}  # shares such as {valid:0.1,test:0.2}, or dates such as {train:[1979,2015],valid:[2016,2017],test:[2018,2020]}
shuffle_split: false  # whether samples are dealt to the splits at random
select: {}  # by label, such as {level:[500,850],latitude:[30,60],time:[2019-03-01,2019-03-20]}
time_step: null  # keep only frames this far apart, such as 6h
inputs: []  # names of fields; by default x, or for a forecast the series that the file holds
targets: []  # names of fields, unless the task is a forecast; by default y
forcings: []  # given at every step, never predicted: fields, or time_of_day, day_of_year, cos_zenith, latitude, longitude
diagnostics: []  # fields that a forecast predicts and is never given
conditions: []  # scalars, such as a viscosity, that the model gets as an argument and not as channels
bounds: {}  # the limits of outputs, such as {tp:[0,null]}
positions: null  # for a model of points: their coordinates' name or names, or grid to take a grid as points
cases: null  # for points: a table of cases, CSV or .xlsx, whose columns data.inputs and the forces keys may name
surface: null  # for points: a file, a folder or a glob of surfaces, to which the input signed_distance is measured
area_weights: false  # for points: whether the loss and the scores weigh by `areas`; or the name of another array
graph: null  # for points: cells or neighbors; by default a forecast takes the cells, where there are any
axes: null  # a letter for each axis, such as ntxy (n: sample, t: time, c: channel, x, y, z: grid)
join: null  # time or samples: what a glob's files are joined along, where they do not tell
coarse_path: null  # for downscaling: a coarse data set, which is interpolated to the grid of the targets
coarsen: 1  # above 1, the inputs are the targets' means over blocks of this many points along each axis
periodic: []  # grid axes, by name or by number from 0
latitude_weights: false  # whether points count by their area on the globe
limit_gb: 4  # the most memory that one chunk, one example's slab, or the arrays that are read whole may take

pde:  # the embedded data set
  grid: [48, 64]
  channels: null  # of each field, or of the inputs and of the targets, such as 73 or [4,2]
  samples: 100
  points: 1000  # for a model of points: about this many in a sample
