"""State with split tensors in it, as whole and plain tensors, for saving it from one rank."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import patches, private
from ..autograd.functions import conformed, on_mesh, to_ranks
from ..comm.mesh import mesh_info, this_rank, world_size
from ..comm.redistribute import start_cross_mesh
from ..tensor.base import ShardTensorBase


def _on_first_rank(tensor: torch.Tensor) -> torch.Tensor | None:
    """A contiguous copy of the whole tensor on rank 0's CPU, to which the others send their pieces. They get None."""
    if isinstance(tensor, DTensor):
        tensor = on_mesh(tensor, mesh_info(tensor.device_mesh))
    if isinstance(tensor, ShardTensorBase):
        with private.below_autograd():
            value = tensor._value.fresh()
            layout = value.spec.layout.complete
            tensor = start_cross_mesh(value.spec.mesh, value.read(layout), layout, frozenset([0]), layout.whole)()
    if this_rank() != 0:
        return None
    tensor = tensor.detach().to("cpu", copy=True)
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


def _on_all_ranks(tensor: Any) -> torch.Tensor | None:
    return to_ranks(tensor, frozenset(range(world_size())))


def _mapped(convert: Callable[[Any], object], state: Any, kind: type) -> Any:
    """Nested containers with each tensor of `kind` converted. Those that hold none stay the objects that they are."""
    if isinstance(state, kind):
        return convert(state)
    if not (isinstance(state, dict) or type(state) in (list, tuple)):
        return state
    before = state if isinstance(state, dict) else dict(enumerate(state))
    after = {key: _mapped(convert, value, kind) for key, value in before.items()}
    if all(after[key] is value for key, value in before.items()):
        return state
    if not isinstance(state, dict):
        return type(state)(after.values())
    (result := copy.copy(state)).update(after)  # a copy keeps the modules' versions
    return result


@torch.no_grad()
def joined(state: Any, on_all_ranks: bool = False) -> Any:
    """A checkpoint with its ShardTensors whole: on rank 0's CPU and None elsewhere, or else `on_all_ranks`."""
    return _mapped(_on_all_ranks if on_all_ranks else _on_first_rank, state, ShardTensorBase)


@torch.no_grad()
def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """The `state_dict` with whole, plain tensors on the CPU, on rank 0. The other ranks get an empty dict.

    All ranks must call it. Tensors are gathered one at a time, so no device needs room for more than one. Each is a
    contiguous copy, so the result can go to `torch.save` or to safetensors, and load into the unsplit model.
    """
    state = _mapped(_on_first_rank, module.state_dict(), torch.Tensor)
    return state if this_rank() == 0 else {}


def _patch_torch() -> None:
    patches.join_in_full_state_dicts(joined)
    patches.cut_in_broadcast_state_dicts(ShardTensorBase, conformed)


patches.when_imported("torch.distributed.checkpoint.state_dict", _patch_torch)
