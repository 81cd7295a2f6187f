"""Positions along a Hilbert curve, after Skilling, "Programming the Hilbert curve" (2004)."""

from __future__ import annotations

import torch

KEY_BITS = 62
BLOCK = 1 << 16  # points at a time, so that the many small steps stay in the cache


def curve_keys(points: torch.Tensor, low: torch.Tensor, high: torch.Tensor, bits: int = KEY_BITS) -> torch.Tensor:
    """A key of at most `bits` bits for each of `points` (n, dims), which lie between the corners `low` and `high`."""
    sides = high.double() - low.double()
    axes = sides.nonzero()[:bits, 0]  # a flat cloud gets the curve of its plane
    if not len(axes) or not len(points):
        return points.new_zeros(len(points), dtype=torch.int64)
    levels = min(bits // len(axes), 30)
    scale = 2**levels / sides.max()  # one for all axes: cells are cubes, which keeps the pieces compact
    cells = (((block[:, axes].double() - low[axes]) * scale).clamp_(0, 2**levels - 1) for block in points.split(BLOCK))
    return torch.cat([_keys(list(block.int().T.contiguous()), levels) for block in cells])


def _keys(cells: list[torch.Tensor], levels: int) -> torch.Tensor:
    key = torch.zeros_like(cells[0], dtype=torch.int64)
    for level in reversed(range(levels)):
        lower, digit = (1 << level) - 1, torch.zeros_like(key)
        for cell in cells:  # turn the finer levels into the frame of this cell
            bit = (cell >> level) & 1
            digit.add_(digit).add_(bit)
            mirrored = bit * lower
            swapped = (cells[0] ^ cell) & (lower - mirrored)
            cells[0] ^= mirrored | swapped
            cell ^= swapped
        key = (key << len(cells)) | digit
    for shift in (1, 2, 4, 8, 16, 32):  # so far it is a Gray code
        key ^= key >> shift
    return key
