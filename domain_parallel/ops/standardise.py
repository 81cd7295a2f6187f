"""Group and batch norm across split dims, on torch's own kernels.

Forward, a rank standardises its piece by the piece's own statistics. One message gives those of the whole, and an
affine map in place corrects the result. Backward, one message completes two sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ..comm.collectives import all_gather, start_all_reduce
from ..layout.cut import along
from ..tensor.spec import Spec
from .common import accumulating, cast, piece_of, whole_of

Tensor = torch.Tensor


def is_cut_by_points(x: Spec) -> bool:
    """Whether the channels, which are dim 1, are whole on every rank."""
    return not x.mesh.outside and bool(x.layout.splits) and all(s.dim not in (None, 1) for s in x.layout.splits)


class Standardiser:
    def __init__(self, x: Spec, dims: Sequence[int]) -> None:
        """The statistics span `dims`, and perhaps some channels."""
        self.mesh, self.layout, self.dtype, self.idle = x.mesh, x.layout.complete, accumulating(x.dtype), x.idle
        crossed = [split for split in self.layout.splits if split.dim in dims]
        self.axes = tuple(axis for split in crossed if split.parts > 1 for axis in split.axes)
        shares = [
            math.prod(len(self.layout.span(split, peer)) / split.period for split in crossed)
            for peer in along(self.mesh.shape, self.axes, self.mesh.me)
        ]
        self._shares = torch.tensor(shares, dtype=self.dtype, device=x.form.device).view(-1, 1, 1, 1, 1)

    def piece(self, tensor: Tensor) -> Tensor:
        return cast(piece_of(tensor, self.layout, self.mesh), self.dtype)

    def whole(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else cast(whole_of(tensor, self.mesh), self.dtype)

    def forward(
        self, out: Tensor, own_mean: Tensor, own_rstd: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Corrects `out`, and gives the mean, the variance plus epsilon, and its inverse root. All have four dims."""
        mean, spread = own_mean, own_rstd.pow(-2)
        if self.axes and mean.numel():
            means, spreads = all_gather(self.mesh, torch.stack([mean, spread]), self.axes).unbind(1)
            mean = (means * self._shares).sum(0)
            spread = (means - mean).square_().add_(spreads).mul_(self._shares).sum(0)
        rstd = spread.rsqrt()
        if not self.idle:
            gain, offset = rstd if weight is None else rstd * weight, own_mean - mean
            out.mul_(gain / own_rstd).add_(offset * gain if bias is None else bias.addcmul(offset, gain))
        return mean, spread, rstd

    def start_sum(self, sums: Tensor) -> Callable[[], Tensor]:
        return start_all_reduce(self.mesh, sums, self.axes) if self.axes else lambda: sums


def centre_gradient(grad_x: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, level: Tensor, slope: Tensor) -> None:
    """Take `level`, and `slope` times the standardised `x`, from `grad_x`."""
    slope = slope * rstd
    grad_x.addcmul_(x, slope, value=-1).sub_(level.addcmul(slope, mean, value=-1))
