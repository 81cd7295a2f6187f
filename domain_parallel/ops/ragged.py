"""Ops on ragged data: segments of unequal lengths, and results whose length on a rank depends on its values."""

from __future__ import annotations

from typing import Any

import torch

from ..autograd.torch_function import override
from ..comm.collectives import all_gather
from ..comm.mesh import MeshInfo
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Split, bounds_of
from ..layout.recut import to_intervals
from ..tensor.base import ShardTensorBase, spec, wrap_piece
from ..tensor.spec import Spec
from .common import aten, piece_of, positions

Tensor = torch.Tensor


def with_sizes(layout: Layout, split: Split, sizes: list[int]) -> Layout:
    return layout.with_splits([split._replace(bounds=bounds_of(sizes))], (sum(sizes),))


def as_held(mesh: MeshInfo, layout: Layout, split: Split, length: int) -> Layout:
    """The layout of a vector of which this rank has so many elements."""
    return with_sizes(layout, split, all_gather(mesh, torch.tensor(length, device=mesh.device), split.axes).tolist())


def as_one_interval(x: Spec) -> Layout | None:
    """The layout of a vector with one interval on each rank, if it is spread at all."""
    layout = to_intervals(x.layout.complete, [0]) if x.ndim == 1 else None
    if layout is None or not layout.spreads(0) or x.dtype.is_complex:
        return None
    return layout.with_splits(layout.splits_on(0))


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(call: Call, repeats: Spec, *, output_size: int | None = None) -> OpPlan | None:
    """The copies of an index stay on the rank that holds it."""
    if (layout := as_one_interval(repeats)) is None:
        return None

    def run(repeats: Tensor, **_: Any) -> Tensor:
        call.mesh.require_member("repeat_interleave")
        if bool((repeats < 0).any()):
            raise RuntimeError("repeats can not be negative")
        (split,), own = layout.splits, piece_of(repeats, layout, call.mesh)
        index = torch.repeat_interleave(own) + layout.span(split, call.mesh.me).start
        found = as_held(call.mesh, layout, split, len(index))
        if output_size not in (None, found.numel):
            raise RuntimeError(
                f"repeat_interleave: output_size is {output_size}, but the repeats add up to {found.numel}"
            )
        return wrap_piece(index, found, call.mesh)

    return direct(run)


@override(torch.segment_reduce)
def segment_reduce(data: Tensor, reduce: str, **options: Any) -> Tensor:
    """Sums and means along dim 0, each row finding its segment by a search."""
    lengths, offsets = options.get("lengths"), options.get("offsets")
    table = lengths if offsets is None else offsets
    is_usual = reduce in ("sum", "mean") and options.get("axis", 0) == 0 and options.get("initial") is None
    is_split = isinstance(data, ShardTensorBase) and data.ndim > 0 and spec(data).layout.spreads(0)
    if not (is_usual and is_split and table is not None and table.ndim == 1 and options.get("indices") is None):
        return torch.segment_reduce(data, reduce, **options)
    offsets = torch.nn.functional.pad(table.cumsum(0), (1, 0)) if offsets is None else offsets
    if lengths is not None and not options.get("unsafe") and (int(offsets[-1]) != len(data) or (lengths < 0).any()):
        raise RuntimeError("segment_reduce: the lengths must not be negative, and must add up to the size of the axis")
    # Rows before the first segment and after the last go to two more, which are dropped.
    segments = torch.searchsorted(offsets.long(), positions(data, 0).flatten(), right=True)
    sums = data.new_zeros(len(offsets) + 1, *data.shape[1:]).index_add(0, segments, data)[1:-1]
    if reduce == "sum":
        return sums.clone()
    counts = offsets.diff().view(-1, *[1] * (data.ndim - 1))
    return (sums / counts.clamp(min=1)).masked_fill(counts == 0, torch.nan)
