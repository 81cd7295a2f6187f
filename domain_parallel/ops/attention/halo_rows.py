"""The halo of keys and values, as rows after a rank's own in one table.

Tiles gather their keys by index anyway, so no block is assembled: messages arrive in the table, and leave from it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..._torch import private
from ...comm.mesh import MeshInfo
from ...comm.transport import Exchange, Message
from ...layout.cut import Box, Shape
from ...layout.transfer import Overlap, Transfer

Tensor = torch.Tensor


def _points(box: Box) -> tuple[np.ndarray, ...]:
    """The subscript of a box of (batch, *grid, heads, width) in an array over the grid."""
    return np.ix_(*(np.concatenate([np.arange(run.start, run.stop) for run in runs]) for runs in box[1:-2]))


def _count(overlap: Overlap) -> int:
    return math.prod(overlap.shape[1:-2])


def _messages(overlaps: Sequence[Overlap], rows: Tensor) -> list[Message]:
    parts = rows.split(list(map(_count, overlaps))) if overlaps else ()
    return [(overlap.peer, part) for overlap, part in zip(overlaps, parts, strict=True)]


class HaloRows:
    """For a rank that has a grid of the shape `piece`, and gets one of the shape `block` by `transfer`."""

    def __init__(self, mesh: MeshInfo | None, piece: Shape, block: Shape, transfer: Transfer) -> None:
        self.mesh, self.piece, self.block, self.transfer = mesh, piece, block, transfer
        self.own = math.prod(piece)
        self.rows = self.own + sum(map(_count, transfer.receives))
        self._sent_rows = functools.cache(self._rows_to_send)

    def _own_rows(self) -> np.ndarray:
        return np.arange(self.own).reshape(self.piece)

    def rows_of_block(self) -> np.ndarray:
        """The row of each point of the block."""
        if self.transfer.own is None:
            return self._own_rows()
        rows, start = np.empty(self.block, np.int64), self.own
        rows[_points(self.transfer.own.wanted)] = self._own_rows()[_points(self.transfer.own.held)]
        for overlap in self.transfer.receives:
            rows[_points(overlap.wanted)] = start + np.arange(_count(overlap)).reshape(overlap.shape[1:-2])
            start += _count(overlap)
        return rows

    def _rows_to_send(self, device: torch.device) -> Tensor:
        own = self._own_rows()
        rows = np.concatenate([own[_points(overlap.held)].ravel() for overlap in self.transfer.sends])
        with private.outside_tracing():
            return torch.from_numpy(rows).to(device)

    def fetch(self, table: Tensor) -> Exchange:
        """Start to fill the rows of the halo."""
        sends, receives = self.transfer.sends, self.transfer.receives
        leaving = _messages(sends, table.index_select(0, self._sent_rows(table.device))) if sends else []
        return Exchange(self.mesh, leaving, _messages(receives, table[self.own :]))

    def give_back(self, table: Tensor) -> Callable[[], None]:
        """Start the adjoint of `fetch`. The function waits, and adds what has come to this rank's own rows."""
        sends, receives = self.transfer.sends, self.transfer.receives
        shares = table.new_empty(sum(map(_count, sends)), *table.shape[1:])
        exchange = Exchange(self.mesh, _messages(receives, table[self.own :]), _messages(sends, shares))

        def add() -> None:
            exchange.wait()
            if sends:
                table.index_add_(0, self._sent_rows(table.device), shares)

        return add


@functools.lru_cache(maxsize=64)
def no_halo(grid: Shape) -> HaloRows:
    return HaloRows(None, grid, grid, Transfer(None, (), ()))
