"""What the forward pass leaves on autograd's nodes for the backward pass.

Above all the specs that an op saw, for the backward ops that make a tensor from a shape alone. An op is dispatched
below autograd, before its result has a node. So they wait in `state` until the next op, or until the call returns.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from .._torch import private
from .._torch.private import Node
from ..comm.mesh import MeshInfo
from ..layout.cut import Layout, Shape
from ..tensor.spec import Spec
from ..tensor.storage import USED, ShardStorage

# Keys in a node's metadata.
OPERANDS = "domain_parallel.operands"
SCALARS = "domain_parallel.scalars"  # those of its operands that have one element, and that not every rank knows
FORWARD = "domain_parallel.forward"  # the mode of the parallelized forward that made it


class _State(threading.local):
    last_op: tuple[object, list[Spec], list[ShardStorage], bool] | None = None  # see `record`
    forward: object = None  # the mode of the parallelized forward that is running
    user_task = -1  # the backward pass in which user code is running
    ranks: frozenset[int] = frozenset()  # those that the running backward pass, or else the latest, moves data between


state = _State()


def record(results: object, specs: list[Spec], values: Sequence[ShardStorage], in_place: bool) -> None:
    """Note an op that autograd tracks, once it has run."""
    scalars = []
    for value in values:
        root = value.root or value
        root.count_when_used = private.write_count(root.piece) if root.escaped else USED
        if value.spec.is_scalar and not value.is_known:
            scalars.append(value)
    state.last_op = results, specs, scalars, in_place


def attach() -> None:
    """Put the last op's operands on the node that autograd has given its results since."""
    if state.last_op is None:
        return
    (results, specs, scalars, in_place), state.last_op = state.last_op, None
    with private.no_torch_function():
        for result in results if isinstance(results, list | tuple) else (results,):
            if not isinstance(result, torch.Tensor):
                continue
            node = private.node_of(private.base_of(result) if in_place else result)
            if node is not None and (metadata := node.metadata).setdefault(OPERANDS, specs) is specs:
                if state.forward is not None:
                    metadata[FORWARD] = state.forward
                if scalars:
                    metadata[SCALARS] = scalars


def check_unchanged(op: object, values: list[ShardStorage]) -> None:
    """Raise if a piece that the user holds was written since the forward pass. Autograd does not count such writes."""
    for value in values:
        root = value.root or value
        if root.count_when_used not in (None, USED) and root.count_when_used != private.write_count(root.piece):
            raise RuntimeError(
                f"{op} needs a ShardTensor ({value.spec.layout}) whose local piece has been modified in place since "
                "the forward pass. Give from_local a clone, or write after backward()."
            )


def operands_of(node: Node) -> list[Spec]:
    """The operands of the op that made `node`; none if it had no ShardTensor among them."""
    return node.metadata.get(OPERANDS, [])


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    """Mark hooks and recomputations, which run inside a node of the backward pass but are not its formula."""
    before, state.user_task = state.user_task, private.graph_task()
    try:
        yield
    finally:
        state.user_task = before


def in_derivative() -> bool:
    """Whether the op comes from one of torch's derivative formulas."""
    task = private.graph_task()
    return task >= 0 and task != state.user_task


def forward_layout(shape: Shape, mesh: MeshInfo) -> Layout | None:
    """In a backward pass, the cut of the current op's forward operand of this shape."""
    if not in_derivative() or (node := private.current_node()) is None:
        return None
    fitting = (spec for spec in operands_of(node) if spec.shape == shape and spec.mesh is mesh and spec.layout.splits)
    return next((spec.layout.complete for spec in fitting), None)
