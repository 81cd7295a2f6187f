name: diffusion
history: null  # above 0, a forecast from this many frames; by default 4 where the data has no targets, and otherwise 0
members: 4  # samples for each example
sampler_steps: 12  # calls of the model for each sample
rollout: 3  # lead times of a forecast that are scored
test_examples: 32  # evenly spaced ones that are scored, or null for all
