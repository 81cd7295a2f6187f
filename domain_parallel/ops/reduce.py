"""Reductions and softmax. Across a split dim the result is pending, or is put together from such results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..comm.coalesced import all_gather_each
from ..comm.mesh import MeshInfo
from ..devices import table_on
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import along
from ..tensor.base import value_of, wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten, labels, piece_of, wrapped

Dims = int | Sequence[int] | None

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
    x = call.specs[0]
    kept = labels(x.ndim, dims)
    result = kept if len(call.result.shape) == x.ndim else tuple(label for label in kept if label is not None)
    return einsum_rule(call, [labels(x.ndim)], [result] * len(call.results), **options)


def _widened(call: Call, dims: Sequence[int]) -> OpPlan | None:
    """In a half type a rank's share of a sum may overflow where the total does not, so it never stays pending."""
    if accumulating(call.result.dtype) == call.result.dtype or not any(map(call.specs[0].layout.spreads, dims)):
        return None
    return decomposed(call, lambda *args, **_: call.op(*args, dtype=torch.float32))


def in_steps(call: Call, dims: Sequence[int], steps: Callable[..., Any]) -> OpPlan:
    """`steps` takes the op's arguments. It may return its results with the reduced dims kept."""

    def run(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        results = steps(*args, **kwargs)
        return [r.reshape(call.result.shape) for r in (results if isinstance(results, tuple) else [results])]

    return _reduction(call, dims, reduction=None, otherwise=run)


@rule(*(packet for packet in FOLDED if packet not in (aten.max, aten.min)), aten.max.default, aten.min.default)
def fold(call: Call, x: Spec, dims: Dims = None, *keepdim: bool, **dtype: Any) -> OpPlan:
    packet = call.op.overloadpacket
    reduced = () if dims == [] and packet in (aten.any, aten.all) else wrapped(dims, x.ndim)
    if FOLDED[packet] == "sum" and (widened := _widened(call, reduced)):
        return widened
    linear = [(0,)] if packet is aten.sum and call.result.dtype == x.dtype else []
    return _reduction(call, reduced, reduction=FOLDED[packet], linear=linear)


@rule(aten.mean)
def mean(call: Call, x: Spec, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> OpPlan:
    reduced, result = wrapped(dims, x.ndim), call.result.dtype
    count = math.prod(x.shape[dim] for dim in reduced)

    def share(piece: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return piece.sum(reduced, keepdim, dtype=accumulating(result)).div_(count)

    return _widened(call, reduced) or _reduction(call, reduced, kernel=share)


def moments(x: torch.Tensor, dims: tuple[int, ...], mesh: MeshInfo) -> tuple[torch.Tensor, torch.Tensor]:
    """Mean and biased variance, with the dims kept, from one message. Each rank centres its own piece first."""
    of = value_of(x, mesh).spec
    layout = of.layout.complete
    crossed = [split for split in layout.splits if split.dim in dims]
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(of.shape))
    result = layout.with_splits([split for split in layout.splits if split not in crossed], shape)
    piece = piece_of(x, layout, mesh).to(accumulating(of.dtype))
    if of.idle:
        centre = piece.new_zeros(result.local_shape(mesh.me))
        spread = centre.abs()
    else:
        centre = piece.mean(dims, keepdim=True)
        deviation = piece - centre
        spread = (deviation.abs() if piece.is_complex() else deviation).square_().mean(dims, keepdim=True)
    if crossed and result.holds(mesh.me):
        axes = tuple(axis for split in crossed for axis in split.axes)
        shares = [
            math.prod(len(layout.span(s, c)) / s.period for s in crossed) for c in along(mesh.shape, axes, mesh.me)
        ]
        centres, spreads = all_gather_each(mesh, [centre, spread], axes)
        weights = table_on(piece.device, tuple(shares), centre.real.dtype).view(-1, *[1] * of.ndim)
        # Relative to one rank's mean, so that a large common offset costs no digits.
        origin = centres[shares.index(max(shares))].nan_to_num(0, 0, 0)
        shift = (weights * (centres - origin)).sum(0)
        spread = (weights * (spreads + (centres - origin - shift).abs().square())).sum(0)
        centre = origin + shift
    return wrap_piece(centre, result, mesh), wrap_piece(spread, result, mesh)


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def variance(call: Call, x: Spec, dims: Dims = None, **options: Any) -> OpPlan:
    reduced, name = wrapped(dims, x.ndim), call.op.overloadpacket.__name__
    count = math.prod(x.shape[dim] for dim in reduced)

    def steps(x: torch.Tensor, *_: Any, correction: float | None = None, keepdim: bool = False) -> Any:
        centre, spread = moments(x, reduced, call.mesh)
        spread = spread * count / max(count - (1 if correction is None else correction), 0)
        spread = spread.sqrt() if name.startswith("std") else spread
        return (spread, centre) if name.endswith("mean") else spread

    return in_steps(call, reduced, steps)


@rule(aten.linalg_vector_norm)
def norm(call: Call, x: Spec, order: float = 2, dims: Dims = None, *keepdim: bool, **dtype: Any) -> OpPlan:
    reduced = wrapped(dims, x.ndim)

    def steps(x: torch.Tensor, order: float = 2, *_: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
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
    x = x.to(accumulating(torch.result_type(x, 1.0)))
    peak = (x.real if x.is_complex() else x).amax(dims, keepdim=True).nan_to_num(0, 0, 0)
    return x - peak, peak


@rule(aten.logsumexp.default)
def logsumexp(call: Call, x: Spec, dims: Dims, keepdim: bool = False) -> OpPlan:
    reduced = wrapped(dims, x.ndim)

    def steps(x: torch.Tensor, *_: Any) -> torch.Tensor:
        shifted, peak = _peak_removed(x, reduced)
        return shifted.exp_().sum(reduced, keepdim=True).log() + peak

    return in_steps(call, reduced, steps)


def _along(call: Call, dim: int, steps: Callable[..., torch.Tensor]) -> OpPlan:
    names = labels(call.specs[0].ndim, wrapped(dim, call.specs[0].ndim))
    return einsum_rule(call, [names] * len(call.specs), [names], otherwise=steps)


@rule(aten._softmax, aten._safe_softmax, aten._log_softmax)
def softmax(call: Call, x: Spec, dim: int, *_: Any) -> OpPlan:
    def steps(x: torch.Tensor, *_: Any) -> torch.Tensor:
        shifted = _peak_removed(x.to(call.result.dtype), (dim,))[0]
        weights = shifted.exp()
        total = weights.sum(dim, keepdim=True)
        total = total.masked_fill(total.isinf(), math.nan)  # an infinite score spoils its whole row
        if call.op.overloadpacket is aten._log_softmax:
            return shifted.sub_(total.log())
        if call.op.overloadpacket is aten._safe_softmax:
            total = total.masked_fill(total == 0, 1)
        return weights.div_(total)

    return _along(call, dim, steps)


@rule(aten._softmax_backward_data, aten._log_softmax_backward_data)
def softmax_backward(call: Call, grad: Spec, out: Spec, dim: int, dtype: torch.dtype) -> OpPlan:
    def steps(grad: torch.Tensor, out: torch.Tensor, *_: Any) -> torch.Tensor:
        grad = grad.to(accumulating(grad.dtype))
        if call.op.overloadpacket is aten._log_softmax_backward_data:
            return grad - out.exp() * grad.sum(dim, keepdim=True)
        return (grad - (grad * out).sum(dim, keepdim=True)) * out

    return _along(call, dim, steps)


@rule(aten._local_scalar_dense)
def item(call: Call, x: Spec) -> OpPlan:
    x.mesh.require_member("reading a value")
    return lambda args, kwargs, values: values[0].read(x.layout.whole).item()
