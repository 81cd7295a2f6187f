"""What rules share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from ..comm.grid import Grid
from ..comm.move import indices
from ..core.carrier import spec, value_of, wrap_piece
from ..layout.cut import Layout, Shape
from ..layout.factors import Labels

aten: Any = torch.ops.aten


def wrapped(dims: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    """Dims as non-negative numbers. None, or an empty list, means all."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(ndim))
    return tuple(dim % ndim for dim in dims) if ndim else ()


def labels(ndim: int, whole: Collection[int] = ()) -> Labels:
    return tuple(None if dim in whole else dim for dim in range(ndim))


def broadcast(shape: Shape, to: Shape, names: Sequence[int | None] | None = None) -> Labels:
    """The labels of an operand that broadcasts against a result whose dims are `names`."""
    names, skipped = range(len(to)) if names is None else names, len(to) - len(shape)
    return tuple(names[skipped + d] if skipped + d >= 0 and n == to[skipped + d] else None for d, n in enumerate(shape))


def accumulating(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def piece_of(tensor: torch.Tensor, layout: Layout, grid: Grid) -> torch.Tensor:
    return value_of(tensor, grid).read(layout)


def relaid(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The same values under `layout`, perhaps in the same memory."""
    present = spec(tensor)
    if present.layout == layout and not present.deferred:
        return tensor
    return wrap_piece(piece_of(tensor, layout, present.grid), layout, present.grid)


def positions(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The index along `dim`, cut like `tensor` and shaped to broadcast against it."""
    of = spec(tensor)
    shape = tuple(size if d == dim else 1 for d, size in enumerate(of.shape))
    layout = of.grid.whole(shape).with_splits(of.layout.splits_on(dim))
    piece = indices(layout.runs(dim, of.grid.me), of.form.device)
    return wrap_piece(piece.view([len(piece) if d == dim else 1 for d in range(of.ndim)]), layout, of.grid)
