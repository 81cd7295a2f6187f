"""Neighbours between two clouds, each plain or split. Arguments and results are those of PhysicsNeMo's functions."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._torch import private
from ..layout.cut import Layout
from ..layout.hints import Hints
from ..tensor.base import ShardTensorBase, mesh_of_op, value_of, wrap_piece
from .clouds import as_pairs, cloud, search_layouts
from .search import Search
from .tree import NOBODY, Array

Tensor = torch.Tensor


def knn(points: Tensor, queries: Tensor, k: int, *, implementation: str | None = None) -> tuple[Tensor, Tensor]:
    """The `k` nearest of `points` (N, D) to each of `queries` (M, D): their indices and distances, each (M, k).

    Both clouds may have a batch dim in front. Neighbours come nearest first, and equally near ones by index, so the
    result is the same for every cut. Indices are global; the results are cut like `queries`. Distances are
    differentiable. `implementation` is ignored.
    """
    clouds = _Clouds("knn", points, queries)
    if not _is_count(k) or k > points.shape[-2]:
        raise ValueError(f"knn: k must be an integer from 1 to the number of points, {points.shape[-2]}, but is {k!r}.")
    indices, distances = clouds.table(int(k), math.inf)
    if clouds.tracked:
        distances = _distances(clouds.chosen(indices), clouds.queries[:, :, None], distances)
    return clouds.unbatched(indices), clouds.unbatched(distances)


def radius_search(
    points: Tensor,
    queries: Tensor,
    radius: float,
    max_points: int | None = None,
    return_dists: bool = False,
    return_points: bool = False,
    *,
    fill: int = 0,
    implementation: str | None = None,
) -> Any:
    """The `points` (N, D) that lie within `radius` of each of `queries` (M, D), or at that distance.

    Without `max_points`, the indices have shape (2, pairs): a row of queries and a row of points, in ascending order.
    A rank holds the pairs of its own queries. With a batch dim in front of both clouds, a row of samples comes first.

    With `max_points`, they have shape (M, max_points): the nearest points, in the order of `knn`. Unused slots hold
    the index `fill`, and zeros for coordinates and distance.

    Returns the indices alone, or a tuple of them, the neighbours' coordinates if `return_points`, and their distances
    if `return_dists`. The last two are differentiable. `implementation` is ignored.
    """
    clouds = _Clouds("radius_search", points, queries)
    if isinstance(radius, str) or not float(radius) >= 0:
        raise ValueError(f"radius_search: radius must be a number that is not negative, but is {radius!r}.")
    if max_points is not None and not _is_count(max_points):
        raise ValueError(f"radius_search: max_points must be None or a positive integer, but is {max_points!r}.")
    tracked = return_dists and clouds.tracked
    if max_points is None:
        indices, distances = clouds.pairs(float(radius))
        *sample, query, point = indices.unbind()
        points, queries = clouds.unbatched(clouds.points), clouds.unbatched(clouds.queries)
        chosen = points[(*sample, point)] if return_points or tracked else None
        if tracked and chosen is not None:
            distances = _distances(chosen, queries[(*sample, query)], distances)
        results = [indices, chosen, distances]
    else:
        indices, distances = clouds.table(int(max_points), float(radius))
        unused = indices == NOBODY
        chosen = clouds.chosen(indices, unused) if return_points or tracked else None
        if tracked and chosen is not None:
            distances = _distances(chosen, clouds.queries[:, :, None], distances)
        results = [indices.masked_fill_(unused, fill), chosen, distances.masked_fill(unused, 0)]
        results = [result if result is None else clouds.unbatched(result) for result in results]
    wanted = [result for result, asked in zip(results, (True, return_points, return_dists)) if asked]
    return tuple(wanted) if len(wanted) > 1 else wanted[0]


def _is_count(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool) and int(number) > 0


def _distances(a: Tensor, b: Tensor, values: Tensor) -> Tensor:
    """The `values` that the search found, to the bit, with the derivatives of the distance between `a` and `b`."""
    distances = torch.linalg.vector_norm(a - b, dim=-1)
    return values + (distances - distances.detach())


class _Clouds:
    """Both operands as (batch, points, coordinates). A rank searches for its own queries, one sample at a time."""

    def __init__(self, function: str, points: Tensor, queries: Tensor) -> None:
        same = queries is points
        points = cloud(function, "points", points)
        queries = points if same else cloud(function, "queries", queries)
        if points.shape[:-2] != queries.shape[:-2] or points.shape[-1] != queries.shape[-1]:
            raise ValueError(
                f"{function}: points and queries may differ only in their number, "
                f"but have shapes {tuple(points.shape)} and {tuple(queries.shape)}."
            )
        self.batched = points.ndim == 3
        self.points, self.queries = (t if self.batched else t[None] for t in (points, queries))
        self.tracked = torch.is_grad_enabled() and (points.requires_grad or queries.requires_grad)
        dtype = torch.promote_types(points.dtype, queries.dtype)
        self.dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        ours = [tensor for tensor in (self.queries, self.points) if isinstance(tensor, ShardTensorBase)]
        self.mesh = mesh_of_op(ours) if ours else None
        self.device = self.mesh.device if self.mesh else queries.device
        self.me = self.mesh.me if self.mesh else (0,)
        if self.mesh is None:
            self.held, self.asking = (Layout((1,), tuple(t.shape)) for t in (self.points, self.queries))
            self._pieces = [self.points.detach(), self.queries.detach()]
            return
        with private.below_autograd():
            values = [value_of(tensor, self.mesh) for tensor in (self.points, self.queries)]
            hints = Hints.merged(value.spec.hints for value in values)
            self.held, self.asking = search_layouts(values[0].spec.layout, values[1].spec.layout, hints)
            self._pieces = [values[0].read(self.held).detach(), values[1].read(self.asking).detach()]

    def unbatched(self, tensor: Tensor) -> Tensor:
        return tensor if self.batched else tensor.squeeze(0)

    def chosen(self, indices: Tensor, unused: Tensor | None = None) -> Tensor:
        """The coordinates of a table of neighbours."""
        if not self.points.shape[1]:
            return torch.zeros_like(indices, dtype=self.points.dtype)[..., None].repeat(1, 1, 1, self.points.shape[2])
        samples = torch.arange(len(indices), device=self.device).view(-1, 1, 1)
        if unused is None:
            return self.points[samples, indices]
        return self.points[samples, indices.masked_fill(unused, 0)].masked_fill(unused[..., None], 0)

    def _span(self, layout: Layout, dim: int) -> range:
        return next(iter(layout.runs(dim, self.me)), range(0))

    def _searches(self, k: int | None) -> Iterator[tuple[Search, Array]]:
        """For each of this rank's samples, a search and the rank's own queries."""
        axes = tuple(axis for split in self.held.splits_on(1) if split.parts > 1 for axis in split.axes)
        most = max((max(split.sizes) for split in self.asking.splits_on(1)), default=self.asking.shape[1])
        for sample in range(len(self._span(self.asking, 0)) if self.me[0] >= 0 and self.asking.numel else 0):
            points, queries = (
                piece[sample].to("cpu", torch.float64).numpy() if piece.numel() else np.zeros((0, self.held.shape[2]))
                for piece in self._pieces
            )
            yield Search(points, self._span(self.held, 1).start, k, most, self.mesh, axes), queries

    def _result(self, piece: Tensor, layout: Layout) -> Tensor:
        piece = piece.to(self.device)
        return piece if self.mesh is None else wrap_piece(piece, layout, self.mesh)

    @private.below_autograd()  # in a model's forward, new tensors would otherwise be deferred
    def table(self, k: int, radius: float) -> tuple[Tensor, Tensor]:
        layout = self.asking.with_splits(self.asking.splits, (*self.asking.shape[:2], k))
        indices, distances = (torch.empty(layout.local_shape(self.me), dtype=t) for t in (torch.int64, self.dtype))
        for sample, (search, queries) in enumerate(self._searches(k)):
            for rows, far, who in search.nearest(queries, k, radius):
                if len(rows):
                    indices[sample].index_copy_(0, torch.from_numpy(rows), torch.from_numpy(who))
                    distances[sample].index_copy_(0, torch.from_numpy(rows), torch.from_numpy(far).to(self.dtype))
        return self._result(indices, layout), self._result(distances, layout)

    @private.below_autograd()
    def pairs(self, radius: float) -> tuple[Tensor, Tensor]:
        found = [(torch.empty(2 + self.batched, 0, dtype=torch.int64), torch.empty(0, dtype=self.dtype))]
        counts = torch.zeros(self.asking.shape[0], dtype=torch.int64)
        for sample, (search, queries) in zip(self._span(self.asking, 0), self._searches(None)):
            pairs, far = map(torch.from_numpy, search.within(queries, radius))
            pairs[0] += self._span(self.asking, 1).start
            pairs = torch.cat([torch.full_like(pairs[:1], sample), pairs]) if self.batched else pairs
            found.append((pairs, far.to(self.dtype)))
            counts[sample] = len(far)
        pairs, far = found[1] if len(found) == 2 else (torch.cat(parts, -1) for parts in zip(*found))
        if self.mesh is None:
            return pairs.to(self.device), far.to(self.device)
        pairs, far = as_pairs(self.mesh, self.asking, counts, [(pairs, 1), (far, 0)])
        return pairs, far
