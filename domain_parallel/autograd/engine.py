"""`backward` and `autograd.grad`: every gradient is of the kind of its tensor, whatever kind the user supplies.

A loss may be a plain tensor, and the engine adds gradients up before any of our code sees them. So the call of
the engine itself is wrapped. It looks for the places where user code hands gradients to the graph, and converts there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor

from .._torch import private
from .._torch.private import Node
from ..callsite import is_ours
from ..comm.mesh import MeshInfo, any_meshes
from ..devices import is_cpu
from ..dispatch import saved_specs
from ..tensor import foreign
from ..tensor.base import ShardTensorBase
from ..tensor.partial import reduce_partials
from . import agreement
from .factories import BackwardZeros, Factories
from .functions import adopted, conformed, plain_gradient, to_dtensor
from .grad_reducer import GradReducer, reduce_hook
from .siblings import REDUCES, complete_together

Gradients = tuple[torch.Tensor | None, ...]
Edges = Sequence[tuple[Node | None, int]]
Ends = Sequence[torch.Tensor | GradientEdge]

# Keys in a node's metadata.
EXPOSED = "domain_parallel.exposed"  # user code has seen it, and may have hooked it
TAKES_DTENSORS = "domain_parallel.takes_dtensors"
TAKES_FOREIGN = "domain_parallel.takes_foreign"  # what converts a gradient to another package's kind


def _adopted(grads: Gradients) -> Gradients:
    return tuple(map(adopted, grads))


def _is_our_node(node: Node) -> bool:
    return REDUCES in node.metadata or is_ours(private.module_of(node))


def _for_edge(grad: Any, node: Node | None) -> torch.Tensor | None:
    """A gradient from user code, in a kind that `node` can take."""
    if node is None:
        return grad
    if (leaf := private.leaf_of(node)) is not None:
        return conformed(grad, leaf)
    if isinstance(grad, ShardTensorBase) and TAKES_DTENSORS in node.metadata:
        return to_dtensor(grad, *node.metadata[TAKES_DTENSORS])
    if TAKES_FOREIGN in node.metadata:
        return node.metadata[TAKES_FOREIGN](grad) if isinstance(grad, ShardTensorBase) else grad
    if private.is_dtensors(node):
        return grad.to_dtensor() if isinstance(grad, ShardTensorBase) else grad  # type: ignore[attr-defined]
    if foreign.is_theirs(private.module_of(node)) and not isinstance(grad, ShardTensorBase):
        return grad
    if private.module_of(node) or _is_our_node(node) or saved_specs.operands_of(node) or private.writes_view(node):
        return _adopted((grad,))[0]
    return plain_gradient(grad) if isinstance(grad, ShardTensorBase) else grad


def _convert_outputs(edges: Edges, kinds: tuple[type, ...], grads: Gradients, _: Gradients) -> Gradients:
    pairs = zip(grads, edges, strict=True)
    return tuple(_for_edge(grad, node) if isinstance(grad, kinds) else grad for grad, (node, _) in pairs)


def _conform_leaf(leaf: torch.Tensor, grads: Gradients) -> Gradients:
    return tuple(grad if grad is None else conformed(grad, leaf) for grad in grads)


def _graph(roots: Ends) -> list[Node]:
    """All nodes behind `roots`, in an order that depends on the graph alone."""
    first: list[Any] = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes = list(dict.fromkeys(filter(None, first)))
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def _guard(nodes: list[Node], mesh: MeshInfo, stack: contextlib.ExitStack) -> None:
    """Hook, for one pass, the nodes at which a gradient may come in the wrong kind or as large as the domain."""
    for node in nodes:
        if (leaf := private.leaf_of(node)) is not None:
            stack.enter_context(node.register_prehook(functools.partial(_conform_leaf, leaf)))
            continue
        module, exposed = private.module_of(node), node.metadata.get(EXPOSED)
        if module and foreign.is_theirs(module):
            continue
        if exposed:
            stack.enter_context(node.register_prehook(_adopted))
        is_users = module and not is_ours(module) and not private.is_dtensors(node)
        if exposed or is_users:  # one rank alone may have seen a node, so that must not move a ShardTensor
            kinds: tuple[type, ...] = (ShardTensorBase, DTensor, *foreign.KINDS) if is_users else (DTensor,)
            stack.enter_context(node.register_hook(functools.partial(_convert_outputs, node.next_functions, kinds)))
        if (operands := saved_specs.operands_of(node)) and private.starts_from_zeros(node):
            BackwardZeros(operands[0].mesh, loose=False).attach(node, stack)
        elif module and private.output_count(node) > 1 and not getattr(node, "takes_none", False):
            BackwardZeros(mesh, loose=True).attach(node, stack)


def _mesh_of(tensors: Sequence[object], nodes: list[Node]) -> MeshInfo | None:
    """The mesh of the first ShardTensor that a backward pass involves, if it involves any."""
    for tensor in (private.untransformed(t) for t in tensors if isinstance(t, torch.Tensor)):
        if isinstance(tensor, ShardTensorBase):
            return tensor._value.spec.mesh
    for node in nodes:
        if operands := saved_specs.operands_of(node):
            return operands[0].mesh
        if isinstance(leaf := private.leaf_of(node), ShardTensorBase):
            return leaf._value.spec.mesh
        if hasattr(node, "mesh") and _is_our_node(node):
            return node.mesh
    return None


def _drifting(nodes: list[Node], reducer: GradReducer) -> dict[Node, torch.Tensor]:
    """The parameters on a GPU, by node, that get a gradient from plain ops, as a conditioning network's do."""
    children = dict.fromkeys(child for node in nodes if not _is_our_node(node) for child, _ in node.next_functions)
    leaves = ((child, private.leaf_of(child)) for child in children if child)
    return {child: leaf for child, leaf in leaves if leaf is not None and reducer.may_drift(leaf)}


def _share_losses(roots: Ends, nodes: list[Node], mesh: MeshInfo) -> None:
    """Give all ranks the loss and the scalars that it is made of, so that one rank alone may log any of them."""
    found = [value for node in nodes for value in node.metadata.pop(saved_specs.SCALARS, ())]
    found += [root._value for root in roots if isinstance(root, ShardTensorBase) and root._value.spec.is_scalar]
    terms = [value for value in found if value.spec.mesh is mesh and not mesh.outside]
    with private.below_autograd():
        reduce_partials(terms)
        for value in terms:
            value.scalar()
        for value in (root._value for root in roots if isinstance(root, ShardTensorBase)):
            value.reduce_partial()
            if value.spec.layout.numel == 1:
                value.share(saved_specs.state.ranks)


def _row_by_row(run: Callable[[Gradients, bool], Gradients], grads: Gradients, keep_graph: bool) -> Gradients:
    """Batched gradients, by a pass for each. Their wrapper would hide from all hooks which of them are split."""
    batches = {
        at: private.with_batch_shown(g)
        for at, g in enumerate(grads)
        if g is not None and private.is_batched_gradient(g)
    }
    count = len(next(iter(batches.values())))
    passes = [
        run(
            tuple(batches[at][row] if at in batches else g for at, g in enumerate(grads)), keep_graph or row < count - 1
        )
        for row in range(count)
    ]
    columns: Any = zip(*passes, strict=True)
    return tuple(None if rows[0] is None else private.with_batch_hidden(torch.stack(rows)) for rows in columns)


def run_backward(
    engine: Callable[..., Gradients],
    roots: Ends,
    grads: Gradients,
    keep_graph: bool,
    create_graph: bool,
    inputs: Ends,
    *args: Any,
    **kwargs: Any,
) -> Gradients:
    """Call torch's `engine`. A graph without ShardTensors runs unchanged, and without a mesh it is not looked at."""
    if not any_meshes():
        return engine(roots, grads, keep_graph, create_graph, inputs, *args, **kwargs)
    saved_specs.attach()
    with private.no_torch_function():
        nodes = _graph(roots)
    if (mesh := _mesh_of((*roots, *grads, *inputs), nodes)) is None:
        results = engine(roots, grads, keep_graph, create_graph, inputs, *args, **kwargs)
        if not private.inside_functorch() or kwargs.get("accumulate_grad"):
            return results
        pairs = zip(results, inputs, strict=True)  # wrappers may hide ShardTensors
        return tuple(conformed(g, t) if g is not None and isinstance(t, torch.Tensor) else g for g, t in pairs)

    if any(map(private.is_batched_gradient, grads)):

        def run(row: Gradients, keep: bool) -> Gradients:
            return run_backward(engine, roots, row, keep, create_graph, inputs, *args, **kwargs)

        return _row_by_row(run, grads, keep_graph)

    def conform(grads: Gradients, tensors: Ends) -> Gradients:
        with torch.set_grad_enabled(create_graph):
            pairs = zip(grads, tensors, strict=True)
            return tuple(conformed(g, t) if g is not None and isinstance(t, torch.Tensor) else g for g, t in pairs)

    # If its only ShardTensors came from factories, one rank may be running a model on a plain tensor by itself.
    is_collective = any(not operand.loose for node in nodes for operand in saved_specs.operands_of(node))
    reducer = GradReducer(mesh, is_collective, may_wait=not (create_graph or inputs))
    crossings = [node.ranks for node in nodes if hasattr(node, "ranks") and _is_our_node(node)]
    saved_specs.state.ranks = frozenset().union(*crossings, saved_specs.state.ranks if reducer.outer else ())
    if is_collective or any(isinstance(root, ShardTensorBase) and not root._value.spec.loose for root in roots):
        agreement.before_backward(mesh, nodes)
    _share_losses(roots, nodes, mesh)
    if accumulates := kwargs.get("accumulate_grad"):
        reducer.expect(leaf for leaf in map(private.leaf_of, nodes) if leaf is not None)
    with reducer, contextlib.ExitStack() as stack:
        _guard(nodes, mesh, stack)
        complete_together(nodes, stack)
        with torch.set_grad_enabled(create_graph):
            drifting = _drifting(nodes, reducer) if reducer.is_collective and not is_cpu(mesh.device) else {}
        for node, leaf in drifting.items():
            stack.enter_context(node.register_prehook(functools.partial(reduce_hook, leaf)))
        if reducer.may_wait and nodes:  # queued first, so that the callbacks of others find the gradients in place
            stack.enter_context(nodes[0].register_prehook(lambda _: private.at_end_of_backward(reducer.finish_buckets)))
        stack.enter_context(private.with_torch_function())  # hooks and recomputations are user code
        stack.enter_context(Factories.resumed(mesh, {node.metadata.get(saved_specs.FORWARD) for node in nodes}))
        del nodes
        # A process has one device. On a thread of its own, the pass would lose the user's line from its stack.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(saved_specs.attach)
        results = engine(roots, conform(grads, roots), keep_graph, create_graph, inputs, *args, **kwargs)
    if accumulates:
        return results
    leaves, results = set(map(id, drifting.values())), conform(results, inputs)
    with torch.set_grad_enabled(create_graph):
        pairs = zip(results, inputs, strict=True)
        return tuple(reducer.reduce(leaf, grad) if id(leaf) in leaves else grad for grad, leaf in pairs)  # type: ignore[arg-type]
