"""Indexing by tensors: a boolean mask, or integers. Where those address a split dim, `Rows` moves the rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..comm.collectives import all_gather
from ..comm.mesh import MeshInfo
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, rule
from ..layout.cut import Layout, Split, bounds_of
from ..layout.indexing import Access
from ..layout.propagation import Labels, project
from ..layout.recut import to_intervals
from ..tensor.base import spec, wrap_piece
from ..tensor.spec import Spec
from ..tensor.storage import ShardStorage
from .common import aten, broadcast, is_split, labels, piece_of, require, sharded
from .gather_scatter import Rows
from .select import untouched, writing

Tensor = torch.Tensor


def _mask_at(x: Spec, indices: Sequence[Spec | None]) -> int | None:
    """The first dim of the one boolean mask, if that is all the indices are."""
    given = [(at, index) for at, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool or not x.layout.numel:
        return None
    at, mask = given[0]
    return at if mask.ndim and mask.shape == x.shape[at : at + mask.ndim] else None


class _Masked:
    """The masked dims merged into one. The selected elements stay where they are, so their cut depends on the data."""

    def __init__(self, mesh: MeshInfo, x: Tensor, mask: Tensor, dim: int) -> None:
        flat = sharded(x, mesh).flatten(dim, dim + mask.ndim - 1)
        mesh.require_member("indexing by a mask")
        mask = sharded(mask, mesh).reshape(-1)
        layout = spec(flat).layout.complete.refined_by(s.on(dim) for s in spec(mask).layout.splits if s.dim == 0)
        self.layout = to_intervals(layout, [dim])
        cuts = self.layout.splits_on(dim)
        self.piece = piece_of(flat, self.layout, mesh)
        mine = piece_of(mask, project(self.layout.with_splits(cuts), (dim,), tuple(mask.shape)), mesh)
        counts = all_gather(mesh, mine.count_nonzero(), cuts[0].axes if cuts else ()).tolist()
        self.selected: Layout = self.layout.with_splits(
            (Split(s.axes, dim, bounds_of(counts)) if s in cuts else s for s in self.layout.splits),
            (*flat.shape[:dim], sum(counts), *flat.shape[dim + 1 :]),
        )
        self.index = [*[None] * dim, mine] if self.piece.numel() and mine.any() else None


def flat_nonzero(mask: Tensor) -> Tensor:
    """The places of the true elements in the flattened mask, each on the rank that holds it."""
    mesh = spec(mask).mesh
    part = _Masked(mesh, mask, mask, 0)
    start = next(iter(part.layout.runs(0, mesh.me)), range(0)).start
    return wrap_piece(part.piece.nonzero()[:, 0] + start, part.selected, mesh)


class _Selection(NamedTuple):
    """What integer indices select, with the labels of the indexed tensor, of each index and of the selection."""

    source: Labels
    indices: list[Labels]
    result: Labels
    access: Access


def _selection(x: Spec, indices: Sequence[Spec | None]) -> _Selection | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or len(indices) > x.ndim or any(i.dtype not in (torch.int32, torch.int64) for i in given.values()):
        return None
    try:
        shape = tuple(torch.broadcast_shapes(*(index.shape for index in given.values())))
    except RuntimeError:
        return None
    new, kept = range(x.ndim, x.ndim + len(shape)), [dim for dim in range(x.ndim) if dim not in given]
    at = min(given) if max(given) - min(given) + 1 == len(given) else 0  # where torch puts the new dims
    result = (*kept[:at], *new, *kept[at:])
    sizes = tuple((*x.shape, *shape)[name] for name in result)
    access = Access(tuple(given), tuple(range(at, at + len(shape))), sizes)
    return _Selection(labels(x.ndim, given), [broadcast(i.shape, shape, new) for i in given.values()], result, access)


def _travels(x: Spec, indices: Sequence[Spec | None]) -> bool:
    return any(index is not None and (index.layout.splits or x.layout.splits_on(d)) for d, index in enumerate(indices))


def _rows(call: Call, access: Access, indices: Sequence[Tensor | None]) -> Rows:
    return Rows(call, access, [index for index in indices if index is not None], wraps=True)


def _in_bounds(call: Call, plan: OpPlan) -> OpPlan:
    """The plan, after a check of the indices that raises on every rank."""

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Tensor:
        for size, index in zip(args[0].shape, args[1], strict=False):
            if index is not None:
                error = IndexError(f"an index is out of bounds for a dim of size {size}")
                require((index >= -size) & (index < size), call.mesh, error)
        return plan(args, kwargs, values)

    return run


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: Spec, indices: Sequence[Spec | None]) -> OpPlan | None:
    if (dim := _mask_at(x, indices)) is not None and is_split(call):

        def masked(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
            part = _Masked(call.mesh, x, indices[dim], dim)
            shape = part.selected.local_shape(call.mesh.me)
            piece = aten.index(part.piece, part.index) if part.index else part.piece.new_empty(shape)
            return wrap_piece(piece, part.selected, call.mesh)

        return direct(masked)
    if (names := _selection(x, indices)) is None:
        return None
    if 0 in names.access.shape or 0 in x.shape:
        return untouched(call) if is_split(call) else None
    if _travels(x, indices):
        return decomposed(call, lambda x, indices: _rows(call, names.access, indices).read(x))
    return _in_bounds(call, einsum_rule(call, [names.source, *names.indices], [names.result]))


@rule(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default, aten._unsafe_index_put.default)
def index_put(
    call: Call, x: Spec, indices: Sequence[Spec | None], values: Spec, accumulate: bool = False, *unsafe: bool
) -> OpPlan | None:
    in_place, names = bool(private.written_arguments(call.op)), _selection(x, indices)
    if names is not None and is_split(call):
        access = names.access
        skipped = max(values.ndim - len(access.shape), 0)  # torch drops leading dims of size 1
        shape = (*[1] * skipped, *access.shape)
        if values.dtype != x.dtype or any(n not in (1, m) for n, m in zip(values.shape[::-1], shape[::-1])):
            raise RuntimeError(
                f"{call.op}: {values.dtype} of shape {values.shape} cannot be written to a selection of {x.dtype} "
                f"of shape {access.shape}"
            )
        if 0 in access.shape:
            return untouched(call)
        if 0 in x.shape:
            raise IndexError(f"{call.op}: cannot index a dimension of size 0")

        def write(given: dict[str, Any], in_place: bool) -> Tensor:
            source = given["values"].reshape(values.shape[skipped:]) if skipped else given["values"]
            rows = _rows(call, access, given["indices"])
            return rows.write(given["self"], source, in_place, "sum" if accumulate else None)

        cut = [d + len(access.shape) - values.ndim for d in range(values.ndim) if values.layout.splits_on(d)]
        if _travels(x, indices) or skipped or set(cut) & set(access.entries):
            return writing(call, write)
    if in_place:
        return direct(lambda x, *args: x.copy_(aten.index_put(x, *args[:3]))) if is_split(call) else None
    if (dim := _mask_at(x, indices)) is not None and is_split(call) and values.dtype == x.dtype:

        def masked(x: Tensor, indices: Sequence[Tensor], values: Tensor, *_: bool) -> Tensor:
            mask = indices[dim]
            if values.numel() == 1:
                mask, value = mask.reshape(*mask.shape, *[1] * (x.ndim - dim - mask.ndim)), values.reshape(())
                return torch.where(mask, x + value if accumulate else value, x)
            part = _Masked(call.mesh, x, mask, dim)
            mine = piece_of(values.expand(part.selected.shape), part.selected, call.mesh)
            piece = aten.index_put(part.piece, part.index, mine, accumulate) if part.index else part.piece.clone()
            return wrap_piece(piece, part.layout, call.mesh).reshape(x.shape)

        return decomposed(call, masked)
    if names is None or 0 in names.access.shape or values.ndim > len(names.access.shape):
        return None
    kept = tuple(name if name is not None and name < x.ndim else None for name in names.result)
    whole = [(None,) * len(index) for index in names.indices]
    inputs = [names.source, *whole, broadcast(values.shape, names.access.shape, kept)]
    return _in_bounds(call, einsum_rule(call, inputs, [names.source]))
