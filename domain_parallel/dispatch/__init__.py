"""From an aten op on ShardTensors to a cached plan of local kernels and messages, below autograd."""
