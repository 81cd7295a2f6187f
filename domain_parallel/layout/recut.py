"""Choosing a new cut where the present one does not serve."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from .cut import Axes, Layout, Shape, Split, along, bounds_of, even_sizes


class Habits:
    """The cuts that the user chose, by extent. New tensors snap to them, so that cuts do not drift."""

    EXTENTS, CUTS_PER_EXTENT, WIDEST_RIM = 512, 4, 16

    def __init__(self) -> None:
        self._cuts: dict[tuple[Axes, int], list[tuple[int, ...]]] = {}
        self._latest: dict[tuple[Axes, int], tuple[int, ...]] = {}  # no plan depends on these
        self._spectra: dict[tuple[int, Shape], list[Split]] = {}
        self.generation = 0  # plans that were made under other habits are void

    def remember(self, layout: Layout) -> None:
        for split in layout.splits:
            if split.dim is None or split.period != layout.shape[split.dim]:
                continue
            known = self._cuts.setdefault((split.axes, split.period), [])
            self._latest[split.axes, split.period] = split.bounds
            if split.bounds not in known:
                known[:] = [split.bounds, *known[: self.CUTS_PER_EXTENT - 1]]
                self.generation += 1
            if len(self._cuts) > self.EXTENTS:
                oldest = next(iter(self._cuts))
                del self._cuts[oldest], self._latest[oldest]

    def latest(self, layout: Layout) -> Layout:
        """With the cuts that the user last gave these extents."""
        return layout.with_splits(
            s._replace(bounds=self._latest.get((s.axes, s.period), s.bounds)) for s in layout.splits
        )

    def remember_spectrum(self, before: Layout, after: Layout, dim: int) -> None:
        """A Fourier transform along `dim` has moved cuts. A spectrum that is built from zeros will want the same."""
        moved = [split for split in after.splits if split not in before.splits and split.dim is not None]
        first = min([dim, *(split.dim or 0 for split in moved)])
        self._spectra[len(after.shape), after.shape[first:]] = moved
        if len(self._spectra) > self.EXTENTS:
            del self._spectra[next(iter(self._spectra))]

    def like_spectrum(self, layout: Layout) -> Layout:
        keys = ((len(layout.shape), layout.shape[first:]) for first in range(len(layout.shape)))
        return layout.refined_by(next((self._spectra[key] for key in keys if key in self._spectra), ()))

    def snap(self, split: Split, within: float = math.inf) -> Split:
        """The user's nearest cut of the same extent, or `split` if none lies `within` some rows."""
        known = self._cuts.get((split.axes, split.period), [split.bounds])
        nearest = min(known, key=lambda bounds: math.dist(bounds, split.bounds))
        near = all(abs(a - b) <= within for a, b in zip(nearest, split.bounds, strict=True))
        return split._replace(bounds=nearest) if near else split

    def centred(self, split: Split) -> Split:
        """The cut that the middle of a slightly longer tensor has under the user's cut, or else `split`."""
        for extent in range(split.period, split.period + self.WIDEST_RIM + 1):
            if (split.axes, extent) in self._cuts:
                rim = (extent - split.period) // 2
                outer = self.snap(widened(split, extent, rim))
                inner = (min(max(bound - rim, 0), split.period) for bound in outer.bounds[1:-1])
                return split._replace(bounds=(0, *inner, split.period))
        return split

    def snapped(self, layout: Layout) -> Layout:
        alone = [s for s in layout.splits if s.dim is not None and len(layout.splits_on(s.dim)) == 1]
        return layout.with_splits(self.snap(split) if split in alone else split for split in layout.splits)

    def follows(self, layout: Layout) -> bool:
        return all(split.bounds in self._cuts.get((split.axes, split.period), ()) for split in layout.splits)

    def suggest(self, layout: Layout) -> Layout:
        """Use the free mesh axes on dims whose extent the user has cut over them."""
        for (axes, extent), known in sorted(self._cuts.items()):
            dims = [d for d, size in enumerate(layout.shape) if size == extent > 1 and not layout.splits_on(d)]
            layout = layout.refined_by(Split(axes, dim, known[0]) for dim in dims)
        return layout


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


def scaled(layout: Layout, dim: int, extent: int, habits: Habits, preferred: Layout | None = None) -> Layout:
    """Stretch one dim, whose cut is an interval, to `extent`. It takes the `preferred` cut, if that is of its kind."""
    (old,) = layout.splits_on(dim)
    new = old._replace(bounds=tuple((2 * bound * extent + old.period) // (2 * old.period) for bound in old.bounds))
    fitting = [s for s in (preferred.splits if preferred else ()) if s[:2] == new[:2] and s.period == extent]
    new = fitting[0] if fitting else habits.snap(new, within=2 + 2 * extent / old.period)
    shape = (*layout.shape[:dim], extent, *layout.shape[dim + 1 :])
    return layout.with_splits((new if split == old else split for split in layout.splits), shape)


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


def vacate(layout: Layout, dims: Collection[int]) -> Layout:
    """Move the cuts of `dims` to other dims. One that fits nowhere is dropped: its axes replicate."""
    leaving = [split for split in layout.splits if split.dim in dims and not split.sole]
    others = [dim for dim in range(len(layout.shape)) if dim not in dims]
    layout = layout.with_splits(s.on(None) if s.dim in dims else s for s in layout.splits if s not in leaving)
    for split in leaving:
        layout = place(layout, split.axes, others) or layout
    return layout
