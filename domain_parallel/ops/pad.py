"""Padding with a constant, with the rows at the edge, or round the edge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .._torch import private
from ..autograd.factories import constant
from ..autograd.functions import redistributed
from ..autograd.torch_function import override
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.base import ShardTensorBase, spec
from ..tensor.spec import Spec, TensorMeta
from .assemble import enclosing
from .common import aten, labels, relaid

EDGE_PADS = [f"{kind}_pad{ndim}d" for kind in ("reflection", "replication") for ndim in (1, 2, 3)]


def _widths(padding: Sequence[int], ndim: int) -> dict[int, tuple[int, int]]:
    pairs = zip(padding[::2], padding[1::2], strict=True)
    return {ndim - 1 - at: pair for at, pair in enumerate(pairs) if pair != (0, 0)}


def _trimmed(x: torch.Tensor, widths: dict[int, tuple[int, int]], sign: int) -> torch.Tensor:
    """Without the rows that padding adds (`sign` 1) or removes (-1)."""
    for dim, (before, after) in widths.items():
        before, after = max(sign * before, 0), max(sign * after, 0)
        x = aten.slice(x, dim, before, max(x.shape[dim] - after, 0))
    return x


@rule(aten.constant_pad_nd)
def constant_pad(call: Call, x: Spec, padding: Sequence[int], *fill: Any) -> OpPlan:
    form, widths = call.result, _widths(padding, x.ndim)
    may_have_been_cut = x.layout.has_free_axis and saved_specs.in_derivative() and not x.loose
    if not any(map(x.layout.splits_on, widths)) and not may_have_been_cut:
        names = labels(x.ndim, widths)
        return einsum_rule(call, [names], [names])
    layout = enclosing(x, form.shape, {dim: before for dim, (before, _) in widths.items()})

    def steps(x: torch.Tensor, _: Any, fill: Any = 0) -> torch.Tensor:
        out = constant(form, fill, saved_specs.forward_layout(form.shape, call.mesh) or layout, call.mesh)
        _trimmed(out, widths, 1).copy_(_trimmed(x, widths, -1))
        return out

    return decomposed(call, steps)


def _edges(call: Call, x: torch.Tensor, dim: int, before: int, after: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The views of `x` that the padding on either side repeats."""
    size = x.shape[dim]
    if call.op.name().startswith("aten::reflection"):
        return aten.slice(x, dim, 1, 1 + before), aten.slice(x, dim, size - 1 - after, size - 1)
    return x.narrow(dim, 0, 1), x.narrow(dim, size - 1, 1)


@rule(*(getattr(aten, name) for name in EDGE_PADS))
def edge_pad(call: Call, x: Spec, padding: Sequence[int]) -> OpPlan:
    widths = _widths(padding, x.ndim)

    def steps(x: torch.Tensor, _: Any) -> torch.Tensor:
        for dim, pair in widths.items():
            pads = [max(width, 0) for width in pair]
            left, right = (
                edge.flip(dim).expand(*x.shape[:dim], width, *x.shape[dim + 1 :])
                for edge, width in zip(_edges(call, x, dim, *pads), pads, strict=True)
            )
            x = torch.cat([left, x, right], dim)
        return _trimmed(x, widths, -1)

    names = labels(x.ndim, widths)
    return einsum_rule(call, [names], [names], otherwise=steps)


@rule(*(getattr(aten, name + "_backward") for name in EDGE_PADS))
def edge_pad_backward(call: Call, grad: Spec, x: Spec, padding: Sequence[int]) -> OpPlan:
    widths = _widths(padding, x.ndim)

    def steps(grad: Any, x: torch.Tensor, _: Any) -> torch.Tensor:
        if min(padding) < 0:
            grad = aten.constant_pad_nd(grad, [max(-width, 0) for width in padding])
        if not call.specs[0].layout.splits:  # it takes the cut that the padded tensor had
            padded = enclosing(call.specs[1], tuple(grad.shape), {dim: max(pair[0], 0) for dim, pair in widths.items()})
            grad = constant(TensorMeta.of(grad), 0, padded, call.mesh).copy_(grad)
        for dim, pair in widths.items():
            before, after = (max(width, 0) for width in pair)
            left, inner, right = grad.split([before, x.shape[dim], after], dim)
            grad = inner.clone()
            for edge, rows in zip(_edges(call, grad, dim, before, after), (left, right), strict=True):
                if rows.numel():
                    edge += rows.flip(dim).sum_to_size(edge.shape)
        return relaid(grad, spec(x).layout.complete) if call.specs[1].layout.splits else grad

    names = labels(x.ndim, widths)
    return einsum_rule(call, [names, names], [names], otherwise=steps)


class _CircularPad(torch.autograd.Function):
    """Torch pads by slices and copies, whose derivatives each pass over the whole field. This copies it once."""

    @staticmethod
    def forward(ctx: private.Context, x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
        out: Any = F.pad(x, padding, "circular")
        ctx.padding, ctx.padded = padding, out._value.peek()
        return out

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor, _: None) -> torch.Tensor:  # type: ignore[override]
        return F.pad(tangent, ctx.padding, "circular")

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        if not private.is_transformed(grad):  # as it is by `vmap` round `autograd.grad`
            grad = redistributed(grad, ctx.padded.layout.complete, ctx.padded.mesh)
        grad = grad.clone()
        for dim, (before, after) in _widths(ctx.padding, grad.ndim).items():
            size = grad.shape[dim] - before - after
            for target, source, width in ((size, 0, before), (before, before + size, after)):
                grad.narrow(dim, target, width).add_(grad.narrow(dim, source, width))
            grad = grad.narrow(dim, before, size)
        return grad, None


@override(F.pad)
def pad(input: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> torch.Tensor:
    is_tracked = input.requires_grad and torch.is_grad_enabled() and not private.inside_functorch()
    if mode == "circular" and is_tracked and not value and isinstance(input, ShardTensorBase):
        widths = tuple(map(int, pad))
        if input._value.peek().layout.splits and min(widths, default=-1) >= 0:
            return _CircularPad.apply(input, widths)
    return F.pad(input, pad, mode, value)
