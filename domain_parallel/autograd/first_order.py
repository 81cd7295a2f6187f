"""Backward passes that have no derivative of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._torch import private

Tensor = torch.Tensor


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: private.Context, message: str, grads: list[Tensor], *sources: Tensor) -> Any:
        ctx.message = message
        return tuple(grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: private.Context, *grads: Tensor) -> Any:
        raise RuntimeError(ctx.message)


def without_derivative(grads: Sequence[Any], sources: Sequence[Any], message: str) -> list[Any]:
    """The same gradients. Under `create_graph`, differentiating them with respect to `sources` raises `message`.

    Torch's `once_differentiable` links its error to no input, so a second derivative would silently lack a term.
    """
    if not torch.is_grad_enabled():
        return list(grads)
    with private.no_torch_function():
        present = [grad for grad in grads if grad is not None]
        linked = iter(_Refusal.apply(message, present, *(source for source in sources if source is not None)))
    return [grad if grad is None else next(linked) for grad in grads]
