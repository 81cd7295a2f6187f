"""The import path that saved ShardTensors name."""
