"""Point clouds and meshes as data: a sample has positions, and values at each of any number of points."""
