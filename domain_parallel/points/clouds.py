"""What the functions on point clouds ask of their operands."""

from __future__ import annotations

import torch
from torch.distributed.tensor import DTensor

from ..autograd.functions import from_dtensor, to_plain
from ..tensor.base import ShardTensorBase


def adopted(function: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor, or a ShardTensor that does not merely stand for one."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{function}: {name} must be a tensor, not {type(tensor).__name__}.")
    if isinstance(tensor, DTensor):
        return from_dtensor(tensor)
    return to_plain(tensor) if isinstance(tensor, ShardTensorBase) and tensor._value.peek().loose else tensor


def cloud(function: str, name: str, points: torch.Tensor) -> torch.Tensor:
    points = adopted(function, name, points)
    if points.ndim not in (2, 3) or not points.shape[-1] or points.is_complex():
        raise ValueError(
            f"{function}: {name} must be real, of shape (points, coordinates) or (batch, points, coordinates), "
            f"but are {points.dtype} of shape {tuple(points.shape)}."
        )
    outside = isinstance(points, ShardTensorBase) and points._value.spec.mesh.outside
    if not outside and not bool(points.detach().isfinite().all()):
        raise ValueError(f"{function}: some coordinates of {name} are NaN or infinite. Drop those points first.")
    return points
