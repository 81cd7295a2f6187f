"""Reductions over consecutive segments of unequal lengths. Each row finds its segment by a search."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from ..autograd.torch_function import override
from ..tensor.base import ShardTensorBase, mesh_of_op, spec
from .common import positions, require, sharded

Tensor = torch.Tensor

# For each reduction: its name in `scatter_reduce`, and what it gives for an empty segment.
REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    **dict.fromkeys(("max", "amax"), ("amax", -math.inf)),
    **dict.fromkeys(("min", "amin"), ("amin", math.inf)),
}


def _segments(data: Tensor, offsets: Tensor) -> Tensor:
    """For each element, the number of its segment along the last dim of `offsets`. The first has the number 1."""
    axis = offsets.ndim - 1
    places = positions(data, axis).flatten().expand(data.shape[: axis + 1]).contiguous()
    found = torch.searchsorted(offsets.long(), places, right=True)
    return found.view(*found.shape, *[1] * (data.ndim - axis - 1)).expand(data.shape)


def _reduced(data: Tensor, segments: Tensor, offsets: Tensor, reduce: str, empty: float) -> Tensor:
    """Rows before the first segment and after the last go to two more, which are dropped."""
    axis, count = offsets.ndim - 1, offsets.shape[-1] - 1
    table = data.new_full((*data.shape[:axis], count + 2, *data.shape[axis + 1 :]), empty)
    return table.scatter_reduce(axis, segments, data, reduce).narrow(axis, 1, count)


@override(torch.segment_reduce)
def segment_reduce(*args: Any, **options: Any) -> Tensor:
    given = {**dict(zip(("data", "reduce"), args)), **options}
    data, reduce, lengths, offsets = given["data"], given["reduce"], given.get("lengths"), given.get("offsets")
    table, initial = lengths if offsets is None else offsets, given.get("initial")
    is_split = isinstance(data, ShardTensorBase) and data.is_floating_point() and spec(data).layout.splits
    if not (is_split and reduce in REDUCTIONS and table is not None and given.get("indices") is None):
        return torch.segment_reduce(*args, **options)
    if (axis := table.ndim - 1) != given.get("axis", 0) % data.ndim or table.shape[:axis] != data.shape[:axis]:
        raise RuntimeError(
            f"segment_reduce: the last dim of the lengths or offsets ({tuple(table.shape)}) must be the axis, and "
            f"their others those of the data ({tuple(data.shape)})"
        )
    if offsets is None:
        offsets = F.pad(table.cumsum(-1), (1, 0))
        if not given.get("unsafe"):
            error = RuntimeError("segment_reduce: the lengths must not be negative, and must add up to the axis's size")
            require((table >= 0) & (offsets[..., -1:] == data.shape[axis]), spec(data).mesh, error)
    name, empty = REDUCTIONS[reduce]
    if initial is not None and math.isinf(empty):  # in the table, it would take a share of the gradient in a tie
        result = _reduced(data, _segments(data, offsets), offsets, name, empty)
        return result.masked_fill(result < initial if name == "amax" else result > initial, initial)
    result = _reduced(data, _segments(data, offsets), offsets, name, empty if initial is None else initial)
    if reduce != "mean":
        return result.clone()
    counts = offsets.diff().view(*result.shape[: axis + 1], *[1] * (data.ndim - axis - 1))
    result = result / counts.clamp(min=1)
    return result.masked_fill(counts == 0, math.nan) if initial is None else result


def _first_highest(rows: Tensor, segments: Tensor, offsets: Tensor) -> Tensor:
    """The rows, with zeros but for the first of the highest values of each segment, which alone gets a gradient."""
    values, places = rows.detach(), positions(rows, 0).expand(rows.shape)

    def spread(reduced: Tensor) -> Tensor:
        return F.pad(reduced, (0, 0, 1, 1)).index_select(0, segments[:, 0])

    is_highest = (values == spread(_reduced(values, segments, offsets, "amax", -math.inf))) | values.isnan()
    first = _reduced(places.where(is_highest, len(rows)), segments, offsets, "amin", len(rows))
    return rows.where((places == spread(first)) & (values != -math.inf), 0)


@override(F.embedding_bag)
def embedding_bag(index: Tensor, table: Tensor, **options: Any) -> Tensor:
    """A look-up and a reduction. Torch's own function names all the options when it offers a call to a subclass."""
    offsets, weights, mode = options["offsets"], options["per_sample_weights"], options["mode"]
    is_special = options["max_norm"] is not None or options["sparse"] or options["scale_grad_by_freq"]
    fits = index.ndim == 2 if offsets is None else index.ndim == offsets.ndim == 1
    fits = fits and table.ndim == 2 and (weights is None or (mode == "sum" and weights.shape == index.shape))
    if is_special or not fits or mode not in ("sum", "mean", "max") or not index.numel():
        return F.embedding_bag(index, table, **options)
    mesh = mesh_of_op([tensor for tensor in (index, table, offsets, weights) if tensor is not None])
    if offsets is None:
        offsets = torch.arange(0, index.numel() + 1, index.shape[1], device=index.device)
    else:
        require(offsets[:1] == 0, mesh, RuntimeError("embedding_bag: offsets[0] has to be 0"))
        offsets = offsets if options["include_last_offset"] else F.pad(offsets, (0, 1), value=len(index))
    index, padding = sharded(index, mesh).flatten(), options["padding_idx"]
    rows = F.embedding(index, table, padding)
    counts = (index != (-1 if padding is None else padding % len(table))).unsqueeze(1)
    rows = (rows if weights is None else rows * weights.reshape(-1, 1)).where(counts, -math.inf if mode == "max" else 0)
    segments = _segments(rows, offsets)
    sums = _reduced(_first_highest(rows, segments, offsets) if mode == "max" else rows, segments, offsets, "sum", 0)
    if mode != "mean":
        return sums.clone()
    return sums / _reduced(counts.long().expand(rows.shape)[:, :1], segments[:, :1], offsets, "sum", 0).clamp(min=1)
