"""Batch norm, and with it instance norm. Across split dims, each pass takes one message."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.base import ShardTensorBase, wrap_piece
from ..tensor.spec import Spec
from .common import aten, cast, is_split, piece_of, whole_of, without_cudnn
from .moments import Moments, centre_gradient, cut_like, gain_of, is_cut_by_points, moments, normalised, sums
from .norm import Results

Tensor = torch.Tensor


# With cuDNN they would arrive as other ops, whose saved statistics are of one device only.
without_cudnn(F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm)


def geometry(x: Spec) -> tuple[tuple[int, ...], list[int], int]:
    """The dims that the statistics span, the shape that a value for each channel broadcasts in, and the count."""
    return (0, *range(2, x.ndim)), [-1, *[1] * (x.ndim - 2)], x.layout.numel // x.shape[1]


def _planes(piece: Tensor) -> Tensor:
    """A view, in four dims, of a piece that is contiguous or has its channels last."""
    return piece.view(*piece.shape[:2], 1, math.prod(piece.shape[2:]))


@rule(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(call: Call, x: Spec, *args: Any) -> OpPlan | None:
    # The op does not declare that it writes the running statistics, so it may run whole only on their own memory.
    if all(operand.loose and not operand.deferred for operand in call.specs) or 0 in x.shape:
        return None
    (dims, shape, count), (*_, training, _, eps) = geometry(x), args
    mesh, norm, by_channel = call.mesh, Moments(x, dims), call.mesh.whole(x.shape[1:2])

    def blend(running: Tensor | None, value: Tensor, momentum: float) -> None:
        if running is not None:
            value = value.reshape(-1).to(running.dtype)
            if isinstance(running, ShardTensorBase):
                running.lerp_(value, momentum)
            elif len(replica := piece_of(value, by_channel, mesh)):
                running.lerp_(replica, momentum)

    def steps(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Results:
        means, variances, _, momentum, eps = rest
        if training:
            mean, variance = moments(x, dims, mesh)
            blend(means, mean, momentum)
            blend(variances, variance * count / (count - 1), momentum)
        else:
            mean, variance = (tensor.to(norm.dtype).view(shape) for tensor in (means, variances))
        rstd = (variance + eps).rsqrt()
        saved = (tensor.reshape(-1)[: None if training else 0].clone() for tensor in (mean, rstd))
        return normalised(x, mean, rstd, weight, bias, shape), *saved

    def by_kernel(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Results:
        (means, variances, _, momentum, eps), out = rest, norm.piece(x)
        if norm.idle:
            out, mean, rstd = out.clone(), out.new_zeros(out.shape[1]), out.new_ones(out.shape[1])
        else:
            out, mean, rstd = aten.native_batch_norm(out, None, None, None, None, True, 0.0, eps)
        weight, bias = (t if t is None else t.view(-1, 1, 1) for t in map(norm.whole, (weight, bias)))
        mean, spread, rstd = norm.correct(_planes(out), mean.view(-1, 1, 1), rstd.view(-1, 1, 1), weight, bias)
        variance = (spread - eps).clamp_min_(0).mul_(count / (count - 1))
        mean, rstd, variance = (wrap_piece(t.view(-1), by_channel, mesh) for t in (mean, rstd, variance))
        blend(means, mean, momentum)
        blend(variances, variance, momentum)
        return wrap_piece(out, norm.layout, mesh), mean, rstd

    statistics = call.result.contiguous((x.shape[1] if training else 0,), norm.dtype, x.form.device)
    # Without an epsilon, a constant piece would have no standard form.
    function = by_kernel if training and eps > 0 and count > 1 and is_cut_by_points(x) else steps
    return decomposed(call, function, [call.result, statistics, statistics])


@rule(aten.native_batch_norm_backward)
def batch_norm_backward(call: Call, grad: Spec, x: Spec, weight: Spec | None, *args: Any) -> OpPlan | None:
    if not is_split(call) or 0 in x.shape:
        return None
    (dims, shape, count), (*_, training, _, wanted) = geometry(x), args
    mesh, norm, by_channel = call.mesh, Moments(x, dims), call.mesh.whole(x.shape[1:2])

    def steps(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Results:
        means, variances, mean, rstd, _, eps, _ = rest
        if not training:
            mean, rstd = means.to(norm.dtype), (variances.to(norm.dtype) + eps).rsqrt()
        grad, centred, rstd = cut_like(grad, x), x - mean.view(shape), rstd.view(shape)
        level, slope = sums(grad, grad * centred, dims)
        slope, grad_x = slope * rstd, None
        if wanted[0]:
            inner = grad - torch.addcmul(level / count, centred, slope * rstd / count) if training else grad
            grad_x = inner * gain_of(rstd, weight, shape)
        return grad_x, slope.reshape(-1) if wanted[1] else None, level.reshape(-1).clone() if wanted[2] else None

    def by_kernel(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Results:
        (*_, mean, rstd, _, eps, _), grad, x = rest, norm.piece(grad), norm.piece(x)
        (mean, rstd), weight = (cast(whole_of(t, mesh), norm.dtype) for t in (mean, rstd)), norm.whole(weight)
        if norm.idle:
            own = mean.new_zeros(2, len(mean))
        else:
            saved = torch.ones_like(mean), None, None, mean, rstd
            own = torch.stack(call.op(grad, x, *saved, True, eps, [False, True, True])[1:])
        finish, gain = norm.start_sum(own), gain_of(rstd.view(shape), weight, shape)
        grad_x, totals = grad * gain if wanted[0] else None, finish()
        if grad_x is not None:
            centre_gradient(grad_x, x, mean.view(shape), rstd.view(shape), totals.view(2, *shape) * gain, count)
            grad_x = wrap_piece(grad_x, norm.layout, mesh)
        pairs = zip(totals.unbind(), wanted[1:], strict=True)
        return grad_x, *(wrap_piece(total, by_channel, mesh) if needed else None for total, needed in pairs)

    affine = x.form.contiguous(x.shape[1:2], (weight or x).dtype, x.form.device)
    return decomposed(call, by_kernel if training and is_cut_by_points(x) else steps, [call.results[0], affine, affine])
