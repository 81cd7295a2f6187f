path: null  # a file, a folder or a glob; without it, the embedded PDE data set
test_path: null  # without it, the last 20% is held out
inputs: []  # names of fields; by default x, or for a forecast the series that the file holds
targets: []  # names of fields, unless the task is a forecast; by default y
positions: null  # for a model of points: their coordinates' name or names, or grid to take a grid as points
axes: null  # a letter for each axis, such as ntxy (n: sample, t: time, c: channel, x, y, z: grid)
join: null  # time or samples: what a glob's files are joined along, where they do not tell
coarsen: 1  # above 1, the inputs are the targets' means over blocks of this many points along each axis
periodic: []  # grid axes, by name or by number from 0
latitude_weights: false  # whether points count by their area on the globe
limit_gb: 4  # the most memory that one chunk, one example's slab, or the arrays that are read whole may take

pde:  # the embedded data set
  grid: [48, 64]
  channels: null  # of each field, or of the inputs and of the targets, such as 73 or [4,2]
  samples: 100
  points: 1000  # for a model of points: about this many in a sample
