"""The layouts that forward ops saw, for the backward ops that make a tensor from a shape alone."""

from __future__ import annotations

from typing import Any

from .. import compat
from ..comm.grid import Grid
from ..layout.cut import Layout, Shape
from .spec import Spec

GENERATION = 1 << 16  # the two newest generations are kept

_new: dict[int, list[Spec]] = {}
_old: dict[int, list[Spec]] = {}


def record(specs: list[Spec]) -> None:
    """Autograd numbers an op's node just before it dispatches the op."""
    global _new, _old
    if len(_new) >= GENERATION:
        _new, _old = {}, _new
    _new.setdefault(compat.sequence_number() - 1, specs)


def operands_of(node: Any) -> list[Spec]:
    """The ShardTensor operands of the op that made `node`; none for a plain op."""
    number = compat.node_number(node)
    return _new.get(number) or _old.get(number) or []


def forward_layout(shape: Shape, grid: Grid) -> Layout | None:
    """In a backward pass, the cut of the current op's forward operand of this shape."""
    node = compat.current_node()
    for spec in operands_of(node) if node is not None else ():
        if spec.shape == shape and spec.grid is grid and spec.layout.splits:
            return spec.layout.complete
    return None
