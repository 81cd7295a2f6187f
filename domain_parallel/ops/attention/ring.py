"""The two passes of attention over blocks of keys that lie on other ranks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ...comm.mesh import MeshInfo, is_playing
from ...comm.redistribute import RedistributePlan, indices, redistribute
from ...comm.transport import Exchange
from ...devices import ask_early
from ...layout.cut import Coordinate, Layout
from ...layout.propagation import project_result
from ...layout.ring_schedule import HEADS, TOKENS, WIDTH, Ring, Tile
from ...tensor.base import wrap_piece
from ...tensor.spec import Spec
from ..common import accumulating, broadcast, piece_of
from .kernels import ON_CPU, Attended, Kernel, by_token
from .masks import Mask, part_of
from .scores import Scores

Tensor = torch.Tensor

NO_WEIGHT = 1e30  # as a log-sum-exp, it takes its row out of a backward pass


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

    def add(self, part: Tensor, tokens: slice = slice(None)) -> None:
        if self._total is None and part.shape == self.shape:
            self._total = part.to(self.like.dtype)
        else:
            self.total()[:, :, tokens].add_(part)

    def total(self) -> Tensor:
        if self._total is None:
            self._total = _empty_by_token(self.like, self.shape).zero_()
        return self._total


@functools.lru_cache(maxsize=256)
def _planned(
    mesh: MeshInfo, q: Layout, k: Layout, causal: bool, ordered: bool, masked: bool
) -> tuple[Ring, dict[Layout, RedistributePlan]]:
    """The ring, and the moves that fold its tokens."""
    ring = Ring(q, k, mesh.me, causal, ordered, masked)
    if not ring.folded:
        return ring, {}
    layouts = ring.q, ring.k, ring.rows
    return ring, {of: RedistributePlan(mesh, of, functools.partial(ring.folded_box, of)) for of in layouts}


class RingAttention:
    """One call's two passes. The results of the blocks are merged by their log-sum-exp."""

    def __init__(self, mesh: MeshInfo, q: Spec, k: Spec, mask: Spec | None, causal: bool, kernel: Kernel) -> None:
        self.mesh, self.wide, self.default_scale = mesh, accumulating(q.dtype), q.shape[WIDTH] ** -0.5
        self.kernel, ordered = kernel, mask is not None or isinstance(kernel, Scores)
        self.ring, self.folds = _planned(mesh, q.layout, k.layout, causal, ordered, mask is not None)
        self._has_swallowed_rows: Callable[[], bool] = lambda: False
        self.mask: Layout | None = None  # pending over the cuts that it is broadcast along, as its gradient is
        if mask is not None:
            self.mask = project_result(self.ring.q, broadcast(mask.shape, (*q.shape[:WIDTH], -1)), mask.shape, "sum")

    def _read(self, tensors: Sequence[Tensor], *layouts: Layout) -> Iterator[Tensor]:
        for tensor, layout in zip(tensors, layouts, strict=False):
            piece = piece_of(tensor, layout, self.mesh)
            if layout in self.folds:
                piece = self.folds[layout].start(piece).assemble(piece.shape)
            yield piece if piece.stride(-1) == 1 else piece.contiguous()

    def _read_mask(self, mask: Tensor | None, q: Tensor) -> Mask | None:
        if mask is None or self.mask is None:
            return None
        piece = piece_of(mask, self.mask.complete, self.mesh)[(None,) * (4 - mask.ndim)]
        return Mask(piece, q.dtype) if q.numel() else None

    def _result(self, piece: Tensor, layout: Layout, home: Layout) -> Tensor:
        if layout in self.folds:
            piece = self.folds[layout].return_sums(piece, piece.shape)
        return wrap_piece(redistribute(self.mesh, piece, layout, home), home, self.mesh)

    def _pass_on(
        self, sent: Sequence[Tensor], to: Coordinate | None, source: Coordinate | None, owner: Coordinate | None
    ) -> tuple[Exchange, list[Tensor]]:
        """Start to send a pair of blocks, and to receive from `source` a pair shaped like the keys of `owner`."""
        shape = self.ring.k.local_shape(owner) if source and owner else None
        arriving = [_empty_by_token(t, shape) for t in sent if shape]
        sends = [(to, t.transpose(HEADS, TOKENS)) for t in sent if to]
        return Exchange(self.mesh, sends, [(source, t.transpose(HEADS, TOKENS)) for t in arriving if source]), arriving

    def _blocks(self, k: Tensor, v: Tensor) -> Iterator[list[Tensor]]:
        """The keys and values of each step. The next ones travel while the caller works."""
        block, steps = [k, v], self.ring.steps[1:]
        own = [by_token(tensor) for tensor in block if steps]
        for owner, reader in steps:
            exchange, arriving = self._pass_on(own, reader, owner, owner)
            yield block
            exchange.wait()
            block = arriving
        del own
        yield block

    def _kernel_for(self, tile: Tile, device: torch.device, grad_mask: Tensor | None = None) -> Kernel:
        if not isinstance(self.kernel, Scores):
            return self.kernel
        counters = self._counters(tile, device) if self.kernel.dropout else None
        grad_bias = None if grad_mask is None else part_of(grad_mask, tile.queries, tile.global_keys)
        return dataclasses.replace(self.kernel, counters=counters, grad_bias=grad_bias)

    def _counters(self, tile: Tile, device: torch.device) -> tuple[Tensor, Tensor]:
        """A column and a row, whose sum is the global index of each of a tile's scores."""
        q, keys = self.ring.q, self.ring.k.shape[TOKENS]
        runs = q.runs(0, self.mesh.me), q.runs(HEADS, self.mesh.me), self.ring.tokens(q, self.mesh.me)
        batch, heads, queries = (indices(along_dim, device) for along_dim in runs)
        rows = (batch[:, None, None] * q.shape[HEADS] + heads[:, None]) * q.shape[TOKENS] + queries[tile.queries]
        return rows[..., None] * keys, torch.arange(tile.global_keys.start, tile.global_keys.stop, device=device)

    def forward(self, *tensors: Tensor, attn_mask: Tensor | None = None, scale: float | None = None) -> Attended:
        ring = self.ring
        q, k, v = self._read(tensors, ring.q, ring.k, ring.k)
        mask, out, scale = self._read_mask(attn_mask, q), None, self.default_scale if scale is None else scale
        q = mask.queries(q) if mask else q
        if mask and mask.swallowed is not None and self.kernel is not ON_CPU and not is_playing():
            self._has_swallowed_rows = ask_early(mask.swallowed.any())
        lse = q.new_full(ring.rows.local_shape(self.mesh.me), -math.inf, dtype=self.wide)
        for (owner, _), block in zip(ring.steps, self._blocks(k, v), strict=True):
            for tile in ring.tiles(owner):
                rows, bias = (slice(None), slice(None), tile.queries), mask.bias(tile) if mask else None
                keys, values = (tensor[:, :, tile.keys] for tensor in block)
                part, weight = self._kernel_for(tile, q.device).forward(q[rows], keys, values, bias, tile.causal, scale)
                if mask and bias is not None:
                    blind = mask.blind(bias)
                    part, weight = part.masked_fill_(blind[..., None], 0), weight.masked_fill(blind, -math.inf)
                if out is None and part.shape == q.shape:
                    out, lse = part.to(self.wide), lse.copy_(weight)
                else:
                    out = torch.zeros_like(q, dtype=self.wide) if out is None else out
                    out[rows].lerp_(part.to(self.wide), _share(weight, lse[rows]))
                    torch.logaddexp(lse[rows], weight, out=lse[rows])
                del part, bias
        out = torch.zeros_like(q) if out is None else out.to(q.dtype)
        lse.masked_fill_(lse == -math.inf, 0)
        return self._result(out, ring.q, ring.q_home), self._result(lse, ring.rows, ring.rows)

    def backward(self, *tensors: Tensor, attn_mask: Tensor | None = None, scale: float | None = None) -> list[Tensor]:
        ring, dtype = self.ring, tensors[1].dtype
        sums, grad_mask = self._gradients(tensors, attn_mask, scale)
        homes = (ring.q, ring.q_home), (ring.k, ring.k_home), (ring.k, ring.k_home)
        grads = [self._result(sums.pop(0).total().to(dtype), *layouts) for layouts in homes]
        if self.mask and grad_mask is not None:
            grads.append(wrap_piece(grad_mask.to(dtype), self.mask, self.mesh))
        return grads

    def _gradients(
        self, tensors: Sequence[Tensor], attn_mask: Tensor | None, scale: float | None
    ) -> tuple[list[_Sum], Tensor | None]:
        ring = self.ring
        grad, q, k, v, out, lse = self._read(tensors, ring.q, ring.q, ring.k, ring.k, ring.q, ring.rows)
        mask, returning, grad_mask = self._read_mask(attn_mask, q), None, None
        grad_q, *totals = (_Sum(tensor, self.wide) for tensor in (q, k, v))
        if mask and self.kernel is ON_CPU:  # swallowed rows then get the gradient that this kernel gives on the whole
            lse = mask.undo_lift(lse)
        swallowed = mask.swallowed if mask and self._has_swallowed_rows() else None
        given, q, factor = q, mask.queries(q) if mask else q, self.default_scale if scale is None else scale
        if self.mask and isinstance(self.kernel, Scores) and self.kernel.learns_mask:
            grad_mask = q.new_zeros(self.mask.local_shape(self.mesh.me), dtype=self.wide)

        def work(tile: Tile, block: Sequence[Tensor], shares: Sequence[_Sum]) -> None:
            rows, keys = (slice(None), slice(None), tile.queries), (slice(None), slice(None), tile.keys)
            operands = grad[rows], q[rows], block[0][keys], block[1][keys], out[rows], lse[rows]
            kernel, bias = self._kernel_for(tile, q.device, grad_mask), mask.bias(tile) if mask else None
            parts = kernel.backward(*operands, bias=bias, causal=tile.causal, scale=factor)
            if swallowed is not None:
                # With zero queries, these rows gave the keys no gradient. Zero keys give the same scores, and do.
                only_these = lse[rows].where(swallowed.expand(*lse.shape, 1)[rows][..., 0], NO_WEIGHT)
                again = grad[rows], given[rows], torch.zeros_like(operands[2]), operands[3], out[rows], only_these
                kernel = self._kernel_for(tile, q.device)
                parts[1] += kernel.backward(*again, bias=bias, causal=tile.causal, scale=factor)[1]
            for total, part, tokens in zip((grad_q, *shares), parts, (tile.queries, tile.keys, tile.keys), strict=True):
                total.add(part, tokens)

        def collect() -> None:
            if returning is not None:
                returning[0].wait()
                for total, share in zip(totals, returning[1], strict=False):
                    total.add(share)

        # The rank's own keys are worked on while the first block comes, and while the last one's gradient leaves.
        own, blocks = ring.tiles(ring.steps[0][0], parts=min(len(ring.steps), 2)), self._blocks(k, v)
        next(blocks)
        for tile in own[: len(own) // 2]:
            work(tile, (k, v), totals)
        for owner, reader in ring.steps[1:]:
            block = next(blocks)
            shares = [_Sum(tensor, self.wide) for tensor in block]
            for tile in ring.tiles(owner):
                work(tile, block, shares)
            block.clear()
            collect()
            sent = [share.total() for share in shares] or [totals[0].like] * 2
            returning = self._pass_on(sent, owner, reader, self.mesh.me)
            del shares, sent
        for tile in own[len(own) // 2 :]:
            work(tile, (k, v), totals)
        collect()
        return [grad_q, *totals], grad_mask
