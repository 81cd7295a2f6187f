"""The cuts that a tensor descends from. New cuts snap to them, so that they do not drift in a long loop.

Hints are immutable, and a result inherits those of its operands. So a layout depends on the ops that led to it, and on
no other call that a rank may have made.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .cut import Axes, Layout, Shape, Split
from .recut import widened

MOST_CUTS = 16  # a sum over steps whose shapes all differ would otherwise collect them all
WIDEST_RIM = 16  # of a stencil


class Spectrum(NamedTuple):
    """Where a Fourier transform has moved the cuts of a tensor of `ndim` dims, whose shape ends in `tail`."""

    ndim: int
    tail: Shape
    splits: tuple[Split, ...]


@dataclass(frozen=True, eq=False)
class Hints:
    """Hashed by identity, like the specs that hold them. Both tuples are sorted, so all ranks read them alike."""

    cuts: tuple[tuple[Axes, tuple[int, ...]], ...]  # the mesh axes and the bounds of each
    spectra: tuple[Spectrum, ...]

    @staticmethod
    def of(layout: Layout) -> Hints:
        """The layout's own cuts."""
        cuts = (s for s in layout.splits if s.dim is not None and s.period == layout.shape[s.dim])
        return _interned(tuple(sorted((split.axes, split.bounds) for split in cuts)), ())

    @staticmethod
    def merged(hints: Iterable[Hints]) -> Hints:
        return functools.reduce(_union, hints, NO_HINTS)

    def with_spectra(self, spectra: Iterable[Spectrum]) -> Hints:
        return _interned(self.cuts, tuple(sorted({*self.spectra, *spectra})))

    def _bounds(self, axes: Axes, extent: int) -> list[tuple[int, ...]]:
        return [bounds for own, bounds in self.cuts if own == axes and bounds[-1] == extent]

    def snap(self, split: Split, within: float = math.inf) -> Split:
        """The nearest hinted cut of the same extent, or `split` if none lies `within` some rows."""
        if not (known := self._bounds(split.axes, split.period)):
            return split
        nearest = min(known, key=lambda bounds: math.dist(bounds, split.bounds))
        near = all(abs(a - b) <= within for a, b in zip(nearest, split.bounds, strict=True))
        return split._replace(bounds=nearest) if near else split

    def snapped(self, layout: Layout) -> Layout:
        """`snap` each cut that has its dim to itself."""
        alone = [s for s in layout.splits if s.dim is not None and len(layout.splits_on(s.dim)) == 1]
        return layout.with_splits(self.snap(split) if split in alone else split for split in layout.splits)

    def centred(self, split: Split) -> Split:
        """The cut that the middle of a slightly longer tensor has under a hinted cut, or else `split`."""
        for extent in range(split.period, split.period + WIDEST_RIM + 1):
            if self._bounds(split.axes, extent):
                rim = (extent - split.period) // 2
                outer = self.snap(widened(split, extent, rim))
                inner = (min(max(bound - rim, 0), split.period) for bound in outer.bounds[1:-1])
                return split._replace(bounds=(0, *inner, split.period))
        return split

    def follows(self, layout: Layout) -> bool:
        """Whether all of the layout's cuts are hinted."""
        return all((split.axes, split.bounds) in self.cuts for split in layout.splits)

    def suggest(self, layout: Layout) -> Layout:
        """Use the free mesh axes on dims whose extent has a hinted cut over them."""
        for axes, bounds in sorted(self.cuts, key=lambda cut: (cut[0], cut[1][-1])):
            dims = [d for d, size in enumerate(layout.shape) if size == bounds[-1] > 1 and not layout.splits_on(d)]
            layout = layout.refined_by(Split(axes, dim, bounds) for dim in dims)
        return layout

    def like_spectrum(self, layout: Layout) -> Layout:
        """Cut a spectrum that is built from zeros like one that a transform has given."""
        shape = layout.shape
        fitting = [s for s in self.spectra if s.ndim == len(shape) and s.tail == shape[s.ndim - len(s.tail) :]]
        return layout.refined_by(max(fitting, key=lambda s: len(s.tail)).splits) if fitting else layout

    def scaled(self, layout: Layout, dim: int, extent: int, preferred: Layout | None = None) -> Layout:
        """Stretch one dim, whose cut is an interval, to `extent`. It takes the `preferred` cut, if that fits."""
        (old,) = layout.splits_on(dim)
        new = old._replace(bounds=tuple((2 * bound * extent + old.period) // (2 * old.period) for bound in old.bounds))
        fitting = [s for s in (preferred.splits if preferred else ()) if s[:2] == new[:2] and s.period == extent]
        new = fitting[0] if fitting else self.snap(new, within=2 + 2 * extent / old.period)
        shape = (*layout.shape[:dim], extent, *layout.shape[dim + 1 :])
        return layout.with_splits((new if split == old else split for split in layout.splits), shape)


NO_HINTS = Hints((), ())


@functools.lru_cache(maxsize=1024)
def _interned(cuts: tuple[tuple[Axes, tuple[int, ...]], ...], spectra: tuple[Spectrum, ...]) -> Hints:
    return Hints(cuts, spectra) if cuts or spectra else NO_HINTS


@functools.lru_cache(maxsize=1024)
def _union(a: Hints, b: Hints) -> Hints:
    cuts, spectra = {*a.cuts, *b.cuts}, {*a.spectra, *b.spectra}
    if len(cuts) + len(spectra) > MOST_CUTS and NO_HINTS not in (a, b):
        return min(a, b, key=lambda hints: len(hints.cuts) + len(hints.spectra))
    return _interned(tuple(sorted(cuts)), tuple(sorted(spectra)))
