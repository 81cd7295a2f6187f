"""From a rule that says which dims correspond, to the layouts of an op on the whole mesh.

As in an einsum, each dim has a label. The labels span the op's index space, which is cut like a tensor:
an operand takes the cuts of its own labels, and a result is pending over the cuts of those that it lacks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .cut import Layout, Shape, Split
from .hints import Hints
from .recut import place
from .transfer import elements_moved

Labels = tuple[int | None, ...]  # None: the dim is broadcast or needed whole, so it is not split


class Strategy(NamedTuple):
    space: Layout
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    gathered: int | None  # the operand that every rank would hold in full, if that matters


def lift(layout: Layout, labels: Labels) -> list[Split]:
    """An operand's cuts as cuts of the index space."""
    splits = (split.on(None if split.dim is None else labels[split.dim]) for split in layout.splits)
    return [split for split in splits if split.dim is not None or split.sole]


def stranded(layout: Layout, labels: Labels) -> list[Split]:
    return [split for split in layout.splits if split.dim is not None and labels[split.dim] is None and not split.sole]


def project(space: Layout, labels: Labels, shape: Shape) -> Layout:
    """The piece of an operand that a rank needs for its part of the index space."""
    splits = []
    for split in space.splits:
        if split.dim is not None and split.dim in labels:
            splits.append(split.on(labels.index(split.dim)))
        elif split.sole:
            splits.append(split.on(None))
    return Layout(space.mesh, shape).with_splits(splits)


def project_result(space: Layout, labels: Labels, shape: Shape, reduction: str) -> Layout:
    contracted = [split for split in space.splits if split.dim is not None and split.dim not in labels]
    kept = project(space.with_splits(split for split in space.splits if split not in contracted), labels, shape)
    return kept.with_partial([*space.partial, *(axis for split in contracted for axis in split.axes)], reduction)


def is_pending_at_full_size(out: Layout, operands: Sequence[Layout], strictly: bool = False) -> bool:
    """Whether a rank's share is as large as the domain; or, unless `strictly`, near it and far above its pieces."""
    largest, held = max(x.numel for x in operands), max(x.largest_numel for x in operands)
    is_near = not strictly and 8 * out.numel >= largest and out.largest_numel > 4 * held
    return bool(out.partial) and (is_near or (not out.is_spread and out.numel >= largest > 1))


class Propagator(NamedTuple):
    layouts: Sequence[Layout]
    inputs: Sequence[Labels]
    shapes: Sequence[Shape]  # of the results
    outputs: Sequence[Labels]
    reduction: str

    def empty_space(self) -> Layout:
        extents: dict[int, int] = {}
        shapes = [*(layout.shape for layout in self.layouts), *self.shapes]
        for labels, shape in zip([*self.inputs, *self.outputs], shapes, strict=True):
            extents.update((label, size) for label, size in zip(labels, shape, strict=True) if label is not None)
        shape = tuple(extents.get(label, 1) for label in range(max(extents, default=-1) + 1))
        return Layout(self.layouts[0].mesh, shape).with_partial({a for x in self.layouts for a in x.partial})

    def arrange(self, space: Layout) -> Strategy:
        inputs = tuple(
            project(space, labels, layout.shape).with_partial(layout.partial)
            for layout, labels in zip(self.layouts, self.inputs, strict=True)
        )
        outputs = tuple(
            project_result(space, labels, shape, self.reduction)
            for shape, labels in zip(self.shapes, self.outputs, strict=True)
        )
        largest = max(layout.numel for layout in self.layouts)
        # As in an outer product, an operand may be small beside a rank's own piece of the result.
        share = max(out.numel // math.prod(s.parts for s in out.splits) if out.is_spread else 0 for out in outputs)
        gathered = (
            index
            for index, (old, new) in enumerate(zip(self.layouts, inputs, strict=True))
            if old.is_spread and not new.is_spread and old.numel == largest > share
        )
        return Strategy(space, inputs, outputs, next(gathered, None))

    def _space(self, order: Sequence[int], homeless: Iterable[Split] = ()) -> Layout:
        """The first operand in `order` keeps its cuts; the others add theirs on the axes that remain."""
        space = self.empty_space()
        kept = [label for label in range(len(space.shape)) if all(label in labels for labels in self.outputs[:1])]
        for index in order:
            space = space.refined_by(s for s in lift(self.layouts[index], self.inputs[index]) if s not in homeless)
            for split in [*stranded(self.layouts[index], self.inputs[index]), *homeless]:
                if not set(split.axes) & space.used_axes:
                    space = place(space, split.axes, [label for label in kept if label in self.inputs[index]]) or space
        return space

    def led_by(self, leader: int, going_back: bool) -> Strategy:
        split = [index for index, layout in enumerate(self.layouts) if layout.splits]
        plan = self.arrange(self._space(sorted(split, key=lambda index: index != leader)))
        # A weight's gradient is often far larger than a rank's pieces, and is meant to be pending.
        if not any(is_pending_at_full_size(out, self.layouts, strictly=going_back) for out in plan.outputs):
            return plan
        contracted = [s for s in plan.space.splits if s.dim not in self.outputs[0] and not s.sole]
        if contracted and len(split) == 1:
            other = self.arrange(self._space(split, contracted))
            return other if other.gathered is None else plan
        return plan._replace(gathered=leader) if contracted and self.cost(plan) else plan

    def cost(self, plan: Strategy) -> int:
        return sum(map(elements_moved, self.layouts, plan.inputs))

    def solve(self, hints: Hints, going_back: bool) -> Strategy:
        """The cheapest arrangement. Ties go to a hinted cut, then to the first operand; `going_back`, to the last."""
        order = reversed(range(len(self.layouts))) if going_back else range(len(self.layouts))
        leaders: dict[object, int] = {}  # one for each way to cut, since a stack may have thousands of operands
        for index in order:
            if (layout := self.layouts[index]).splits:
                leaders.setdefault((layout.splits, self.inputs[index]), index)
        plans = [self.led_by(leader, going_back) for leader in leaders.values() or [0]]
        if len(plans) == 1 and plans[0].inputs == tuple(self.layouts):  # as in most ops
            return plans[0]

        def rank(plan: Strategy) -> tuple[bool, int, bool]:
            reduced = sum(2 * out.numel for out in plan.outputs if out.partial)
            return plan.gathered is not None, self.cost(plan) + reduced, not hints.follows(plan.space)

        best = min(plans, key=rank)
        if not self.cost(best) or hints.follows(best.space):
            return best
        # The slices of a stencil meet in the middle, where its other terms and its result are cut.
        space = best.space
        alone = [s for s in space.splits if s.dim is not None and space.splits_on(s.dim) == [s]]
        whole = [s for s in alone if s.dim is not None and s.period == space.shape[s.dim] and not s.sole]
        centred = self.arrange(space.with_splits(hints.centred(s) if s in whole else s for s in space.splits))
        return centred if best.gathered is None and rank(centred)[:2] <= rank(best)[:2] else best

    def keeping(self, index: int) -> Strategy:
        """The arrangement in which one operand, which the op writes, stays as it is."""
        plan = self.arrange(self.empty_space().refined_by(lift(self.layouts[index], self.inputs[index])))
        replicated = all(split.parts == 1 for split in plan.space.splits)
        return plan if replicated else plan._replace(gathered=None)
