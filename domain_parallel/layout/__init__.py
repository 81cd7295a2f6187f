"""Who holds which indices: integer arithmetic only, with no tensors and no process group."""
