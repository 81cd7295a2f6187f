"""Ordering points along a space-filling curve, so that each rank holds a compact region."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._torch import private
from ..autograd.functions import redistributed
from ..comm.collectives import all_gather, all_to_all_v
from ..comm.mesh import MeshInfo, mesh_info
from ..comm.reductions import start_all_reduce
from ..errors import LayoutError
from ..layout.cut import Layout, Split, bounds_of
from ..layout.recut import even_split, to_intervals, vacate
from ..tensor.base import ShardTensorBase, spec, value_of, wrap_piece
from .clouds import adopted, cloud
from .curve import curve_keys

Tensor = torch.Tensor

SAMPLES = 8  # of a rank's keys for each part: no rank receives more than 1 + 1 / SAMPLES times its share, or so


class Partition:
    """An order of points, and a cut of that order. Get one from `partition`.

    order: for each new position, the point's original index. It is cut like the results of `apply`.
    inverse: for each original index, the point's new position. It is cut like the original points.
    sizes: how many points each rank holds.
    """

    def __init__(self, order: Tensor, inverse: Tensor, dim: int) -> None:
        self.order, self.inverse, self._dim = order, inverse, dim
        self._cut = next(iter(spec(order).layout.splits), None) if isinstance(order, ShardTensorBase) else None
        self.sizes = tuple(self._cut.sizes) if self._cut else (len(order),)

    def __repr__(self) -> str:
        return f"Partition({len(self.order)} points, cut {'/'.join(map(str, self.sizes))})"

    def apply(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        """A tensor with a row for each point, in the new order and cut. Differentiable.

        `dim` counts the points; by default it is the dim that did so in the coordinates.
        """
        return self._rows("apply", tensor, dim, self.order)

    def restore(self, tensor: Tensor, dim: int | None = None) -> Tensor:
        """The inverse of `apply`: back to the original order and cut. Differentiable."""
        return self._rows("restore", tensor, dim, self.inverse)

    def renumber(self, indices: Tensor) -> Tensor:
        """The new numbers of the points that `indices`, of any shape, names. Each entry stays in its place."""
        if adopted("Partition.renumber", "indices", indices).dtype not in (torch.int32, torch.int64):
            raise TypeError(f"Partition.renumber: indices must be int64 or int32, not {indices.dtype}.")
        return self.inverse[indices]

    def edges(self, edges: Tensor, *features: Tensor, by: int = 1) -> Any:
        """Renumber an edge list (2, E) and sort it by row `by`, so that a rank holds the edges into its own points.

        With `features`, each with a row for each edge, the result is a tuple of the edges and them in the same order.
        """
        edges = adopted("Partition.edges", "edges", edges)
        if edges.ndim != 2 or not -len(edges) <= by < len(edges) or len(edges) > max(edges.shape[1], 8):
            raise ValueError(f"Partition.edges: edges must have shape (2, E) and a row {by}, not {tuple(edges.shape)}.")
        if any(feature.shape[:1] != edges.shape[1:] for feature in features):
            shapes = ", ".join(str(tuple(feature.shape)) for feature in features)
            raise ValueError(f"Partition.edges: features need a row for each of {edges.shape[1]} edges, not {shapes}.")
        edges = self.renumber(edges)
        if self._cut is None or not edges.numel():
            order = edges[by].argsort(stable=True)
        else:
            mesh = spec(self.order).mesh
            edges = redistributed(edges, vacate(spec(edges).layout, [0]), mesh)  # an edge's two ends stay together
            keys = edges[by]
            layout = _interval(keys, mesh, self._cut.axes)
            firsts = torch.tensor([(bound, 0) for bound in self._cut.bounds[1:-1]], device=mesh.device).view(-1, 2)
            order = _argsort(_piece(keys, layout, mesh), layout, mesh, firsts)
            mesh.note_cuts(spec(order).layout)
        edges = edges.index_select(1, order)
        return (edges, *(feature.index_select(0, order) for feature in features)) if features else edges

    def _rows(self, method: str, tensor: Tensor, dim: int | None, index: Tensor) -> Tensor:
        tensor, dim = adopted(f"Partition.{method}", "its operand", tensor), self._dim if dim is None else dim
        if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != len(index):
            raise ValueError(
                f"Partition.{method}: dim {dim} of shape {tuple(tensor.shape)} does not count the {len(index)} points. "
                "Name the one that does with dim=."
            )
        return tensor.index_select(dim, index)


def partition(points: Tensor, mesh: DeviceMesh | None = None, *, weights: Tensor | None = None) -> Partition:
    """Order `points`, (N, D) or (1, N, D), along a Hilbert curve, and cut that order into one piece a rank.

    The pieces have equal counts, or equal sums of `weights` (N,). They lie on the domain axes of `mesh`, by default
    that of the points. Plain points without a mesh are only ordered. The order is the same for every cut.
    """
    points = cloud("partition", "points", points).detach()
    if points.ndim == 3 and len(points) != 1:
        raise ValueError(f"partition: each sample has an order of its own, but got a batch of {len(points)}.")
    dim, count = points.ndim - 2, points.shape[-2]
    points = points.squeeze(0) if dim else points
    if weights is not None:
        weights = adopted("partition", "weights", weights).detach()
        if weights.shape not in ((count,), (1, count), (count, 1)):
            raise ValueError(f"partition: weights must have shape ({count},), not {tuple(weights.shape)}.")
        weights = weights.reshape(-1).double()
        if count and not bool(weights.isfinite().all() & (weights >= 0).all() & (weights > 0).any()):
            raise ValueError("partition: weights must be finite and not negative, and one at least must be positive.")
    info = mesh_info(mesh) if mesh is not None else spec(points).mesh if isinstance(points, ShardTensorBase) else None
    if not count:
        nothing = torch.zeros(0, dtype=torch.int64, device=points.device)
        return Partition(nothing, nothing, dim)
    if info is None:
        order = curve_keys(points, points.amin(0), points.amax(0)).argsort(stable=True)
        return Partition(order, order.argsort(), dim)
    return Partition(*_orders(points, weights, info), dim)


@private.below_autograd()  # in a model's forward, new tensors would otherwise be deferred
def _orders(points: Tensor, weights: Tensor | None, mesh: MeshInfo) -> tuple[Tensor, Tensor]:
    mesh.require_member("partition")
    if not mesh.domain_axes:
        raise LayoutError(f"partition: {mesh} has no domain axis to cut the points over.")
    before = _interval(points, mesh, mesh.domain_axes)
    points = redistributed(points, before.with_splits(before.splits, tuple(points.shape)), mesh)
    low, high = _piece(torch.stack([points.amin(0), points.amax(0)]), mesh.whole((2, points.shape[1])), mesh)
    keys = curve_keys(_piece(points, spec(points).layout, mesh), low, high)
    even = before.with_splits([even_split(mesh.shape, mesh.domain_axes, 0, len(points))])
    order = redistributed(_argsort(keys, before, mesh), even, mesh)
    if weights is not None:
        order = redistributed(order, _by_weight(_piece(weights[order], even, mesh), even, mesh), mesh)
    after = spec(order).layout
    mesh.note_cuts(after)
    inverse = wrap_piece(torch.empty_like(keys), before, mesh)
    # Through a copy of the order, which takes this one-off exchange pattern with it.
    inverse.index_copy_(0, order.clone(), wrap_piece(_own_indices(after, mesh), after, mesh))
    return order, inverse


def _interval(tensor: Tensor, mesh: MeshInfo, axes: tuple[int, ...]) -> Layout:
    """A cut of dim 0 alone over `axes`: the tensor's own if it has one."""
    ours = isinstance(tensor, ShardTensorBase) and spec(tensor).mesh is mesh
    cuts = to_intervals(spec(tensor).layout, [0]).splits_on(0) if ours else []
    fitting = [cut for cut in cuts if cut.axes == axes]
    return mesh.whole((len(tensor),)).with_splits(fitting or [even_split(mesh.shape, axes, 0, len(tensor))])


@private.below_autograd()
def _piece(tensor: Tensor, layout: Layout, mesh: MeshInfo) -> Tensor:
    return value_of(tensor, mesh).read(layout)


def _own_indices(layout: Layout, mesh: MeshInfo) -> Tensor:
    span = layout.span(layout.splits[0], mesh.me)
    return torch.arange(span.start, span.stop, device=mesh.device)


@private.below_autograd()
def _argsort(keys: Tensor, layout: Layout, mesh: MeshInfo, firsts: Tensor | None = None) -> Any:
    """A stable sample sort of keys that are cut by `layout`. Only keys and indices travel, once.

    `firsts` has the key and the index at which each part but the first begins. By default they are about even.
    """
    (cut,) = layout.splits
    keys, order = keys.sort(stable=True)
    entries = torch.stack([keys, _own_indices(layout, mesh)[order]], 1)
    stops = []
    for key, index in (_even_firsts(entries, cut, mesh) if firsts is None else firsts).tolist():
        start, stop = (int(torch.searchsorted(keys, key, right=right)) for right in (False, True))
        stops.append(start + int((entries[start:stop, 1] < index).sum()))
    entries = torch.cat(all_to_all_v(mesh, cut.axes, entries.tensor_split(stops)))
    sizes = all_gather(mesh, torch.tensor(len(entries), device=mesh.device), cut.axes).tolist()
    order = entries[:, 1][entries[:, 0].argsort(stable=True)]
    return wrap_piece(order, layout.with_splits([Split(cut.axes, 0, bounds_of(sizes))]), mesh)


def _even_firsts(entries: Tensor, cut: Split, mesh: MeshInfo) -> Tensor:
    count, device = SAMPLES * cut.parts, mesh.device
    picks = torch.arange(count, device=device) * len(entries) // count
    samples = all_gather(mesh, entries[picks] if len(entries) else entries.new_zeros(count, 2), cut.axes).view(-1, 2)
    order = samples[:, 0].argsort(stable=True)
    # Each sample stands for an equal share of its rank's keys.
    below = torch.tensor(cut.sizes, device=device).repeat_interleave(count)[order].cumsum(0)
    wanted = torch.arange(1, cut.parts, device=device) * SAMPLES * cut.period
    chosen = torch.searchsorted(below, wanted, right=True)
    return samples[order[chosen]]


def _by_weight(weights: Tensor, layout: Layout, mesh: MeshInfo) -> Layout:
    """Each point goes to the part in which the middle of its weight falls."""
    (cut,) = layout.splits
    totals = all_gather(mesh, weights.sum(), cut.axes)
    middles = totals[: layout.part(cut.axes, mesh.me)].sum() + weights.cumsum(0) - weights / 2
    parts = (middles / totals.sum() * cut.parts).long().clamp_(0, cut.parts - 1)
    sizes = start_all_reduce(mesh, parts.bincount(minlength=cut.parts), cut.axes)().tolist()
    return layout.with_splits([Split(cut.axes, 0, bounds_of(sizes))])
