"""Ops that pick or place elements by an index along one dim. That dim is whole, unless a rule says otherwise."""

from __future__ import annotations

from typing import Any

import torch

from .. import compat
from ..core.call import Call, Runner, rule
from ..core.carrier import spec, wrap_piece
from ..core.factored import factored
from ..core.runners import composed
from ..core.spec import Spec
from ..layout.factors import Labels
from ..layout.recut import to_intervals
from .common import aten, labels, piece_of, positions, require, wrapped

Tensor = torch.Tensor


def _matching(specs: list[Spec], dim: int) -> Labels:
    """Dims may be split where all operands have the same extent."""
    ndim = specs[0].ndim
    differing = [d for d in range(ndim) if len({s.shape[d] if s.ndim == ndim else None for s in specs}) > 1]
    return labels(ndim, [*wrapped(dim, ndim), *differing])


def _checked(call: Call, index: Tensor, size: int) -> None:
    require(
        (index >= 0) & (index < size), call.grid, IndexError(f"{call.op}: an index is out of bounds for size {size}")
    )


def _with_bounds(call: Call, runner: Runner, at: int, size: int) -> Runner:
    """A kernel would raise only on the rank that holds a bad index, and leave the others waiting."""

    def run(args: Any, kwargs: Any, values: Any) -> Any:
        _checked(call, args[at], size)
        return runner(args, kwargs, values)

    return run


@rule(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two)
@rule(aten.scatter_.src, aten.scatter_.value, aten.scatter_add_.default)
def by_index(call: Call, x: Spec, dim: int, index: Spec, *args: Any, **kwargs: Any) -> Runner | None:
    if not x.ndim or any(operand.ndim != x.ndim or 0 in operand.shape for operand in call.specs):
        return None
    dim, names, writes = dim % x.ndim, _matching(call.specs, dim), compat.written_arguments(call.op)
    few = 2 * index.shape[dim] <= x.shape[dim] and names.count(None) == 1
    if call.op in (aten.scatter.src, aten.scatter_add.default) and few and x.layout.spreads(dim):
        return _with_bounds(call, composed(call, lambda *args: _scattered(call, dim, *args)), 2, x.shape[dim])
    if writes and any(name is None and x.layout.spreads(d) for d, name in enumerate(names)):
        functional = getattr(aten, call.op.overloadpacket.__name__[:-1])
        return lambda args, kwargs, values: args[0].copy_(functional(*args, **kwargs))
    return _with_bounds(call, factored(call, [names] * len(call.specs), [names]), 2, x.shape[dim])


def _scattered(call: Call, dim: int, x: Tensor, _: int, index: Tensor, source: Tensor) -> Tensor:
    """A few values go into a split dim, as in the backward of `max` or `topk`: each rank keeps those that are its."""
    grid, layout = call.grid, to_intervals(spec(x).layout.complete, [dim])
    piece, others = piece_of(x, layout, grid), [split for split in layout.splits if split.dim != dim]
    index, source = (piece_of(t, layout.with_splits(others, tuple(t.shape)), grid) for t in (index, source))
    if piece.numel():
        (held,) = layout.runs(dim, grid.me)
        index = (index - held.start).masked_fill_((index < held.start) | (index >= held.stop), len(held))
        with_spare_row = torch.cat([piece, piece.narrow(dim, 0, 1)], dim)
        piece = call.op(with_spare_row, dim, index, source).narrow(dim, 0, len(held))
    return wrap_piece(piece, layout, grid)


@rule(aten.index_select.default)
def index_select(call: Call, x: Spec, dim: int, index: Spec) -> Runner | None:
    if not x.ndim or index.ndim != 1 or 0 in call.result.shape:
        return None
    runner = factored(call, [labels(x.ndim, [dim % x.ndim]), (dim % x.ndim,)], [labels(x.ndim)])
    return _with_bounds(call, runner, 2, x.shape[dim])


@rule(aten.index_add.default, aten.index_copy.default, aten.index_fill.int_Scalar)
def index_write(call: Call, x: Spec, dim: int, index: Spec, *args: Any, **kwargs: Any) -> Runner | None:
    if not x.ndim or index.layout.splits or any(operand.ndim != x.ndim for operand in call.specs[2:]):
        return None
    names = labels(x.ndim, [dim % x.ndim])
    return factored(call, [names, (None,) * index.ndim, names][: len(call.specs)], [names])


@rule(aten.embedding)
def embedding(call: Call, table: Spec, index: Spec, *options: Any) -> Runner:
    runner = factored(call, [(None, index.ndim), labels(index.ndim)], [labels(index.ndim + 1)])
    return _with_bounds(call, runner, 1, table.shape[0])


@rule(aten.embedding_dense_backward)
def embedding_backward(call: Call, grad: Spec, index: Spec, rows: int, padding: int, by_count: bool) -> Runner | None:
    return None if by_count else factored(call, [labels(grad.ndim), labels(index.ndim)], [(None, index.ndim)])


@rule(aten.tril, aten.triu)
def triangle(call: Call, x: Spec, diagonal: int = 0) -> Runner:
    def steps(x: Tensor, *_: Any) -> Tensor:
        columns, edge = positions(x, x.ndim - 1), positions(x, x.ndim - 2) + diagonal
        return x.masked_fill(columns > edge if call.op.overloadpacket is aten.tril else columns < edge, 0)

    names = labels(x.ndim, [x.ndim - 2, x.ndim - 1])
    return factored(call, [names], [names], otherwise=steps)
