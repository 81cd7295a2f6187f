"""Tensors that are not computed until it is known which piece a rank needs.

An op whose result would be large and replicated, such as `torch.zeros(shape)`, an outer product of coordinates
or an inverse DFT of a few modes, has no cut to inherit. Its result takes the cut of what it later meets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..comm.mesh import Grid
from ..comm.redistribute import move
from ..layout.cut import Layout
from .view_plan import View, step_for

# Computes the piece for a refinement of the recipe's layout, or for a coarser layout, which it returns.
Compute = Callable[[Layout], tuple[torch.Tensor, Layout]]

MAX_DEPTH = 48  # a longer chain of recipes is computed: it is a loop that may never meet a cut
KEPT_PIECES = 3

_refined = functools.lru_cache(maxsize=4096)(Layout.refined_by)


@functools.lru_cache(maxsize=4096)
def _source_for(view: View, source: Layout, wanted: Layout) -> Layout:
    return source.refined_by(view.geometry.pull(wanted, source.shape).splits)


class Recipe:
    """Immutable: what it reads cannot be written later."""

    def __init__(self, grid: Grid, layout: Layout, compute: Compute, depth: int = 0) -> None:
        self.grid, self.layout, self.depth = grid, layout, depth
        self._compute = compute
        self._known: dict[Layout, tuple[torch.Tensor, Layout]] = {}

    def piece(self, layout: Layout) -> torch.Tensor:
        """The result is shared with later calls and must not be written."""
        refined = _refined(self.layout, layout.splits)
        if refined not in self._known:
            if len(self._known) == KEPT_PIECES:
                del self._known[next(iter(self._known))]
            self._known[refined] = self._compute(refined)
        return move(self.grid, *self._known[refined], layout)

    def viewed(self, view: View, layout: Layout) -> Recipe:
        def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
            source = _source_for(view, self.layout, wanted)
            step = step_for(view, source, self.grid)
            return step.take(self.piece(source))[0], step.result

        return Recipe(self.grid, layout, compute, self.depth + 1)

    @staticmethod
    def snapshot(grid: Grid, piece: torch.Tensor, layout: Layout) -> Recipe:
        compact = piece[tuple(slice(None) if stride else slice(1) for stride in piece.stride())]
        copy = compact.detach().clone().expand(piece.shape)
        return Recipe(grid, layout, lambda wanted: (copy, layout))
