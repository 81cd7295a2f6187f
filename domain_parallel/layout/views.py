"""How a layout passes through a view: free where it can, else after the smallest move."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from .cut import Coordinate, Layout, Shape, Split
from .recut import place, to_intervals, vacate, widened

Widen = Callable[[Split, int, int, int], Split]


class Passage(NamedTuple):
    """The source is reshaped to `before`, moved to `after`, and viewed as `result`. Free if the first two agree."""

    before: Layout
    after: Layout
    result: Layout


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _flat_bounds(split: Split, shape: Shape) -> tuple[int, ...]:
    assert split.dim is not None
    stride = math.prod(shape[split.dim + 1 :])
    return tuple(bound * stride for bound in split.bounds)


def _reshape_split(split: Split, old: Shape, new: Shape) -> Split | None:
    """The same elements as a cut of one dim of `new`, if they are one."""
    if split.dim is None:
        return split
    bounds = _flat_bounds(split, old)
    unit = math.gcd(*bounds)
    fits = [
        (extent * stride, dim, stride)
        for dim, (extent, stride) in enumerate(zip(new, _strides(new), strict=True))
        if unit % stride == 0 and extent * stride % bounds[-1] == 0
    ]
    if not fits:
        return split.on(None) if split.sole else None
    _, dim, stride = min(fits)
    return Split(split.axes, dim, tuple(bound // stride for bound in bounds))


def _rounded(split: Split, old: Shape, new: Shape) -> Split | None:
    """The nearest cut between whole rows of a dim of `new`, if that leaves the work shared."""
    bounds, strides = _flat_bounds(split, old), _strides(new)
    dim = next(dim for dim, stride in enumerate(strides) if stride < bounds[-1])
    stride = strides[dim]
    if bounds[-1] % stride or new[dim] * stride % bounds[-1]:
        return None
    rounded = Split(split.axes, dim, tuple((2 * bound + stride) // (2 * stride) for bound in bounds))
    lopsided = max(rounded.sizes) * stride > 1.5 * max(b - a for a, b in itertools.pairwise(bounds))
    if (rounded.sole or lopsided) and max(new[dim + 1 :], default=0) >= 4 * split.parts:
        return None
    return rounded


def _merged(old: Shape, new: Shape) -> Shape:
    """The finest shape that both are made from by splitting dims."""
    edges = sorted({1, *itertools.accumulate(old, operator.mul)} & {1, *itertools.accumulate(new, operator.mul)})
    return tuple(outer // inner for inner, outer in itertools.pairwise(edges))


def reshaped(layout: Layout, shape: Shape) -> Layout:
    """The cuts that survive a reshape without a move."""
    splits = (_reshape_split(split, layout.shape, shape) for split in layout.splits)
    return layout.with_splits(filter(None, splits), shape)


class Reshape(NamedTuple):
    shape: Shape

    def push(self, layout: Layout) -> Passage:
        result = reshaped(layout, self.shape)
        stranded = [split for split in layout.splits if _reshape_split(split, layout.shape, self.shape) is None]
        if not stranded:
            return Passage(layout, layout, result)
        for split in stranded:
            rounded = _rounded(split, layout.shape, self.shape)
            result = result.refined_by([rounded] if rounded else [])
        for split in stranded:
            if not set(split.axes) & result.used_axes:
                result = place(result, split.axes, range(len(self.shape))) or result
        merged = _merged(layout.shape, self.shape)
        return Passage(reshaped(layout, merged), reshaped(result, merged), result)

    def pull(self, wanted: Layout, shape: Shape, widen: Widen = widened) -> Layout:
        return reshaped(wanted, shape)


class Lattice(NamedTuple):
    """Index `i` of dim `d` is index `starts[s] + i * steps[s]` of the source's dim `s = sources[d]`.

    A dim whose source is None repeats its values, and may be `born` split.
    A source dim that no dim names stays at its start.
    """

    shape: Shape
    sources: tuple[int | None, ...]
    starts: tuple[int, ...]
    steps: tuple[int, ...]
    born: tuple[Split, ...] = ()

    def _split(self, split: Split) -> Split | None:
        if split.dim is None:
            return split
        start, step = self.starts[split.dim], self.steps[split.dim]
        if split.dim not in self.sources:
            return split.held_by_owner_of(start)
        dim = self.sources.index(split.dim)
        extent, start = self.shape[dim], start % split.period
        if step == 1 and start == 0 and extent % split.period == 0:
            return split.on(dim)
        if start + (extent - 1) * step < split.period:
            return Split(split.axes, dim, tuple(min(max(-((start - b) // step), 0), extent) for b in split.bounds))
        return None

    def push(self, layout: Layout) -> Passage:
        if 0 in self.shape:
            return Passage(layout, layout, Layout(layout.mesh, self.shape))
        after = to_intervals(layout, {s.dim for s in layout.splits if s.dim is not None and not self._split(s)})
        result = after.with_splits(filter(None, map(self._split, after.splits)), self.shape)
        return Passage(layout, after, result.refined_by(self.born))

    def pull(self, wanted: Layout, shape: Shape, widen: Widen = widened) -> Layout:
        splits = []
        for split in wanted.splits:
            if split.dim is None or (source := self.sources[split.dim]) is None:
                continue
            if self.shape[split.dim] == shape[source]:
                splits.append(split.on(source))
            elif split.period == self.shape[split.dim]:
                splits.append(widen(split, shape[source], self.starts[source], self.steps[source]).on(source))
        return Layout(wanted.mesh, shape).refined_by(splits)

    def local_starts(self, source: Layout, coordinate: Coordinate) -> list[int]:
        """Where a rank's part of the view begins in its piece of the source."""
        starts = []
        for dim, (start, step) in enumerate(zip(self.starts, self.steps, strict=True)):
            if step > 1:  # such a view lies within one period, so the rank holds one run of it
                first = next(run.start for run in source.runs(dim, coordinate) if run.stop > start)
                start += max(0, -((start - first) // step)) * step
            starts.append(source.count_below(dim, start, coordinate))
        return starts


class Opaque(NamedTuple):
    """A view that only torch can take. Dim `d` is the source's dim `sources[d]`; the others must be whole."""

    shape: Shape
    sources: tuple[int | None, ...]

    def push(self, layout: Layout) -> Passage:
        after = vacate(layout, [dim for dim in range(len(layout.shape)) if dim not in self.sources])
        splits = (split if split.dim is None else split.on(self.sources.index(split.dim)) for split in after.splits)
        return Passage(layout, after, after.with_splits(splits, self.shape))

    def pull(self, wanted: Layout, shape: Shape, widen: Widen = widened) -> Layout:
        splits = (split.on(self.sources[split.dim]) for split in wanted.splits if split.dim is not None)
        return Layout(wanted.mesh, shape).refined_by(split for split in splits if split.dim is not None)


class Diagonal(NamedTuple):
    """Index `i` of the last dim is index `starts[n] + i` of both `dims[n]`. The rank that holds the row holds it."""

    shape: Shape
    dims: tuple[int, int]
    starts: tuple[int, int]

    def _along(self, n: int) -> Lattice:
        """The line along one of the two dims, which is cut as the diagonal is if the other dim is whole."""
        ndim = len(self.shape) + 1
        sources = (*(dim for dim in range(ndim) if dim not in self.dims), self.dims[n])
        return Lattice(
            self.shape, sources, tuple(self.starts[n] * (d == self.dims[n]) for d in range(ndim)), (1,) * ndim
        )

    def push(self, layout: Layout) -> Passage:
        n = int(layout.spreads(self.dims[1]) and not layout.spreads(self.dims[0]))
        recut = to_intervals(vacate(layout, [self.dims[1 - n]]), [self.dims[n]]) if 0 not in self.shape else layout
        return self._along(n).push(recut)._replace(before=layout)

    def pull(self, wanted: Layout, shape: Shape, widen: Widen = widened) -> Layout:
        return self._along(0).pull(wanted, shape, widen)

    def local_offset(self, source: Layout, coordinate: Coordinate) -> int:
        """Which diagonal of a rank's piece this one is."""
        row, column = (source.runs(dim, coordinate)[0].start - start for dim, start in zip(self.dims, self.starts))
        return row - column


Geometry = Reshape | Lattice | Diagonal | Opaque


def as_lattice(numel: int, shape: Shape, strides: Shape, offset: int) -> tuple[Shape, Lattice] | None:
    """A shape for a storage of `numel` elements and the lattice in it that has these strides, if there is one."""
    dims = sorted((dim for dim in range(len(shape)) if shape[dim] > 1 and strides[dim]), key=lambda dim: -strides[dim])
    units = [numel, *(strides[dim] for dim in dims), 1]
    if 0 in shape or not 0 <= offset < numel or any(outer % inner for outer, inner in zip(units, units[1:])):
        return None
    extents = tuple(outer // inner for outer, inner in zip(units, units[1:]))
    starts = tuple(offset // unit % extent for unit, extent in zip(units[1:], extents))
    if any(start + shape[dim] > extent for dim, start, extent in zip(dims, starts, extents)):
        return None
    sources = tuple(dims.index(dim) if dim in dims else None for dim in range(len(shape)))
    return extents, Lattice(shape, sources, starts, (1,) * len(extents))
