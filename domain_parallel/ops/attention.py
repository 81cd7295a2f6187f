"""Attention on torch's fused kernels, in memory linear in the local length.

Where the heads divide among the ranks, ranks trade tokens for heads and attend alone. Otherwise each keeps its queries,
the blocks of keys and values go round, and the results are merged by their log-sum-exp.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from .. import compat
from ..comm.grid import Grid
from ..comm.move import move
from ..comm.wire import Exchange
from ..core.call import Call, Runner, rule
from ..core.carrier import wrap_piece
from ..core.function import override
from ..core.runners import composed
from ..core.spec import Form, Spec, copy_form
from ..layout.cut import Coordinate, Layout, along
from ..layout.factors import project
from ..layout.recut import even_split, place, to_intervals, vacate
from .common import accumulating, aten, broadcast, piece_of

Tensor = torch.Tensor
HEADS, TOKENS, WIDTH = 1, 2, 3


@override(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Bring every call to the one fused op that has a rule, before torch chooses a backend or builds all scores."""
    q, k, v, mask, device = query, key, value, attn_mask, query.device.type
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    fits = min(q.ndim, k.ndim, v.ndim) > 1 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    fusable = fits and q.dtype == k.dtype == v.dtype and q.is_floating_point() and q.numel() and v.numel()
    learns_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    lacks_kernel = (device != "cpu" and q.dtype == torch.float64) or (is_causal and mask is not None)
    if not fusable or dropout_p or learns_mask or lacks_kernel:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]

    if enable_gqa:
        k, v = (
            t.unsqueeze(-3).expand(*t.shape[:-2], q.shape[-3] // t.shape[-3], -1, -1).flatten(-4, -3) for t in (k, v)
        )
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    scale, width = q.shape[-1] ** -0.5 if scale is None else scale, v.shape[-1]
    common = max(q.shape[-1], width)
    common += 0 if device == "cpu" else -common % 8

    def four_dims(tensor: Tensor) -> Tensor:
        if len(batch) == 2 and tensor.shape[:-2] == batch:
            return tensor
        return tensor.expand(*batch, -1, -1).reshape(-1, batch[-1] if len(batch) > 1 else 1, *tensor.shape[-2:])

    q, k, v = (four_dims(t if t.shape[-1] == common else F.pad(t, (0, common - t.shape[-1]))) for t in (q, k, v))
    if mask is not None:
        mask.expand(*batch, q.shape[TOKENS], k.shape[TOKENS])  # raises unless it broadcasts
        mask = mask.detach().to(q.dtype)
        mask = mask[(None,) * (4 - mask.ndim)] if len(batch) == 2 else four_dims(torch.atleast_2d(mask))
    out = compat.flash_attention(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    out = out if width == common else out[..., :width]
    return out if len(batch) == 2 else out.reshape(*batch, *out.shape[-2:])


def _token_axes(layout: Layout) -> tuple[int, ...]:
    return tuple(sorted(axis for split in layout.splits_on(TOKENS) for axis in split.axes))


def _aligned(q: Layout, k: Layout, ordered: bool) -> tuple[Layout, Layout]:
    """Layouts that agree on batch and heads, with the keys split over no axis that the queries are not."""
    q, k = vacate(q.complete, [WIDTH]), k.complete
    q = q.refined_by(split for split in k.splits if split.dim in (0, HEADS))
    for split in k.splits:
        if not split.sole and not set(split.axes) & q.used_axes:
            q = place(q, split.axes, [TOKENS]) or q.refined_by(
                [even_split(q.mesh, split.axes, TOKENS, q.shape[TOKENS])]
            )
    shared = set(_token_axes(q))
    keys = q.with_splits([split for split in q.splits if split.dim != TOKENS], k.shape)
    keys = keys.refined_by(split for split in k.splits_on(TOKENS) if set(split.axes) <= shared)
    for axis in sorted(shared & set(k.split_axes) - keys.used_axes):
        keys = place(keys, (axis,), [TOKENS]) or keys
    return (to_intervals(q, [TOKENS]), to_intervals(keys, [TOKENS])) if ordered else (q, keys)


class _Ring:
    """The layouts of one attention call, and this rank's walk over the blocks of keys."""

    def __init__(self, grid: Grid, q: Spec, k: Spec, mask: Spec | None, causal: bool) -> None:
        self.grid, self.causal = grid, causal
        self.q_home, self.k_home = self.q, self.k = _aligned(q.layout, k.layout, causal or mask is not None)
        axes = _token_axes(self.k)
        ranks = math.prod(grid.shape[axis] for axis in axes)
        # On two ranks the ring sends as little, in fewer messages; but a causal one leaves the first rank idle.
        if (
            ranks > 2 - causal
            and q.shape[HEADS] % ranks == 0
            and axes == _token_axes(self.q)
            and not self.q.splits_on(HEADS)
        ):
            splits = [
                *(s for s in self.q.splits if s.dim != TOKENS),
                even_split(grid.shape, axes, HEADS, q.shape[HEADS]),
            ]
            self.q, self.k, axes = self.q.with_splits(splits), self.k.with_splits(splits), ()
        self.k_home = self.k_home.with_partial(set(_token_axes(self.q_home)) - set(_token_axes(self.k_home)))
        self.mask = mask and project(self.q, broadcast(mask.shape, (*q.shape[:3], -1)), mask.shape)
        self.peers = list(along(grid.shape, axes, grid.me))

    def _rows(self, layout: Layout, coordinate: Coordinate) -> range:
        """A rank's tokens. Their place is true where it matters, that is, under a mask."""
        start = sum(layout.span(split, coordinate).start for split in layout.splits_on(TOKENS))
        return range(start, start + layout.local_shape(coordinate)[TOKENS]) if layout.holds(coordinate) else range(0)

    def _reads(self, reader: Coordinate, owner: Coordinate) -> bool:
        queries, keys = self._rows(self.q, reader), self._rows(self.k, owner)
        return bool(queries and keys) and not (self.causal and keys.start >= queries.stop)

    def _pair(self, step: int) -> tuple[Coordinate | None, Coordinate | None]:
        """Whose keys this rank reads at `step`, and who reads its keys."""
        me, at = self.grid.me, self.peers.index(self.grid.me)
        owner, reader = self.peers[(at + step) % len(self.peers)], self.peers[at - step]
        return owner if self._reads(me, owner) else None, reader if self._reads(reader, me) else None

    def blocks(self, k: Tensor, v: Tensor) -> Iterator[tuple[Coordinate | None, Coordinate | None, Any]]:
        """Each step's owner, reader and block. The next block travels while the caller works on this one."""
        own = torch.stack([k, v]) if len(self.peers) > 1 else k
        block: Any = (k, v)
        for step in range(len(self.peers)):
            owner, reader = self._pair(step + 1) if step + 1 < len(self.peers) else (None, None)
            arriving = [(owner, k.new_empty(2, *self.k.local_shape(owner)))] if owner else []
            exchange = Exchange(self.grid, [(reader, own)] if reader else [], arriving)
            yield *self._pair(step), block
            exchange.wait()
            block = arriving[0][1] if arriving else None

    def tiles(self, owner: Coordinate, mask: Tensor | None) -> Iterator[tuple[slice, slice, Tensor | None, bool]]:
        """Local queries and keys that a kernel can take at once, with their mask and whether they are causal."""
        queries, keys = self._rows(self.q, self.grid.me), self._rows(self.k, owner)
        if mask is not None and mask.shape[-1] > 1:
            mask = mask[..., keys.start : keys.stop]
        tiles = [(slice(None), slice(None), False)]
        if self.causal:
            seen = min(max(queries.start - keys.start, 0), len(keys))  # keys that come before every query
            tiles = [(slice(None), slice(seen), False)] if seen else []
            if seen < len(keys):
                tiles.append((slice(keys.start + seen - queries.start, None), slice(seen, None), True))
        for rows, columns, causal in tiles:
            yield (
                rows,
                columns,
                None if mask is None else mask.expand(-1, -1, len(queries), len(keys))[..., rows, columns],
                causal,
            )

    def read(self, tensor: Tensor, layout: Layout) -> Tensor:
        piece = piece_of(tensor, layout, self.grid)
        return piece if piece.stride(-1) == 1 else piece.contiguous()

    def read_mask(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None or self.mask is None else self.read(mask, self.mask)[(None,) * (4 - mask.ndim)]

    def result(self, piece: Tensor, layout: Layout, home: Layout) -> Tensor:
        return wrap_piece(move(self.grid, piece, layout, home), home, self.grid)


def _per_row(layout: Layout) -> Layout:
    return layout.with_splits(layout.splits, layout.shape[:3])


@rule(compat.flash_attention)
def attention(
    call: Call, q: Spec, k: Spec, v: Spec, dropout: float = 0, causal: bool = False, **options: Any
) -> Runner | None:
    if dropout or k.shape[HEADS] != q.shape[HEADS] or all(operand.loose for operand in call.specs):
        return None
    ring, wide = _Ring(call.grid, q, k, options.get("attn_mask"), causal), accumulating(q.dtype)

    def run(q: Tensor, k: Tensor, v: Tensor, *_: Any, attn_mask: Any = None, scale: float | None = None) -> Any:
        scale = q.shape[WIDTH] ** -0.5 if scale is None else scale
        q, k, v, mask = ring.read(q, ring.q), ring.read(k, ring.k), ring.read(v, ring.k), ring.read_mask(attn_mask)
        out = lse = None
        for owner, _, block in ring.blocks(k, v):
            for rows, columns, bias, causal in ring.tiles(owner, mask) if owner else ():
                keys, values = block[0][:, :, columns], block[1][:, :, columns]
                part, weight = compat.fused_attention(q[:, :, rows], keys, values, bias, causal, scale)
                if bias is not None:  # the kernel reports 0 for a row with nothing to attend to
                    weight = weight.masked_fill(bias.amax(-1) == -math.inf, -math.inf)
                if out is None or lse is None:
                    if part.shape == q.shape:
                        out, lse = part.to(wide), weight
                        continue
                    out, lse = q.new_zeros(q.shape, dtype=wide), weight.new_full(q.shape[:3], -math.inf)
                out[:, :, rows].lerp_(part.to(wide), (weight - lse[:, :, rows]).sigmoid_().nan_to_num_(0)[..., None])
                lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], weight)
        if out is None or lse is None:
            out, lse = torch.zeros_like(q), q.new_zeros(_per_row(ring.q).local_shape(call.grid.me), dtype=wide)
        lse = lse.masked_fill(lse == -math.inf, 0)
        return ring.result(out.to(q.dtype), ring.q, ring.q_home), wrap_piece(lse, _per_row(ring.q), call.grid)

    return composed(call, run, [copy_form(q.form), Form.contiguous(q.shape[:3], wide, q.form.device)])


@rule(compat.flash_attention_backward)
def attention_backward(call: Call, grad: Spec, q: Spec, k: Spec, *args: Any, **options: Any) -> Runner | None:
    dropout, causal = args[-2:]
    if dropout or k.shape[HEADS] != q.shape[HEADS]:
        return None
    ring, wide = _Ring(call.grid, q, k, options.get("attn_mask"), causal), accumulating(q.dtype)

    def run(*tensors: Any, attn_mask: Any = None, scale: float | None = None) -> Any:
        layouts = (ring.q, ring.q, ring.k, ring.k, ring.q, _per_row(ring.q))
        grad, q, k, v, out, lse = (ring.read(tensor, layout) for tensor, layout in zip(tensors, layouts, strict=False))
        scale, mask = tensors[1].shape[WIDTH] ** -0.5 if scale is None else scale, ring.read_mask(attn_mask)
        grad_q, grad_kv = q.new_zeros(q.shape, dtype=wide), k.new_zeros(2, *k.shape, dtype=wide)
        returning: list[tuple[Exchange, list[Any]]] = []
        for step, (owner, reader, block) in enumerate(ring.blocks(k, v)):
            shares = grad_kv if step == 0 or owner is None else torch.zeros_like(block, dtype=wide)
            for rows, columns, bias, causal in ring.tiles(owner, mask) if owner else ():
                keys, values = block[0][:, :, columns], block[1][:, :, columns]
                own = grad[:, :, rows], q[:, :, rows], keys, values, out[:, :, rows], lse[:, :, rows]
                more_q, more_k, more_v = compat.fused_attention_backward(*own, bias, causal, scale)
                grad_q[:, :, rows] += more_q
                shares[0, :, :, columns] += more_k
                shares[1, :, :, columns] += more_v
            _collect(returning, grad_kv)
            if step:  # the block's gradient goes home while the next block is worked on
                arriving = [(reader, torch.empty_like(grad_kv))] if reader else []
                returning.append((Exchange(call.grid, [(owner, shares)] if owner else [], arriving), arriving))
        _collect(returning, grad_kv)
        grads = (ring.result(piece.to(k.dtype), ring.k, ring.k_home) for piece in grad_kv)
        return ring.result(grad_q.to(q.dtype), ring.q, ring.q_home), *grads

    return composed(call, run)


def _collect(returning: list[tuple[Exchange, list[Any]]], total: Tensor) -> None:
    while returning:
        exchange, arriving = returning.pop()
        exchange.wait()
        for _, share in arriving:
            total += share
