"""Ops that pick elements by their index along a dim."""

from __future__ import annotations

from typing import Any

import torch

from ..core.call import Call, Runner, rule
from ..core.factored import factored
from ..core.spec import Spec
from .common import aten, labels, positions, wrapped


@rule(aten.scatter.src)
def scatter(call: Call, x: Spec, dim: int, index: Spec, source: Spec) -> Runner | None:
    """The backward of `max` and `min` along a dim: one index for each row."""
    dims = wrapped(dim, x.ndim)
    if index.shape != source.shape or index.shape != tuple(1 if d in dims else n for d, n in enumerate(x.shape)):
        return None

    def steps(x: torch.Tensor, _: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        if not call.grid.outside and bool(((index < 0) | (index >= x.shape[dim])).any()):
            raise RuntimeError(f"scatter: an index is out of bounds for dim {dim} with size {x.shape[dim]}")
        return torch.where(positions(x, dims[0]) == index, source, x)

    names = labels(x.ndim, dims)
    return factored(call, [names] * 3, [names], otherwise=steps)


@rule(aten.tril, aten.triu)
def triangle(call: Call, x: Spec, diagonal: int = 0) -> Runner:
    def steps(x: torch.Tensor, *_: Any) -> torch.Tensor:
        columns, edge = positions(x, x.ndim - 1), positions(x, x.ndim - 2) + diagonal
        return x.masked_fill(columns > edge if call.op.overloadpacket is aten.tril else columns < edge, 0)

    names = labels(x.ndim, [x.ndim - 2, x.ndim - 1])
    return factored(call, [names], [names], otherwise=steps)
