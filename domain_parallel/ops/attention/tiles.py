"""Neighbourhood attention on one device: the fused kernel, on tiles of queries with the keys around them.

Only a bounded number of tiles is laid out at a time, and the backward pass lays them out again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...comm.redistribute import indices
from ...devices import block_size, is_cpu
from ...layout.neighborhoods import Neighborhood
from ..common import accumulating
from .kernels import EFFICIENT, ON_CPU, Kernel, has_fused_kernels
from .scores import Scores

Tensor = torch.Tensor

TILE_SIDES = {1: 32, 2: 8, 3: 4}  # by the grid's dims
ELEMENTS_ON_CPU = 1 << 20
MOST_TILES = 65535  # a CUDA kernel's grid has no more blocks along the batch


class Tiles(NamedTuple):
    """Positions in the flattened blocks of queries and keys. Short tiles are filled up with their last row."""

    queries: Tensor  # (tile, query)
    real: Tensor  # (tile, query): whether it is no filling
    keys: Tensor  # (tile, key)
    bias: Tensor  # (tile, query, key): 0 within the window, and minus infinity outside


@functools.lru_cache(maxsize=64)
def _along(axis: Neighborhood, queries: range, longest: int, device: torch.device) -> tuple[Tensor, ...]:
    """Like `Tiles`, for one axis. For the bias it has the slot among the keys at which each window starts."""
    first, last = torch.tensor([(tile[0], tile[-1]) for tile in axis.tiles(queries, longest)]).T[..., None]
    rows = first + torch.arange(0, int((last - first).max()) + 1, axis.dilation)
    own = rows.minimum(last) - queries.start
    starts = torch.tensor([axis.window(row).start for row in queries])[own]
    slots = (starts - starts[:, :1]) // axis.dilation
    steps = torch.arange(int(slots.max()) + axis.size).minimum(slots[:, -1:] + axis.size - 1)
    held = indices(axis.keys_for(queries), own.device)
    keys = torch.searchsorted(held, (starts[:, :1] + steps * axis.dilation) % axis.extent)
    return tuple(table.to(device) for table in (own, rows <= last, keys, slots))


def _rows(block: Tensor) -> Tensor:
    """(batch, *grid, heads, width) as (point, batch and head, width)."""
    return block.movedim(0, -3).flatten(0, -4).flatten(1, 2).contiguous()


def _block(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape[1:-2], shape[0], *shape[-2:]).movedim(-3, 0).contiguous()


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """As the kernel has it: (tile, batch and head, point, width)."""
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _untiled(tiles: Tensor) -> Tensor:
    return tiles.transpose(1, 2).flatten(0, 1)


class TiledAttention:
    """For the `queries` of each axis. Keys and values hold the rows that `keys_for` names."""

    def __init__(self, axes: Sequence[Neighborhood], queries: Sequence[range], scale: float) -> None:
        self.axes, self.queries, self.scale = axes, queries, scale

    def _tiles(self, q: Tensor) -> Iterator[Tiles]:
        side = TILE_SIDES[len(self.axes)]
        tables = [_along(axis, rows, side, q.device) for axis, rows in zip(self.axes, self.queries)]
        counts = [len(table[0]) for table in tables]
        queries, keys = (math.prod(table[at].shape[1] for table in tables) for at in (0, 2))
        at_once = block_size(q.device, ELEMENTS_ON_CPU) // (keys * (queries + 2 * q[0].numel()))
        at_once = min(max(at_once, 1), MOST_TILES)
        for numbers in torch.arange(math.prod(counts), device=q.device).split(at_once):
            origin = numbers.new_zeros(len(numbers), 1)
            tiles = Tiles(origin, origin == 0, origin, q.new_zeros(len(numbers), 1, 1))
            for dim, table in enumerate(tables):
                which = numbers // math.prod(counts[dim + 1 :]) % counts[dim]
                tiles = self._extended(tiles, dim, *(column[which] for column in table))
            yield tiles

    def _extended(self, tiles: Tiles, dim: int, queries: Tensor, real: Tensor, keys: Tensor, slots: Tensor) -> Tiles:
        """The product of tiles with those of one more axis."""
        axis, rows = self.axes[dim], self.queries[dim]
        place = torch.arange(keys.shape[1], device=keys.device) - slots[..., None]
        bias = tiles.bias.new_zeros(place.shape).masked_fill_((place < 0) | (place >= axis.size), -math.inf)
        return Tiles(
            (tiles.queries[..., None] * len(rows) + queries[:, None]).flatten(1),
            (tiles.real[..., None] & real[:, None]).flatten(1),
            (tiles.keys[..., None] * sum(map(len, axis.keys_for(rows))) + keys[:, None]).flatten(1),
            (tiles.bias[:, :, None, :, None] + bias[:, None, :, None, :]).flatten(3).flatten(1, 2),
        )

    @staticmethod
    def _kernel(q: Tensor) -> Kernel:
        if is_cpu(q.device):
            return ON_CPU
        return EFFICIENT if has_fused_kernels(q) else Scores()

    def forward(self, *blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Takes queries, keys and values. Gives the result, and the log-sum-exp with a last dim of 1."""
        q, k, v = map(_rows, blocks)
        out, lse = torch.empty_like(q), torch.empty_like(q[..., :1], dtype=accumulating(q.dtype))
        kernel = self._kernel(q).forward
        for queries, _, keys, bias in self._tiles(q):
            part, weight = kernel(_take(q, queries), _take(k, keys), _take(v, keys), bias[:, None], False, self.scale)
            out.index_copy_(0, queries.flatten(), _untiled(part))
            lse.index_copy_(0, queries.flatten(), _untiled(weight[..., None]))
        return _block(out, blocks[0].shape), _block(lse, (*blocks[0].shape[:-1], 1))

    def backward(self, *blocks: Tensor) -> list[Tensor]:
        """Takes the result's gradient, and the operands and results of `forward`. Sums in float32 or wider."""
        grad, q, k, v, out, lse = map(_rows, blocks)
        totals = [torch.zeros_like(rows, dtype=lse.dtype) for rows in (q, k, v)]
        kernel = self._kernel(q).backward
        for queries, real, keys, bias in self._tiles(q):
            parts = kernel(
                _take(grad, queries).mul_(real[:, None, :, None]),
                *(_take(q, queries), _take(k, keys), _take(v, keys), _take(out, queries), _take(lse, queries)[..., 0]),
                bias=bias[:, None],
                causal=False,
                scale=self.scale,
            )
            for total, index, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total.index_add_(0, index.flatten(), _untiled(part).to(total.dtype))
        return [_block(total, block.shape) for total, block in zip(totals, blocks[1:4], strict=True)]
