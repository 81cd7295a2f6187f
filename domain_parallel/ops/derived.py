"""Ops that are a line of other ops."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.types import Number

from .._torch import private
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Call, OpPlan, rule
from .common import aten, is_split

Tensor = torch.Tensor


def _added(bias: Tensor, product: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return product * alpha if beta == 0 else bias * beta + product * alpha


def _rotated(x: Tensor, turns: int = 1, dims: tuple[int, int] = (0, 1)) -> Tensor:
    flipped = x.flip([[], [dims[1]], list(dims), [dims[0]]][turns % 4])
    return flipped.transpose(*dims) if turns % 2 else flipped


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(v, dim=[d for d in range(v.ndim) if d != dim], keepdim=True)
    return v * (g / norm), norm


FORMULAS: dict[private.Op, Callable[..., object]] = {
    aten.dist.default: lambda a, b, p=2: torch.linalg.vector_norm(a - b, p),
    aten.trace.default: lambda x: x.tril().triu().sum(),
    aten.addr.default: lambda bias, a, b, **scales: _added(bias, a[:, None] * b, **scales),
    aten.addbmm.default: lambda bias, a, b, **scales: _added(bias, a.bmm(b).sum(0), **scales),
    aten.rot90.default: _rotated,
    aten.channel_shuffle.default: lambda x, groups: x.unflatten(1, (groups, -1)).transpose(1, 2).clone().flatten(1, 2),
    aten._weight_norm_interface.default: _weight_norm,
    aten._masked_scale.default: lambda x, mask, scale: x * mask * scale,
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.normal.Tensor_float: lambda mean, std=1, **options: torch.empty_like(mean).normal_(0, std, **options) + mean,
    aten.normal.float_Tensor: lambda mean, std, **options: torch.empty_like(std).normal_(**options) * std + mean,
    aten.normal.Tensor_Tensor: lambda mean, std, **options: (
        torch.empty_like(mean + std).normal_(**options) * std + mean
    ),
}
WITHOUT_FORM: dict[private.Op, Callable[..., object]] = {
    aten.allclose.default: lambda a, b, *tolerances: bool(torch.isclose(a, b, *tolerances).all()),
    aten.addmm_.default: lambda x, *args, **scales: x.copy_(torch.addmm(x, *args, **scales)),
    aten.baddbmm_.default: lambda x, *args, **scales: x.copy_(torch.baddbmm(x, *args, **scales)),
    aten.cumsum_.default: lambda x, *args, **dtype: x.copy_(torch.cumsum(x, *args, **dtype)),
}


@rule(*FORMULAS, *WITHOUT_FORM)
def derived(call: Call, *args: object, **kwargs: object) -> OpPlan | None:
    if not is_split(call) and (torch.Tag.nondeterministic_seeded not in call.op.tags or call.specs[0].loose):
        return None
    return decomposed(call, FORMULAS[call.op]) if call.op in FORMULAS else direct(WITHOUT_FORM[call.op])
