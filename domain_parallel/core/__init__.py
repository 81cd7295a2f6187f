"""The ShardTensor, its dispatcher and its place in autograd."""
