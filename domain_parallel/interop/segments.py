"""Reductions of rows that an index or a list of offsets groups, with torch_scatter's conventions."""

from __future__ import annotations

import torch

from ..ops.common import positions
from ..tensor.base import ShardTensorBase, spec

Tensor = torch.Tensor


def _filled(shape: list[int], value: float, dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """A tensor that is computed only for the cut that it comes to have, which one of the operands' may suggest."""
    like = next((tensor for tensor in operands if isinstance(tensor, ShardTensorBase)), operands[0])
    return like.new_full(shape, value, dtype=dtype)


def _resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    return [size if at == dim else extent for at, extent in enumerate(tensor.shape)]


def against(index: Tensor, ndim: int) -> Tensor:
    """The index with further dims of size 1 at its end."""
    return index[(..., *[None] * (ndim - index.ndim))] if index.ndim < ndim else index


def segments_of(offsets: Tensor, src: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """For each of `rows` rows, the segment in which the last dim of `offsets` puts it, and whether it lies in any."""
    offsets, count = offsets.long().expand(*src.shape[: offsets.ndim - 1], -1), offsets.shape[-1] - 1
    starts = _filled(_resized(offsets, offsets.ndim - 1, rows), 0, torch.int64, src, offsets)
    if rows:
        starts = starts.scatter_add(-1, offsets.clamp(max=rows - 1), (offsets < rows).long())
    segments = starts.cumsum(-1) - 1
    return segments.clamp(0, max(count - 1, 0)), (segments >= 0) & (segments < count)


def combined(
    reduce: str, src: Tensor, index: Tensor, dim: int, size: int, start: Tensor | None, used: Tensor | None = None
) -> Tensor:
    """The "sum", "mean" or "mul" of each group of rows along `dim`, and of its row of `start`.

    `index` and `used`, which says what rows take part, broadcast against `src`.
    """
    if start is None:
        start = _filled(_resized(src, dim, size), reduce == "mul", src.dtype, src, index)
    if not size:
        return start.clone()
    if reduce == "mul":  # a factor that is zero gets no gradient
        return start.scatter_reduce(dim, index.expand_as(src), torch.where(src == 0, src.detach(), src), "prod")
    sums = start.scatter_add(dim, index.expand_as(src), src if used is None else src.masked_fill(~used, 0))
    if reduce == "sum":
        return sums
    index = index.expand(_resized(index, dim, src.shape[dim]))
    ones = torch.ones_like(index) if used is None else used.long()
    counts = _filled(_resized(index, dim, size), 0, torch.int64, sums).scatter_add(dim, index, ones).clamp(min=1)
    return sums / counts if sums.is_floating_point() else sums // counts


def extremes(
    reduce: str, src: Tensor, index: Tensor, dim: int, size: int, start: Tensor | None, used: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The "min" or "max" of each group, and the first row that has it, which alone gets the gradient.

    NaNs are passed over. Where no row beats `start`, or a group is empty, the row is `src.shape[dim]` and the value
    that of `start`, or zero.
    """
    shape, rows, index = _resized(src, dim, size), src.shape[dim], index.expand_as(src)
    zeros, nobody = _filled(shape, 0, src.dtype, src, index), _filled(shape, rows, torch.int64, src, index)
    if not size or not rows:
        return zeros if start is None else start.clone(), nobody
    limits = (torch.finfo if src.is_floating_point() else torch.iinfo)(src.dtype)
    worst, beats = (limits.max, torch.lt) if reduce == "min" else (limits.min, torch.gt)
    values = src.detach()
    counts = beats(values, worst if start is None else start.gather(dim, index))
    counts = counts if used is None else counts & used
    values = values.masked_fill(~counts, worst)
    best = zeros.scatter_reduce(dim, index, values, f"a{reduce}", include_self=False)
    is_best = counts & (values == best.gather(dim, index))
    if isinstance(is_best, ShardTensorBase) and spec(is_best).layout.splits:
        places = positions(is_best, dim)
    else:
        places = against(torch.arange(rows, device=src.device), src.ndim - dim)
    first = nobody.scatter_reduce(dim, index, torch.where(is_best, places, rows), "amin")
    found = zeros.scatter_add(dim, index, src.masked_fill(places != first.gather(dim, index), 0))
    return found if start is None else torch.where(first < rows, found, start), first
