"""Weights and optimizer state that FSDP2 shards over one mesh axis."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import private
from ..autograd.grad_reducer import mean_over, reduction_of
from ..comm.mesh import MeshInfo
from ..errors import LayoutError
from . import optim
from .shard_tensor import ShardTensor

UNIT_ELEMENTS = 1 << 18  # a smaller layer is gathered with the rest of the model, which saves messages


def _units(module: nn.Module, owners: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The layers that are gathered one at a time: large entries of lists that share no weight with the rest."""
    for child in module.children():
        own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
        is_layer = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.Sequential)
        is_layer = is_layer and type(child).forward is not nn.Module.forward
        if is_layer and sum(p.numel() for p in own) >= UNIT_ELEMENTS and all(owners[p] == own[p] for p in own):
            yield child
        else:
            yield from _units(child, owners)


def _shardable(module: nn.Module) -> set[nn.Parameter]:
    """FSDP2 takes contiguous real tensors of one dtype. The others stay as they are."""
    plain = (p for p in module.parameters() if not isinstance(p, ShardTensor | DTensor))
    fit = [p for p in plain if p.ndim and p.numel() and p.is_floating_point() and p.is_contiguous()]
    dtype = max((p.dtype for p in fit), key=lambda d: sum(p.numel() for p in fit if p.dtype == d), default=None)
    return {parameter for parameter in fit if parameter.dtype == dtype}


def _refuse_second_derivative(grad: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise LayoutError(
            "create_graph=True cannot go through a model whose parameters are sharded: FSDP2 frees the weights that "
            "a second derivative needs. Leave out shard_parameters=True."
        )


def _guarded(output: torch.Tensor) -> torch.Tensor:
    if not (output.requires_grad and torch.is_grad_enabled()):
        return output
    # An in-place op on a view, such as a ReLU after a linear layer, would drop the hook that gathers the weights.
    output = output.clone() if private.is_view(output) else output
    output.register_hook(_refuse_second_derivative)
    return output


def _after_unit(module: nn.Module, args: Any, output: Any) -> Any:
    return private.pytree.tree_map_only(torch.Tensor, _guarded, output)


def _leave_sums_to_fsdp(mesh: MeshInfo, names: list[str], module: nn.Module, args: Any) -> None:
    for name in names:
        reduction_of(module.get_parameter(name)).fsdp_mesh = mesh


def _copy_of(module: nn.Module, skeleton: nn.Module, prepare: Callable[..., Any], memo: dict[int, Any]) -> nn.Module:
    """FSDP2 refuses `deepcopy`, which is how an EMA model is made. Every rank must call it."""
    tensors = dict((*module.named_parameters(), *module.named_buffers()))
    for name, empty in (*skeleton.named_parameters(), *skeleton.named_buffers()):
        tensor = tensors[name].detach()
        whole = copy.deepcopy(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
        memo[id(empty)] = nn.Parameter(whole, tensors[name].requires_grad) if isinstance(empty, nn.Parameter) else whole
    twin = copy.deepcopy(skeleton, memo)
    for new, old in zip(twin.modules(), module.modules(), strict=True):
        new.training = old.training
    return prepare(twin)


def shard_parameters(module: nn.Module, info: MeshInfo, prepare: Callable[[nn.Module], nn.Module]) -> None:
    """Over the data axis, or else over the longest. `prepare` does for a copy what was done for `module`."""
    from torch.distributed.fsdp import FSDPModule, fully_shard  # slow to import

    info.require_member("shard_parameters=True")
    if isinstance(module, FSDPModule) or not (chosen := _shardable(module)):
        return
    axis = max(range(len(info.shape)), key=lambda axis: (axis == info.data_axis, info.shape[axis]))
    others = tuple(other for other, size in enumerate(info.shape) if other != axis and size > 1)
    if len(info.shape) > 1 and not info.device_mesh.mesh_dim_names:
        raise LayoutError("shard_parameters=True needs a mesh whose axes have names, such as init_mesh() returns")
    mesh = (
        info.device_mesh[info.device_mesh.mesh_dim_names[axis]]
        if len(info.shape) > 1 and info.device_mesh.mesh_dim_names
        else info.device_mesh
    )
    before, ignored = dict(module.named_parameters()), set(module.parameters()) - chosen
    empty = {id(parameter): nn.Parameter(torch.empty(0)) for parameter in module.parameters()}
    skeleton = copy.deepcopy(module, empty | {id(buffer): torch.empty(0) for buffer in module.buffers()})
    owners = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    for unit in [*_units(module, owners), module]:
        names = [name for name, parameter in unit.named_parameters() if parameter in chosen]
        unit.register_forward_hook(_after_unit)
        sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
        unit.register_forward_pre_hook(functools.partial(_leave_sums_to_fsdp, info, names))
        if others and names:
            sharded.set_all_reduce_hook(functools.partial(mean_over, info, others))
    optim.follow({old: module.get_parameter(name) for name, old in before.items() if old in chosen})
    vars(module)["__deepcopy__"] = functools.partial(_copy_of, module, skeleton, prepare)
