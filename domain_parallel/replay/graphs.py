"""From one traced graph of both passes, to a graph for each."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._torch import private
from .effects import describe, effect, register

Tensor = torch.Tensor
BORDER = -1  # the number of the effect that takes the forward pass's results and gives their gradients


class Untraceable(Exception):
    """Raised for the same reason on every rank, which then all run the graph op by op."""


class Graphs(NamedTuple):
    forward: fx.GraphModule  # from the inputs to the results and, after those, what the backward pass needs
    backward: fx.GraphModule  # from that and the results' gradients to those of the inputs
    kept_inputs: list[int]  # the inputs that the backward pass takes first
    needed: list[Tensor]  # the traced tensors whose memory it reads


def border(results: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    return effect()(BORDER, describe(like), None, list(results))[1:]


def _is_draw(node: fx.Node) -> bool:
    op = node.target  # attention is tagged for its dropout, which never reaches a kernel here
    return isinstance(op, private.Op) and torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()


def _make_effect_of_draw(node: fx.Node) -> None:
    """A rank that ignores a draw must still make it, or the ranks' generators would part."""
    graph, op, operands, value = node.graph, node.target, node.all_input_nodes, node.meta["val"]
    assert isinstance(op, private.Op)
    if not isinstance(value, Tensor):
        raise Untraceable(f"{op} draws several random tensors")
    places = {operand: slice(at, at + 1) for at, operand in enumerate(operands)}
    leaves, structure = private.pytree.tree_flatten((node.args, dict(node.kwargs)))
    leaves = [places[leaf] if isinstance(leaf, fx.Node) else leaf for leaf in leaves]

    def action(*tensors: Tensor) -> list[Tensor]:
        filled = [tensors[leaf.start].clone() if isinstance(leaf, slice) else leaf for leaf in leaves]
        args, kwargs = private.pytree.tree_unflatten(filled, structure)
        return [op(*args, **kwargs)]

    with graph.inserting_before(node):
        results = graph.call_function(effect(), (register(action), describe([value]), None, operands))
        drawn = graph.call_function(operator.getitem, (results, 1))
        if private.written_arguments(op):
            drawn = graph.call_function(torch.ops.aten.copy_.default, (node.args[0], drawn))
    drawn.meta["val"] = value
    node.replace_all_uses_with(drawn)
    graph.erase_node(node)


class _Builder:
    def __init__(self) -> None:
        self.graph, self.token = fx.Graph(), None
        self.copies: dict[fx.Node, fx.Node] = {}

    def take(self, node: fx.Node) -> None:
        self.copies[node] = self.graph.placeholder(f"input_{len(self.copies)}")

    def add(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = copy = self.graph.node_copy(node, self.add)
            if node.target is effect():
                copy.update_arg(2, self.token)
                self.token = self.graph.call_function(operator.getitem, (copy, 0))  # type: ignore[assignment]
        return self.copies[node]

    def finish(self, root: fx.GraphModule, nodes: Sequence[fx.Node], results: Sequence[Any]) -> fx.GraphModule:
        """The last token is the last result, if there is one, so every effect is needed."""
        for node in nodes:
            self.add(node)
        self.graph.output((*map(self.add, results), self.token))
        self.graph.eliminate_dead_code()
        return fx.GraphModule(root, self.graph)


def _is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return isinstance(source.target, private.Op) and source.target.is_view


def split(joint: fx.GraphModule) -> Graphs:
    def halves() -> tuple[list[fx.Node], fx.Node, list[fx.Node]]:
        nodes = list(joint.graph.nodes)
        at = next(at for at, node in enumerate(nodes) if node.target is effect() and node.args[0] == BORDER)
        return nodes[:at], nodes[at], nodes[at + 1 :]

    if any(map(_is_draw, halves()[2])):
        raise Untraceable("its backward pass draws random numbers, as a recomputed dropout does")
    for node in list(filter(_is_draw, joint.graph.nodes)):
        _make_effect_of_draw(node)
    before, middle, after = halves()
    inputs, gradients = [node for node in before if node.op == "placeholder"], list(middle.users)[1:]
    *after, output = (node for node in after if node not in middle.users)

    # Views and constants are taken again, so that no saved tensor is an alias of another.
    earlier = set(before)
    saved: dict[fx.Node, None] = {}
    waiting = [operand for node in (*after, output) for operand in node.all_input_nodes if operand in earlier]
    for node in waiting:
        if _is_view(node):
            waiting += node.all_input_nodes
        elif node.op != "get_attr":
            saved[node] = None
    kept = [at for at, node in enumerate(inputs) if node in saved]
    made = [node for node in saved if node.op != "placeholder"]

    forward, backward = _Builder(), _Builder()
    for node in inputs:
        forward.take(node)
    for node in (*(inputs[at] for at in kept), *made, *gradients):
        backward.take(node)
    results: Any = middle.args[3]
    return Graphs(
        forward.finish(joint, before, [*results, *made]),
        backward.finish(joint, after, private.pytree.tree_leaves(output.args)),
        kept,
        [node.meta["val"] for node in saved],
    )
