"""The gradients of small plain tensors that come from one result, as a DiT's modulations do, share a message.

Each would otherwise take a small all-reduce of its own, and wait for it. Nothing needs any of them before the node of
that result, which needs them all. So they are held back until the last has come.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._torch import private
from .._torch.private import Node
from ..comm.collectives import DIRECT_BYTES
from ..dispatch import saved_specs
from ..tensor.base import ShardTensorBase
from ..tensor.partial import reduce_partials
from ..tensor.storage import ShardStorage
from .functions import plain_gradient

# Keys in a node's metadata.
REDUCES = "domain_parallel.reduces"  # it completes the gradient that it is given; true if that is a leaf's
RECEIVES = "domain_parallel.receives"  # its gradient goes on to the node that completes it
HELD = "domain_parallel.held"  # of that node: the gradients of its family that wait for their sums
LONGEST_CHAIN = 8  # of ops on one tensor, between a result and its use


def _origin(node: Node) -> Node:
    """The nearest node behind this one that has several operands, a leaf, saved tensors or code of its own.

    Those before it may run late. One with saved tensors may not, since FSDP2 may have freed them by then.
    """
    for _ in range(LONGEST_CHAIN):
        children = [child for child, _ in node.next_functions if child is not None]
        is_light = not (private.module_of(node) or private.saves_tensors(type(node)))
        if len(children) != 1 or not is_light or private.leaf_of(children[0]) is not None:
            break
        node = children[0]
    return node


def _hold(held: list[ShardStorage], grads: Sequence[Tensor | None]) -> tuple[Tensor | None]:
    """Keep a gradient that needs no message but its sum. Any other is completed now, in the usual order."""
    (grad,) = grads
    if isinstance(grad, ShardTensorBase):
        spec = grad._value.peek()
        if spec.layout.partial and not spec.layout.splits and saved_specs.state.ranks <= spec.mesh.reach:
            held.append(grad._value)
            return (grad,)
    return (plain_gradient(grad),)


def _complete(metadata: dict[str, Any], grads: Sequence[Tensor | None]) -> tuple[Tensor | None]:
    if held := metadata.get(HELD):
        with private.below_autograd():
            reduce_partials(held)
        held.clear()
    return (plain_gradient(grads[0]),)


def completed(tensor: Tensor) -> Tensor:
    """An alias of a plain result, whose gradient is made a plain tensor. Of its two nodes, the second may run late."""
    alias = tensor[...]
    if (completing := private.node_of(alias)) is None:
        return alias
    completing.metadata[REDUCES] = False
    completing.register_prehook(functools.partial(_complete, completing.metadata))
    if tensor.numel() * tensor.itemsize > DIRECT_BYTES:  # a loop would pile up its large gradients
        return alias
    alias = alias[...]
    private.node_of(alias).metadata.update({RECEIVES: True, REDUCES: False})  # type: ignore[union-attr]
    return alias


def complete_together(nodes: Sequence[Node], stack: contextlib.ExitStack) -> None:
    """For one pass, run the completing nodes of each family at the time of the one that the forward pass made first.

    Ops with ShardTensors made all of those, so their order is the same on all ranks.
    """
    families: dict[Node, list[tuple[Node, Node]]] = {}
    for node in nodes:
        if RECEIVES in node.metadata and (completing := node.next_functions[0][0]):
            families.setdefault(_origin(completing), []).append((node, completing))
    for family in (family for family in families.values() if len(family) > 1):
        held: list[ShardStorage] = []
        last = min(private.node_number(completing) for _, completing in family)
        for receiving, completing in family:
            completing.metadata[HELD] = held
            stack.callback(private.set_node_number, completing, private.node_number(completing))
            private.set_node_number(completing, last)
            stack.enter_context(receiving.register_prehook(functools.partial(_hold, held)))
