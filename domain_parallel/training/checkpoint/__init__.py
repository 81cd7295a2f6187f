"""Checkpoints: their files, saving in the background, and resuming."""
