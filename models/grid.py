"""Coordinates of a regular grid, one axis at a time, so that no model builds a tensor as large as the grid for them."""

import torch
from torch import Tensor


def check_input(x: Tensor, channels: int, dims: int) -> None:
    if x.dim() != dims + 2 or x.shape[1] != channels:
        raise ValueError(
            f"expected a batch axis, {channels} channel(s) and {dims} grid axes, but got the shape {tuple(x.shape)}"
        )


def coordinates(x: Tensor) -> list[Tensor]:
    """For `x` of shape (batch, *grid, channels), the positions i / n on each grid axis, shaped to broadcast with it."""
    grid = x.shape[1:-1]
    dtype = torch.promote_types(x.dtype, torch.float32)  # half precision cannot tell neighbours apart
    return [
        (torch.arange(n, device=x.device, dtype=dtype) / n).view(n, *[1] * (len(grid) - axis))
        for axis, n in enumerate(grid)
    ]
