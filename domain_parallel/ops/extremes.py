"""The largest or smallest values with their indices: each rank offers its best, and the offers are merged.

Of equal values the first wins, and a NaN counts as on one device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ..comm.collectives import are_few
from ..comm.redistribute import indices
from ..comm.reductions import all_reduce_with, gather_each, identity, start_all_reduce
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout
from ..tensor.base import spec, wrap_piece
from ..tensor.spec import Spec
from .common import aten, piece_of, wrapped
from .reduce import Results, in_steps
from .scan import along_whole_dim
from .sorting import is_split_line

Tensor = torch.Tensor
# Takes a tensor, a number and a dim. Gives that many of the best values, and their positions.
Choose = Callable[[Tensor, int, int], tuple[Tensor, Tensor]]


def _offers(x: Tensor, k: int, dim: int, choose: Choose, worst: float) -> tuple[Tensor, Tensor]:
    """This rank's `k` best values, with their global indices. Those that it lacks are `worst`, and lose ties."""
    mesh, layout = spec(x).mesh, spec(x).layout.complete
    piece = piece_of(x, layout, mesh)
    best = piece.new_full(_result(layout, k, dim).local_shape(mesh.me), worst)
    index = torch.full_like(best, layout.shape[dim], dtype=torch.int64)
    if best.numel() and (own := min(k, piece.shape[dim])):
        values, positions = choose(piece, own, dim)
        best.narrow(dim, 0, own).copy_(values)
        index.narrow(dim, 0, own).copy_(indices(layout.runs(dim, mesh.me), piece.device)[positions])
    return best, index


def _result(x: Layout, k: int, dim: int) -> Layout:
    return x.with_splits((split for split in x.splits if split.dim != dim), (*x.shape[:dim], k, *x.shape[dim + 1 :]))


def _best(x: Tensor, k: int, dim: int, choose: Choose, worst: float, reduction: str = "") -> tuple[Tensor, Tensor]:
    """The `k` best values along a split dim, and their global indices. A `reduction` may give the one best value."""
    mesh, layout = spec(x).mesh, spec(x).layout.complete
    axes = tuple(axis for split in layout.splits_on(dim) for axis in split.axes)

    def merged(*offers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        best, index = (torch.cat(parts, dim) for parts in zip(*offers, strict=True))
        index, order = index.sort(dim)
        best, positions = choose(best.gather(dim, order), k, dim)
        return best, index.gather(dim, positions)

    best, index = _offers(x, k, dim, choose, worst)
    if best.numel() and are_few(mesh, axes):
        best, index = merged(*zip(*gather_each(mesh, [best, index], axes), strict=True))
    elif best.numel() and reduction:  # one all-reduce finds the value, and another the first index that has it
        own, best = best, start_all_reduce(mesh, best, axes, reduction)()
        index = start_all_reduce(mesh, index.where((own == best) | own.isnan(), layout.shape[dim]), axes, "min")()
    elif best.numel():
        best, index = all_reduce_with(mesh, [best, index], axes, merged)
    result = _result(layout, k, dim)
    return wrap_piece(best, result, mesh), wrap_piece(index, result, mesh)


@rule(aten.max.dim, aten.min.dim, aten.argmax, aten.argmin)
def extreme(call: Call, x: Spec, dim: int | None = None, keepdim: bool = False) -> OpPlan:
    name = call.op.overloadpacket.__name__
    reduction = name.removeprefix("arg")

    def choose(piece: Tensor, _: int, dim: int) -> tuple[Tensor, Tensor]:
        return getattr(torch, reduction)(piece, dim, keepdim=True)

    def steps(x: Tensor, *_: object) -> Results:
        x, along_dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.ndim)
        best, index = _best(x, 1, along_dim, choose, identity(reduction, x.dtype), reduction)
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
    if is_split_line(x, dim) and 2 * k > x.shape[dim]:  # the ranks' offers would be as large as all of it
        return decomposed(
            call, lambda x, *_: [t.narrow(dim, 0, k) for t in x.sort(stable=True, dim=dim, descending=largest)]
        )
    if not (x.ndim and x.layout.spreads(dim % x.ndim) and 0 < 2 * k <= x.shape[dim]):
        return along_whole_dim(call, x)
    choose = functools.partial(_first_topk, largest=largest)
    worst = identity("max", x.dtype) if largest else math.nan if x.dtype.is_floating_point else identity("min", x.dtype)
    return decomposed(call, lambda x, *_: _best(x, k, dim % x.ndim, choose, worst))
