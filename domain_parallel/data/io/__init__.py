"""Files as named arrays, which are read and written a block at a time. Grids and points share all of this."""
