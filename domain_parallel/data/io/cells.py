"""The graph that a mesh's cells make, between its points or between the cells themselves."""

import numpy as np


def edges_into(rows: slice, offsets: np.ndarray, corners: np.ndarray, points: int, shared: int = 0) -> np.ndarray:
    """Return the edges (2, E) that end in `rows`, as sources and targets, sorted by target. Each node has a loop.

    Cell `i` has `corners[offsets[i] : offsets[i + 1]]`. The nodes are the points, which are neighbours if they share a
    cell; or with `shared` they are the cells, which are neighbours if they have so many corners in common.
    """
    from scipy import sparse  # start-up that a run without cells need not pay

    shape = len(offsets) - 1, points
    incidence = sparse.csr_array((np.ones(len(corners), np.int32), corners, offsets), shape, copy=True)
    incidence.sum_duplicates()
    incidence.data[:] = 1  # a collapsed cell names a corner twice
    nodes = incidence if shared else incidence.T.tocsr()
    own, numbers = nodes[rows], np.arange(rows.start, rows.stop)
    loops = sparse.csr_array(
        (np.ones(len(numbers), bool), (numbers - rows.start, numbers)), (len(numbers), nodes.shape[0])
    )
    common = (own @ nodes.T >= max(shared, 1)) + loops
    common.sort_indices()
    targets, sources = common.nonzero()
    return np.stack([sources, targets + rows.start]).astype(np.int64)


def edges_of_table(rows: slice, table: np.ndarray, points: int, shared: int = 0) -> np.ndarray:
    """The same for a row of corners for each cell. Negative numbers fill up the smaller cells."""
    return edges_into(rows, np.r_[0, (table >= 0).sum(1).cumsum()], table[table >= 0], points, shared)
