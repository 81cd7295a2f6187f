"""Masks of any convention and shape, as the bias that a kernel takes for one tile of scores.

A mask stays as the user gave it, and keeps size one in the dims that it is broadcast along. Only a tile is converted.
"""

from __future__ import annotations

import math

import torch

from ...layout.ring_schedule import Tile
from ..common import accumulating

Tensor = torch.Tensor


def part_of(tensor: Tensor, rows: slice, columns: slice = slice(None)) -> Tensor:
    """A view of some rows and columns of a tensor that broadcasts against the scores."""
    return tensor[..., rows if tensor.shape[-2] > 1 else slice(None), columns if tensor.shape[-1] > 1 else slice(None)]


class Mask:
    """A rank's rows of a mask, in four dims, with the columns of all keys.

    A finite mask such as -1e9 or `finfo.min` swallows the scores that it is added to. A row that has nothing else then
    averages over its keys, but each kernel rounds that in its own way, or overflows. So such a row is raised by its
    highest value, and its query is made zero, which gives that average on every kernel.
    """

    def __init__(self, piece: Tensor, dtype: torch.dtype) -> None:
        wide = accumulating(dtype)
        self.piece, self.dtype = piece, wide if piece.dtype == wide else dtype
        self._huge = 1 / torch.finfo(wide).eps
        self.swallowed: Tensor | None = None  # for each row
        if piece.dtype != torch.bool:
            peak = piece.amax(-1, keepdim=True)
            self.swallowed = (peak < -self._huge) & (peak > -math.inf)
            self._lift = peak.where(self.swallowed, 0)

    def queries(self, q: Tensor) -> Tensor:
        """The queries to attend with."""
        return q if self.swallowed is None else q.masked_fill(self.swallowed, 0)

    def undo_lift(self, lse: Tensor) -> Tensor:
        """From now on act as the user's mask, and give the log-sum-exp that a kernel finds under that."""
        if self.swallowed is None:
            return lse
        self.swallowed = None
        return lse + self._lift[..., 0].to(lse.dtype)

    def bias(self, tile: Tile) -> Tensor:
        part = part_of(self.piece, tile.queries, tile.global_keys)
        if part.dtype == torch.bool:
            return torch.full(part.shape, -math.inf, dtype=self.dtype, device=part.device).masked_fill_(part, 0)
        return (part if self.swallowed is None else part - part_of(self._lift, tile.queries)).to(self.dtype)

    def blind(self, bias: Tensor) -> Tensor:
        """The rows of a tile that attend to none of its keys. Kernels give them a log-sum-exp of 0, or a NaN."""
        return bias.amax(-1).to(accumulating(self.dtype)) < -2 * self._huge
