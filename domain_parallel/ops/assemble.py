"""Ops that put rows in other places: cat, stack, repeat, roll, flip and pixel shuffles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..comm.mesh import MeshInfo
from ..comm.redistribute import RedistributePlan
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, rule
from ..layout.cut import Box, Coordinate, Layout, Runs, Shape, bounds_of
from ..layout.recut import even_split, grown, to_intervals
from ..layout.transfer import joined
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec, TensorMeta
from ..tensor.storage import ShardStorage
from .common import aten, labels, piece_of, wrapped


def enclosing(x: Spec, shape: Shape, starts: dict[int, int]) -> Layout:
    """The cut of a tensor that contains `x` at `starts`. It snaps to a hinted one, so that cuts do not drift."""
    hints, layout = x.hints, to_intervals(x.layout.complete, starts)
    splits = (
        hints.snap(grown(hints.snap(s), shape[s.dim], starts[s.dim])) if s.dim is not None and s.dim in starts else s
        for s in layout.splits
    )
    return layout.with_splits(splits, shape)


def blank(form: TensorMeta, layout: Layout, mesh: MeshInfo) -> torch.Tensor:
    return wrap_piece(
        torch.empty(layout.local_shape(mesh.me), dtype=form.dtype, device=form.device), layout, mesh, form
    )


def _joined(out: torch.Tensor, parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    for part, start in zip(parts, bounds_of(part.shape[dim] for part in parts), strict=False):
        out.narrow(dim, start, part.shape[dim]).copy_(part)
    return out


@rule(aten.cat.default)
def cat(call: Call, parts: Sequence[Spec], dim: int = 0) -> OpPlan | None:
    form = call.result
    if 0 in form.shape:
        return None
    dim %= len(form.shape)
    filled = [part for part in parts if part.layout.numel]
    if len(filled) < len(parts):
        return decomposed(call, lambda parts, *_: torch.cat([part for part in parts if part.numel()], dim))
    cut = [(part, at) for part, at in zip(parts, bounds_of(p.shape[dim] for p in parts)) if part.layout.splits_on(dim)]
    if not cut:
        names = labels(len(form.shape), [dim])
        return einsum_rule(call, [names] * len(parts), [names], linear=[range(len(parts))])
    leader, start = max(cut, key=lambda pair: pair[0].shape[dim])
    layout = enclosing(leader, form.shape, {dim: start})

    def run(parts: Sequence[torch.Tensor], *_: int) -> torch.Tensor:
        return _joined(blank(form, saved_specs.forward_layout(form.shape, call.mesh) or layout, call.mesh), parts, dim)

    return decomposed(call, run)


@rule(aten.stack)
def stack(call: Call, parts: Sequence[Spec], dim: int = 0) -> OpPlan:
    """Pointwise, unless the parts are the rows of a split dim: those must not all come to one rank."""
    form, mesh, layout = call.result, call.mesh, None
    dim %= len(form.shape)
    held = [(part, split) for part in parts for split in part.layout.splits if split.dim is None]
    if held and len(parts) > 2:
        part, split = held[0]
        cuts = [s.on(s.dim + (s.dim >= dim)) for s in part.layout.splits if s.dim is not None]
        rows = call.hints.snap(even_split(mesh.shape, split.axes, dim, len(parts)))
        layout = mesh.whole(form.shape).with_splits([*cuts, rows])
    names = labels(len(form.shape), [dim])
    inputs = [tuple(name for name in names if name is not None)] * len(parts)
    pointwise = einsum_rule(call, inputs, [names], linear=[range(len(parts))])

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        forward = saved_specs.forward_layout(form.shape, mesh)
        cut = forward if forward and forward.spreads(dim) else layout
        if cut is None:
            return pointwise(args, kwargs, values)
        return _joined(blank(form, cut, mesh), [part.unsqueeze(dim) for part in args[0]], dim)

    return run


@rule(aten.repeat)
def repeat(call: Call, x: Spec, counts: Sequence[int]) -> OpPlan:
    """Each repeat is cut like the original, which is a periodic cut."""
    shape = (1,) * (len(counts) - x.ndim) + x.shape

    def steps(x: torch.Tensor, _: Any) -> torch.Tensor:
        tiles = x.view([n for size in shape for n in (1, size)])
        tiles = tiles.expand([n for pair in zip(counts, shape, strict=True) for n in pair])
        return tiles.clone(memory_format=torch.contiguous_format).view(call.result.shape)

    return decomposed(call, steps)


@rule(aten.roll)
def roll(call: Call, x: Spec, shifts: Sequence[int], dims: Sequence[int] = ()) -> OpPlan:
    """The cut stays, and one exchange brings the rows that change owner, whatever the number of dims."""
    shape, rolled = call.result.shape, wrapped(dims, x.ndim)
    names = labels(x.ndim, rolled)
    if not (dims and x.ndim):
        return einsum_rule(call, [names], [names], otherwise=lambda x, *_: x.reshape(-1).roll(shifts, 0).reshape(shape))
    by_dim = {dim: sum(n for n, d in zip(shifts, rolled, strict=True) if d == dim) for dim in rolled}
    crossing = {dim: shift for dim, shift in by_dim.items() if x.layout.spreads(dim) and shift % x.shape[dim]}
    layout, local = to_intervals(x.layout.complete, crossing), [dim for dim in by_dim if not x.layout.spreads(dim)]

    def shifted(coordinate: Coordinate) -> Box | None:
        box = layout.box(coordinate)
        return box and tuple(
            _wrapping(runs[0].start - crossing[dim], len(runs[0]), x.shape[dim]) if dim in crossing else runs
            for dim, runs in enumerate(box)
        )

    def steps(x: torch.Tensor, *_: Any) -> torch.Tensor:
        piece = piece_of(x, layout, call.mesh)
        moved = plan.start(piece).assemble(layout.local_shape(call.mesh.me))
        if local and moved.numel():
            moved = moved.roll([by_dim[dim] for dim in local], local)
        is_shared = moved.untyped_storage() is piece.untyped_storage()
        return wrap_piece(moved.clone() if is_shared else moved, layout, call.mesh)

    plan = RedistributePlan(call.mesh, layout, shifted)
    return einsum_rule(call, [names], [names], otherwise=steps)


def _wrapping(start: int, length: int, extent: int) -> Runs:
    """So many rows from `start` on, round the edge."""
    start %= extent
    return joined([range(start, min(start + length, extent)), range(start + length - extent)])


@rule(aten.flip)
def flip(call: Call, x: Spec, dims: Sequence[int]) -> OpPlan:
    flipped = wrapped(dims, x.ndim) if dims else ()
    layout = to_intervals(x.layout.complete, flipped)

    def mirrored(coordinate: Coordinate) -> Box | None:
        box = layout.box(coordinate)
        return box and tuple(
            (range(size - runs[0].stop, size - runs[0].start),) if dim in flipped else runs
            for dim, (runs, size) in enumerate(zip(box, x.shape, strict=True))
        )

    def steps(x: torch.Tensor, _: Any) -> torch.Tensor:
        piece = plan.start(piece_of(x, layout, call.mesh)).assemble(layout.local_shape(call.mesh.me))
        return wrap_piece(piece.flip(flipped), layout, call.mesh)

    plan, names = RedistributePlan(call.mesh, layout, mirrored), labels(x.ndim, flipped)
    return einsum_rule(call, [names], [names], otherwise=steps)


@rule(aten.pixel_shuffle)
def pixel_shuffle(call: Call, x: Spec, factor: int) -> OpPlan:
    def steps(x: torch.Tensor, _: int) -> torch.Tensor:
        return (
            x.unflatten(-3, (call.result.shape[-3], factor, factor))
            .movedim((-4, -3), (-3, -1))
            .clone(memory_format=torch.contiguous_format)
            .view(call.result.shape)
        )

    return decomposed(call, steps)


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(call: Call, x: Spec, factor: int) -> OpPlan:
    def steps(x: torch.Tensor, _: int) -> torch.Tensor:
        blocks = x.reshape(*x.shape[:-2], x.shape[-2] // factor, factor, x.shape[-1] // factor, factor)
        return blocks.movedim((-3, -1), (-4, -3)).clone(memory_format=torch.contiguous_format).view(call.result.shape)

    return decomposed(call, steps)
