"""Choosing a new cut where the present one does not serve."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from .cut import Axes, Layout, Split, along, bounds_of, even_sizes

MOST_IMBALANCE = 1.25  # the largest piece over the mean, of a cut that counts as even


def even_split(mesh: tuple[int, ...], axes: Axes, dim: int, extent: int) -> Split:
    return Split(axes, dim, bounds_of(even_sizes(extent, math.prod(mesh[axis] for axis in axes))))


def widened(split: Split, extent: int, start: int, step: int = 1) -> Split:
    """The cut of a longer dim that contains this one at `start`. The outer pieces take the new rows."""
    inner = (0 if b == 0 else extent if b == split.period else start + b * step for b in split.bounds[1:-1])
    return split._replace(bounds=(0, *(min(max(bound, 0), extent) for bound in inner), extent))


def grown(split: Split, extent: int, start: int, step: int = 1) -> Split:
    """Like `widened`, but an even cut where that would spoil the balance."""
    if 3 * split.period * step >= 2 * extent >= split.period * step:
        return widened(split, extent, start, step)
    return split._replace(bounds=bounds_of(even_sizes(extent, split.parts)))


def to_intervals(layout: Layout, dims: Iterable[int]) -> Layout:
    """Give each of `dims` at most one cut, with no period. Every rank keeps its share."""
    for dim in dims:
        splits = layout.splits_on(dim)
        if len(splits) <= 1 and all(split.period == layout.shape[dim] for split in splits):
            continue
        spread = [split for split in splits if not split.sole]
        kept = [split.on(None) if split in splits else split for split in layout.splits if split not in spread]
        if spread:
            axes = tuple(axis for split in spread for axis in split.axes)
            shares = layout.with_splits(spread)
            ranks = along(layout.mesh, axes, (0,) * len(layout.mesh))
            kept.append(Split(axes, dim, bounds_of(shares.count_below(dim, layout.shape[dim], c) for c in ranks)))
        layout = layout.with_splits(kept)
    return layout


def place(layout: Layout, axes: Axes, dims: Collection[int]) -> Layout | None:
    """Split over the free mesh `axes` along the one of `dims` that has most rows to give, if any has."""

    def rows(dim: int) -> int:
        return math.prod(max(s.sizes) for s in layout.splits_on(dim)) * layout.shape[dim] // _periods(layout, dim)

    parts = math.prod(layout.mesh[axis] for axis in axes)
    # A dim of its own keeps the other cuts as they are, so it wins where it has enough rows.
    dim = max(dims, key=lambda d: (not layout.splits_on(d) and rows(d) >= 4 * parts, rows(d)), default=None)
    if dim is None or rows(dim) < 2:
        return None
    layout = to_intervals(layout, [dim])
    if not layout.splits_on(dim):
        return layout.with_splits((*layout.splits, even_split(layout.mesh, axes, dim, layout.shape[dim])))
    (outer,) = layout.splits_on(dim)
    finer = Split(outer.axes + axes, dim, bounds_of(n for size in outer.sizes for n in even_sizes(size, parts)))
    return layout.with_splits(finer if split == outer else split for split in layout.splits)


def _periods(layout: Layout, dim: int) -> int:
    return math.prod(split.period for split in layout.splits_on(dim))


def vacate(layout: Layout, dims: Collection[int], preferred: Sequence[int] = ()) -> Layout:
    """Move the cuts of `dims` to other dims. One that fits nowhere is dropped: its axes replicate.

    A cut goes to the first of the `preferred` dims that it divides about evenly, or else to the one with most rows.
    """
    leaving = [split for split in layout.splits if split.dim in dims and not split.sole]
    others = [dim for dim in range(len(layout.shape)) if dim not in dims]
    layout = layout.with_splits(s.on(None) if s.dim in dims else s for s in layout.splits if s not in leaving)
    for split in leaving:
        trials = filter(None, (place(layout, split.axes, [dim]) for dim in preferred))
        even = (trial for trial in trials if trial.largest_numel * split.parts <= MOST_IMBALANCE * layout.largest_numel)
        layout = next(even, None) or place(layout, split.axes, others) or layout
    return layout
