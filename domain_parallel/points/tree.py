"""Exact searches in one rank's points, on scipy's k-d tree. Distances are float64, and ties go to the lower index."""

from __future__ import annotations

import os

import numpy as np
import torch

from .curve import curve_keys

Array = np.ndarray

NOBODY = np.iinfo(np.int64).max  # the index in a slot without a neighbour, whose distance is infinite
BUDGET = 1 << 20  # neighbours that one step of a search may hold
SLACK = 1 + 1e-9  # covers the rounding of a distance to a box, in the tree and between ranks


def spatial_order(points: Array) -> Array:
    """An order in which successive points are close. Without it a large search spends its time on cache misses."""
    if not len(points):
        return np.zeros(0, np.int64)
    cloud = torch.from_numpy(points)
    return curve_keys(cloud, *cloud.aminmax(dim=0), bits=15).numpy().astype(np.int16).argsort(kind="stable")


def best(distances: Array, indices: Array, k: int) -> tuple[Array, Array]:
    """The first `k` of each row by distance, then by index."""
    order = np.lexsort((indices, distances))[:, :k]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)


def _among_first_copies(points: Array, k: int) -> Array:
    """Which points have fewer than `k` earlier duplicates. No query returns the others, yet each would visit them."""
    wanted = np.ones(len(points), bool)
    mixed = np.sort(sum(column * np.e**axis for axis, column in enumerate(points.T)))
    if (mixed[k:] == mixed[:-k]).any():
        order = np.lexsort(points.T)
        wanted[order[k:]] = (points[order[k:]] != points[order[:-k]]).any(1)
    return wanted


def _workers() -> int:
    """Torch's threads, of which torchrun gives a rank one. Beside a GPU, a rank has its share of the cores to spare."""
    if not torch.cuda.is_initialized() or not hasattr(os, "sched_getaffinity"):
        return torch.get_num_threads()
    return max(torch.get_num_threads(), len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


class Tree:
    """Points whose global indices count from `start`. With `k`, no query may ask for more neighbours than that."""

    def __init__(self, points: Array, start: int, k: int | None) -> None:
        from scipy.spatial import cKDTree  # slow to import

        order = spatial_order(points)
        order = order if k is None else order[_among_first_copies(points, k)[order]]
        self.points, self._indices = points[order], np.append(order + start, NOBODY)
        self._tree = cKDTree(self.points, balanced_tree=False)

    def nearest(self, queries: Array, k: int, reach: float) -> tuple[Array, Array]:
        """Distances and indices, each (queries, k), of the nearest points within `reach`."""
        distances, indices = np.full((len(queries), k), np.inf), np.full((len(queries), k), NOBODY)
        unsettled, width = np.arange(len(queries)), k + 1
        while len(unsettled) and len(self.points):
            tied_at_end = []
            for rows in np.array_split(unsettled, 1 + len(unsettled) * width // BUDGET):
                far, found = self._tree.query(
                    queries[rows], width, distance_upper_bound=reach * SLACK + 1e-150, workers=_workers()
                )
                tied_at_end.append(rows[np.isfinite(far[:, -1]) & (far[:, -1] <= far[:, k - 1] * SLACK)])
                found, beyond = self._indices[found], far > reach
                far[beyond], found[beyond] = np.inf, NOBODY
                tied = ((far[:, 1:] == far[:, :-1]) & (found[:, 1:] < found[:, :-1])).any(1)
                far[tied], found[tied] = best(far[tied], found[tied], width)
                distances[rows], indices[rows] = far[:, :k], found[:, :k]
            unsettled, width = np.concatenate(tied_at_end), 2 * width
        return distances, indices

    def within(self, queries: Array, reach: float) -> tuple[Array, Array, Array]:
        """All pairs within `reach`, in any order: the query's position, the point's index, and their distance."""
        others = type(self._tree)(queries, balanced_tree=False)
        pairs = others.sparse_distance_matrix(self._tree, reach * SLACK, output_type="ndarray")
        pairs = pairs[pairs["v"] <= reach]
        return pairs["i"], self._indices[pairs["j"]], pairs["v"]
