"""Rules for PhysicsNeMo's searches and its signed distance, which its models call where no import can be changed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..autograd import functions
from ..autograd.torch_function import override
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout
from ..ops.common import is_split, labels, piece_of, sharded
from ..points import knn
from ..points.clouds import adopted, as_pairs, search_layouts
from ..tensor.base import ShardTensorBase, spec, wrap_piece
from ..tensor.spec import Spec

Tensor = torch.Tensor
theirs: Any = torch.ops.physicsnemo

UNUSED = 1000  # comes after the number of any cell that a query visits


@rule(theirs.signed_distance_field)
def signed_distance(call: Call, vertices: Spec, faces: Spec, points: Spec, *_: Any, **__: Any) -> OpPlan:
    """A rank measures its own points. The sign depends on the whole surface, so a split one is gathered."""
    surface = [(None,) * vertices.ndim, (None,) * faces.ndim]
    each = labels(points.ndim - 1)
    return einsum_rule(call, [*surface, (*each, None)], [each, (*each, None), each])


@override(theirs.signed_distance_field, theirs.signed_distance_field.default)
def signed_distance_to_moving_surface(
    mesh_vertices: Tensor, mesh_indices: Tensor, input_points: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Their derivative adds every point's part into a plain table of the vertices, so it must run on the pieces."""
    op, vertices, faces, points = theirs.signed_distance_field.default, mesh_vertices, mesh_indices, input_points
    has_cut = isinstance(points, ShardTensorBase) and bool(spec(points).layout.splits)
    is_surface_split = any(isinstance(t, ShardTensorBase) and spec(t).layout.is_spread for t in (vertices, faces))
    if not (vertices.requires_grad and torch.is_grad_enabled()) or not has_cut or is_surface_split:
        return op(vertices, faces, points, *args, **kwargs)
    mesh, layout = spec(points).mesh, spec(points).layout.complete
    layout = layout.with_splits(split for split in layout.splits if split.dim != points.ndim - 1)
    shares = mesh.whole(vertices.shape).with_partial(layout.split_axes)
    vertices = functions.to_plain(
        functions.on_mesh(adopted("signed_distance_field", "vertices", vertices), mesh), shares
    )
    piece = functions.to_local(functions.redistributed(points, layout, mesh))
    results = op(vertices, functions.to_plain(faces), piece, *args, **kwargs)
    return tuple(
        functions.from_local(r, layout.with_splits(layout.splits, layout.shape[: r.ndim]), mesh) for r in results
    )


@rule(*(getattr(theirs, name) for name in ("knn_scipy", "knn_cuml") if hasattr(theirs, name)))
def nearest(call: Call, points: Spec, queries: Spec, k: int = 3) -> OpPlan | None:
    """Their kernel on each rank's queries, or our search if the points are split too."""
    if points.ndim != 2 or queries.ndim != 2 or k > points.shape[0]:
        return None
    if not points.layout.splits:
        return einsum_rule(call, [(None, None), (0, None)], [(0, None), (0, None)])
    return decomposed(call, lambda points, queries, *_, **__: knn(points, queries, k))


class _BallQuery:
    """Their kernel on a rank's own queries and on one block of the points after another.

    The kernel lists a query's neighbours as it meets them, cell by cell in a grid and by index within a cell, and
    stops at `max_points`. Merging the blocks' lists in that order gives the same neighbours in the same places. Since
    no shape depends on the values, the host need not wait for a GPU.
    """

    def __init__(self, call: Call, points: Tensor, queries: Tensor, radius: float, num_coords: int) -> None:
        self.op, self.mesh, self.radius, self.num_coords = call.op, call.mesh, radius, num_coords
        self.batched, self.dtype = points.ndim == 3, points.dtype
        self.points, queries = (sharded(t if self.batched else t[None], call.mesh) for t in (points, queries))
        self.held, self.asking = search_layouts(spec(self.points).layout, spec(queries).layout, call.hints)
        self.queries = piece_of(queries, self.asking, call.mesh).float()

    def _found(self, max_points: int | None, with_dists: bool, with_points: bool) -> Iterator[tuple[int, Any]]:
        """For each block, its first index and the kernel's results. It is no larger than a piece or a rank's result."""
        count = size = self.held.shape[1]
        for split in self.held.splits_on(1):
            asked = max((max(s.sizes) for s in self.asking.splits_on(1)), default=self.asking.shape[1])
            size = max(*split.sizes, min(asked * (max_points or 1), math.ceil(count / 2)))
        for start in range(0, count, max(size, 1)):
            block = self.points[:, start : start + size]
            layout = self.mesh.whole(block.shape).with_splits(self.asking.splits_on(0))
            block = piece_of(block, layout, self.mesh).float()
            if self.queries.numel():
                options = self.radius, max_points, with_dists, with_points or size < count, self.num_coords
                yield start, self.op(block, self.queries, *options)

    def _cells(self, neighbours: Tensor, queries: Tensor) -> Tensor:
        """The order in which a query visits its neighbours' cells, which are half a radius wide."""
        scale = float(np.float32(1) / np.float32(self.radius / 2))
        x, y, z = ((neighbours * scale).floor() - (queries * scale).floor()).to(torch.int16).unbind(-1)
        return (z * 8 + y) * 8 + x

    def _merged(self, old: list[Tensor], new: list[Tensor]) -> list[Tensor]:
        """Of two tables, each of indices, coordinates, distances and counts, the neighbours that are met first."""
        k = old[0].shape[-1]
        slots = torch.arange(k, device=self.queries.device)
        cells = [
            self._cells(points, self.queries[:, :, None]).masked_fill_(slots >= count[..., None], UNUSED)
            for _, points, _, count in (old, new)
        ]
        order = torch.cat(cells, 2).argsort(dim=2, stable=True)[..., :k]
        indices = torch.cat([old[0], new[0]], 2).gather(2, order)
        points = torch.cat([old[1], new[1]], 2).gather(2, order[..., None].expand(-1, -1, -1, 3))
        dists = torch.cat([old[2], new[2]], 2).gather(2, order) if old[2].numel() else old[2]
        return [indices, points, dists, (old[3] + new[3]).clamp_(max=k)]

    def _nothing(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """What the op returns in place of a result that was not asked for."""
        return sharded(self.queries.new_empty(shape, dtype=dtype or self.dtype), self.mesh)

    def _per_query(self, piece: Tensor | None, dtype: torch.dtype, *shape: int) -> ShardTensorBase:
        layout = self.asking.with_splits(self.asking.splits, (*self.asking.shape[:2], *shape))
        if piece is None:
            piece = self.queries.new_zeros(layout.local_shape(self.mesh.me))
        return wrap_piece(piece.to(dtype), layout, self.mesh)

    def table(self, k: int, with_dists: bool, with_points: bool) -> tuple[Tensor, ...]:
        best: Any = None
        for start, (indices, points, dists, count) in self._found(k, with_dists, with_points):
            if start:
                indices = indices + start * (torch.arange(k, device=count.device) < count[..., None]).int()
            best = self._merged(best, [indices, points, dists, count]) if start else [indices, points, dists, count]
        indices, points, dists, count = best or [None] * 4

        def result(piece: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
            tensor = self._per_query(piece, dtype, *shape)
            return tensor if self.batched else tensor.squeeze(0).clone()

        return (
            result(indices, torch.int32, k),
            result(points, self.dtype, k, 3) if with_points else self._nothing(0, k, 3),
            result(dists, self.dtype, k) if with_dists else self._nothing(0),
            result(count, torch.int32),
        )

    def pairs(self, with_dists: bool, with_points: bool) -> tuple[Tensor, ...]:
        new = self.queries.new_empty
        found = [(new(3, 0, dtype=torch.int32), new(0, 3), new(0))]
        for start, (indices, points, dists, _) in self._found(None, True, True):
            indices[2] += start
            found.append((indices, points, dists))
        indices, points, dists = (torch.cat(parts, dim) for parts, dim in zip(zip(*found), (1, 0, 0)))
        if len(dists):
            sample, query = indices[:2].long()
            cells = self._cells(points, self.queries[sample, query])
            order = ((sample * self.queries.shape[1] + query) * 2 * UNUSED + cells).argsort(stable=True)
            indices, points, dists = indices[:, order], points[order], dists[order]
        for dim in (0, 1):
            indices[dim] += _start(self.asking, dim, self.mesh.me)
        counts = indices[0].bincount(minlength=self.asking.shape[0]).cpu()
        pieces = [(indices if self.batched else indices[1:], 1), (points.to(self.dtype), 0), (dists.to(self.dtype), 0)]
        indices, points, dists = as_pairs(self.mesh, self.asking, counts, pieces)
        return (
            indices,
            points if with_points else self._nothing(0, 3),
            dists if with_dists else self._nothing(0),
            self._nothing(0, dtype=torch.int32),
        )


def _start(layout: Layout, dim: int, coordinate: tuple[int, ...]) -> int:
    return next(iter(layout.runs(dim, coordinate)), range(0)).start


@rule(theirs.radius_search_warp)
def radius_search(call: Call, points: Spec, queries: Spec, *_: Any, **__: Any) -> OpPlan | None:
    fit = points.ndim in (2, 3) and points.ndim == queries.ndim and points.shape[:-2] == queries.shape[:-2]
    if not (is_split(call) and fit and points.shape[-1] == queries.shape[-1] == 3):
        return None

    def run(
        points: Tensor,
        queries: Tensor,
        radius: float,
        max_points: int | None = None,
        return_dists: bool = False,
        return_points: bool = False,
        num_coords: int = 3,
    ) -> tuple[Tensor, ...]:
        if not radius > 0:  # their kernel would raise only on the ranks that have queries
            raise ValueError(f"radius_search: radius must be positive, but is {radius!r}.")
        query = _BallQuery(call, points, queries, radius, num_coords)
        if max_points is None:
            return query.pairs(return_dists, return_points)
        return query.table(max_points, return_dists, return_points)

    return direct(run)


@rule(theirs.radius_search_apply_grad_to_points)
def radius_search_backward(call: Call, *_: Any, **__: Any) -> OpPlan | None:
    """Each neighbour's gradient is added to its point's."""

    def run(indices: Tensor, counts: Tensor, grad: Tensor, shape: list[int], max_points: int | None = None) -> Tensor:
        indices = sharded(indices, call.mesh).long()
        if max_points is None:
            samples, indices = indices[0], indices[-1]
        else:
            samples = torch.arange(shape[0], device=grad.device).view(-1, 1, 1) if len(shape) == 3 else indices
            is_unused = torch.arange(max_points, device=grad.device) >= counts[..., None]
            grad = grad.masked_fill(is_unused[..., None], 0)
        table = indices.new_zeros(shape, dtype=grad.dtype)
        return table.index_put((samples, indices) if len(shape) == 3 else (indices,), grad, accumulate=True)

    return decomposed(call, run) if is_split(call) else None
