"""Results whose length on a rank depends on its values."""

from __future__ import annotations

from typing import Any

import torch

from ..comm.collectives import all_gather
from ..comm.mesh import MeshInfo
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Split, bounds_of
from ..layout.recut import to_intervals
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import aten, piece_of, require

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
        require(repeats >= 0, call.mesh, RuntimeError("repeats can not be negative"))
        (split,), own = layout.splits, piece_of(repeats, layout, call.mesh)
        index = torch.repeat_interleave(own) + layout.span(split, call.mesh.me).start
        found = as_held(call.mesh, layout, split, len(index))
        if output_size not in (None, found.numel):
            raise RuntimeError(
                f"repeat_interleave: output_size is {output_size}, but the repeats add up to {found.numel}"
            )
        return wrap_piece(index, found, call.mesh)

    return direct(run)
