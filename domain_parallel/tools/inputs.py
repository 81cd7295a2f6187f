"""The user's model and inputs, as `explain` and `check` copy and cut them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._torch import private
from ..api.sharding import mesh_axes, shard
from ..autograd import functions
from ..comm.mesh import mesh_info, world_size
from ..errors import LayoutError
from ..layout.cut import Layout
from ..tensor.base import ShardTensorBase

Dims = int | Sequence[int]


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Any) -> nn.Module:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"expected a torch.nn.Module or a function, but got {model!r}")
    return model if isinstance(model, nn.Module) else Function(model)


def copy_of(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy in which `convert` has made every tensor anew. Tied weights stay tied."""
    if any(map(private.is_fsdp, model.modules())):
        raise LayoutError("FSDP2 has sharded this model's parameters. Pass the model as it was before.")
    memo: dict[int, Any] = {}
    for module in model.modules():
        for leaf in private.pytree.tree_leaves(vars(module)):
            if isinstance(leaf, torch.library.CustomOpDef):  # it cannot be copied, and need not be
                memo[id(leaf)] = leaf
            elif isinstance(leaf, Tensor) and id(leaf) not in memo:
                if nn.parameter.is_lazy(leaf):
                    raise LayoutError(f"{type(module).__name__} has no parameters yet. Call the model once first.")
                with torch.no_grad():
                    new = convert(leaf).detach()
                memo[id(leaf)] = nn.Parameter(new, leaf.requires_grad) if isinstance(leaf, nn.Parameter) else new
    return copy.deepcopy(model, memo)


def layout_of(tensor: Tensor) -> Layout | None:
    spec = tensor._value.peek() if isinstance(tensor, ShardTensorBase) else None
    return None if spec is None or spec.loose else spec.layout.complete


def laid_out(tensor: Tensor, layout: Layout | None, mesh: DeviceMesh) -> Tensor:
    if layout is None:
        return tensor
    mesh_info(mesh).note_cuts(layout)
    return functions.redistributed(tensor, layout, mesh_info(mesh))


def domain_of(domain: Dims) -> tuple[int, ...]:
    sizes = tuple(domain) if isinstance(domain, Sequence) else (domain,)
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise LayoutError(f"domain and data must be positive integers, such as domain=(2, 2), but got {domain!r}.")
    return sizes


def usual_dims(shape: Sequence[int], count: int) -> tuple[int, ...]:
    """The first axes of a grid (batch, channel, *grid). With fewer dims, which may be points, the longest."""
    if len(shape) >= max(4, 2 + count):
        return tuple(range(2, 2 + count))
    if count > len(shape):
        raise LayoutError(f"{count} domain axes cannot cut an input of shape {tuple(shape)}.")
    return tuple(sorted(sorted(range(len(shape)), key=lambda dim: -shape[dim])[:count]))


class Inputs:
    """The arguments of a call, and how to cut the tensors among them.

    ShardTensors keep their mesh's shape and their cuts, unless other ones are asked for.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        domain: Dims | None,
        data: int,
        dim: Dims | Mapping[int, Dims] | None,
        sizes: Any,
    ) -> None:
        leaves, self._tree = private.pytree.tree_flatten((list(args), dict(kwargs or {})))
        leaves = [functions.adopted(leaf) for leaf in leaves]
        self.tensors: list[Tensor] = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if not any(tensor.ndim for tensor in self.tensors):
            raise TypeError("there is no tensor to cut among the inputs. Pass those that the model is called with.")
        self.layouts, self.sizes = list(map(layout_of, self.tensors)), sizes
        self.dims: dict[int, Any] = {}
        self.mesh: DeviceMesh | None = None  # that of the ShardTensors, if it stands
        meshes = {tensor._value.spec.mesh.device_mesh for tensor in self.tensors if layout_of(tensor)}  # type: ignore[attr-defined]
        if meshes and (domain, data, dim) == (None, 1, None) and sizes is None:
            if len(meshes) > 1:
                raise LayoutError("the inputs lie on several meshes. Bring them to one, or give domain=.")
            (self.mesh,) = meshes
            names = self.mesh.mesh_dim_names
            self.axes = dict(zip(names, self.mesh.shape, strict=True)) if names else mesh_axes(self.mesh.shape, 1)
            return
        (data,) = domain_of([data])
        if domain is None:
            is_flat = sizes is not None and not isinstance(sizes[0], Sequence)
            many = tuple(map(len, [sizes] if is_flat else sizes)) if sizes is not None else None
            domain = many or (max(1, world_size() // data) if world_size() > 1 else 2)
        self.domain, self.data = domain_of(domain), data
        self.axes, self.layouts = mesh_axes(self.domain, data), [None] * len(self.tensors)
        self.dims = dict(dim) if isinstance(dim, Mapping) else self._alike(dim)
        if not self.dims or not all(at in range(len(self.tensors)) for at in self.dims):
            raise LayoutError(f"dim={dim} must have positions among the {len(self.tensors)} input tensors as its keys.")

    @property
    def ranks(self) -> int:
        return math.prod(self.axes.values())

    @property
    def largest(self) -> Tensor:
        return max(self.tensors, key=lambda tensor: math.prod(tensor.shape))

    def _alike(self, dim: Dims | None) -> dict[int, Any]:
        """The largest tensor is cut, and all that have its extents in the same dims."""
        shape = self.largest.shape
        dims = usual_dims(shape, len(self.domain)) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        if not all(type(d) is int and -len(shape) <= d < len(shape) for d in dims):
            raise LayoutError(f"dim={dim} must name dims of the largest input, which has shape {tuple(shape)}.")
        dims = [d % len(shape) for d in dims]
        shared = [*dims, 0] if self.data > 1 else dims
        return {
            at: dims
            for at, tensor in enumerate(self.tensors)
            if all(d < tensor.ndim and tensor.shape[d] == shape[d] for d in shared)
        }

    def call_with(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        given = iter(tensors)
        return private.pytree.tree_unflatten([next(given) if x is Tensor else x for x in self._leaves], self._tree)

    def cut(self, at: int, whole: Tensor, mesh: DeviceMesh) -> Tensor:
        """The tensor at a position, made from a whole one."""
        if at in self.dims:
            return shard(whole, mesh, self.dims[at], self.sizes)
        return laid_out(whole, self.layouts[at], mesh)
