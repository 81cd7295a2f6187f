"""Coordinates of a regular grid, one axis at a time, so that no model builds a tensor as large as the grid for them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def check_input(x: Tensor, channels: int, dims: int) -> None:
    if x.dim() != dims + 2 or x.shape[1] != channels:
        raise ValueError(
            f"expected a batch axis, {channels} channel(s) and {dims} grid axes, but got the shape {tuple(x.shape)}"
        )


def periodic_flags(periodic: Sequence[bool], dims: int) -> tuple[bool, ...]:
    if periodic and (len(periodic) != dims or not all(isinstance(flag, bool) for flag in periodic)):
        raise ValueError(f"periodic is True or False for each of {dims} axes, but got {list(periodic)}")
    return tuple(periodic) or (False,) * dims


def pad(x: Tensor, amounts: Sequence[tuple[int, int]], periodic: Sequence[bool]) -> Tensor:
    """Extends each grid axis of (batch, channel, *grid): from its other end if it is periodic, or else with zeros."""
    wrapped = [flag and max(pair) <= n for flag, pair, n in zip(periodic, amounts, x.shape[2:])]
    for mode, wraps in (("circular", True), ("constant", False)):
        own = [amount * (flag == wraps) for flag, pair in zip(wrapped[::-1], amounts[::-1]) for amount in pair]
        x = F.pad(x, own, mode) if any(own) else x
    return x


def coordinates(x: Tensor) -> list[Tensor]:
    """For `x` of shape (batch, *grid, channels), the positions i / n on each grid axis, shaped to broadcast with it."""
    grid = x.shape[1:-1]
    dtype = torch.promote_types(x.dtype, torch.float32)  # half precision cannot tell neighbours apart
    return [
        (torch.arange(n, device=x.device, dtype=dtype) / n).view(n, *[1] * (len(grid) - axis))
        for axis, n in enumerate(grid)
    ]
