"""The largest or smallest values with their indices: each rank offers its best, and one message carries both.

Of equal values the first wins, and a NaN counts as on one device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..comm.collectives import all_gather_each
from ..comm.redistribute import indices
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import along
from ..tensor.base import spec, wrap_piece
from ..tensor.spec import Spec
from .common import aten, piece_of, wrapped
from .reduce import Results, in_steps
from .scan import along_whole_dim

Tensor = torch.Tensor
# Takes a tensor, a number and a dim. Gives that many of the best values, and their positions.
Choose = Callable[[Tensor, int, int], tuple[Tensor, Tensor]]


def _best(x: Tensor, k: int, dim: int, choose: Choose) -> tuple[Tensor, Tensor]:
    """The `k` best values along a split dim, and their global indices."""
    mesh, layout = spec(x).mesh, spec(x).layout.complete
    crossed, piece = layout.splits_on(dim), piece_of(x, layout, mesh)
    shape = (*layout.shape[:dim], k, *layout.shape[dim + 1 :])
    result = layout.with_splits((split for split in layout.splits if split not in crossed), shape)
    best = piece.new_zeros(result.local_shape(mesh.me))
    index = torch.zeros_like(best, dtype=torch.int64)
    if result.holds(mesh.me):
        if own := min(k, piece.shape[dim]):
            values, positions = choose(piece, own, dim)
            best.narrow(dim, 0, own).copy_(values)
            index.narrow(dim, 0, own).copy_(indices(layout.runs(dim, mesh.me), piece.device)[positions])
        axes = tuple(axis for split in crossed for axis in split.axes)
        counts = [min(k, layout.count_below(dim, layout.shape[dim], c)) for c in along(mesh.shape, axes, mesh.me)]
        offers = all_gather_each(mesh, [offer.narrow(dim, 0, max(counts)) for offer in (best, index)], axes)
        best, index = (torch.cat([row.narrow(dim, 0, n) for row, n in zip(rows, counts)], dim) for rows in offers)
        index, order = index.sort(dim)
        best, positions = choose(best.gather(dim, order), k, dim)
        index = index.gather(dim, positions)
    return wrap_piece(best, result, mesh), wrap_piece(index, result, mesh)


@rule(aten.max.dim, aten.min.dim, aten.argmax, aten.argmin)
def extreme(call: Call, x: Spec, dim: int | None = None, keepdim: bool = False) -> OpPlan:
    name = call.op.overloadpacket.__name__
    choose = torch.max if "max" in name else torch.min

    def steps(x: Tensor, *_: object) -> Results:
        x, along_dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
        best, index = _best(x, 1, along_dim, lambda piece, _, dim: choose(piece, dim, keepdim=True))
        return index if name.startswith("arg") else (best, index)

    return in_steps(call, wrapped(dim, x.ndim), steps)


def _first_topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """`topk` in which the first of equal values wins. Torch takes any, which would depend on the cut."""
    best, index = x.topk(k, dim, largest)
    last, size = best.narrow(dim, k - 1, 1), x.shape[dim]
    tied, ties = ((values == last) | (values.isnan() & last.isnan()) for values in (best, x))
    rows = torch.arange(size, device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    first = torch.where(ties, rows, size).topk(k, dim, largest=False).values
    index = torch.where(tied, first.gather(dim, (tied.cumsum(dim) - 1).clamp_(min=0)), index).sort(dim).values
    best, order = x.gather(dim, index).sort(dim=dim, descending=largest, stable=True)
    return best, index.gather(dim, order)


@rule(aten.topk)
def topk(call: Call, x: Spec, k: int, dim: int = -1, largest: bool = True, *ordered: bool) -> OpPlan:
    if not (x.ndim and x.layout.spreads(dim % x.ndim) and 0 < 2 * k <= x.shape[dim]):
        return along_whole_dim(call, x)
    return decomposed(call, lambda x, *_: _best(x, k, dim % x.ndim, functools.partial(_first_topk, largest=largest)))
