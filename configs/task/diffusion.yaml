name: diffusion
history: null
members: 4
sampler_steps: 12
rollout: 3
test_examples: 32
