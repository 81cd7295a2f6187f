"""Tensors that are not computed until it is known which piece a rank needs.

An op whose result would be large and replicated, such as `torch.zeros(shape)`, an outer product of coordinates
or an inverse DFT of a few modes, has no cut to inherit. Its result takes the cut of what it later meets.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..comm.grid import Grid
from ..comm.move import move
from ..layout.cut import Layout
from .view import View, step_for

# Computes the piece for a refinement of the recipe's layout, or for a coarser layout, which it returns.
Compute = Callable[[Layout], tuple[torch.Tensor, Layout]]

MAX_DEPTH = 48  # a longer chain of recipes is computed: it is a loop that may never meet a cut


class Recipe:
    """Immutable: what it reads cannot be written later."""

    def __init__(self, grid: Grid, layout: Layout, compute: Compute, depth: int = 0) -> None:
        self.grid, self.layout, self.depth = grid, layout, depth
        self._compute = compute
        self._last: tuple[Layout, torch.Tensor, Layout] | None = None

    def piece(self, layout: Layout) -> torch.Tensor:
        """The result is shared with later calls and must not be written."""
        refined = self.layout.refined_by(layout.splits)
        if self._last is None or self._last[0] != refined:
            self._last = (refined, *self._compute(refined))
        return move(self.grid, self._last[1], self._last[2], layout)

    def viewed(self, view: View, layout: Layout) -> Recipe:
        def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
            source = self.layout.refined_by(view.geometry.pull(wanted, self.layout.shape).splits)
            step = step_for(view, source, self.grid)
            return step.take(self.piece(source))[0], step.result

        return Recipe(self.grid, layout, compute, self.depth + 1)

    @staticmethod
    def snapshot(grid: Grid, piece: torch.Tensor, layout: Layout) -> Recipe:
        compact = piece[tuple(slice(None) if stride else slice(1) for stride in piece.stride())]
        copy = compact.detach().clone().expand(piece.shape)
        return Recipe(grid, layout, lambda wanted: (copy, layout))
