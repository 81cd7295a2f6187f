"""Mean and variance across split dims, from one message, and norms that are built on them.

On torch's own kernels, a rank standardises its piece by the piece's own statistics. The message gives those of the
whole, and an affine map in place corrects the result. Backward, one message completes two sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..comm.collectives import Pending, are_few
from ..comm.mesh import MeshInfo
from ..comm.reductions import gather_each, start_all_reduce
from ..devices import table_on
from ..layout.cut import along
from ..tensor.base import ShardTensorBase, spec, value_of, wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, cast, piece_of, relaid, whole_of

Tensor = torch.Tensor

ROUNDING = 2.0**-50  # of a float64 sum of squares. A spread of means below it is none, so a constant has no variance.


class Moments:
    """The statistics over `dims` of a tensor like `x`, and the ranks that share each of them."""

    def __init__(self, x: Spec, dims: Sequence[int]) -> None:
        self.mesh, self.layout, self.dtype, self.idle = x.mesh, x.layout.complete, accumulating(x.dtype), x.idle
        crossed = [split for split in self.layout.splits if split.dim in dims]
        self.axes = tuple(axis for split in crossed if split.parts > 1 for axis in split.axes)
        self._are_few = are_few(self.mesh, self.axes)
        self._shares = tuple(  # of the points; among many ranks, this one's alone
            math.prod(len(self.layout.span(split, peer)) / split.period for split in crossed)
            for peer in along(self.mesh.shape, self.axes if self._are_few else (), self.mesh.me)
        )

    def piece(self, tensor: Tensor) -> Tensor:
        return cast(piece_of(tensor, self.layout, self.mesh), self.dtype)

    def whole(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else cast(whole_of(tensor, self.mesh), self.dtype)

    def merge(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the whole, from those of each rank's piece."""
        if not self.axes or not mean.numel():
            return mean, variance
        if not self._are_few:
            return self._merge_by_sums(mean, variance)
        means, variances = gather_each(self.mesh, [mean, variance], self.axes)
        weights = table_on(mean.device, self._shares, variance.dtype).view(-1, *[1] * mean.ndim)
        origin = means[self._shares.index(max(self._shares))]  # so that a large common offset costs no digits
        offsets = means - origin
        shift = (offsets * weights).sum(0)
        offsets = offsets.sub_(shift).abs() if mean.is_complex() else offsets.sub_(shift)
        return origin + shift, variances.addcmul(offsets, offsets).mul_(weights).sum(0)

    def _merge_by_sums(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """By an all-reduce of the means and their squares, in float64.

        That has the digits for the squares of float32 numbers. Float64 means are centred first, by a second message.
        """
        (share,), wide = self._shares, torch.promote_types(mean.dtype, torch.float64)
        origin = self.start_sum(mean * share)() if mean.dtype == wide else None
        offset = mean.to(wide) if origin is None else mean - origin
        sums = torch.stack([offset, offset * offset.conj(), variance]).mul_(share)
        shift, square, within = self.start_sum(sums)().unbind()
        between = square.addcmul(shift, shift.conj(), value=-1 - ROUNDING).real.clamp_min(0)
        merged = shift.to(mean.dtype) if origin is None else origin + shift
        return merged, torch.add(within.real, between, out=torch.empty_like(variance))

    def correct(
        self, out: Tensor, own_mean: Tensor, own_rstd: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Turn `out`, which is standardised by the piece's own statistics, into the norm's result.

        Gives the mean, the variance plus epsilon, and its inverse root.
        """
        mean, spread = self.merge(own_mean, own_rstd.pow(-2))
        rstd = spread.rsqrt()
        if not self.idle:
            gain, offset = rstd if weight is None else rstd * weight, own_mean - mean
            out.mul_(gain / own_rstd).add_(offset * gain if bias is None else bias.addcmul(offset, gain))
        return mean, spread, rstd

    def start_sum(self, sums: Tensor) -> Pending:
        """Begin to add up a tensor that may be overwritten."""
        return start_all_reduce(self.mesh, sums, self.axes, may_overwrite=True) if self.axes else lambda: sums


def moments(x: Tensor, dims: tuple[int, ...], mesh: MeshInfo) -> tuple[Tensor, Tensor]:
    """Mean and biased variance, with the dims kept. Each rank centres its own piece first."""
    across = Moments(value_of(x, mesh).spec, dims)
    layout, piece = across.layout, across.piece(x)
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(layout.shape))
    result = layout.with_splits([split for split in layout.splits if split.dim not in dims], shape)
    if across.idle:
        mean = piece.new_zeros(result.local_shape(mesh.me))
        variance = mean.abs()
    else:
        mean = piece.mean(dims, keepdim=True)
        deviation = piece - mean
        variance = (deviation.abs() if piece.is_complex() else deviation).square_().mean(dims, keepdim=True)
    mean, variance = across.merge(mean, variance)
    return wrap_piece(mean, result, mesh), wrap_piece(variance, result, mesh)


def is_cut_by_points(x: Spec) -> bool:
    """Whether the channels, which are dim 1, are whole on every rank."""
    return not x.mesh.outside and bool(x.layout.splits) and all(s.dim not in (None, 1) for s in x.layout.splits)


def gain_of(rstd: Tensor, weight: Tensor | None, shape: Sequence[int]) -> Tensor:
    """The factor of the centred input. The weight broadcasts in `shape`."""
    return rstd if weight is None else rstd * weight.view(shape)


def normalised(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]
) -> Tensor:
    out = (x - mean) * gain_of(rstd, weight, shape)
    return out if bias is None else out.add_(bias.view(shape))


def sums(first: Tensor, second: Tensor, dims: tuple[int, ...]) -> Sequence[Tensor]:
    """Two sums that stay pending together, so that one message completes both."""
    return torch.stack([first.sum(dims, keepdim=True), second.sum(dims, keepdim=True)]).unbind()


def cut_like(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient with the cut of `x`, half types in float32."""
    both = isinstance(grad, ShardTensorBase) and isinstance(x, ShardTensorBase) and spec(x).layout.splits
    return (relaid(grad, spec(x).layout.complete) if both else grad).to(accumulating(grad.dtype))


def centre_gradient(grad_x: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, totals: Tensor, count: int) -> None:
    """Take from `grad_x` its mean, and its part along the standardised `x`, whose sums over `count` are `totals`."""
    slope, level = totals.unbind()
    slope = slope * rstd
    grad_x.addcmul_(x, slope, value=-1 / count).sub_(level.addcmul(slope, mean, value=-1), alpha=1 / count)
