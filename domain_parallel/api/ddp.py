"""Keeps ShardTensors from the user's DistributedDataParallel, which would send their memory as if it were whole."""

from __future__ import annotations

from torch import nn

from .._torch import patches
from ..comm.mesh import any_meshes
from ..tensor.base import ShardTensorBase


def _kept_from_ddp(module: nn.Module) -> list[str]:
    """The names of buffers that are ShardTensors, as `forward` may make them, and of what `parallelize` has split.

    Such a parameter's gradient is averaged beside DDP. One that the user has made is left for DDP to refuse.
    """
    if not any_meshes():
        return []
    weights = (
        name
        for name, weight in module.named_parameters(remove_duplicate=False)
        if isinstance(weight, ShardTensorBase) and weight._value.holds_weight
    )
    return [*weights, *_split_buffers(module)]


def _split_buffers(module: nn.Module) -> list[str]:
    buffers = module.named_buffers(remove_duplicate=False) if any_meshes() else ()
    return [name for name, buffer in buffers if isinstance(buffer, ShardTensorBase)]


patches.hide_in_ddp(_kept_from_ddp, _split_buffers)
