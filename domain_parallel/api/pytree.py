"""Functions of whole pytrees of tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from .._torch.private import pytree
from ..autograd import functions
from ..comm.mesh import MeshInfo
from ..errors import LayoutError
from ..layout.cut import Layout
from ..layout.transfer import elements_crossed, elements_moved
from ..tensor.partial import reduce_partials
from ..tensor.spec import Spec
from .shard_tensor import ShardTensor

Tree = TypeVar("Tree")

PACKED_BYTES = 64 << 20  # of one tensor's shares from all ranks; past this it takes a collective of its own


def reduce_together(tree: Tree) -> Tree:
    """Complete the pending reductions of all tensors in a pytree, of any dtypes and meshes, in one message."""
    leaves, structure = pytree.tree_flatten(tree)
    pending = [isinstance(leaf, DTensor) and any(p.is_partial() for p in leaf.placements) for leaf in leaves]
    ours = [ShardTensor.from_dtensor(leaf) if adopt else leaf for leaf, adopt in zip(leaves, pending, strict=True)]
    with private.below_autograd():
        reduce_partials((leaf._value for leaf in ours if isinstance(leaf, ShardTensor)), PACKED_BYTES)
    return structure.unflatten(
        [leaf.to_dtensor() if adopt else leaf for leaf, adopt in zip(ours, pending, strict=True)]
    )


def _cost(source: Spec, layout: Layout, mesh: MeshInfo) -> int:
    if source.loose:
        return 0
    if source.mesh is mesh:
        return elements_moved(source.layout.complete, layout) * source.dtype.itemsize
    return elements_crossed(source.layout, source.mesh.places, layout, mesh.places) * source.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def _leader(specs: tuple[Spec, ...]) -> Spec:
    """The cheaper move wins, unless it would leave larger pieces on the ranks by dropping a cut."""

    def rank(to: Spec) -> tuple[bool, bool, int]:
        coarser = any(of.mesh is to.mesh and set(to.layout.split_axes) < set(of.layout.split_axes) for of in specs)
        return not to.layout.splits, coarser, sum(_cost(of, to.layout.complete, to.mesh) for of in specs)

    return min(specs, key=rank)


def _laid_out(tensor: torch.Tensor, layout: Layout, mesh: MeshInfo) -> torch.Tensor:
    result = functions.redistributed(tensor, layout, mesh)
    result = result if result.device == mesh.device else result.to(mesh.device)
    if result.grad_fn is not None and torch.is_grad_enabled():  # a leaf's gradient has its cut anyway
        result.register_hook(lambda grad: None if grad is None else functions.redistributed(grad, layout, mesh))
    return result


def _alike(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if private.inside_functorch():
        return _Alike.apply(x, y)
    x, y = functions.adopted(x), functions.adopted(y)
    if not (specs := tuple(leaf._value.peek() for leaf in (x, y) if isinstance(leaf, ShardTensor))):
        return x, y
    leader = _leader(specs)
    return _laid_out(x, leader.layout.complete, leader.mesh), _laid_out(y, leader.layout.complete, leader.mesh)


class _Alike(torch.autograd.Function):
    """Under `torch.vmap` the ShardTensors are hidden in wrappers, which torch takes off for these methods."""

    @staticmethod
    def forward(x: torch.Tensor, y: torch.Tensor) -> Any:  # type: ignore[override]
        return tuple(leaf.view_as(leaf) for leaf in _alike(x, y))

    @staticmethod
    def setup_context(ctx: private.Context, inputs: Any, output: Any) -> None:
        """There is nothing to save."""

    @staticmethod
    def backward(ctx: private.Context, *grads: torch.Tensor) -> Any:
        return _alike(*grads)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *pair: torch.Tensor) -> Any:
        batched = (x.expand(info.batch_size, *x.shape) if d is None else x.movedim(d, 0) for x, d in zip(pair, dims))
        return _alike(*batched), (0, 0)


def _nodes(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The path and the kind of each container and leaf, a container before its contents."""
    if pytree.tree_is_leaf(tree):
        yield path, f"a tensor of shape {tuple(tree.shape)}" if isinstance(tree, torch.Tensor) else "no tensor"
        return
    yield path, f"a {type(tree).__name__}"
    for key, child in pytree.tree_flatten_with_path(tree, is_leaf=lambda node: node is not tree)[0]:
        yield from _nodes(child, path + pytree.keystr(key))


def shard_alike(x: Any, y: Any) -> tuple[Any, Any]:
    """Two tensors, or two pytrees of them, with the same values as before and the same layouts as each other."""
    left, right = dict(_nodes(x)), dict(_nodes(y))
    for path in left | right:
        if left.get(path) != right.get(path):
            raise LayoutError(
                f"shard_alike: at {path or 'the root'}, the first has {left.get(path, 'nothing')} and the second "
                f"{right.get(path, 'nothing')}. They need the same structure and shapes."
            )
    (xs, x_tree), (ys, y_tree) = map(pytree.tree_flatten_with_path, (x, y))
    pairs = {pytree.keystr(path): leaf for path, leaf in ys}
    firsts = []
    for path, leaf in ((pytree.keystr(path), leaf) for path, leaf in xs):
        if isinstance(leaf, torch.Tensor):
            leaf, pairs[path] = _alike(leaf, pairs[path])
        firsts.append(leaf)
    return x_tree.unflatten(firsts), y_tree.unflatten(list(pairs.values()))
