"""`torch.compile`: dynamo sees whole tensors, and the compiler sees what one rank does with its pieces."""
