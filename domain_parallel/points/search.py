"""A search between two clouds. A query visits its own rank's tree, and then the ranks whose boxes it can reach."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..comm.collectives import all_gather, all_to_all_v
from ..comm.mesh import MeshInfo
from ..layout.cut import Axes
from .tree import BUDGET, NOBODY, SLACK, Array, Tree, best, spatial_order

BOXES = 16  # for each rank: one box around a bent piece would cover much of its neighbours
USUAL_PAIRS = 32  # the neighbours of a query that a search without a limit plans its rounds for


def _boxes(points: Array) -> Array:
    """For runs of the points: the low corner, the high corner and, in every place of a third row, the count."""
    boxes = np.zeros((BOXES, 3, points.shape[1]))
    for box, run in zip(boxes, np.array_split(points, BOXES)):
        if len(run):
            box[0], box[1], box[2] = run.min(0), run.max(0), len(run)
    return boxes


def _lengths(vectors: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def _gaps(queries: Array, low: Array, high: Array) -> Array:
    return _lengths(queries - queries.clip(low, high))


class Search:
    """The points of the ranks along `axes`, or of this process alone. `most` is the most queries that any rank has."""

    def __init__(self, points: Array, start: int, k: int | None, most: int, mesh: MeshInfo | None, axes: Axes) -> None:
        self.tree, self.mesh, self.axes, self.most = Tree(points, start, k), mesh, axes, most
        self.boxes: list[Array] = []  # of each part, but none for this one
        if mesh is not None and axes:
            stack = all_gather(mesh, torch.from_numpy(_boxes(self.tree.points)).to(mesh.device), axes).cpu().numpy()
            me = mesh.whole(()).part(axes, mesh.me)
            self.boxes = [boxes[(boxes[:, 2, 0] > 0) & (part != me)] for part, boxes in enumerate(stack)]

    def _rounds(self, queries: Array, width: int) -> Iterator[Array]:
        """The queries of each round: so few that a rank can answer those of all ranks at once."""
        order, step = spatial_order(queries), max(BUDGET // (width * max(len(self.boxes), 1)), 1)
        return (order[start : start + step] for start in range(0, max(self.most, 1), step))

    def _swap(self, parcels: Sequence[Array], lengths: Sequence[int] | None = None) -> list[Array]:
        assert self.mesh is not None
        tensors = [torch.from_numpy(parcel).to(self.mesh.device) for parcel in parcels]
        return [tensor.cpu().numpy() for tensor in all_to_all_v(self.mesh, self.axes, tensors, lengths)]

    def _visitors(self, queries: Array, reach: Array, k: int | None = None) -> list[Array]:
        """For each part, the queries that can reach one of its boxes. A box with `k` points shortens their `reach`."""
        near = [np.zeros(0, np.int64)] * len(self.boxes)
        for part, boxes in enumerate(self.boxes):
            if len(boxes):
                near[part] = np.flatnonzero(_gaps(queries, boxes[:, 0].min(0), boxes[:, 1].max(0)) <= reach * SLACK)
            rows, some = near[part], queries[near[part]]
            for low, high, _ in boxes[boxes[:, 2, 0] >= (k or np.inf)]:
                reach[rows] = np.minimum(reach[rows], _lengths(np.maximum(some - low, high - some)) * SLACK)
        for part, boxes in enumerate(self.boxes):
            rows, some = near[part], queries[near[part]]
            gaps = np.min([np.full(len(rows), np.inf), *(_gaps(some, low, high) for low, high, _ in boxes)], axis=0)
            near[part] = rows[gaps <= reach[rows] * SLACK]
        return near

    def nearest(self, queries: Array, k: int, radius: float) -> Iterator[tuple[Array, Array, Array]]:
        """Round by round: which queries, and their distances and indices as `Tree.nearest` gives them."""
        for rows in self._rounds(queries, k):
            some = queries[rows]
            distances, indices = self.tree.nearest(some, k, radius)
            if self.boxes:
                reach = np.minimum(distances[:, -1], radius)
                visitors = self._visitors(some, reach, k)
                asked = self._swap([np.column_stack([some[at], reach[at]]) for at in visitors])
                found = (self.tree.nearest(parcel[:, :-1], k, parcel[:, -1].max(initial=0)) for parcel in asked)
                answers = [np.hstack([far.view(np.int64), who]) for far, who in found]
                for at, answer in zip(visitors, self._swap(answers, [len(at) for at in visitors])):
                    far, who = answer[:, :k].view(np.float64), answer[:, k:]
                    better = (far[:, 0] <= distances[at, -1]) & (who[:, 0] != NOBODY)
                    at, far, who = at[better], far[better], who[better]
                    distances[at], indices[at] = best(np.hstack([distances[at], far]), np.hstack([indices[at], who]), k)
            yield rows, distances, indices

    def within(self, queries: Array, radius: float) -> tuple[Array, Array]:
        """The pairs (2, n) of a query's position and a point's index, in ascending order, and their distances."""
        rounds = []
        for rows in self._rounds(queries, USUAL_PAIRS):
            rows = np.sort(rows)
            some = queries[rows]
            found = [self.tree.within(some, radius)]
            if self.boxes:
                visitors = self._visitors(some, np.full(len(rows), radius))
                theirs = (self.tree.within(parcel, radius) for parcel in self._swap([some[at] for at in visitors]))
                answers = self._swap([np.column_stack([query, who, far.view(np.int64)]) for query, who, far in theirs])
                found += [(at[a[:, 0]], a[:, 1], a[:, 2].view(np.float64)) for at, a in zip(visitors, answers)]
            query, who, far = map(np.concatenate, zip(*found))
            order = np.argsort(query * (who.max(initial=0) + 1) + who)
            rounds.append((rows, np.bincount(query, minlength=len(rows)), who[order], far[order]))
        counts = np.zeros(len(queries), np.int64)
        for rows, count, *_ in rounds:
            counts[rows] = count
        ends, pairs, distances = counts.cumsum(), np.empty((2, counts.sum()), np.int64), np.empty(counts.sum())
        while rounds:
            rows, count, who, far = rounds.pop()
            at = np.repeat(ends[rows] - count.cumsum(), count) + np.arange(len(who))
            pairs[0, at], pairs[1, at], distances[at] = np.repeat(rows, count), who, far
        return pairs, distances
