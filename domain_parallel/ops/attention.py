"""Attention on torch's fused kernels, in memory linear in the local length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import compat
from ..comm.move import move
from ..comm.wire import Exchange
from ..core.call import Call, Runner, rule
from ..core.carrier import wrap_piece
from ..core.function import override
from ..core.runners import composed
from ..core.spec import Form, Spec, copy_form
from ..layout.attention import HEADS, TOKENS, WIDTH, Ring, Tile
from ..layout.cut import Coordinate, Layout
from ..layout.factors import project
from .common import accumulating, aten, broadcast, piece_of

Tensor = torch.Tensor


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


class _Attention:
    """One call's two passes. The results of the blocks are merged by their log-sum-exp."""

    def __init__(self, call: Call, q: Spec, k: Spec, causal: bool) -> None:
        mask = call.kwargs.get("attn_mask")
        self.grid, self.wide, self.default_scale = call.grid, accumulating(q.dtype), q.shape[WIDTH] ** -0.5
        self.ring = Ring(q.layout, k.layout, call.grid.me, causal, ordered=mask is not None)
        self.mask = mask and project(self.ring.q, broadcast(mask.shape, (*q.shape[:WIDTH], -1)), mask.shape)

    def _read(self, tensors: Sequence[Tensor], *layouts: Layout) -> Iterator[Tensor]:
        for tensor, layout in zip(tensors, layouts, strict=False):
            piece = piece_of(tensor, layout, self.grid)
            yield piece if piece.stride(-1) == 1 else piece.contiguous()

    def _read_mask(self, mask: Tensor | None, q: Tensor) -> Tensor | None:
        if mask is None or self.mask is None:
            return None
        piece = piece_of(mask, self.mask, self.grid)[(None,) * (4 - mask.ndim)]
        return piece.expand(-1, -1, q.shape[TOKENS], self.ring.k.shape[TOKENS]) if q.numel() else None

    def _result(self, piece: Tensor, layout: Layout, home: Layout) -> Tensor:
        return wrap_piece(move(self.grid, piece, layout, home), home, self.grid)

    def _pass_on(
        self, sent: Sequence[Tensor], to: Coordinate | None, source: Coordinate | None, owner: Coordinate | None
    ) -> tuple[Exchange, list[Tensor]]:
        """Start to send a pair of blocks, and to receive from `source` a pair shaped like the keys of `owner`."""
        arriving = [(source, t.new_empty(self.ring.k.local_shape(owner))) for t in sent if source and owner]
        return Exchange(self.grid, [(to, t) for t in sent if to], arriving), [buffer for _, buffer in arriving]

    def _blocks(self, k: Tensor, v: Tensor) -> Iterator[Sequence[Tensor]]:
        """The keys and values of each step. The next ones travel while the caller works."""
        own = block = [k, v] if len(self.ring.steps) == 1 else [k.contiguous(), v.contiguous()]
        for owner, reader in self.ring.steps[1:]:
            exchange, arriving = self._pass_on(own, reader, owner, owner)
            yield block
            exchange.wait()
            block = arriving
        yield block

    def _options(self, tile: Tile, mask: Tensor | None, scale: float | None) -> tuple[Tensor | None, bool, float]:
        bias = None if mask is None else mask[:, :, tile.queries, tile.global_keys]
        return bias, tile.causal, self.default_scale if scale is None else scale

    def forward(self, *tensors: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
        ring = self.ring
        q, k, v = self._read(tensors, ring.q, ring.k, ring.k)
        mask, out = self._read_mask(attn_mask, q), None
        lse = q.new_full(ring.rows.local_shape(self.grid.me), -math.inf, dtype=self.wide)
        for (owner, _), block in zip(ring.steps, self._blocks(k, v), strict=True):
            for tile in ring.tiles(owner):
                rows, options = (slice(None), slice(None), tile.queries), self._options(tile, mask, scale)
                keys, values = (tensor[:, :, tile.keys] for tensor in block)
                part, weight = compat.fused_attention(q[rows], keys, values, *options)
                if (bias := options[0]) is not None:  # the kernel reports 0 for a row with nothing to attend to
                    weight = weight.masked_fill(bias.amax(-1) == -math.inf, -math.inf)
                if out is None and part.shape == q.shape:
                    out = part.to(self.wide)
                else:
                    out = torch.zeros_like(q, dtype=self.wide) if out is None else out
                    out[rows].lerp_(part.to(self.wide), (weight - lse[rows]).sigmoid_().nan_to_num_(0)[..., None])
                lse[rows] = torch.logaddexp(lse[rows], weight)
        out = torch.zeros_like(q) if out is None else out.to(q.dtype)
        lse.masked_fill_(lse == -math.inf, 0)
        return self._result(out, ring.q, ring.q_home), wrap_piece(lse, ring.rows, self.grid)

    def backward(self, *tensors: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Any:
        ring = self.ring
        grad, q, k, v, out, lse = self._read(tensors, ring.q, ring.q, ring.k, ring.k, ring.q, ring.rows)
        mask, returning = self._read_mask(attn_mask, q), None
        grad_q, *totals = (torch.zeros_like(tensor, dtype=self.wide) for tensor in (q, k, v))

        def collect() -> None:
            if returning is not None:
                returning[0].wait()
                for total, share in zip(totals, returning[1], strict=False):
                    total += share

        for step, ((owner, reader), block) in enumerate(zip(ring.steps, self._blocks(k, v), strict=True)):
            shares = [torch.zeros_like(tensor, dtype=self.wide) for tensor in block] if step and owner else totals
            for tile in ring.tiles(owner):
                rows, keys = (slice(None), slice(None), tile.queries), (slice(None), slice(None), tile.keys)
                operands = grad[rows], q[rows], block[0][keys], block[1][keys], out[rows], lse[rows]
                parts = compat.fused_attention_backward(*operands, *self._options(tile, mask, scale))
                for total, part in zip((grad_q[rows], shares[0][keys], shares[1][keys]), parts, strict=True):
                    total += part
            collect()
            if step:  # the block's gradient goes home while the next block is worked on
                returning = self._pass_on(shares, owner, reader, self.grid.me)
        collect()
        grads = (self._result(total.to(k.dtype), ring.k, ring.k_home) for total in totals)
        return self._result(grad_q.to(q.dtype), ring.q, ring.q_home), *grads


@rule(compat.flash_attention)
def attention(
    call: Call, q: Spec, k: Spec, v: Spec, p: float = 0, causal: bool = False, **options: Any
) -> Runner | None:
    if p or k.shape[HEADS] != q.shape[HEADS] or all(operand.loose for operand in call.specs):
        return None
    forms = [copy_form(q.form), Form.contiguous(q.shape[:WIDTH], accumulating(q.dtype), q.form.device)]
    return composed(call, _Attention(call, q, k, causal).forward, forms)


@rule(compat.flash_attention_backward)
def attention_backward(call: Call, grad: Spec, q: Spec, k: Spec, *args: Any, **options: Any) -> Runner | None:
    p, causal = args[-2:]
    return None if p or k.shape[HEADS] != q.shape[HEADS] else composed(call, _Attention(call, q, k, causal).backward)
