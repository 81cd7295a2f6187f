"""Losses: the pointwise ones, and the negative log-likelihood."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from .._torch import private
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..tensor.spec import Spec
from .common import accumulating, aten, in_float32, is_split, positions, require, sharded, without_cudnn
from .pointwise import pointwise

Tensor = torch.Tensor
NO_REDUCTION, MEAN = 0, 1  # torch's codes for the reduction of a loss
LOSSES = ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"]

without_cudnn(F.ctc_loss, torch.ctc_loss)  # even asking cuDNN whether it applies would gather


@rule(
    *(getattr(aten, name + end) for name in LOSSES for end in ("", "_backward")), aten.binary_cross_entropy_with_logits
)
def loss(call: Call, *args: object, **kwargs: object) -> OpPlan:
    """Plan a loss as a pointwise op and a reduction, half types in float32."""
    names = private.argument_names(call.op)
    at = names.index("reduction")
    reduction = args[at] if len(args) > at else MEAN
    if reduction == NO_REDUCTION:
        return pointwise(call)

    def unreduced(*args: object) -> torch.Tensor:
        return call.op(*in_float32(args[:at]), *[None] * (at - len(args)), NO_REDUCTION, *args[at + 1 :])

    def forward(*args: object) -> torch.Tensor:
        return unreduced(*args).mean() if reduction == MEAN else unreduced(*args).sum()

    def backward(grad: torch.Tensor, *args: object) -> torch.Tensor:
        shape, grad = call.result.shape, grad.to(accumulating(grad.dtype))
        return unreduced((grad / math.prod(shape) if reduction == MEAN else grad).expand(shape), *args)

    return decomposed(call, backward if names[0] == "grad_output" else forward)


def _chosen(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[int, Tensor, Tensor]:
    """The dim of the classes, a mask of each point's class, and the points' weights with that dim kept."""
    dim = min(x.ndim - 1, 1)
    target = target.reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :]).long()
    counts = target != ignored
    mask = (positions(sharded(x, call.mesh), dim) == target) & counts
    if weight is None:
        return dim, mask, counts.to(accumulating(x.dtype))
    weights = torch.where(mask, weight.view(-1, *[1] * (x.ndim - dim - 1)), 0)
    return dim, mask, weights.sum(dim, keepdim=True, dtype=accumulating(x.dtype))


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll(call: Call, x: Spec, *args: object) -> OpPlan | None:
    def steps(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
        dim, mask, weights = _chosen(call, x, target, weight, ignored)
        known = (target == ignored) | ((target >= 0) & (target < x.shape[dim]))
        require(known, call.mesh, IndexError(f"a target is out of bounds for {x.shape[dim]} classes"))
        losses = -torch.where(mask, x, 0).sum(dim, keepdim=True) * weights
        if reduction == NO_REDUCTION and x.ndim > 1:
            return losses.squeeze(dim), weights.new_zeros(())
        loss, total = torch.stack([losses.sum(), weights.sum()]).unbind()
        return loss / total if reduction == MEAN else loss.clone(), total.clone()

    return decomposed(call, steps) if is_split(call) else None


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_backward(call: Call, *args: object) -> OpPlan | None:
    def steps(
        grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
    ) -> Tensor:
        dim, mask, weights = _chosen(call, x, target, weight, ignored)
        grad = grad / total if reduction == MEAN else grad.unsqueeze(dim) if grad.ndim else grad
        return torch.where(mask, -weights * grad, 0)

    return decomposed(call, steps) if is_split(call) else None
