"""Attention, in memory linear in the local length."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..._torch import private
from ...autograd.first_order import without_derivative
from ...autograd.functions import to_plain
from ...autograd.torch_function import override
from ...devices import is_cpu
from ...dispatch.plans import decomposed
from ...dispatch.registry import Call, OpPlan, rule
from ...layout.ring_schedule import HEADS, TOKENS, WIDTH
from ...tensor.base import ShardTensorBase, mesh_of_op, value_of
from ...tensor.spec import Spec, TensorMeta, copy_form
from ..common import accumulating, aten, unexpanded
from ..random_bits import draw_key, for_replica
from .kernels import (
    ALIGNMENT,
    CUDNN,
    FLASH,
    NO_SECOND_DERIVATIVE,
    ON_CPU,
    Kernel,
    has_fused_kernels,
    is_fused_in_torch,
    kernel_for,
    wants_math,
)
from .scores import Scores
from .split import SplitAttention
from .trade import Traded

Tensor = torch.Tensor

FLASH_ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default

_multi_head = private.with_visible_inner_calls(F.multi_head_attention_forward)


@override(F.multi_head_attention_forward)
def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    with private.with_torch_function():  # so that its call of scaled_dot_product_attention comes here too
        return _multi_head(*args, **kwargs)


class _OnKernel(torch.autograd.Function):
    """Attention on a given kernel. The backward pass keeps it, though it may run outside `sdpa_kernel`."""

    @staticmethod
    def forward(ctx: Any, attention: SplitAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        ctx.mesh, ctx.attention = attention.mesh, attention
        with private.below_autograd():
            out, lse = attention.forward(q, k, v, mask)
        ctx.save_for_backward(q, k, v, out, lse, mask)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, mask = ctx.saved_tensors
        with torch.no_grad(), private.below_autograd():
            grads = ctx.attention.backward([grad, *saved], mask)
        grads = without_derivative(grads, (grad, *saved[:3], mask), NO_SECOND_DERIVATIVE)
        return None, *grads, *[None] * (4 - len(grads))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, kernel: Kernel) -> Tensor:
    operands = [q, k, v] if mask is None else [q, k, v, mask]
    with private.below_autograd():
        mesh = mesh_of_op(operands)
        specs = [value_of(tensor, mesh).spec for tensor in operands]
    # A trade would give each rank of a group the rows of all, of a mask that none of them need hold whole.
    spreads_mask = isinstance(mask, ShardTensorBase) and mask.shape[HEADS] == 1 and mask.shape[TOKENS] > 1
    form = _result_form(specs[0].form, kernel)
    attention = SplitAttention(mesh, specs, form, causal, scale, kernel, may_trade=not spreads_mask)
    if not attention.ring.trades:
        if kernel is ON_CPU:
            return FLASH_ON_CPU(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)[0]
        return _OnKernel.apply(attention, q, k, v, mask)
    traded = Traded.apply(mesh, attention.for_heads, attention.gradients_for_tokens, q, k, v)
    out = _OnKernel.apply(attention, *traded, mask)
    return Traded.apply(mesh, attention.result_for_tokens, attention.for_heads, out)[0]


def _result_form(q: TensorMeta, kernel: Kernel) -> TensorMeta:
    """The result's metadata, with the strides that torch's kernel gives, on which a model's next `view` may rely."""
    if kernel in (ON_CPU, FLASH, CUDNN):
        return copy_form(q)
    if is_cpu(q.device) or q.dtype == torch.float64:  # torch takes the unfused form
        return TensorMeta.contiguous(q.shape, q.dtype, q.device)
    batch, heads, tokens, width = q.shape
    return TensorMeta(q.shape, (tokens * heads * width, width, heads * width, 1), 0, q.dtype, q.device)


def _in_four_dims(tensor: Tensor, batch: torch.Size, broadcasts: bool = False) -> Tensor:
    """Reshape to (batch, heads, rows, columns). A tensor that `broadcasts` keeps size one where it can."""
    tensor = tensor[(None,) * (len(batch) + 2 - tensor.ndim)] if tensor.ndim < len(batch) + 2 else tensor
    if len(batch) == 2 and (broadcasts or tensor.shape[:2] == batch):
        return tensor
    if len(batch) < 2:
        tensor, batch = tensor.reshape(-1, 1, *tensor.shape[-2:]), torch.Size((math.prod(batch), 1))
    outer = tensor.shape[:-3] if broadcasts and math.prod(tensor.shape[:-3]) == 1 else batch[:-1]
    return tensor.expand(*outer, -1 if broadcasts else batch[-1], -1, -1).flatten(0, -4)


def _copy_if_small(mask: Tensor, most_elements: int) -> Tensor:
    """Copy a mask, unless it is large: a copy for every layer would take memory quadratic in the length."""
    stored = mask if mask.requires_grad else unexpanded(mask)
    return stored.clone().expand(mask.shape) if stored.numel() <= most_elements else mask


@override(F.scaled_dot_product_attention, aten.scaled_dot_product_attention, aten.scaled_dot_product_attention.default)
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
    if all(tensor._value.peek().loose for tensor in (q, k, v, mask) if isinstance(tensor, ShardTensorBase)):
        q, k, v, mask = to_plain(q), to_plain(k), to_plain(v), None if mask is None else to_plain(mask)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
        if mask is not None and mask.is_floating_point():  # in float16, -1e9 then masks as -inf does
            mask = mask.to(q.dtype) if mask.requires_grad else unexpanded(mask).to(q.dtype).expand(mask.shape)
    if len(devices := {str(tensor.device) for tensor in (q, k, v, mask) if tensor is not None}) > 1:
        raise RuntimeError(f"scaled_dot_product_attention: the tensors must be on one device, not on {sorted(devices)}")

    def unfused(q: Tensor = q, k: Tensor = k, v: Tensor = v, mask: Tensor | None = mask) -> Tensor:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]

    fits = min(q.ndim, k.ndim, v.ndim) > 1 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
    fusable = fits and q.dtype == k.dtype == v.dtype and q.is_floating_point() and q.numel() and v.numel()
    if not fusable or wants_math() or (is_causal and mask is not None) or not 0 <= dropout_p <= 1:
        return unfused()

    # A tensor that torch would not save may be written before the backward pass, so the kernel gets a copy of it.
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (q, k, v, mask))
    saves_copies = tracked and not is_fused_in_torch(q, k, v, mask, dropout_p, enable_gqa)
    if saves_copies:
        q, k, v = map(functools.cache(torch.clone), (q, k, v))
    if tracked and mask is not None and (saves_copies or mask.dtype == torch.bool):
        mask = _copy_if_small(mask, q.numel() + k.numel() + v.numel())
    if enable_gqa:
        k, v = (
            t.unsqueeze(-3).expand(*t.shape[:-2], q.shape[-3] // t.shape[-3], -1, -1).flatten(-4, -3) for t in (k, v)
        )
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    factor, width = q.shape[-1] ** -0.5 if scale is None else scale, v.shape[-1]
    common = max(q.shape[-1], width)
    common += 0 if is_cpu(q.device) else -common % ALIGNMENT
    q, k, v = (t if t.shape[-1] == common else F.pad(t, (0, common - t.shape[-1])) for t in (q, k, v))
    q, k, v = (_in_four_dims(tensor, batch) for tensor in (q, k, v))
    learns_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    if mask is not None:
        mask.expand(*batch, q.shape[TOKENS], k.shape[TOKENS])  # raises unless it broadcasts
        mask = _in_four_dims(mask.to(q.dtype) if learns_mask else unexpanded(mask), batch, broadcasts=True)

    kernel = ON_CPU if is_cpu(q.device) else kernel_for(q, k, mask is not None, is_causal)
    if kernel is None:
        return unfused()
    has_wider_mask = mask is not None and mask.dtype not in (torch.bool, q.dtype) and mask.itemsize > q.itemsize
    if dropout_p or learns_mask or (not is_cpu(q.device) and (has_wider_mask or not has_fused_kernels(q))):
        seed = for_replica(draw_key(q.device), _replica_of(q, k, v, mask)) if dropout_p else 0
        kernel = Scores(dropout_p, seed, learns_mask)
    out = _attend(q, k, v, mask, is_causal, factor, kernel)
    out = out if width == common else out[..., :width]
    out = out if len(batch) == 2 else out.reshape(*batch, *out.shape[-2:])
    if saves_copies:  # like torch's result, neither this nor the detached one is a view for autograd
        return out.clone(memory_format=torch.contiguous_format)
    return out if tracked or not private.is_view(out) else out.detach()


def _replica_of(*operands: Tensor | None) -> int:
    return max((t._value.spec.mesh.replica for t in operands if isinstance(t, ShardTensorBase)), default=0)


def _in_place(call: Call, operands: list[Spec], causal: bool, scale: float | None) -> SplitAttention:
    """For torch's own op, whose derivative gets the operands as they were given: it would have to trade them again.

    A plan serves every `scale`, so this is made in each call.
    """
    q, mask = operands[0], call.kwargs.get("attn_mask")
    scale = q.shape[WIDTH] ** -0.5 if scale is None else scale
    specs = operands if mask is None else [*operands, mask]
    return SplitAttention(call.mesh, specs, copy_form(q.form), causal, scale, ON_CPU, may_trade=False)


@rule(FLASH_ON_CPU)
def attention(
    call: Call, q: Spec, k: Spec, v: Spec, p: float = 0, causal: bool = False, **options: Any
) -> OpPlan | None:
    if p or k.shape[HEADS] != q.shape[HEADS] or all(operand.loose for operand in call.specs):
        return None
    forms = [copy_form(q.form), TensorMeta.contiguous(q.shape[:WIDTH], accumulating(q.dtype), q.form.device)]

    def run(*args: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Sequence[Tensor]:
        return _in_place(call, [q, k, v], causal, scale).forward(args[0], args[1], args[2], attn_mask)

    return decomposed(call, run, forms)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(call: Call, grad: Spec, q: Spec, k: Spec, v: Spec, *args: Any, **options: Any) -> OpPlan | None:
    p, causal = args[-2:]
    if p or k.shape[HEADS] != q.shape[HEADS]:
        return None

    def run(*args: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> Sequence[Tensor]:
        return _in_place(call, [q, k, v], causal, scale).backward(args[:6], attn_mask)

    return decomposed(call, run)
