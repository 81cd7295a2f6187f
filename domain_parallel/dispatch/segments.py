"""An elementwise op on operands whose cuts differ by a few rows, as the slices of a stencil do.

Attaching those rows to a piece would copy all of it. Instead the op runs on the rows that are here while the others
travel, and then on each block that has arrived.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from .._torch import private
from ..comm.redistribute import RedistributePlan, redistribute_plan
from ..layout.propagation import Strategy
from ..tensor.spec import TensorMeta
from ..tensor.storage import ShardStorage
from .registry import Args, Call, Kwargs, substitute

FEWEST_ELEMENTS = 1 << 16  # a smaller piece is copied sooner than the op is called again


class Segments:
    def __init__(
        self, call: Call, plan: Strategy, op: private.Op, moves: dict[int, RedistributePlan], dim: int
    ) -> None:
        """`moves` are by operand. `dim`, counted from the last, is the one along which their blocks lie."""
        self.op, self.moves, self.dim, self.layouts = op, moves, dim, plan.inputs
        self.form: TensorMeta = call.result
        self.shape = plan.outputs[0].local_shape(call.mesh.me)
        self.order = sorted(range(len(self.shape)), key=lambda d: -self.form.strides[d])
        self.spans = [len(spec.shape) >= -dim and spec.shape[dim] > 1 for spec in call.specs]
        # For each operand that moves: which rows each of its blocks gives, and from which row of the block on.
        blocks = {
            at: [
                (move.own.wanted[dim][0], move.own.held[dim][0].start) if move.own else (range(0), 0),
                *((overlap.wanted[dim][0], 0) for overlap in move.receives),
            ]
            for at, move in moves.items()
        }
        bounds = {0, self.shape[dim], *(rows.start for own in blocks.values() for rows, _ in own)}
        self.steps = []
        for start, stop in itertools.pairwise(sorted(bounds)):
            sources = {
                at: next((n, first + start - rows.start) for n, (rows, first) in enumerate(own) if start in rows)
                for at, own in blocks.items()
            }
            self.steps.append((any(n for n, _ in sources.values()), start, stop - start, sources))
        self.steps.sort(key=lambda step: step[0])

    def run(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> torch.Tensor:
        """Sends what reading each operand in turn would, so another rank may do that instead."""
        held, works = [], {}
        for at, (value, layout) in enumerate(zip(values, self.layouts, strict=True)):
            held.append([value.piece if at in self.moves else value.read(layout)])
            if at in self.moves:
                works[at] = self.moves[at].start(value.piece)

        def arrive() -> None:
            while works:
                at, work = works.popitem()
                held[at] += [block for _, block in work.blocks()]

        names = private.out_arguments(self.op)
        out = held[0][0]
        if names:
            out = torch.empty_permuted(self.shape, self.order, dtype=self.form.dtype, device=self.form.device)
        for waits, start, length, sources in self.steps:
            if waits:
                arrive()
            parts = []
            for at, blocks in enumerate(held):
                block, first = sources.get(at, (0, start))
                parts.append(blocks[block].narrow(self.dim, first, length) if self.spans[at] else blocks[0])
            local_args, local_kwargs = substitute(args, kwargs, iter(parts))
            result: dict[str, Any] = {name: out.narrow(self.dim, start, length) for name in names}
            self.op(*local_args, **local_kwargs, **result)
        arrive()
        return out


def segments_for(call: Call, plan: Strategy) -> Segments | None:
    """None unless the operands that move do so along one dim, and keep most of their rows."""
    mesh, moves, dims = call.mesh, {}, set()
    op = call.op if private.written_arguments(call.op) == ("self",) else private.out_form(call.op)
    if op is None or not call.returns_one or plan.gathered is not None:
        return None
    if op is call.op and call.specs[0].layout != plan.inputs[0]:
        return None
    for at, (spec, layout) in enumerate(zip(call.specs, plan.inputs, strict=True)):
        if spec.form.conj or spec.form.neg or spec.layout.partial:
            return None
        if spec.deferred or set(spec.layout.splits) <= set(layout.splits):
            continue
        move, shape = redistribute_plan(mesh, spec.layout, layout)
        if not isinstance(move, RedistributePlan):
            return None
        if not move.receives and not move.sends:
            continue
        if move.own is None or torch.Size(move.own.shape).numel() < FEWEST_ELEMENTS or spec.shape != call.result.shape:
            return None
        overlaps = [move.own, *move.receives]
        dims |= {d - spec.ndim for overlap in overlaps for d in range(spec.ndim) if overlap.shape[d] != shape[d]}
        dims |= {d - spec.ndim for d in range(spec.ndim) if move.own.shape[d] != spec.local_shape[d]}
        if any(len(runs) > 1 for overlap in overlaps for runs in (*overlap.wanted, *move.own.held)):
            return None
        moves[at] = move
    return Segments(call, plan, op, moves, dims.pop()) if len(dims) == 1 else None
