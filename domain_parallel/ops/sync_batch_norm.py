"""The ops that `SyncBatchNorm` is made of.

The module takes statistics of its input, combines them over a process group, and applies them. Those of a ShardTensor
span its mesh already, and come back as plain tensors for the module to send. Combining equal ones changes nothing,
so the module is right on one global batch, and also on replicas that have samples of their own.
"""

from __future__ import annotations

import torch

from ..comm.mesh import world_size
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.spec import Spec
from .batch_norm import geometry
from .common import accumulating, aten, whole_of
from .moments import cut_like, gain_of, moments, normalised, sums
from .norm import Results

Tensor = torch.Tensor


def _plain(call: Call, statistic: Tensor) -> Tensor:
    return whole_of(statistic, call.mesh).reshape(-1).clone()


@rule(aten.batch_norm_stats.default)
def statistics(call: Call, x: Spec, eps: float) -> OpPlan:
    def run(tensor: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        mean, variance = moments(tensor, geometry(x)[0], call.mesh)
        return _plain(call, mean), _plain(call, variance).add_(eps).rsqrt_()

    return direct(run)


@rule(aten.batch_norm_gather_stats_with_counts.default)
def combine(call: Call, x: Spec, *args: object) -> OpPlan:
    def run(_: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
        *operands, counts = (whole_of(arg, call.mesh) if isinstance(arg, Tensor) else arg for arg in args)
        if len(counts) == world_size():  # each rank of the mesh has counted the same points
            counts = counts / len(call.mesh.ranks)
        elif len(counts) == len(call.mesh.ranks):  # the module's group is the mesh, if its ranks all report the same
            counts = torch.where((operands[0] == operands[0][0]).all(), counts / len(counts), counts)
        return call.op(counts.new_empty(1, x.shape[1], dtype=x.dtype), *operands, counts)  # it reads only the dtype

    return direct(run)


@rule(aten.batch_norm_elemt.default)
def normalise(call: Call, x: Spec, *args: object) -> OpPlan:
    shape = geometry(x)[1]

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor, _: float) -> Tensor:
        return normalised(x, mean.view(shape), rstd.view(shape), weight, bias, shape).to(x.dtype)

    return direct(run)


@rule(aten.batch_norm_backward_reduce.default)
def backward_sums(call: Call, grad: Spec, x: Spec, *args: object) -> OpPlan:
    dims, shape, _ = geometry(x)

    def run(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *wanted: bool) -> Results:
        grad, dtype = cut_like(grad, x), accumulating(x.dtype) if weight is None else weight.dtype
        level, slope = (_plain(call, total) for total in sums(grad, grad * (x - mean.view(shape)), dims))
        found = level, slope, (slope * rstd).to(dtype), level.to(dtype, copy=True)
        return tuple(result if is_wanted else None for result, is_wanted in zip(found, (wanted[0], *wanted)))

    return direct(run)


@rule(aten.batch_norm_backward_elemt.default)
def backward(call: Call, grad: Spec, x: Spec, *args: object) -> OpPlan:
    shape = geometry(x)[1]

    def run(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *totals: Tensor) -> Tensor:
        level, slope, counts = totals
        level, slope = (total.view(shape) / counts.sum() for total in (level, slope * rstd.square()))
        inner = cut_like(grad, x) - torch.addcmul(level, x - mean.view(shape), slope)
        return inner.mul_(gain_of(rstd.view(shape), weight, shape)).to(x.dtype)

    return direct(run)
