"""Tensors that are not computed until it is known which piece a rank needs.

An op whose result would be large and replicated, such as `torch.zeros(shape)`, an outer product of coordinates
or an inverse DFT of a few modes, has no cut to inherit. Its result takes the cut of what it later meets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..comm.mesh import MeshInfo
from ..comm.redistribute import redistribute
from ..layout.cut import Layout
from .view_plan import View, view_plan

# Computes the piece for a refinement of the recipe's layout, or for a coarser layout, which it returns.
Compute = Callable[[Layout], tuple[torch.Tensor, Layout]]

MAX_DEPTH = 48  # a longer chain of recipes is computed: it is a loop that may never meet a cut
KEPT_PIECES = 3

_refined = functools.lru_cache(maxsize=4096)(Layout.refined_by)


@functools.lru_cache(maxsize=4096)
def _source_for(view: View, source: Layout, wanted: Layout) -> Layout:
    return source.refined_by(view.geometry.pull(wanted, source.shape).splits)


class LazyShard:
    """Immutable: what it reads cannot be written later."""

    def __init__(self, mesh: MeshInfo, layout: Layout, compute: Compute, depth: int = 0) -> None:
        self.mesh, self.layout, self.depth = mesh, layout, depth
        self._compute = compute
        self._known: dict[Layout, tuple[torch.Tensor, Layout]] = {}

    def piece(self, layout: Layout) -> torch.Tensor:
        """The result is shared with later calls and must not be written."""
        refined = _refined(self.layout, layout.splits)
        if refined not in self._known:
            if len(self._known) == KEPT_PIECES:
                del self._known[next(iter(self._known))]
            self._known[refined] = self._compute(refined)
        return redistribute(self.mesh, *self._known[refined], layout)

    def viewed(self, view: View, layout: Layout) -> LazyShard:
        def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
            source = _source_for(view, self.layout, wanted)
            step = view_plan(view, source, self.mesh)
            return step.take(self.piece(source))[0], step.result

        return LazyShard(self.mesh, layout, compute, self.depth + 1)

    @staticmethod
    def snapshot(mesh: MeshInfo, piece: torch.Tensor, layout: Layout) -> LazyShard:
        compact = piece[tuple(slice(None) if stride else slice(1) for stride in piece.stride())]
        copy = compact.detach().clone().expand(piece.shape)
        return LazyShard(mesh, layout, lambda wanted: (copy, layout))
