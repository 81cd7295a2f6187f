"""The two passes of attention over blocks of keys that lie on other ranks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ...comm import transport
from ...comm.mesh import MeshInfo, is_playing
from ...comm.redistribute import indices
from ...comm.transport import Exchange, Tensors
from ...devices import ask_early
from ...layout.cut import Coordinate
from ...layout.ring_schedule import HEADS, TOKENS, Ring, Tile
from ..common import accumulating
from .kernels import NO_WEIGHT, ON_CPU, Attended, Kernel
from .masks import Mask, part_of
from .modified import Modified
from .scores import Scores

Tensor = torch.Tensor
TileGradients = Callable[[Tile, Sequence[Tensor]], list[Tensor]]  # of the keys and values that it is given


def _share(new: Tensor, old: Tensor) -> Tensor:
    """The weight of a new block among all so far, from the log-sum-exp of each."""
    return (new - old).sigmoid_().nan_to_num_(0)[..., None]


def _empty_by_token(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Unset memory in the order that the kernels' results have, so that those are sent without a copy."""
    batch, heads, tokens, width = shape
    return like.new_empty(batch, tokens, heads, width).transpose(HEADS, TOKENS)


class _Sum:
    """A sum of results for some tokens each. It takes no memory before the first, and may keep that one."""

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        self.shape, self.like = like.shape, like.new_empty(0, dtype=dtype)
        self._total: Tensor | None = None

    def add(self, part: Tensor, tokens: slice) -> None:
        if self._total is None and part.shape == self.shape:
            self._total = part.to(self.like.dtype)
        else:
            self.total()[:, :, tokens].add_(part)

    def total(self) -> Tensor:
        if self._total is None:
            self._total = _empty_by_token(self.like, self.shape).zero_()
        return self._total


def _pair(block: Tensor) -> Sequence[Tensor]:
    """A block, which is one message of (2, batch, tokens, heads, width), as keys and values."""
    return block.transpose(1 + HEADS, 1 + TOKENS).unbind()


class RingAttention:
    """One call's two passes, on the tensors that this rank attends with. Results are merged by their log-sum-exp.

    The keys go round in so many `laps`, which bounds the memory that visiting blocks and their gradients take.
    """

    def __init__(self, mesh: MeshInfo, ring: Ring, laps: int, kernel: Kernel, scale: float) -> None:
        self.mesh, self.ring, self.laps, self.kernel, self.scale = mesh, ring, laps, kernel, scale
        self._has_swallowed_rows: Callable[[], bool] = lambda: False

    def _new_block(self, k: Tensor, owner: Coordinate, lap: int, dtype: torch.dtype | None = None) -> Tensor:
        batch, heads, _, width = k.shape
        tokens = sum(len(run) for _, run in self.ring.block(owner, lap, self.laps))
        return k.new_empty(2, batch, tokens, heads, width, dtype=dtype)

    def _own_runs(self, block: Tensor, lap: int) -> Iterator[tuple[slice, Sequence[Tensor]]]:
        """For each run in a block of this rank's keys: its place among them, and the block's pair of views."""
        runs = self.ring.block(self.mesh.me, lap, self.laps)
        parts = block.split([len(run) for _, run in runs], 1 + HEADS) if runs else ()
        return ((slice(at, at + len(run)), _pair(part)) for (at, run), part in zip(runs, parts, strict=True))

    def _own_block(self, k: Tensor, v: Tensor, lap: int) -> Tensor:
        block = self._new_block(k, self.mesh.me, lap)
        for tokens, (keys, values) in self._own_runs(block, lap):
            keys.copy_(k[:, :, tokens])
            values.copy_(v[:, :, tokens])
        return block

    def _pass_on(self, leaving: Sequence[Tensor], arriving: Sequence[Tensor]) -> Exchange:
        """Start to send blocks to the next rank of the ring, and to receive those of the one before."""
        owners = self.ring.owners
        sends = [(owners[-1], block) for block in leaving if block.numel()]
        return Exchange(self.mesh, sends, [(owners[1], block) for block in arriving if block.numel()])

    def _visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tile, Sequence[Tensor]]]:
        """Each tile, with the keys and values that it refers to. The next block travels while the caller works."""
        owners = self.ring.owners
        for lap in range(self.laps):
            held = [self._own_block(k, v, lap)] if len(owners) > 1 else []
            for step, owner in enumerate(owners):
                arriving = [self._new_block(k, following, lap) for following in owners[step + 1 : step + 2]]
                exchange = self._pass_on(held if arriving else [], arriving)
                for tile in self.ring.tiles(owner, lap, self.laps):
                    yield tile, _pair(held[0]) if step else (k, v)
                exchange.wait()
                held = arriving

    def _kernel_for(self, tile: Tile, device: torch.device, grad_mask: Tensor | None = None) -> Kernel:
        if isinstance(self.kernel, Modified):
            return dataclasses.replace(self.kernel, tile=tile, box=self.ring.box(self.ring.q, self.mesh.me) or ())
        if not isinstance(self.kernel, Scores):
            return self.kernel
        counters = self._counters(tile, device) if self.kernel.dropout else None
        grad_bias = None if grad_mask is None else part_of(grad_mask, tile.queries, tile.global_keys)
        return dataclasses.replace(self.kernel, counters=counters, grad_bias=grad_bias)

    def _counters(self, tile: Tile, device: torch.device) -> tuple[Tensor, Tensor]:
        """A column and a row, whose sum is the global index of each of a tile's scores."""
        q, keys = self.ring.q.home, self.ring.k.home.shape[TOKENS]
        batch, heads, queries = (indices(runs, device) for runs in self.ring.box(self.ring.q, self.mesh.me) or ())
        rows = (batch[:, None, None] * q.shape[HEADS] + heads[:, None]) * q.shape[TOKENS] + queries[tile.queries]
        return rows[..., None] * keys, torch.arange(tile.global_keys.start, tile.global_keys.stop, device=device)

    def _run(self, function: Callable[[], Tensors], operands: Tensors, mask: Mask | None) -> Tensors:
        key = self.ring, self.laps, type(self.kernel).__name__, getattr(self.kernel, "dropout", 0)
        return function() if mask else transport.current.repeatable(key, function, operands)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> Attended:
        out, lse = self._run(lambda: self._forward(q, k, v, mask), (q, k, v), mask)
        return out, lse

    def backward(self, tensors: Tensors, mask: Mask | None, grad_mask: Tensor | None) -> list[Tensor]:
        """Takes the result's gradient, and the operands and results of `forward`. Adds to `grad_mask`."""
        return list(self._run(lambda: self._backward(tensors, mask, grad_mask), tensors, mask))

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> Attended:
        q, wide = mask.queries(q) if mask else q, accumulating(q.dtype)
        if mask and mask.swallowed is not None and self.kernel is not ON_CPU and not is_playing():
            self._has_swallowed_rows = ask_early(mask.swallowed.any())

        def nothing() -> Attended:
            return torch.zeros_like(q, dtype=wide), q.new_full(q.shape[:3], -math.inf, dtype=wide)

        merged: Attended | None = None
        for tile, block in self._visits(k, v):
            rows, bias = (slice(None), slice(None), tile.queries), mask.bias(tile) if mask else None
            operands = q[rows], block[0][:, :, tile.keys], block[1][:, :, tile.keys], bias
            part, weight = self._kernel_for(tile, q.device).forward(*operands, tile.causal, self.scale)
            if mask and bias is not None:
                blind = mask.blind(bias)
                part, weight = part.masked_fill_(blind[..., None], 0), weight.masked_fill(blind, -math.inf)
            if merged is None and part.shape == q.shape:
                merged = part, weight
            else:
                out, lse = merged = (merged[0].to(wide), merged[1]) if merged else nothing()
                out[rows].lerp_(part.to(wide), _share(weight, lse[rows]))
                torch.logaddexp(lse[rows], weight, out=lse[rows])
            del part, bias, operands, block
        out, lse = merged or nothing()
        return out.to(q.dtype), lse.masked_fill_(lse == -math.inf, 0) if mask else lse

    def _backward(self, tensors: Tensors, mask: Mask | None, grad_mask: Tensor | None) -> list[Tensor]:
        grad, given, k, v, out, lse = tensors
        grad_q, *totals = (_Sum(tensor, accumulating(k.dtype)) for tensor in (given, k, v))
        if mask and self.kernel is ON_CPU:  # swallowed rows then get the gradient that this kernel gives on the whole
            lse = mask.undo_lift(lse)
        swallowed = mask.swallowed if mask and self._has_swallowed_rows() else None
        q = mask.queries(given) if mask else given

        def work(tile: Tile, block: Sequence[Tensor]) -> list[Tensor]:
            rows, keys = (slice(None), slice(None), tile.queries), (slice(None), slice(None), tile.keys)
            operands = grad[rows], q[rows], block[0][keys], block[1][keys], out[rows], lse[rows]
            kernel, bias = self._kernel_for(tile, q.device, grad_mask), mask.bias(tile) if mask else None
            parts = kernel.backward(*operands, bias=bias, causal=tile.causal, scale=self.scale)
            if swallowed is not None:
                # With zero queries, these rows gave the keys no gradient. Zero keys give the same scores, and do.
                only_these = lse[rows].where(swallowed.expand(*lse.shape, 1)[rows][..., 0], NO_WEIGHT)
                again = grad[rows], given[rows], torch.zeros_like(operands[2]), operands[3], out[rows], only_these
                kernel = self._kernel_for(tile, q.device)
                parts[1] += kernel.backward(*again, bias=bias, causal=tile.causal, scale=self.scale)[1]
            grad_q.add(parts[0], tile.queries)
            return parts[1:]

        for lap in range(self.laps):
            self._backward_lap(lap, k, v, work, totals)
        return [total.total().to(k.dtype) for total in (grad_q, *totals)]

    def _backward_lap(self, lap: int, k: Tensor, v: Tensor, work: TileGradients, totals: Sequence[_Sum]) -> None:
        """A block's gradient follows it at a distance of one step, and so ends at its owner.

        A rank works on half of its own keys while the first block comes, and on the others while their gradient does.
        """
        ring, owners, wide = self.ring, self.ring.owners, accumulating(k.dtype)

        def work_on_own(tiles: Sequence[Tile]) -> None:
            for tile in tiles:
                for total, part in zip(totals, work(tile, (k, v)), strict=True):
                    total.add(part, tile.keys)

        own = ring.tiles(owners[0], lap, self.laps, parts=min(len(owners), 2))
        if len(owners) == 1:
            return work_on_own(own)
        block = self._new_block(k, owners[1], lap)
        exchange = self._pass_on([self._own_block(k, v, lap)], [block])
        work_on_own(own[: len(own) // 2])
        exchange.wait()
        carried: list[Tensor] = []  # the gradient of the last step's block
        for step, owner in enumerate(owners[1:], 1):
            following = [self._new_block(k, next_owner, lap) for next_owner in owners[step + 1 : step + 2]]
            grad = self._new_block(k, owner, lap, wide)
            leaving = [block, *carried] if following else carried
            exchange = self._pass_on(leaving, [*following, grad] if carried else following)
            parts = [(tile.keys, work(tile, _pair(block))) for tile in ring.tiles(owner, lap, self.laps)]
            exchange.wait()
            carried = [grad if carried else grad.zero_()]
            for keys, pair in parts:
                for share, part in zip(_pair(grad[:, :, keys]), pair, strict=True):
                    share.add_(part)
            block = following[0] if following else grad
            del parts, leaving
        grad = self._new_block(k, owners[0], lap, wide)
        exchange = self._pass_on(carried, [grad])
        work_on_own(own[len(own) // 2 :])
        exchange.wait()
        for tokens, shares in self._own_runs(grad, lap):
            for total, share in zip(totals, shares, strict=True):
                total.total()[:, :, tokens].add_(share)
