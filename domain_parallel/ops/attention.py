"""Attention, in memory linear in the local length."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .. import compat
from ..core.boundary import to_plain
from ..core.call import Call, Runner, rule
from ..core.carrier import Carrier, grid_in, value_of
from ..core.function import override
from ..core.runners import composed
from ..core.spec import Form, Spec, copy_form
from ..layout.attention import HEADS, TOKENS, WIDTH
from .common import accumulating, aten
from .random import draw_key
from .ring import RingAttention
from .scores import Scores

Tensor = torch.Tensor

_multi_head = compat.with_visible_inner_calls(F.multi_head_attention_forward)


@override(F.multi_head_attention_forward)
def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    with compat.with_torch_function():  # so that its call of scaled_dot_product_attention comes here too
        return _multi_head(*args, **kwargs)


class _ByScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float, scores: Scores
    ) -> Any:
        with compat.below_autograd():
            ctx.grid = grid = grid_in([q, k, v, mask])
            specs = [None if tensor is None else value_of(tensor, grid).spec for tensor in (q, k, mask)]
            ctx.ring, ctx.scale = RingAttention(grid, *specs, causal, scores), scale  # type: ignore[call-arg, arg-type]
            out, lse = ctx.ring.forward(q, k, v, attn_mask=mask, scale=scale)
        ctx.save_for_backward(q, k, v, out, lse, mask)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        *saved, mask = ctx.saved_tensors
        with compat.below_autograd():
            grads = ctx.ring.backward(grad, *saved, attn_mask=mask, scale=ctx.scale)
        return *grads, *[None] * (7 - len(grads))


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
    """Bring every call to one form that has a rule, before torch chooses a backend or builds all scores."""
    q, k, v, mask, device = query, key, value, attn_mask, query.device.type
    if all(tensor._value.peek().loose for tensor in (q, k, v, mask) if isinstance(tensor, Carrier)):
        q, k, v, mask = to_plain(q), to_plain(k), to_plain(v), None if mask is None else to_plain(mask)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
    fits = min(q.ndim, k.ndim, v.ndim) > 1 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    fusable = fits and q.dtype == k.dtype == v.dtype and q.is_floating_point() and q.numel() and v.numel()
    # Only the unfused form has a second derivative; users ask for it with sdpa_kernel(SDPBackend.MATH).
    only_math = not (torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled())
    if not fusable or only_math or (is_causal and mask is not None) or not 0 <= dropout_p <= 1:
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
        mask = mask.to(q.dtype)
        mask = mask[(None,) * (4 - mask.ndim)] if len(batch) == 2 else four_dims(torch.atleast_2d(mask))
    learns_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    if dropout_p or learns_mask or (device != "cpu" and q.dtype == torch.float64):
        scores = Scores(dropout_p, draw_key() if dropout_p else 0, learns_mask)
        out = _ByScores.apply(q, k, v, mask, is_causal, scale, scores)
    else:
        out = compat.flash_attention(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    out = out if width == common else out[..., :width]
    return out if len(batch) == 2 else out.reshape(*batch, *out.shape[-2:])


@rule(compat.flash_attention)
def attention(
    call: Call, q: Spec, k: Spec, v: Spec, p: float = 0, causal: bool = False, **options: Any
) -> Runner | None:
    if p or k.shape[HEADS] != q.shape[HEADS] or all(operand.loose for operand in call.specs):
        return None
    forms = [copy_form(q.form), Form.contiguous(q.shape[:WIDTH], accumulating(q.dtype), q.form.device)]
    return composed(call, RingAttention(call.grid, q, k, options.get("attn_mask"), causal).forward, forms)


@rule(compat.flash_attention_backward)
def attention_backward(call: Call, grad: Spec, q: Spec, k: Spec, *args: Any, **options: Any) -> Runner | None:
    p, causal = args[-2:]
    return (
        None
        if p or k.shape[HEADS] != q.shape[HEADS]
        else composed(call, RingAttention(call.grid, q, k, options.get("attn_mask"), causal).backward)
    )
