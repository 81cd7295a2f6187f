"""Trading tokens for heads within a group of ranks, and back.

Each way is a node of its own for autograd. So attention saves the traded operands instead of moving them again, and
neither pass holds a tensor in both cuts for longer than the trade takes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._torch import private
from ...autograd.first_order import without_derivative
from ...comm.mesh import MeshInfo
from ...comm.redistribute import RedistributePlan
from ...layout.cut import Box, Coordinate, Layout, Shape
from ...layout.ring_schedule import HEADS, TOKENS, WIDTH, Ring, Side
from .kernels import NO_SECOND_DERIVATIVE

Tensor = torch.Tensor
Move = Callable[[Sequence[Tensor]], list[Tensor]]


def _by_token(layout: Layout, width: int) -> Layout:
    """That of (batch, tokens, heads, width), the order in which the kernels and most models store these tensors."""
    swapped: dict[int | None, int] = {HEADS: TOKENS, TOKENS: HEADS}
    batch, heads, tokens, _ = layout.shape
    splits = (split.on(swapped.get(split.dim, split.dim)) for split in layout.splits)
    return layout.with_splits(splits, (batch, tokens, heads, width))


class Trade:
    """Moves pieces of (batch, heads, tokens, width). If they go `together`, those of one cut share their messages."""

    def __init__(self, mesh: MeshInfo, ring: Ring, together: bool) -> None:
        self.mesh, self.ring, self.together = mesh, ring, together
        self.width = ring.q.home.shape[WIDTH]
        self._plan = functools.cache(self._planned)

    def _planned(self, side: Side, count: int) -> tuple[RedistributePlan, Shape, Shape]:
        """For so many tensors side by side: the plan, and this rank's shapes before and after it."""
        width = count * self.width

        def wants(coordinate: Coordinate) -> Box | None:
            box = self.ring.box(side, coordinate)
            return box and (box[0], box[TOKENS], box[HEADS], (range(width),))

        source, (batch, heads, tokens) = _by_token(side.numbered, width), self.ring.shape(side)
        before = (*source.local_shape(self.mesh.me)[:WIDTH], width)
        return RedistributePlan(self.mesh, source, wants), before, (batch, tokens, heads, width)

    def _move(self, sides: Sequence[Side], pieces: Sequence[Tensor], back: bool) -> list[Tensor]:
        counts = [len(list(same)) for _, same in itertools.groupby(sides)] if self.together else [1] * len(sides)
        moved: list[Tensor] = []
        for count in counts:
            plan, before, after = self._plan(sides[len(moved)], count)
            parts = [piece.transpose(HEADS, TOKENS) for piece in pieces[len(moved) : len(moved) + count]]
            joined = torch.cat(parts, WIDTH) if count > 1 else parts[0]
            if back:
                joined = plan.return_sums(joined, before)
            else:
                joined = plan.start(joined).assemble(after)
                if count == 1 and plan.own and plan.own.shape == after:  # a view of what the user may yet write
                    joined = joined.clone()
            moved += joined.transpose(HEADS, TOKENS).split(self.width, WIDTH)
        return moved

    def for_heads(self, sides: Sequence[Side], pieces: Sequence[Tensor]) -> list[Tensor]:
        return self._move(sides, pieces, back=False)

    def for_tokens(self, sides: Sequence[Side], pieces: Sequence[Tensor]) -> list[Tensor]:
        return self._move(sides, pieces, back=True)


class Traded(torch.autograd.Function):
    """The tensors after a move that only changes their places, so that its derivative is the way back."""

    @staticmethod
    def forward(ctx: Any, mesh: MeshInfo, there: Move, back: Move, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mesh, ctx.back = mesh, back
        with private.below_autograd():
            return tuple(there(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad(), private.below_autograd():
            moved = ctx.back(grads)
        return None, None, None, *without_derivative(moved, grads, NO_SECOND_DERIVATIVE)
