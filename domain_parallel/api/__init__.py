"""The public functions, and the ShardTensor class."""
