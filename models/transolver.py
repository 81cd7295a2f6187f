"""Transolver (Wu et al. 2024): attention among a few learned slices of a point cloud, in place of its points."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .cloud import Embedding, check_cloud, mlp


class SliceAttention(nn.Module):
    """Each head deals every point out to its slices, lets the slices' means attend to each other, and deals back.

    Linear maps commute with means, so those of values and results are applied to the few slices, not to the points.
    For each point, the backward pass then needs only the input and the shares.
    """

    def __init__(self, width: int, heads: int, slices: int) -> None:
        super().__init__()
        self.heads = heads
        self.assign = nn.Linear(width, heads * slices)
        nn.init.normal_(self.assign.weight, std=2 * width**-0.5)  # slices that start alike are slow to part
        self.qkv = nn.Parameter(torch.randn(heads, width, 3 * width // heads) * width**-0.5)
        self.mix = nn.Parameter(torch.randn(heads, width // heads, width) * width**-0.5 / 2)

    def forward(self, x: Tensor) -> Tensor:
        shares = self.assign(x).unflatten(-1, (self.heads, -1)).softmax(-1).flatten(-2)
        # The only sums over points. In one tensor, they take one message where the points are split.
        sums = torch.cat([shares.mT @ x, shares.sum(1).unsqueeze(-1)], dim=-1)
        means = sums[..., :-1] / (sums[..., -1:] + 1e-5)
        q, k, v = (rearrange(means, "b (h s) c -> b h s c", h=self.heads) @ self.qkv).chunk(3, dim=-1)
        slices = (v + F.scaled_dot_product_attention(q, k, v)) @ self.mix
        return shares @ rearrange(slices, "b h s c -> b (h s) c")


class Block(nn.Module):
    def __init__(self, width: int, heads: int, slices: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), SliceAttention(width, heads, slices))
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class Transolver(nn.Module):
    """Maps features (batch, points, in_channels) at positions (batch, points, dims) to (batch, points, out_channels).

    The batch axis may be left out. Positions should span about one unit. Time and memory are linear in the points.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        width: int = 64,
        depth: int = 4,
        heads: int = 4,
        slices: int = 16,
    ) -> None:
        super().__init__()
        if min(width, depth, heads, slices) < 1 or width % heads:
            raise ValueError(
                "Transolver needs depth, heads and slices of at least 1 and a width that heads divides, "
                f"but got depth={depth}, heads={heads}, slices={slices}, width={width}"
            )
        self.in_channels, self.dims = in_channels, dims
        self.embed = Embedding(in_channels, dims, width)
        self.blocks = nn.ModuleList(Block(width, heads, slices) for _ in range(depth))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, out_channels))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        check_cloud(x, positions, self.in_channels, self.dims)
        if x.dim() == 2:
            return self.forward(x[None], positions[None]).squeeze(0)
        x = self.embed(x, positions)
        for block in self.blocks:
            x = block(x)
        return self.project(x)
