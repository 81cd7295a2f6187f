"""What the forward pass leaves for the backward pass.

Above all the layouts that its ops saw, for the backward ops that make a tensor from a shape alone.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from .._torch import private
from ..comm.mesh import MeshInfo
from ..layout.cut import Layout, Shape
from ..tensor.partial import reduce_partials
from ..tensor.spec import Spec
from ..tensor.storage import ShardStorage

GENERATION = 1 << 16  # the two newest generations are kept
OPERANDS = "domain_parallel.operands"  # a key in a node's metadata

_new: dict[int, list[Spec]] = {}
_old: dict[int, list[Spec]] = {}
_user_tasks: list[int] = []
_losses: dict[MeshInfo, deque[ShardStorage]] = {}


class Pass:
    """The backward pass that is running, or else the latest."""

    ranks: frozenset[int] = frozenset()  # those of all meshes that it moves data between


def record(values: list[ShardStorage]) -> None:
    """Autograd numbers an op's node just before it dispatches the op."""
    global _new, _old
    if len(_new) >= GENERATION:
        _new, _old = {}, _new
    _new.setdefault(private.sequence_number() - 1, [value.spec for value in values])
    for value in values:
        if (root := value.root or value).escaped:
            root.count_when_used = private.write_count(root.piece)


def check_unchanged(op: object, values: list[ShardStorage]) -> None:
    """Autograd counts the writes to a ShardTensor, but not those to a piece that the user holds."""
    for value in values:
        root = value.root or value
        if root.count_when_used is not None and root.count_when_used != private.write_count(root.piece):
            raise RuntimeError(
                f"{op} needs a ShardTensor ({value.spec.layout}) whose local piece has been modified in place since "
                "the forward pass. Give from_local a clone, or write after backward()."
            )


def note_scalar(value: ShardStorage) -> None:
    if not value.is_known and not value.spec.mesh.outside:
        _losses.setdefault(value.spec.mesh, deque(maxlen=64)).append(value)


def resolve_losses(mesh: MeshInfo) -> None:
    """Share the scalars that a loss may be made of, so that one rank alone can log any of them."""
    reduce_partials(losses := _losses.pop(mesh, ()))
    for value in losses:
        value.scalar()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """A traced pass must not touch the losses of the real one, nor leave its own behind."""
    global _losses
    before, _losses = (_losses, Pass.ranks), {}
    try:
        yield
    finally:
        _losses, Pass.ranks = before


def operands_of(node: Any) -> list[Spec]:
    """The ShardTensor operands of the op that made `node`; none for a plain op."""
    number = private.node_number(node)
    if specs := _new.pop(number, None) or _old.pop(number, None):  # from now on they live as long as the node
        node.metadata[OPERANDS] = specs
    return node.metadata.get(OPERANDS, [])


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    """Hooks and recomputations run inside a node of the backward pass, but are not its formula."""
    _user_tasks.append(private.graph_task())
    try:
        yield
    finally:
        _user_tasks.pop()


def in_derivative() -> bool:
    task = private.graph_task()
    return task >= 0 and task not in _user_tasks


def forward_layout(shape: Shape, mesh: MeshInfo) -> Layout | None:
    """In a backward pass, the cut of the current op's forward operand of this shape."""
    node = private.current_node() if in_derivative() else None
    for spec in operands_of(node) if node is not None else ():
        if spec.shape == shape and spec.mesh is mesh and spec.layout.splits:
            return spec.layout.complete
    return None
