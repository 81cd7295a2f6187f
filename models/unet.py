"""The UNet (Ronneberger et al. 2015), with residual blocks and group norm."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .grid import check_input, pad, periodic_flags

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, periodic: Sequence[bool], embedded: int, stride: int = 1) -> None:
        super().__init__()
        convolution: Any = CONVOLUTIONS[len(periodic)]
        self.periodic, zeros = periodic, tuple(int(not wraps) for wraps in periodic)
        self.enter = convolution(inputs, outputs, 3, stride, padding=zeros)
        self.norm = nn.GroupNorm(math.gcd(outputs, 4), outputs)
        self.refine = convolution(outputs, outputs, 3, padding=zeros)
        if embedded:
            self.modulation = nn.Linear(embedded, 2 * outputs)

    def wrapped(self, x: Tensor) -> Tensor:
        return pad(x, [(int(wraps), int(wraps)) for wraps in self.periodic], self.periodic)

    def forward(self, x: Tensor, embedding: Tensor | None) -> Tensor:
        x = self.enter(self.wrapped(x))
        y = self.norm(x)
        if embedding is not None:
            shift, scale = self.modulation(embedding).view(len(x), -1, *[1] * len(self.periodic)).chunk(2, dim=1)
            y = y * (1 + scale) + shift
        return x + self.refine(self.wrapped(F.gelu(y)))


class UNet(nn.Module):
    """Maps (batch, in_channels, *grid) to (batch, out_channels, *grid), for any grid of `dims` axes.

    Each of the `depth` levels below the first halves the grid, rounding up, and doubles the `width`. Convolutions wrap
    round the axes that `periodic` flags. With `conditions` above zero, `forward` also takes that many scalars of order
    one for each sample, as (batch, conditions), which scale and shift every norm's result.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        width: int = 16,
        depth: int = 3,
        conditions: int = 0,
        periodic: Sequence[bool] = (),
    ) -> None:
        super().__init__()
        if dims not in CONVOLUTIONS or min(width, depth) < 1:
            raise ValueError(f"UNet needs 1 to 3 dims, and width and depth of at least 1, not {dims}, {width}, {depth}")
        self.in_channels, self.dims, self.conditions = in_channels, dims, conditions
        levels, embedded = list(pairwise(width * 2**level for level in range(depth + 1))), 2 * width * bool(conditions)
        block = partial(Block, periodic=periodic_flags(periodic, dims), embedded=embedded)
        self.lift = block(in_channels, width)
        self.down = nn.ModuleList(block(fine, coarse, stride=2) for fine, coarse in levels)
        self.up = nn.ModuleList(block(fine + coarse, fine) for fine, coarse in reversed(levels))
        self.project = CONVOLUTIONS[dims](width, out_channels, 1)
        if conditions:
            self.embed = nn.Linear(conditions, embedded)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        check_input(x, self.in_channels, self.dims)
        given = 0 if condition is None else math.prod(condition.shape[1:])
        if given != self.conditions:
            raise ValueError(f"this UNet was built with conditions={self.conditions}, but got {given} for each sample")
        embedding = None if condition is None else self.embed(2 * condition.reshape(len(x), -1)).sin()
        x, skips = self.lift(x, embedding), []
        for block in self.down:
            skips.append(x)
            x = block(x, embedding)
        for block, skip in zip(self.up, reversed(skips)):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="nearest-exact")], dim=1), embedding)
        return self.project(F.gelu(x))
