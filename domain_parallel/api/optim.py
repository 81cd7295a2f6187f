"""Torch's optimizers and gradient clipping, over parameters of any mixture of kinds and meshes."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._torch import patches, private
from ..autograd import functions
from ..comm.mesh import MeshInfo, any_meshes, mesh_info
from ..errors import LayoutError
from ..ops.foreach import everywhere, is_mixture
from .shard_tensor import ShardTensor

REPLACED = "_domain_parallel_replaced"  # an attribute of a parameter that its module no longer has

_torchs_norm = torch.nn.utils.get_total_norm


def get_total_norm(*args: Any, **kwargs: Any) -> Any:
    # Dynamo traces this function. A program that has given us no mesh thus compiles as it does without us.
    if torch.compiler.is_dynamo_compiling() and not any_meshes():
        return _torchs_norm(*args, **kwargs)
    return _total_norm(*args, **kwargs)


def _total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
    """A plain tensor, which can then scale gradients of every kind."""
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if not is_mixture(tensors):
        return _torchs_norm(tensors, norm_type, *args, **kwargs)
    with torch.no_grad():
        adopted = [ShardTensor.from_dtensor(t) if isinstance(t, DTensor) else t for t in tensors]
        by_mesh: dict[MeshInfo | None, list[torch.Tensor]] = {}
        for norm in private.foreach_norm(adopted, float(norm_type)):
            by_mesh.setdefault(norm._value.spec.mesh if isinstance(norm, ShardTensor) else None, []).append(norm)
        plain = by_mesh.pop(None, [])
        stacks = everywhere([torch.stack(norms) for norms in by_mesh.values()])  # type: ignore[misc]
        if plain and any(stack is None for stack in stacks):
            raise LayoutError(
                f"the gradients' norm is not known on this rank, which is outside {next(iter(by_mesh))}. Clip only on "
                "the ranks of that mesh, or move the loss to a mesh of all ranks with .redistribute()."
            )
        norms = [*plain, *(norm for stack in stacks if stack is not None for norm in stack)]
        return _torchs_norm(norms, norm_type, *args, **kwargs)


def _conform_state(optimizer: Optimizer, parameter: torch.Tensor) -> None:
    """Give the parameter's cut to state from before it was split, or from a whole checkpoint."""
    state = optimizer.state.get(parameter, {})
    for name, value in state.items():
        if type(value) is torch.Tensor and value.ndim and value.shape == parameter.shape:
            state[name] = laid_like(value, parameter)


def laid_like(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A plain gradient or moment, in the kind and the cut of its parameter."""
    tensor = tensor.detach().to(parameter.device)
    if isinstance(parameter, DTensor):
        return functions.to_dtensor(tensor, mesh_info(parameter.device_mesh), parameter.placements)
    return functions.conformed(tensor, parameter)  # type: ignore[return-value]


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Fit the state and the choice of kernels to parameters that `parallelize` has split."""
    if not any_meshes():
        return
    for group in optimizer.param_groups:
        if any(REPLACED in vars(parameter) for parameter in group["params"]):
            raise LayoutError(
                "this optimizer has parameters that parallelize(shard_parameters=True) has replaced since, so its step "
                "would train nothing. Make the optimizer after parallelize."
            )
        split = [parameter for parameter in group["params"] if isinstance(parameter, ShardTensor)]
        for parameter in split:
            _conform_state(optimizer, parameter)
        # Torch picks foreach by itself only on a GPU, but it saves a ShardTensor many dispatches on any device.
        is_open = group.get("foreach", False) is None and not (group.get("fused") or group.get("differentiable"))
        if split and is_open and not any(isinstance(v, torch.Tensor) for v in (group["lr"], *group.get("betas", ()))):
            group["foreach"] = not isinstance(optimizer, torch.optim.Adafactor)


def follow(replacements: Mapping[Any, torch.Tensor]) -> None:
    """Point existing optimizers at the new parameters. Parameters do not know their optimizers, hence the search.

    It misses one that the garbage collector does not list, so the old parameters are marked for its next step.
    """
    for old, new in replacements.items():
        new.grad = None if old.grad is None else laid_like(old.grad, new)
        vars(old)[REPLACED] = True
    for optimizer in (found for found in gc.get_objects() if issubclass(type(found), Optimizer)):
        for group in getattr(optimizer, "param_groups", ()):
            for at, old in enumerate(group["params"]):
                if old in replacements:
                    group["params"][at] = replacements[old]
                    if old in optimizer.state:
                        optimizer.state[replacements[old]] = optimizer.state.pop(old)
                    _conform_state(optimizer, replacements[old])


patches.allow_foreach(ShardTensor)
patches.replace_total_norm(get_total_norm)
patches.before_optimizer_steps(_before_step)
