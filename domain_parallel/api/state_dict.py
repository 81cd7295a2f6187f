"""A module's weights as plain tensors, for saving them from one rank."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import private
from ..autograd.functions import on_mesh
from ..comm.mesh import mesh_info, this_rank
from ..comm.redistribute import start_cross_mesh
from ..tensor.base import ShardTensorBase


def _on_first_rank(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor on rank 0, to which the others send their pieces. What they get is empty."""
    if isinstance(tensor, DTensor):
        tensor = on_mesh(tensor, mesh_info(tensor.device_mesh))
    if not isinstance(tensor, ShardTensorBase):
        return tensor
    with private.below_autograd():
        value = tensor._value.fresh()
        layout = value.spec.layout.complete
        return start_cross_mesh(value.spec.mesh, value.read(layout), layout, frozenset([0]), layout.whole)()


@torch.no_grad()
def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """The `state_dict` with whole, plain tensors on the CPU, on rank 0. The other ranks get an empty dict.

    All ranks must call it. Tensors are gathered one at a time, so no device needs room for more than one. Each is a
    contiguous copy, so the result can go to `torch.save` or to safetensors, and load into the unsplit model.
    """
    state = module.state_dict()
    result = copy.copy(state)  # which keeps the modules' versions
    for name, value in state.items():
        whole = _on_first_rank(value) if isinstance(value, torch.Tensor) else None
        if whole is not None and this_rank() == 0:
            is_dense = whole.layout == torch.strided
            result[name] = whole.to("cpu", copy=True).contiguous() if is_dense else whole.to("cpu", copy=True)
    return result if this_rank() == 0 else {}
