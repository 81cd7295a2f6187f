"""Fields on a grid as data: what the axes of their arrays mean, and which examples they make."""
