"""From files to batches, of which each rank reads only its own slab."""
