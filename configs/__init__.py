"""The hydra configuration of `domain-parallel train`. docs/training.md describes every key."""
