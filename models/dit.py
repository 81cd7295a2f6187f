"""The diffusion transformer (Peebles and Xie 2023) on grids of any size in 1 to 3 dims."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from domain_parallel import neighborhood_attention

from .grid import check_input, coordinates, pad, periodic_flags

Attention = Callable[[Tensor, int], Tensor]  # from each token's queries, keys and values, and the number of heads


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def modulated_norm(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) * (1 + scale) + shift


def attend_to_all(qkv: Tensor, heads: int) -> Tensor:
    q, k, v = rearrange(qkv, "b n (qkv h d) -> qkv b h n d", qkv=3, h=heads).unbind(0)
    return rearrange(F.scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)")


def attend_nearby(
    qkv: Tensor, heads: int, grid: Sequence[int], window: int, dilation: int, periodic: Sequence[bool]
) -> Tensor:
    """Along an axis that is too short for them, the dilation and then the window shrink."""
    sizes = [min(window, n) for n in grid]
    dilations = [min(dilation, n // size) for n, size in zip(grid, sizes)]
    q, k, v = qkv.unflatten(1, grid).unflatten(-1, (3, heads, -1)).unbind(-3)
    out = neighborhood_attention(q, k, v, sizes, dilations, periodic or False)
    return out.flatten(-2).flatten(1, -2)


class Positions(nn.Module):
    """Adds sines and cosines of each token's place in the domain. Every grid axis has its own share of the channels."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, width: int, periodic: Sequence[bool]) -> None:
        super().__init__()
        dims = len(periodic)
        count = width // (2 * dims)
        frequencies, phases = torch.zeros(2, dims, width)
        for axis, wraps in enumerate(periodic):
            start = 2 * count * axis
            halves = 2 * torch.logspace(0, 5, count, base=2).round() if wraps else torch.logspace(0, 6, count, base=2)
            frequencies[axis, start : start + 2 * count] = math.pi * halves.repeat(2)
            phases[axis, start + count : start + 2 * count] = math.pi / 2
        self.register_buffer("frequencies", frequencies.clone(), persistent=False)
        self.register_buffer("phases", phases.clone(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        for position, frequencies, phases in zip(coordinates(tokens), self.frequencies, self.phases):
            tokens = tokens + torch.sin(position * frequencies + phases).to(tokens.dtype)
        return tokens


class Conditioning(nn.Module):
    """Embeds a few scalars for each sample, such as a noise level. Without any, the embedding is a learned constant."""

    def __init__(self, conditions: int, width: int) -> None:
        super().__init__()
        self.conditions = conditions
        self.constant = nn.Parameter(torch.randn(1, width))
        if conditions:
            self.mlp = nn.Sequential(nn.Linear(conditions * 64, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, condition: Tensor | None) -> Tensor:
        given = 0 if condition is None else math.prod(condition.shape[1:])
        if given != self.conditions:
            raise ValueError(f"this DiT was built with conditions={self.conditions}, but got {given} for each sample")
        embedding: Tensor = self.constant
        if condition is not None:
            # Frequencies from 1e-3 to 10 serve step numbers up to a thousand as well as values of order one.
            frequencies = torch.logspace(-3, 1, 32, device=condition.device, dtype=embedding.dtype)
            angles = condition.reshape(-1, given, 1) * frequencies
            embedding = embedding + self.mlp(torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1))
        return F.silu(embedding).unsqueeze(1)


class Block(nn.Module):
    """Attention and an MLP under adaLN-Zero: both gates start at zero, so a new block is the identity."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = zero_linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, embedding: Tensor, attend: Attention = attend_to_all) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(embedding).chunk(6, dim=-1)
        tokens = tokens + gate1 * self.mix(attend(self.qkv(modulated_norm(tokens, shift1, scale1)), self.heads))
        return tokens + gate2 * self.mlp(modulated_norm(tokens, shift2, scale2))


class DiT(nn.Module):
    """Maps (batch, in_channels, *grid) to (batch, out_channels, *grid), for any grid of `dims` axes.

    A grid that `patch` does not divide is extended with zeros, and the result cropped. With `conditions` above zero,
    `forward` also takes that many scalars for each sample, as (batch, conditions).

    With `window`, a token attends only to that many tokens around it along each axis, so the cost is linear in the
    grid. In every second block they lie `dilation` apart. Along the axes that `periodic` flags, the
    windows, the positions' waves and the extension wrap round.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        patch: int = 4,
        width: int = 64,
        depth: int = 4,
        heads: int = 4,
        conditions: int = 0,
        window: int | None = None,
        dilation: int = 1,
        periodic: Sequence[bool] = (),
    ) -> None:
        super().__init__()
        if min(patch, depth, heads) < 1 or width < 2 * dims or width % heads:
            raise ValueError(
                f"DiT needs patch, depth and heads of at least 1 and a width of at least {2 * dims} that heads "
                f"divides, but got patch={patch}, depth={depth}, heads={heads}, width={width}"
            )
        if dilation < 1 or (dilation > 1 if window is None else window < 1):
            raise ValueError(f"DiT's dilation needs a window, and both are at least 1, but got {dilation=}, {window=}")
        self.in_channels, self.dims, self.patch = in_channels, dims, patch
        self.window, self.dilation, self.periodic = window, dilation, periodic_flags(periodic, dims)
        self.embed = nn.Linear(in_channels * patch**dims, width)
        self.positions = Positions(width, self.periodic)
        self.conditioning = Conditioning(conditions, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.modulation = zero_linear(width, 2 * width)
        self.project = zero_linear(width, out_channels * patch**dims)

    def attention(self, grid: Sequence[int], block: int) -> Attention:
        if self.window is None:
            return attend_to_all
        dilation = self.dilation if block % 2 else 1
        return functools.partial(
            attend_nearby, grid=grid, window=self.window, dilation=dilation, periodic=self.periodic
        )

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        check_input(x, self.in_channels, self.dims)
        grid = x.shape[2:]
        axes = range(self.dims)
        as_field = "b c " + " ".join(f"(n{i} p{i})" for i in axes)
        as_patches = f"b {' '.join(f'n{i}' for i in axes)} (c {' '.join(f'p{i}' for i in axes)})"
        patch = {f"p{i}": self.patch for i in axes}

        x = pad(x, [(0, -n % self.patch) for n in grid], self.periodic)
        tokens = self.positions(self.embed(rearrange(x, f"{as_field} -> {as_patches}", **patch)))
        token_grid = tokens.shape[1:-1]
        tokens = tokens.flatten(1, -2)

        embedding = self.conditioning(condition)
        for number, block in enumerate(self.blocks):
            tokens = block(tokens, embedding, self.attention(token_grid, number))
        tokens = self.project(modulated_norm(tokens, *self.modulation(embedding).chunk(2, dim=-1)))

        y = rearrange(tokens.unflatten(1, token_grid), f"{as_patches} -> {as_field}", **patch)
        return y[(..., *(slice(n) for n in grid))]
