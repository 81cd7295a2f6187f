"""What a ShardTensor is made of: its spec, which all ranks know, and this rank's shard."""
