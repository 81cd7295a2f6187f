"""Neighbourhood attention on one device: the fused kernel, on tiles of queries with the keys around them.

Tables that are made once say which rows each tile has. Only a bounded number of tiles is laid out at a time, and the
backward pass lays them out again. Tiles that need no halo are worked on while it, or its gradient, travels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..._torch import private
from ...devices import block_size, is_cpu
from ...layout.neighborhoods import Neighborhood
from ...tensor.spec import TensorMeta
from ..common import accumulating
from .halo_rows import HaloRows
from .kernels import BIAS_ALIGNMENT, EFFICIENT, NO_WEIGHT, ON_CPU, Kernel, has_fused_kernels
from .scores import Scores

Tensor = torch.Tensor

TILE_SIDES = {1: 32, 2: 8, 3: 4}  # by the grid's dims
ELEMENTS_ON_CPU = 1 << 20
MOST_TILES = 65535  # a CUDA kernel's grid has no more blocks along the batch
SMALLEST_BATCH = 1 / 16  # of the largest: fewer tiles are not worth launches of their own for the sake of overlap


class _Axis(NamedTuple):
    """The tiles along one axis, by positions in the blocks of queries and keys. Short ones repeat their last row."""

    queries: np.ndarray  # (tile, query)
    real: np.ndarray  # (tile, query): whether it is no repetition
    keys: np.ndarray  # (tile, key)
    pattern: np.ndarray  # (tile,): which of the few biases it has
    biases: np.ndarray  # (pattern, query, key): 0 within the window, and minus infinity outside


def _along(axis: Neighborhood, queries: range, longest: int) -> _Axis:
    first, last = np.array([(tile[0], tile[-1]) for tile in axis.tiles(queries, longest)]).T[..., None]
    rows = first + np.arange(0, (last - first).max() + 1, axis.dilation)
    own = np.minimum(rows, last) - queries.start
    starts = np.array([axis.window(row).start for row in queries])[own]
    slots = (starts - starts[:, :1]) // axis.dilation  # among the tile's keys, where each window starts
    steps = np.arange(slots.max() + axis.size)
    held = np.concatenate([np.arange(run.start, run.stop) for run in axis.keys_for(queries)])
    keys = (starts[:, :1] + np.minimum(steps, slots[:, -1:] + axis.size - 1) * axis.dilation) % axis.extent
    distinct, pattern = np.unique(slots, axis=0, return_inverse=True)
    place = steps - distinct[..., None]
    biases = np.where((place >= 0) & (place < axis.size), 0, -np.inf)
    return _Axis(own, rows <= last, np.searchsorted(held, keys), pattern.ravel(), biases)


def _across(tables: Sequence[np.ndarray], leading: int = 0) -> Iterator[np.ndarray]:
    """For each axis a table that ends in two dims, such as (tile, point): each becomes one of a dim for every axis."""
    dims = len(tables)
    for dim, table in enumerate(tables):
        yield np.expand_dims(table, [leading + other for other in range(2 * dims) if other % dims != dim])


class Batch(NamedTuple):
    """The tiles of one call of the kernel, by rows of the flattened queries and keys, tile after tile."""

    tiles: int
    queries: Tensor
    places: Tensor  # the same, but a spare row after the last for a repetition
    repeats: Tensor | None  # (tile, 1, query), if there are any
    keys: Tensor
    patterns: list[Tensor]  # for each axis, which of its biases each tile has
    biases: list[Tensor]  # for each axis (pattern, *queries, *keys), with size one along the other axes

    def take(self, rows: Tensor, index: Tensor) -> Tensor:
        """As the kernel has it: (tile, batch and head, point, width). Pairs of rows give a pair of those."""
        taken = rows.index_select(0, index).view(self.tiles, -1, *rows.shape[1:])
        return taken.permute(2, 0, 3, 1, 4) if rows.ndim == 4 else taken.transpose(1, 2)

    def bias(self) -> Tensor:
        """As the kernel has it, (tile, 1, query, key), in rows that it need not copy to align them."""
        *others, last = (biases.index_select(0, which) for biases, which in zip(self.biases, self.patterns))
        queries, keys = len(self.queries) // self.tiles, len(self.keys) // self.tiles
        bias = last.new_empty(self.tiles, 1, queries, keys + -keys % BIAS_ALIGNMENT)[..., :keys]
        by_axis = bias.view([max(sizes) for sizes in zip(*(part.shape for part in (*others, last)))])
        torch.add(last, functools.reduce(torch.add, others) if others else 0, out=by_axis)
        return bias


class Stages(NamedTuple):
    """Batches of the inner tiles, which have no key in the halo, and of the others."""

    inner: list[Batch]
    early: list[Batch]  # the first half of the inner tiles
    late: list[Batch]
    outer: list[Batch]


@functools.lru_cache(maxsize=64)
def _stages(
    axes: tuple[Neighborhood, ...], frame: tuple[range, ...], halo: HaloRows, row: TensorMeta, most_elements: int
) -> Stages:
    """For operands whose `row` is that of one point. A batch lays out about `most_elements`."""
    dims, points = len(axes), math.prod(map(len, frame))
    along = [_along(axis, rows, TILE_SIDES[dims]) for axis, rows in zip(axes, frame, strict=True)]
    counts = [len(axis.queries) for axis in along]
    numbers = np.arange(points).reshape([len(rows) for rows in frame])
    queries, real, keys = (
        table.reshape(math.prod(counts), -1)
        for table in (
            numbers[tuple(_across([axis.queries for axis in along]))],
            functools.reduce(np.logical_and, _across([axis.real for axis in along])),
            halo.rows_of_block()[tuple(_across([axis.keys for axis in along]))],
        )
    )
    at_once = most_elements // (keys.shape[1] * (queries.shape[1] + 2 * math.prod(row.shape)))
    at_once = min(max(at_once, 1), MOST_TILES)

    def kept(table: np.ndarray, dtype: torch.dtype) -> Tensor:
        with private.outside_tracing():
            return torch.from_numpy(table).to(row.device, dtype)

    def batch(tiles: np.ndarray) -> Batch:
        return Batch(
            len(tiles),
            kept(queries[tiles].ravel(), torch.int32),
            kept(np.where(real[tiles], queries[tiles], points).ravel(), torch.int64),
            None if real[tiles].all() else kept(~real[tiles, None], torch.bool),
            kept(keys[tiles].ravel(), torch.int32),
            [kept(axis.pattern[at], torch.int32) for axis, at in zip(along, np.unravel_index(tiles, counts))],
            biases,
        )

    def batches(tiles: np.ndarray) -> list[Batch]:
        return list(map(batch, np.array_split(tiles, math.ceil(len(tiles) / at_once)))) if len(tiles) else []

    biases = [kept(table, row.dtype) for table in _across([axis.biases for axis in along], leading=1)]
    is_inner = keys.max(1) < points
    if is_inner.all() or is_inner.sum() < 2 * SMALLEST_BATCH * at_once:
        return Stages([], [], [], batches(np.arange(len(keys))))
    inner = np.flatnonzero(is_inner)
    return Stages(*map(batches, (inner, *np.array_split(inner, 2), np.flatnonzero(~is_inner))))


def _rows(block: Tensor) -> Tensor:
    """(batch, *grid, heads, width) as (point, batch and head, width)."""
    batch, *_, heads, width = block.shape
    return block.movedim(0, -3).reshape(-1, batch * heads, width)


def _block(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of the first rows as (batch, *grid, heads, width)."""
    batch, *grid, heads, _ = shape
    return rows[: math.prod(grid)].view(*grid, batch, heads, -1).movedim(-3, 0)


def _untiled(tiles: Tensor, dtype: torch.dtype) -> Tensor:
    return tiles.transpose(1, 2).flatten(0, 1).to(dtype)


def _kernel(q: Tensor) -> Kernel:
    if is_cpu(q.device):
        return ON_CPU
    return EFFICIENT if has_fused_kernels(q) else Scores()


class TiledAttention:
    """For the queries in `frame`. The keys and values that it is given lie there too, and `halo` brings the others."""

    def __init__(self, axes: Sequence[Neighborhood], frame: Sequence[range], halo: HaloRows, scale: float) -> None:
        self.axes, self.frame, self.halo, self.scale = tuple(axes), tuple(frame), halo, scale

    def _stages(self, q: Tensor) -> Stages:
        row = TensorMeta.contiguous(tuple(q.shape[1:]), q.dtype, q.device)
        return _stages(self.axes, self.frame, self.halo, row, block_size(q.device, ELEMENTS_ON_CPU))

    def _pairs(self, k: Tensor, v: Tensor) -> Tensor:
        """(point, 2, batch and head, width), with room for the halo after this rank's own points."""
        pairs = k.new_empty(self.halo.rows, 2, k.shape[0] * k.shape[-2], k.shape[-1])
        for rows, block in zip(pairs.unbind(1), (k, v), strict=True):
            _block(rows, block.shape).copy_(block)
        return pairs

    def forward(self, queries: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the result, and the log-sum-exp with a last dim of 1."""
        pairs = self._pairs(k, v)
        arrival, q = self.halo.fetch(pairs), _rows(queries)
        out = q.new_empty(len(q) + 1, *q.shape[1:])
        lse = q.new_empty(*out.shape[:2], 1, dtype=accumulating(q.dtype))
        stages = self._stages(q)

        def work(batches: Sequence[Batch]) -> None:
            for batch in batches:
                tiles, (keys, values) = batch.take(q, batch.queries), batch.take(pairs, batch.keys).unbind()
                part, weight = _kernel(q).forward(tiles, keys, values, batch.bias(), False, self.scale)
                del tiles, keys, values
                out.index_copy_(0, batch.places, _untiled(part, out.dtype))
                lse.index_copy_(0, batch.places, _untiled(weight[..., None], lse.dtype))

        work(stages.inner)
        arrival.wait()
        work(stages.outer)
        return _block(out, queries.shape).contiguous(), _block(lse, queries.shape).contiguous()

    def backward(self, *blocks: Tensor) -> list[Tensor]:
        """Takes the result's gradient, and the operands and results of `forward`. Sums in float32 or wider."""
        pairs, shape = self._pairs(*blocks[2:4]), blocks[1].shape
        arrival = self.halo.fetch(pairs)
        grad, q, out, lse = map(_rows, (*blocks[:2], *blocks[4:]))
        grad_q, totals = q.new_empty(len(q) + 1, *q.shape[1:]), torch.zeros_like(pairs, dtype=lse.dtype)
        stages, (grad_k, grad_v) = self._stages(q), totals.unbind(1)

        def work(batches: Sequence[Batch], pairs: Tensor) -> None:
            for batch in batches:
                grads, queries, results, weights = (batch.take(rows, batch.queries) for rows in (grad, q, out, lse))
                weights = weights[..., 0]
                if batch.repeats is not None:
                    weights.masked_fill_(batch.repeats, NO_WEIGHT)
                operands = grads, queries, *batch.take(pairs, batch.keys).unbind(), results, weights
                parts = _kernel(q).backward(*operands, bias=batch.bias(), causal=False, scale=self.scale)
                del operands, grads, queries, results
                grad_q.index_copy_(0, batch.places, _untiled(parts.pop(0), q.dtype))
                for total in (grad_k, grad_v):
                    total.index_add_(0, batch.keys, _untiled(parts.pop(0), total.dtype))

        work(stages.early, pairs)
        arrival.wait()
        work(stages.outer, pairs)
        add_returned = self.halo.give_back(totals)
        work(stages.late, pairs)
        del pairs
        add_returned()
        copies = (
            _block(t, shape).to(q.dtype, copy=True, memory_format=torch.contiguous_format) for t in (grad_k, grad_v)
        )
        return [_block(grad_q, shape).contiguous(), *copies]
