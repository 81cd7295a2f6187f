"""The training losses, of an error (example, channel, *grid) whose points have weights: zero for a missing value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import reduce_together


def mean_square(error: Tensor, weight: Tensor) -> Tensor:
    """Return the mean over a batch of each example's weighted mean square."""
    return _over_weight((error.square() * weight).sum(_within(error)), weight).mean()


def sobolev_norm(error: Tensor, gradient_weight: float, weight: Tensor, periodic: Sequence[bool]) -> Tensor:
    """Return the mean over a batch of each example's weighted root mean square.

    With `gradient_weight`, the squares of the differences between neighbouring points count as well, which holds a
    model to the small scales. The root keeps a few hard examples from outweighing all others.
    """
    squares = (error.square() * weight).sum(_within(error))
    for dim, (n, wraps) in enumerate(zip(error.shape[2:], periodic, strict=True), 2):
        if gradient_weight and n > 1:
            difference = torch.sub(*_neighbours(error, dim, wraps))
            lesser = torch.minimum(*_neighbours(weight, dim, wraps))
            squares = squares + gradient_weight * (difference.square() * lesser).sum(_within(error))
    # The constant keeps the root's slope finite for an example without any error.
    return (_over_weight(squares, weight) + 1e-12).sqrt().mean()


def _within(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, x.dim()))


def _neighbours(x: Tensor, dim: int, wraps: bool) -> tuple[Tensor, Tensor]:
    n = x.shape[dim]
    return (x.roll(-1, dim), x) if wraps else (x.narrow(dim, 1, n - 1), x.narrow(dim, 0, n - 1))


def _over_weight(sums: Tensor, weight: Tensor) -> Tensor:
    sums, total = reduce_together((sums, weight.sum(_within(weight))))
    return sums / total.clamp(min=1e-6)  # an example may have no value at all
