"""Ops that treat each element alone, and their in-place and `out=` forms."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._torch import private
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import direct
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, family, rule
from ..tensor.base import ShardTensorBase
from ..tensor.spec import Spec
from ..tensor.storage import ShardStorage
from .common import aten, broadcast, labels, unexpanded, wrapped
from .view import rebind

UNTAGGED = {
    "_conj_physical",
    "copy",
    "copy_",
    "fill",
    "fill_",
    "zero_",
    "complex",
    "polar",
    "floor_divide",
    "masked_fill",
    "hardswish",
    "_prelu_kernel",
    "_prelu_kernel_backward",
    "elu_backward",
    "hardshrink_backward",
    "hardsigmoid_backward",
    "hardswish_backward",
    "hardtanh_backward",
    "leaky_relu_backward",
    "log_sigmoid_backward",
    "softplus_backward",
    "softshrink_backward",
}


def _is_pointwise(op: private.Op) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or private.out_arguments(op):
        return False
    if torch.Tag.pointwise in op.tags or name in UNTAGGED:
        return True
    functional = getattr(aten, name[:-1], None) if name.endswith("_") else None
    return functional is not None and any(_is_pointwise(getattr(functional, o)) for o in functional.overloads())


def _linear_in(call: Call) -> list[tuple[int, ...]]:
    packet, (first, *others) = call.op.overloadpacket, call.args
    if packet in (aten.add, aten.sub) and len(call.specs) == 2:
        return [(0, 1)]
    if packet in (aten.mul, aten.div) and len(call.specs) == 1 and isinstance(first, Spec) and not call.kwargs:
        return [(0,)] if isinstance(others[0], int | float) and others[0] and math.isfinite(others[0]) else []
    if packet is aten._to_copy:
        exact = torch.promote_types(first.dtype, call.result.dtype) == call.result.dtype
        return [(0,)] if exact and first.form.device == call.result.device and first.dtype != torch.bool else []
    return [(0,)] if packet in (aten.clone, aten.neg, aten._conj_physical) else []


@rule(aten.silu_backward.default, aten.mish_backward.default)  # their composite forms make six temporaries
@family(_is_pointwise)
def pointwise(call: Call, *args: Any, **kwargs: Any) -> OpPlan:
    shape = call.result.shape
    outputs = [broadcast(form.shape, shape) if form else () for form in call.results]
    inputs = [broadcast(spec.shape, shape) for spec in call.specs]
    return einsum_rule(call, inputs, outputs, linear=_linear_in(call), elementwise=True)


@rule(aten._to_copy.default)
def to_copy(call: Call, x: Spec, **options: Any) -> OpPlan:
    """Between devices, values that only repeat, as those of `torch.zeros` do, travel once."""
    if call.result.device == x.form.device:
        return pointwise(call)

    def kernel(piece: torch.Tensor, **options: Any) -> torch.Tensor:
        moved = call.op(unexpanded(piece), **options)
        return moved if moved.shape == piece.shape else moved.expand(piece.shape).contiguous()

    return einsum_rule(call, [labels(x.ndim)], [labels(x.ndim)], kernel=kernel)


@rule(aten.log_sigmoid_forward.default)
def log_sigmoid(call: Call, x: Spec) -> OpPlan:
    """A GPU's kernel leaves the second result empty. Here it has the piece's shape, so that it can be moved."""

    def kernel(piece: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out, buffer = call.op(piece)
        return out, buffer if buffer.shape == out.shape else buffer.new_empty(()).expand(out.shape)

    return einsum_rule(call, [labels(x.ndim)], [labels(x.ndim)] * 2, kernel=kernel)


@rule(aten.record_stream.default)
def record_stream(call: Call, x: Spec, stream: Any) -> OpPlan:
    """Marks this rank's piece, if it has one yet."""
    return lambda args, kwargs, values: None if x.deferred else values[0].piece.record_stream(args[1])


@rule(aten._pin_memory.default)
def pin_memory(call: Call, x: Spec, *device: Any) -> OpPlan:
    """Torch's kernel keeps the strides, and a piece of a constant has strides of zero."""
    names = [labels(x.ndim)]
    return einsum_rule(call, names, names, kernel=lambda piece, *args: call.op(piece.contiguous(), *args))


@rule(aten.is_pinned.default)
def is_pinned(call: Call, x: Spec, *device: Any) -> OpPlan:
    return lambda args, kwargs, values: not x.deferred and (x.idle or call.op(values[0].piece, *args[1:]))


@rule(aten.linalg_cross)
def cross(call: Call, a: Spec, b: Spec, *, dim: int = -1) -> OpPlan:
    shape = call.result.shape
    names = labels(len(shape), wrapped(dim, len(shape)))
    return einsum_rule(call, [broadcast(a.shape, shape, names), broadcast(b.shape, shape, names)], [names])


@rule(aten.glu, aten.glu_backward)
def glu(call: Call, *args: Any) -> OpPlan:
    ndim = call.specs[0].ndim
    names = labels(ndim, wrapped(args[-1] if isinstance(args[-1], int) else -1, ndim))
    return einsum_rule(call, [names] * len(call.specs), [names])


@family(lambda op: bool(private.out_arguments(op)) and private.functional_form(op) is not None)
def into_out(call: Call, *args: Any, **kwargs: Any) -> OpPlan:
    functional, names = private.functional_form(call.op), private.out_arguments(call.op)
    assert functional is not None

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        results = functional(*args, **{name: arg for name, arg in kwargs.items() if name not in names})
        outs = [kwargs[name] for name in names]
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            if not torch.can_cast(result.dtype, out.dtype):
                raise RuntimeError(f"{call.op}: result type {result.dtype} can't be cast to {out.dtype}")
            if out.shape == result.shape:
                out.copy_(result)
            elif isinstance(out, ShardTensorBase):
                rebind(out, out.new_empty(result.shape).copy_(result))
            else:
                out.resize_(result.shape).copy_(result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return run


@rule(aten.is_same_size)
def is_same_size(call: Call, a: Spec, b: Spec) -> OpPlan:
    return direct(lambda a, b: a.shape == b.shape)


@rule(aten._has_same_storage_numel)
def has_same_storage_size(call: Call, a: Spec, b: Spec) -> OpPlan:
    return direct(lambda *_: a.form.meta().untyped_storage().size() == b.form.meta().untyped_storage().size())


@rule(aten.equal)
def equal(call: Call, a: Spec, b: Spec) -> OpPlan:
    return direct(lambda a, b: a.shape == b.shape and bool((a == b).all()))
