"""The UNet (Ronneberger et al. 2015), with residual blocks and group norm."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .grid import check_input

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, dims: int, stride: int = 1) -> None:
        super().__init__()
        self.enter = CONVOLUTIONS[dims](inputs, outputs, 3, stride, padding=1)
        self.norm = nn.GroupNorm(math.gcd(outputs, 4), outputs)
        self.refine = CONVOLUTIONS[dims](outputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return x + self.refine(F.gelu(self.norm(x)))


class UNet(nn.Module):
    """Maps (batch, in_channels, *grid) to (batch, out_channels, *grid), for any grid of `dims` axes.

    Each of the `depth` levels below the first halves the grid, rounding up, and doubles the `width`.
    """

    def __init__(self, in_channels: int, out_channels: int, dims: int, *, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        if dims not in CONVOLUTIONS or min(width, depth) < 1:
            raise ValueError(f"UNet needs 1 to 3 dims, and width and depth of at least 1, not {dims}, {width}, {depth}")
        self.in_channels, self.dims = in_channels, dims
        levels = list(pairwise(width * 2**level for level in range(depth + 1)))
        self.lift = Block(in_channels, width, dims)
        self.down = nn.ModuleList(Block(fine, coarse, dims, stride=2) for fine, coarse in levels)
        self.up = nn.ModuleList(Block(fine + coarse, fine, dims) for fine, coarse in reversed(levels))
        self.project = CONVOLUTIONS[dims](width, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self.in_channels, self.dims)
        x, skips = self.lift(x), []
        for block in self.down:
            skips.append(x)
            x = block(x)
        for block, skip in zip(self.up, reversed(skips)):
            x = block(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="nearest-exact")], dim=1))
        return self.project(F.gelu(x))
