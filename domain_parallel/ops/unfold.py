"""Unfold and fold, as one strided slice for each place in the window."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..autograd.factories import constant
from ..dispatch import saved_specs
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.spec import Spec
from .common import aten, is_split, per_dim

Tensor = torch.Tensor


def _places(image: Tensor, kernel: Sequence[int], dilation: Sequence[int], stride: Sequence[int]) -> Iterator[Tensor]:
    axes = zip(image.shape[-2:], *(per_dim(option, 2) for option in (kernel, dilation, stride)), strict=True)
    slices = [[slice(k * d, n - (size - 1 - k) * d, s) for k in range(size)] for n, size, d, s in axes]
    return (image[..., rows, columns] for rows, columns in itertools.product(*slices))


@rule(aten.im2col)
def unfold(call: Call, x: Spec, kernel: Any, dilation: Any, padding: Any, stride: Any) -> OpPlan | None:
    rows, columns = per_dim(padding, 2)

    def steps(x: Tensor, *_: Any) -> Tensor:
        image = aten.constant_pad_nd(x, [columns, columns, rows, rows])
        return torch.stack(list(_places(image, kernel, dilation, stride)), -3).reshape(call.result.shape)

    return decomposed(call, steps) if is_split(call) else None


@rule(aten.col2im)
def fold(call: Call, x: Spec, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> OpPlan | None:
    (rows, columns), (*outer, height, width) = per_dim(padding, 2), call.result.shape

    def steps(x: Tensor, *_: Any) -> Tensor:
        image = x.new_zeros(*outer, height + 2 * rows, width + 2 * columns)
        places = list(_places(image, kernel, dilation, stride))
        for place, part in zip(places, x.reshape(*outer, -1, *places[0].shape[-2:]).unbind(-3), strict=True):
            place += part
        return aten.constant_pad_nd(image, [-columns, -columns, -rows, -rows])

    return decomposed(call, steps) if is_split(call) else None


@rule(aten.unfold_backward)
def unfold_backward(call: Call, grad: Spec, shape: Sequence[int], dim: int, size: int, step: int) -> OpPlan | None:
    def steps(grad: Tensor, *_: Any) -> Tensor:
        form, mesh = call.result, call.mesh
        out = constant(form, 0, saved_specs.forward_layout(form.shape, mesh) or mesh.whole(form.shape), mesh)
        for at, part in enumerate(grad.unbind(-1)):
            aten.slice(out, dim, at, shape[dim] - size + at + 1, step).add_(part)
        return out

    return decomposed(call, steps) if is_split(call) and shape else None
