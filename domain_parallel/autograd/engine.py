"""The door of the backward pass: every gradient is of the kind of its tensor, whatever kind the user supplies.

A loss may be a plain tensor, and the engine adds gradients up before any of our code sees them. So the call of
the engine itself is wrapped. It looks for the places where user code hands gradients to the graph, and converts there.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from ..comm.mesh import MeshInfo, any_meshes
from ..dispatch import saved_specs
from ..tensor.base import ShardTensorBase
from . import functions
from .factories import BackwardZeros, Factories
from .functions import conformed, from_dtensor, plain_gradient, to_plain
from .grad_reducer import Buckets, as_mean_of_ranks, bucketed, replicated_over, share_to_average
from .replicas import Replicas, replicas_of

Gradients = tuple[Any, ...]

EXPOSED, COMPLETES = "domain_parallel.exposed", "domain_parallel.completes"  # keys in a node's metadata
TAKES_DTENSORS = "domain_parallel.takes_dtensors"
_OURS = ("domain_parallel.autograd", "domain_parallel.ops", "domain_parallel.api.matmul", "domain_parallel.replay")
_REPEATING = ("ExpandBackward0", "RepeatBackward0")


class _Running(NamedTuple):
    buckets: Buckets | None
    shared_by: MeshInfo | None  # the ranks that all run this pass, where parameters on a GPU have to be kept equal


_passes: list[_Running] = []  # a stack: reentrant checkpointing nests backward passes
_to_average: dict[Replicas, None] = {}  # when the outermost pass ends


class _Completed(torch.autograd.Function):
    """The identity on a plain operand. Its gradient comes back plain and complete."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        if private.inside_ddp():  # it needs each gradient in time for its own hooks
            bucketed.pop(tensor, None)
        ctx.leaf = tensor if tensor.is_leaf else None
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:  # type: ignore[override]
        buckets, mesh = _passes[-1] if _passes and ctx.leaf is not None else (None, None)
        if grad is not None and ctx.leaf is not None and _may_drift(ctx.leaf):
            if isinstance(grad, ShardTensorBase) and not grad._value.spec.loose:
                grad = as_mean_of_ranks(grad, grad._value.spec.mesh)
            elif mesh and grad.layout == torch.strided and not (mesh := _holders(ctx.leaf, mesh)).outside:
                grad = as_mean_of_ranks(grad, mesh)
        if grad is None or (buckets and buckets.accept(ctx.leaf, grad)):
            return None
        share = share_to_average(ctx.leaf, grad) if buckets else None
        return plain_gradient(grad) if share is None else share


def _may_drift(leaf: torch.Tensor) -> bool:
    return not leaf.is_cpu and leaf in replicated_over and not torch.is_grad_enabled()


def _involves_other_ranks(nodes: list[Any]) -> bool:
    """Not so if the only ShardTensors came from factories: one rank may run a model on a plain tensor by itself."""
    return any(not operand.loose for node in nodes for operand in saved_specs.operands_of(node))


def _computed_by_each_rank(nodes: list[Any]) -> list[Any]:
    """The nodes of the parameters on a GPU that get a gradient from plain ops, as a conditioning network's do."""
    children = (child for node in nodes if not _module_of(node).startswith(_OURS) for child, _ in node.next_functions)
    return [child for child in dict.fromkeys(children) if hasattr(child, "variable") and _may_drift(child.variable)]


def _holders(leaf: torch.Tensor, mesh: MeshInfo) -> MeshInfo:
    """The ranks of a pass's mesh that have a copy of the parameter."""
    return mesh if {*mesh.ranks.values()} <= {*replicated_over[leaf].ranks.values()} else replicated_over[leaf]


def _equalised(leaf: torch.Tensor, mesh: MeshInfo, buckets: Buckets | None, grads: Gradients) -> Gradients:
    """Average a plain gradient over the ranks: in a bucket if it may wait, and otherwise now."""
    if grads[0] is None or grads[0].layout != torch.strided or (mesh := _holders(leaf, mesh)).outside:
        return grads
    grad = as_mean_of_ranks(grads[0], mesh)
    return (None if buckets and buckets.accept(leaf, grad) else to_plain(grad),)


def plain_operand(tensor: torch.Tensor) -> torch.Tensor:
    """Prepare a plain tensor that requires a gradient to meet a ShardTensor."""
    node: Any = tensor.grad_fn
    if node is None or node.name() not in _REPEATING or tensor.retains_grad:
        return _Completed.apply(tensor)
    # It may be as large as the domain, so its gradient stays split until this node has summed it.
    if not node.metadata.get(COMPLETES):
        node.metadata[COMPLETES] = True
        node.register_hook(lambda grads, _: tuple(map(plain_gradient, grads)))
    return tensor


def _adopted(grads: Gradients) -> Gradients:
    return tuple(from_dtensor(grad) if isinstance(grad, DTensor) else grad for grad in grads)


def _module_of(node: Any) -> str:
    function = private.custom_function_of(node)
    return function.__module__ if function else ""


def _for_edge(grad: Any, node: Any) -> Any:
    """A gradient from user code, in a kind that `node` can take."""
    if not isinstance(grad, ShardTensorBase | DTensor) or node is None:
        return grad
    if hasattr(node, "variable"):
        return conformed(grad, node.variable)
    if isinstance(grad, ShardTensorBase) and TAKES_DTENSORS in node.metadata:
        return functions.to_dtensor(grad, *node.metadata[TAKES_DTENSORS])
    module = _module_of(node)
    if module.startswith("torch.distributed.tensor"):
        return grad.to_dtensor() if isinstance(grad, ShardTensorBase) else grad  # type: ignore[attr-defined]
    if module or saved_specs.operands_of(node) or node.name().endswith("CopySlices"):
        return _adopted((grad,))[0]
    return plain_gradient(grad) if isinstance(grad, ShardTensorBase) else grad


def _convert_outputs(edges: Sequence[Any], grads: Gradients, _: Gradients) -> Gradients:
    return tuple(_for_edge(grad, node) for grad, (node, _) in zip(grads, edges, strict=True))


def _conform_leaf(leaf: torch.Tensor, grads: Gradients) -> Gradients:
    return tuple(grad if grad is None else conformed(grad, leaf) for grad in grads)


def _nodes(roots: Sequence[Any]) -> list[Any]:
    nodes: list[Any] = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes = list(dict.fromkeys(filter(None, nodes)))
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def _guard(nodes: list[Any], mesh: MeshInfo, stack: contextlib.ExitStack) -> None:
    for node in nodes:
        if hasattr(node, "variable"):
            stack.enter_context(node.register_prehook(functools.partial(_conform_leaf, node.variable)))
            continue
        module, exposed = _module_of(node), node.metadata.get(EXPOSED)
        if exposed:
            stack.enter_context(node.register_prehook(_adopted))
        if exposed or (module and not module.startswith((*_OURS, "torch.distributed.tensor"))):
            stack.enter_context(node.register_hook(functools.partial(_convert_outputs, node.next_functions)))
        if (operands := saved_specs.operands_of(node)) and node.name().startswith(BackwardZeros.NODES):
            BackwardZeros(operands[0].mesh, loose=False).attach(node, stack)
        elif module and private.output_count(node) > 1:
            BackwardZeros(mesh, loose=True).attach(node, stack)


def _grid(tensors: Sequence[Any], nodes: list[Any]) -> MeshInfo | None:
    """The mesh of the first ShardTensor that a backward pass involves, if it involves any."""
    for tensor in tensors:
        if isinstance(tensor, ShardTensorBase):
            return tensor._value.spec.mesh
    for node in nodes:
        if operands := saved_specs.operands_of(node):
            return operands[0].mesh
        if isinstance(getattr(node, "variable", None), ShardTensorBase):
            return node.variable._value.spec.mesh
        if _module_of(node).startswith(_OURS) and hasattr(node, "mesh"):
            return node.mesh
    return None


def _share_losses(roots: Sequence[Any], mesh: MeshInfo) -> None:
    """So that any rank may log the loss alone."""
    with private.below_autograd():
        saved_specs.resolve_losses(mesh)
        for value in (root._value for root in roots if isinstance(root, ShardTensorBase)):
            value.reduce_partial()
            if value.spec.layout.numel == 1:
                value.share(saved_specs.Pass.ranks)


def run_backward(
    engine: Callable[..., Any],
    roots: Sequence[Any],
    grads: Gradients,
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not any_meshes():  # a program without meshes keeps torch's speed
        return engine(roots, grads, keep_graph, create_graph, inputs, *args, **kwargs)
    with private.no_torch_function():
        nodes = _nodes(roots)
    if (mesh := _grid((*roots, *grads), nodes)) is None:
        return engine(roots, grads, keep_graph, create_graph, inputs, *args, **kwargs)

    def conform(grads: Gradients, tensors: Sequence[Any]) -> Gradients:
        with torch.set_grad_enabled(create_graph):
            pairs = zip(grads, tensors, strict=True)
            return tuple(conformed(g, t) if g is not None and isinstance(t, torch.Tensor) else g for g, t in pairs)

    crossings = {node.ranks for node in nodes if hasattr(node, "ranks") and _module_of(node).startswith(_OURS)}
    saved_specs.Pass.ranks = frozenset().union(*crossings, saved_specs.Pass.ranks if _passes else ())
    _share_losses(roots, mesh)
    buckets = None if create_graph or inputs else Buckets()
    if not _passes:
        _to_average.clear()
    if replicas_of and kwargs.get("accumulate_grad"):
        found = (node.variable for node in nodes if hasattr(node, "variable"))
        _to_average.update((replicas_of[leaf], None) for leaf in found if leaf in replicas_of)
    with contextlib.ExitStack() as stack:
        _guard(nodes, mesh, stack)
        is_shared = replicated_over and (_involves_other_ranks(nodes) or (_passes and _passes[-1].shared_by))
        with torch.set_grad_enabled(create_graph):
            drifting = _computed_by_each_rank(nodes) if is_shared else []
        for node in drifting:
            stack.enter_context(node.register_prehook(functools.partial(_equalised, node.variable, mesh, buckets)))
        if buckets and nodes:  # queued first, so that the callbacks of others find the gradients in place
            stack.enter_context(nodes[0].register_prehook(lambda _: private.at_end_of_backward(buckets.finish)))
        del nodes
        stack.enter_context(private.with_torch_function())  # hooks and recomputations are user code
        stack.enter_context(Factories.resumed(mesh))
        # A process has one device. On a thread of its own, the pass would lose the user's line from its stack.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        _passes.append(_Running(buckets, mesh if is_shared else None))
        stack.callback(_passes.pop)
        results = engine(roots, conform(grads, roots), keep_graph, create_graph, inputs, *args, **kwargs)
    for replicas in sorted(_to_average, key=lambda replicas: replicas.number) if not _passes else ():
        replicas.average()
    if kwargs.get("accumulate_grad"):
        return results
    leaves = {id(node.variable) for node in drifting}
    pairs = zip(conform(results, inputs), inputs, strict=True)
    return tuple(_equalised(leaf, mesh, None, (grad,))[0] if id(leaf) in leaves else grad for grad, leaf in pairs)


@functools.cache
def install() -> None:
    private.wrap_engine(run_backward)
