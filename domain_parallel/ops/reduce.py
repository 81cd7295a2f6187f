"""Reductions and softmax. Across a split dim the result is pending, or is put together from such results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.spec import Spec
from .common import accumulating, aten, labels, wrapped
from .moments import moments

Dims = int | Sequence[int] | None
Results = torch.Tensor | tuple[torch.Tensor, ...]
Steps = Callable[..., Results]  # an op in terms of others

FOLDED = {
    aten.sum: "sum",
    aten.nansum: "sum",
    aten.count_nonzero: "sum",
    aten.prod: "product",
    aten.amax: "max",
    aten.max: "max",
    aten.any: "max",
    aten.amin: "min",
    aten.min: "min",
    aten.all: "min",
}


def _reduction(call: Call, dims: Sequence[int], **options: Any) -> OpPlan:
    """Plan an op whose results lack `dims` of its first operand, or have size one there."""
    x = call.specs[0]
    kept = labels(x.ndim, dims)
    result = kept if len(call.result.shape) == x.ndim else tuple(label for label in kept if label is not None)
    return einsum_rule(call, [labels(x.ndim)], [result] * len(call.results), **options)


def _widened(call: Call, dims: Sequence[int]) -> OpPlan | None:
    """Sum a half type across ranks in float32: a rank's share may overflow where the total does not."""
    if accumulating(call.result.dtype) == call.result.dtype or not any(map(call.specs[0].layout.spreads, dims)):
        return None
    return decomposed(call, lambda *args, **_: call.op(*args, dtype=torch.float32))


def in_steps(call: Call, dims: Sequence[int], steps: Steps) -> OpPlan:
    """Plan a reduction that runs `steps` if one of `dims` is split. They may keep the reduced dims."""

    def run(*args: object, **kwargs: object) -> list[torch.Tensor]:
        results = steps(*args, **kwargs)
        return [r.reshape(call.result.shape) for r in (results if isinstance(results, tuple) else [results])]

    return _reduction(call, dims, reduction=None, otherwise=run)


@rule(*(packet for packet in FOLDED if packet not in (aten.max, aten.min)), aten.max.default, aten.min.default)
def fold(call: Call, x: Spec, dims: Dims = None, *keepdim: bool, **dtype: torch.dtype) -> OpPlan:
    packet = call.op.overloadpacket
    reduced = () if dims == [] and packet in (aten.any, aten.all) else wrapped(dims, x.ndim)
    if FOLDED[packet] == "sum" and (widened := _widened(call, reduced)):
        return widened
    linear = [(0,)] if packet is aten.sum and call.result.dtype == x.dtype else []
    return _reduction(call, reduced, reduction=FOLDED[packet], linear=linear)


@rule(aten.mean)
def mean(call: Call, x: Spec, dims: Dims = None, keepdim: bool = False, **dtype: torch.dtype) -> OpPlan:
    reduced, result = wrapped(dims, x.ndim), call.result.dtype
    count = math.prod(x.shape[dim] for dim in reduced)

    def share(piece: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return piece.sum(reduced, keepdim, dtype=accumulating(result)).div_(count)

    return _widened(call, reduced) or _reduction(call, reduced, kernel=share)


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def variance(call: Call, x: Spec, dims: Dims = None, **options: object) -> OpPlan:
    reduced, name = wrapped(dims, x.ndim), call.op.overloadpacket.__name__
    count = math.prod(x.shape[dim] for dim in reduced)

    def steps(x: torch.Tensor, *_: object, correction: float | None = None, keepdim: bool = False) -> Results:
        centre, spread = moments(x, reduced, call.mesh)
        spread = spread * count / max(count - (1 if correction is None else correction), 0)
        spread = spread.sqrt() if name.startswith("std") else spread
        return (spread, centre) if name.endswith("mean") else spread

    return in_steps(call, reduced, steps)


@rule(aten.linalg_vector_norm)
def norm(call: Call, x: Spec, order: float = 2, dims: Dims = None, *keepdim: bool, **dtype: torch.dtype) -> OpPlan:
    reduced = wrapped(dims, x.ndim)

    def steps(x: torch.Tensor, order: float = 2, *_: object, dtype: torch.dtype | None = None) -> torch.Tensor:
        size = x.to(accumulating(dtype or x.dtype)).abs()
        if math.isinf(order):
            return size.amax(reduced) if order > 0 else size.amin(reduced)
        return (size != 0).sum(reduced) if order == 0 else size.pow_(order).sum(reduced) ** (1 / order)

    return in_steps(call, reduced, steps)


@rule(aten.aminmax)
def aminmax(call: Call, x: Spec, dim: int | None = None, keepdim: bool = False) -> OpPlan:
    reduced = wrapped(dim, x.ndim)
    return in_steps(call, reduced, lambda x, **_: (x.amin(reduced), x.amax(reduced)))


def _peak_removed(x: torch.Tensor, dims: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` less its finite maximum over `dims`, whose exponential cannot overflow, and that maximum."""
    x = x.to(accumulating(torch.result_type(x, 1.0)))
    peak = (x.real if x.is_complex() else x).amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    return x - peak, peak


@rule(aten.logsumexp.default)
def logsumexp(call: Call, x: Spec, dims: Dims, keepdim: bool = False) -> OpPlan:
    reduced = wrapped(dims, x.ndim)

    def steps(x: torch.Tensor, *_: object) -> torch.Tensor:
        shifted, peak = _peak_removed(x, reduced)
        return shifted.exp_().sum(reduced, keepdim=True).log() + peak

    return in_steps(call, reduced, steps)


def along_dim(call: Call, dim: int, steps: Steps) -> OpPlan:
    """Plan an op that keeps its operands' shape, and runs `steps` if `dim` is split."""
    names = labels(call.specs[0].ndim, wrapped(dim, call.specs[0].ndim))
    return einsum_rule(call, [names] * len(call.specs), [names], otherwise=steps)


@rule(aten._softmax, aten._safe_softmax, aten._log_softmax)
def softmax(call: Call, x: Spec, dim: int, *_: object) -> OpPlan:
    def steps(x: torch.Tensor, *_: object) -> torch.Tensor:
        shifted = _peak_removed(x.to(call.result.dtype), (dim,))[0]
        weights = shifted.exp()
        total = weights.sum(dim, keepdim=True)
        total = total.masked_fill(total.isinf(), math.nan)  # an infinite score spoils its whole row
        if call.op.overloadpacket is aten._log_softmax:
            return shifted.sub_(total.log())
        if call.op.overloadpacket is aten._safe_softmax:
            total = total.masked_fill(total == 0, 1)
        return weights.div_(total)

    return along_dim(call, dim, steps)


@rule(aten._softmax_backward_data, aten._log_softmax_backward_data)
def softmax_backward(call: Call, grad: Spec, out: Spec, dim: int, dtype: torch.dtype) -> OpPlan:
    def steps(grad: torch.Tensor, out: torch.Tensor, *_: object) -> torch.Tensor:
        grad = grad.to(accumulating(grad.dtype))
        if call.op.overloadpacket is aten._log_softmax_backward_data:
            return grad - out.exp() * grad.sum(dim, keepdim=True)
        return (grad - (grad * out).sum(dim, keepdim=True)) * out

    return along_dim(call, dim, steps)


@rule(aten._local_scalar_dense)
def item(call: Call, x: Spec) -> OpPlan:
    x.mesh.require_member("reading a value")
    return lambda args, kwargs, values: values[0].read(x.layout.whole).item()
