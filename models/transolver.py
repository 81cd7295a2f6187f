"""Transolver (Wu et al. 2024): attention among a few learned slices of a point cloud, in place of its points."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .cloud import Embedding, check_cloud, mlp


class Nearness(nn.Module):
    """Scores each point for each slice by its distance from a fixed place in the unit cube.

    So slices start out as patches of the domain, which they would take long to learn. Later heads have wider ones.
    """

    centres: Tensor
    sharpness: Tensor

    def __init__(self, dims: int, heads: int, slices: int) -> None:
        super().__init__()
        sharpness = 4 * slices ** (2 / dims) * torch.linspace(0, -1, heads).exp().repeat_interleave(slices)
        centres = torch.quasirandom.SobolEngine(dims).draw(heads * slices).to(sharpness.device)
        self.register_buffer("centres", centres, persistent=False)
        self.register_buffer("sharpness", sharpness, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        terms = torch.cat([positions, positions.square().sum(-1, keepdim=True)], dim=-1)
        factors = F.pad(2 * self.centres, (0, 1), value=-1) * self.sharpness[:, None]
        with torch.autocast(positions.device.type, enabled=False):
            scores = F.linear(terms.to(factors.dtype), factors, -self.sharpness * self.centres.square().sum(-1))
        return scores.clamp(min=-20)  # lower ones would give denormal shares, which are slow


class SliceAttention(nn.Module):
    """Each head deals every point out to its slices, lets the slices' means attend to each other, and deals back.

    Linear maps commute with means, so those of values and results are applied to the few slices, not to the points.
    For each point, the backward pass then needs only the input and the shares.
    """

    def __init__(self, width: int, heads: int, slices: int) -> None:
        super().__init__()
        self.heads = heads
        self.assign = nn.Linear(width, heads * slices)
        self.qkv = nn.Parameter(torch.randn(heads, width, 3 * width // heads) * width**-0.5)
        self.mix = nn.Parameter(torch.randn(heads, width // heads, width) * width**-0.5 / 2)

    def forward(self, x: Tensor, nearness: Tensor) -> Tensor:
        shares = (self.assign(x) + nearness).unflatten(-1, (self.heads, -1)).softmax(-1).flatten(-2)
        # The only sums over points. In one tensor, they take one message where the points are split.
        sums = torch.cat([shares.mT @ x, shares.sum(1).unsqueeze(-1)], dim=-1)
        means = sums[..., :-1] / (sums[..., -1:] + 1e-5)
        q, k, v = (rearrange(means, "b (h s) c -> b h s c", h=self.heads) @ self.qkv).chunk(3, dim=-1)
        slices = (v + F.scaled_dot_product_attention(q, k, v)) @ self.mix
        return shares @ rearrange(slices, "b h s c -> b (h s) c")


class Block(nn.Module):
    def __init__(self, width: int, heads: int, slices: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = SliceAttention(width, heads, slices)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))

    def forward(self, x: Tensor, nearness: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x), nearness)
        return x + self.mlp(x)


class Transolver(nn.Module):
    """Maps features (batch, points, in_channels) at positions (batch, points, dims) to (batch, points, out_channels).

    The batch axis may be left out. Positions should fill about the unit cube. The cost is linear in the points.
    """

    uses_neighbors = False  # so any cut of the points is as good as another

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        width: int = 64,
        depth: int = 4,
        heads: int = 2,
        slices: int = 64,
    ) -> None:
        super().__init__()
        if min(width, depth, heads, slices) < 1 or width % heads:
            raise ValueError(
                "Transolver needs depth, heads and slices of at least 1 and a width that heads divides, "
                f"but got depth={depth}, heads={heads}, slices={slices}, width={width}"
            )
        self.in_channels, self.dims = in_channels, dims
        self.embed = Embedding(in_channels, dims, width)
        self.nearness = Nearness(dims, heads, slices)
        self.blocks = nn.ModuleList(Block(width, heads, slices) for _ in range(depth))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, out_channels))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        check_cloud(x, positions, self.in_channels, self.dims)
        if x.dim() == 2:
            return self.forward(x[None], positions[None]).squeeze(0)
        x, nearness = self.embed(x, positions), self.nearness(positions)
        for block in self.blocks:
            x = block(x, nearness)
        return self.project(x)
