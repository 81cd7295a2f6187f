"""Between layouts and torch's placements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._torch import private
from ..comm.mesh import MeshInfo, mesh_info
from ..comm.reductions import FOLDS
from ..errors import LayoutError
from ..layout.cut import Axes, Layout, Shape, Split, along, bounds_of, chunk_sizes


class Cut(Placement):
    """A placement that `Shard` cannot describe: a periodic cut, or a tensor that one coordinate holds alone.

    `from_local` and `redistribute` take it back. Like `Shard(dim)`, it says nothing of the other dims.
    """

    def __init__(self, split: Split, extent: int) -> None:
        super().__init__()
        self.split, self.extent = split, extent

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cut) and (self.split, self.extent) == (other.split, other.extent)

    def __hash__(self) -> int:
        return hash((self.split, self.extent))

    def __repr__(self) -> str:
        if self.split.dim is None:
            return f"Cut(held_by={self.split.sizes.index(1)})"
        return f"Cut(dim={self.split.dim}, sizes={tuple(self.split.sizes)}, extent={self.extent})"


def is_shard(layout: Layout, split: Split) -> bool:
    """Whether `Shard(dim)` on the split's axes means the same order of pieces."""
    if split.dim is None or len(layout.splits_on(split.dim)) > 1:
        return False
    return split.period == layout.shape[split.dim] and split.axes == tuple(sorted(split.axes))


def placements_of(layout: Layout) -> tuple[Placement, ...]:
    placements: list[Placement] = [Replicate()] * len(layout.mesh)
    for axis in layout.partial:
        placements[axis] = Partial(layout.reduction)
    for split in layout.splits:
        for axis in split.axes:
            if split.dim is not None and is_shard(layout, split):
                placements[axis] = Shard(split.dim)
            else:
                placements[axis] = Cut(split, 1 if split.dim is None else layout.shape[split.dim])
    return tuple(placements)


class ParsedPlacements:
    """Placements, checked and sorted by kind."""

    def __init__(self, mesh: MeshInfo, placements: Sequence[Placement], ndim: int) -> None:
        if isinstance(placements, Placement) or len(placements) != len(mesh.shape):
            raise LayoutError(
                f"{mesh} needs a list of {len(mesh.shape)} placements, one an axis, but got {placements}."
            )
        self.mesh = mesh
        self.shards: dict[int, Axes] = {}
        self.cuts = self.cuts_in(placements)
        pending: dict[int, str] = {}
        for axis, placement in enumerate(placements):
            if isinstance(placement, Shard) and private.is_plain_shard(placement):
                if not -ndim <= placement.dim < ndim:
                    raise LayoutError(f"{placement!r} names a dim that a tensor of {ndim} dims does not have.")
                self.shards[placement.dim % ndim] = (*self.shards.get(placement.dim % ndim, ()), axis)
            elif type(placement) is Partial and placement.reduce_op in (*FOLDS, "avg"):
                pending[axis] = placement.reduce_op
            elif not isinstance(placement, Cut | Replicate):
                raise LayoutError(f"{placement!r} is not supported. Redistribute to Shard, Replicate or Partial first.")
        for cut in self.cuts:
            axes = tuple(axis for axis, placement in enumerate(placements) if placement == cut)
            fits = axes == tuple(sorted(cut.split.axes)) and cut.split.parts == math.prod(mesh.shape[a] for a in axes)
            if not fits or (cut.split.dim or -1) >= ndim or cut.split.dim in self.shards:
                raise LayoutError(f"{cut!r} in {placements} does not belong to {mesh} and a tensor of {ndim} dims.")
        reductions = {"sum" if reduction == "avg" else reduction for reduction in pending.values()}
        if len(reductions) > 1:
            raise LayoutError(f"{placements} mixes pending reductions. Complete all but one kind first.")
        self.partial, self.reduction = tuple(pending), next(iter(reductions), "sum")
        self.scale = 1 / math.prod(mesh.shape[axis] for axis, reduction in pending.items() if reduction == "avg")

    @staticmethod
    def cuts_in(placements: object) -> set[Cut]:
        return {p for p in placements if isinstance(p, Cut)} if isinstance(placements, Sequence) else set()

    def chunks(self, dim: int, extent: int) -> list[int]:
        sizes = [extent]
        for axis in self.shards[dim]:
            sizes = [part for size in sizes for part in chunk_sizes(size, self.mesh.shape[axis])]
        return sizes

    def layout(self, shape: Shape, sizes: dict[int, Sequence[int]]) -> Layout:
        """Dims that `sizes` leaves out are cut like `torch.chunk`."""
        splits = [cut.split for cut in self.cuts]
        for cut in self.cuts:
            if cut.split.dim is not None and shape[cut.split.dim] != cut.extent:
                raise LayoutError(f"{cut!r} does not fit dim {cut.split.dim} of shape {shape}.")
        for dim, axes in self.shards.items():
            splits.append(Split(axes, dim, bounds_of(sizes[dim] if dim in sizes else self.chunks(dim, shape[dim]))))
        return self.mesh.whole(shape).with_splits(splits).with_partial(self.partial, self.reduction)


def requested(
    mesh: MeshInfo, placements: Sequence[Placement], shape: Shape, sizes: dict[int, Sequence[int]] | None = None
) -> Layout:
    """The layout that a user asks a result to have."""
    request = ParsedPlacements(mesh, placements, len(shape))
    if request.scale != 1:
        raise LayoutError(f"cannot lay a tensor out as {placements}: use Partial('sum').")
    return request.layout(shape, sizes or {})


def chunk_layout(mesh: MeshInfo, placements: Sequence[Placement], shape: Shape) -> tuple[Layout, float]:
    """The layout of a DTensor, and the factor that turns its pending mean into a pending sum."""
    request = ParsedPlacements(mesh, placements, len(shape))
    return request.layout(shape, {}), request.scale


def _unflattened(dtensor: DTensor, mesh: MeshInfo) -> Layout | None:
    """The layout of a DTensor that is sharded along one axis, which is several of `mesh` in a row."""
    (placement, *others), ranks = dtensor.placements, list(mesh_info(dtensor.device_mesh).ranks.values())
    if others or not isinstance(placement, Shard) or not private.is_plain_shard(placement) or mesh.outside:
        return None
    axes = tuple(
        axis for axis in range(len(mesh.shape)) if all(set(g.ranks) <= set(ranks) for g in mesh.groups((axis,)))
    )
    if [mesh.ranks[coordinate] for coordinate in along(mesh.shape, axes, mesh.me)] != ranks:
        return None
    shape, dim = tuple(dtensor.shape), placement.dim
    return mesh.whole(shape).with_splits([Split(axes, dim, bounds_of(chunk_sizes(shape[dim], len(ranks))))])


def lifted(dtensor: DTensor, mesh: MeshInfo) -> Layout | None:
    """The layout on `mesh` of a DTensor on some of its axes, such as a weight that FSDP2 shards."""
    names, all_names = dtensor.device_mesh.mesh_dim_names, mesh.device_mesh.mesh_dim_names or ()
    root = private.root_of(dtensor.device_mesh)
    if names and not set(names) <= {*(root.mesh_dim_names or ())}:
        return _unflattened(dtensor, mesh)
    if not names or not set(names) <= set(all_names) or root != private.root_of(mesh.device_mesh):
        return None
    by_name = dict(zip(names, dtensor.placements, strict=True))
    return chunk_layout(mesh, [by_name.get(name, Replicate()) for name in all_names], tuple(dtensor.shape))[0].complete


def is_simple(dtensor: DTensor) -> bool:
    return all(private.is_plain_shard(placement) or placement.is_replicate() for placement in dtensor.placements)
