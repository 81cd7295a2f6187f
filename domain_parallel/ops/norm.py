"""Layer, group and RMS norm. Across a split dim, each pass takes one message."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..autograd.torch_function import override
from ..devices import is_cpu
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Shape
from ..layout.propagation import Labels
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten, cast, in_float32, labels, piece_of
from .moments import Moments, centre_gradient, cut_like, gain_of, is_cut_by_points, moments, normalised, sums

Tensor = torch.Tensor
Results = Sequence[Tensor | None]
Steps = Callable[..., Results]


def _kernel(call: Call) -> Steps | None:
    """On the CPU, the op on half types in float32: devices differ in the dtype of the statistics that they save."""
    if not is_cpu(call.specs[0].form.device) or all(accumulating(s.dtype) == s.dtype for s in call.specs):
        return None
    return lambda *args: call.op(*in_float32(args))


@rule(aten.native_layer_norm)
def layer_norm(call: Call, x: Spec, shape: Sequence[int], *affine: object) -> OpPlan:
    dims = tuple(range(x.ndim - len(shape), x.ndim))

    def steps(x: Tensor, _: Shape, weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
        mean, variance = moments(x, dims, call.mesh)
        rstd = (variance + eps).rsqrt()
        out = (x - mean).mul_(rstd)
        out = out if weight is None else out * weight
        return out if bias is None else out + bias, mean, rstd

    names = labels(x.ndim, dims)
    inputs = [names, *[(None,) * len(shape)] * (len(call.specs) - 1)]
    return einsum_rule(call, inputs, [names] * 3, kernel=_kernel(call), otherwise=steps)


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(call: Call, grad: Spec, x: Spec, shape: Sequence[int], *saved: Any) -> OpPlan:
    dims, count, wanted = tuple(range(x.ndim - len(shape), x.ndim)), math.prod(shape), saved[-1]

    def steps(grad: Tensor, x: Tensor, _: Shape, *saved: Tensor) -> Results:
        mean, rstd, weight = saved[:3]
        grad, normal = cut_like(grad, x), (x - mean) * rstd
        grad_x = None
        if wanted[0]:
            inner = grad if weight is None else grad * weight
            level, slope = sums(inner, inner * normal, dims)
            grad_x = (inner - torch.addcmul(level, slope, normal) / count).mul_(rstd)
        grad_weight = (grad * normal).reshape(-1, *shape).sum(0) if wanted[1] else None
        return grad_x, grad_weight, grad.reshape(-1, *shape).sum(0) if wanted[2] else None

    names, affine = labels(x.ndim, dims), (None,) * len(shape)
    inputs = [*[names] * 4, *[affine] * (len(call.specs) - 4)]
    return einsum_rule(call, inputs, [names, affine, affine], kernel=_kernel(call), otherwise=steps)


def _grouped(tensor: Tensor, groups: int) -> Tensor:
    """(batch, group, channel in the group, point): a free view of any cut of the batch or the points."""
    return tensor.reshape(tensor.shape[0], groups, tensor.shape[1] // groups, math.prod(tensor.shape[2:]))


def _by_batch(call: Call, inputs: list[Labels], outputs: list[Labels], at: int, steps: Steps) -> OpPlan:
    """Plan group norm on whole samples. Argument `at` is the size of the batch, which becomes that of the piece."""
    run = _kernel(call) or call.op

    def kernel(*args: Tensor) -> Results:
        tensors = [None if tensor is None else tensor.contiguous() for tensor in args[:at]]
        return run(*tensors, len(args[0]), *args[at + 1 :])

    return einsum_rule(call, inputs, outputs, kernel=kernel, otherwise=steps)


def _crosses_points(x: Spec) -> bool:
    return is_cut_by_points(x) and any(map(x.layout.spreads, range(2, x.ndim)))


def _by_sample(x: Spec, groups: int) -> Layout:
    return x.mesh.whole((x.shape[0], groups)).with_splits(x.layout.splits_on(0))


@rule(aten.native_group_norm)
def group_norm(call: Call, x: Spec, *args: Any) -> OpPlan:
    *_, batch, channels, _, groups, eps = args

    def steps(x: Tensor, weight: Tensor | None, bias: Tensor | None, *scalars: float) -> Results:
        grouped = _grouped(x, groups)
        mean, variance = moments(grouped, (2, 3), call.mesh)
        rstd = (variance + scalars[-1]).rsqrt()
        out = normalised(grouped, mean, rstd, weight, bias, (groups, -1, 1))
        return out.reshape(x.shape), mean.view(batch, groups), rstd.view(batch, groups)

    def by_kernel(x: Tensor, weight: Tensor | None, bias: Tensor | None, *scalars: float) -> Results:
        out = norm.piece(x).contiguous()
        weight, bias = (t if t is None else t.view(groups, -1, 1) for t in map(norm.whole, (weight, bias)))
        batch, points = out.shape[0], math.prod(out.shape[2:])
        if norm.idle:
            out, mean, rstd = out.clone(), out.new_zeros(batch, groups), out.new_ones(batch, groups)
        else:
            out, mean, rstd = call.op(out, None, None, batch, channels, points, groups, scalars[-1])
        mean, rstd = (statistic.view(batch, groups, 1, 1) for statistic in (mean, rstd))
        mean, _, rstd = norm.correct(_grouped(out, groups), mean, rstd, weight, bias)
        saved = (wrap_piece(t.view(batch, groups), by_sample, call.mesh) for t in (mean, rstd))
        return wrap_piece(out, norm.layout, call.mesh), *saved

    if _crosses_points(x) and eps > 0:  # without an epsilon, a constant piece would have no standard form
        norm, by_sample = Moments(x, range(2, x.ndim)), _by_sample(x, groups)
        return decomposed(call, by_kernel)
    names = labels(x.ndim, range(1, x.ndim))
    return _by_batch(call, [names, *[(None,)] * (len(call.specs) - 1)], [names, (0, None), (0, None)], 3, steps)


@rule(aten.native_group_norm_backward)
def group_norm_backward(call: Call, grad: Spec, x: Spec, *args: Any) -> OpPlan:
    *_, batch, channels, points, groups, wanted = args

    def steps(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *_: object) -> Results:
        mean, rstd = mean.view(batch, groups, 1, 1), rstd.view(batch, groups, 1, 1)
        grad, centred = _grouped(cut_like(grad, x), groups), _grouped(x, groups) - mean
        level, slope = sums(grad, grad * centred, (3,))
        slope, grad_x = slope * rstd, None
        if wanted[0]:
            scale = gain_of(rstd, weight, (groups, -1, 1))
            share = scale * (-groups / (channels * points))
            grad_x = centred * ((share * slope).sum(2, keepdim=True) * rstd)
            grad_x = grad_x.add_((share * level).sum(2, keepdim=True)).addcmul_(grad, scale).reshape(x.shape)
        return grad_x, slope.sum(0).reshape(-1) if wanted[1] else None, level.sum(0).reshape(-1) if wanted[2] else None

    def by_kernel(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *_: object) -> Results:
        grad, x = (norm.piece(tensor).contiguous() for tensor in (grad, x))
        mean, rstd = (cast(piece_of(tensor, by_sample, mesh), norm.dtype) for tensor in (mean, rstd))
        weight, batch, grad_x = norm.whole(weight), x.shape[0], None
        if norm.idle:
            sums = x.new_zeros(2, batch, groups, channels // groups, 1)
        else:  # as one sample, so that the kernel's sums keep the samples apart
            saved = mean.reshape(1, -1), rstd.reshape(1, -1), x.new_ones(batch * channels)
            planes = [tensor.view(1, batch * channels, -1) for tensor in (grad, x)]
            found = call.op(*planes, *saved, *planes[0].shape, batch * groups, [False, True, True])
            sums = torch.stack(found[1:]).view(2, batch, groups, -1, 1)
        if wanted[0]:
            mean, rstd = (tensor.view(batch, groups, 1, 1) for tensor in (mean, rstd))
            gain = gain_of(rstd, weight, (groups, -1, 1))
            totals = norm.start_sum((sums * gain).sum(3, keepdim=True))
            grad_x = _grouped(grad, groups) * gain
            centre_gradient(grad_x, _grouped(x, groups), mean, rstd, totals(), channels * points // groups)
            grad_x = wrap_piece(grad_x.view(x.shape), norm.layout, mesh)
        shares = zip(sums.sum(1).view(2, channels).unbind(), wanted[1:], strict=True)
        return grad_x, *(wrap_piece(share, pending, mesh) if needed else None for share, needed in shares)

    if _crosses_points(x):
        mesh, norm, by_sample = call.mesh, Moments(x, range(2, x.ndim)), _by_sample(x, groups)
        pending = mesh.whole((channels,)).with_partial(x.layout.split_axes)
        return decomposed(call, by_kernel)
    names = labels(x.ndim, range(1, x.ndim))
    inputs = [names, names, (0, None), (0, None), *[(None,)] * (len(call.specs) - 4)]
    return _by_batch(call, inputs, [names, (None,), (None,)], 5, steps)


@override(F.rms_norm, torch.rms_norm)
def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Run in steps on every device: the fused CUDA op and its backward know nothing of a split dim."""
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape or (weight is not None and weight.shape != shape):
        return torch.rms_norm(input, shape, weight, eps)  # raises torch's error
    x = input.to(accumulating(input.dtype))
    power = x.pow(2).mean(tuple(range(-len(shape), 0)), keepdim=True)
    out = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (out if weight is None else out * weight).to(input.dtype)
