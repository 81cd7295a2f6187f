name: forecast
history: 4
steps: 1
rollout: 6
