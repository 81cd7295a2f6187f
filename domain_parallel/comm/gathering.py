"""Dropping cuts among many ranks: an all-gather or a broadcast for each, and the reduce-scatter that is its adjoint."""

from __future__ import annotations

import torch

from ..layout.cut import Layout, Shape, Split
from ..layout.transfer import common_runs, joined
from . import collectives, reductions
from .mesh import MeshInfo
from .packing import indices


class _Step:
    """Drops one cut. Pieces travel with that dim first, filled up to the longest."""

    def __init__(self, mesh: MeshInfo, before: Layout, split: Split) -> None:
        self.mesh, self.split, self.before = mesh, split, before
        self.after = before.with_splits(other for other in before.splits if other != split)
        self.shape, self.peers = self.after.local_shape(mesh.me), collectives.peers_along(mesh, split.axes)
        if split.dim is None or split.sole or 0 in self.shape:
            return
        self.dim, mine = split.dim, self.after.runs(split.dim, mesh.me)
        places = [common_runs(mine, before.runs(split.dim, peer))[0] for peer in self.peers]
        self.longest = max(sum(map(len, runs)) for runs in places)
        stacked, spread = [], []  # the rows of the stack, each run by its place in the result; and the reverse
        for part, runs in enumerate(places):
            start = part * self.longest
            for run in runs:
                stacked.append((run.start, range(start, start := start + len(run))))
            spread += [*runs, range((part + 1) * self.longest - start)]
        self.stacked, self.spread = joined(rows for _, rows in sorted(stacked, key=lambda e: e[0])), joined(spread)

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        if 0 in self.shape:  # then it is so on all ranks along these axes
            return piece.new_empty(self.shape)
        if self.split.sole:
            owner = self.peers[self.split.sizes.index(self.split.period)]
            is_mine = owner == self.mesh.me
            result = piece.clone(memory_format=torch.contiguous_format) if is_mine else piece.new_empty(self.shape)
            collectives.broadcast_along(self.mesh, result, self.split.axes, owner)
            return result
        rows = piece.movedim(self.dim, 0)
        if len(rows) < self.longest:
            rows, own = rows.new_empty(self.longest, *rows.shape[1:]), rows
            rows[: len(own)] = own
        stack = collectives.all_gather(self.mesh, rows, self.split.axes).flatten(0, 1).movedim(0, self.dim)
        if self.stacked == (range(stack.shape[self.dim]),):
            return stack.contiguous()
        return stack.index_select(self.dim, indices(self.stacked, piece.device))

    def scatter_sums(self, block: torch.Tensor) -> torch.Tensor:
        shape = self.before.local_shape(self.mesh.me)
        if 0 in self.shape:
            return block.new_empty(shape)
        rows = block.movedim(self.dim, 0)
        if self.spread != (range(len(rows)),):
            rows = rows.index_select(0, indices(self.spread, block.device))
        total = reductions.reduce_scatter(self.mesh, rows.unflatten(0, (-1, self.longest)), self.split.axes)
        return total[: shape[self.dim]].movedim(0, self.dim).contiguous()


class AllGather:
    """The move to a `target` that has some of the cuts of `source`, and no others."""

    def __init__(self, mesh: MeshInfo, source: Layout, target: Layout) -> None:
        self._steps: list[_Step] = []
        for split in sorted(source.splits, key=lambda split: not split.sole):  # then all that take part have a shape
            if split not in target.splits:
                self._steps.append(_Step(mesh, source, split))
                source = self._steps[-1].after

    def run(self, piece: torch.Tensor) -> torch.Tensor:
        for step in self._steps:
            piece = step.gather(piece)
        return piece

    def return_sums(self, block: torch.Tensor, shape: Shape) -> torch.Tensor:
        """The adjoint, for cuts that have more than one holder."""
        for step in reversed(self._steps):
            block = step.scatter_sums(block)
        return block
