"""Periodic cuts, and the layout that they give a tensor on a mesh."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Axes = tuple[int, ...]
Coordinate = tuple[int, ...]  # all -1 for a rank outside the mesh, which holds nothing
Runs = tuple[range, ...]  # indices along one dim, as ranges of step 1
Box = tuple[Runs, ...]  # runs for each dim


def bounds_of(sizes: Iterable[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(sizes))


def chunk_sizes(extent: int, parts: int) -> list[int]:
    """The cut of `torch.chunk` and DTensor: full pieces first, the last ones short or empty."""
    full = -(-extent // parts)
    return [max(0, min(full, extent - part * full)) for part in range(parts)]


def even_sizes(extent: int, parts: int) -> list[int]:
    return [extent // parts + (part < extent % parts) for part in range(parts)]


def sizes_in_words(sizes: Sequence[int]) -> str:
    """Of many pieces, the equal neighbours are counted: `30x6/1/0`."""
    if len(sizes) <= 8:
        return "/".join(map(str, sizes))
    runs = [(len(list(same)), size) for size, same in itertools.groupby(sizes)]
    if len(runs) > 8:
        return f"into {len(sizes)} of {min(sizes)} to {max(sizes)}"
    return "/".join(f"{count}x{size}" if count > 1 else str(size) for count, size in runs)


class Split(NamedTuple):
    """Part `c` holds the indices `i` of `dim` with `bounds[c] <= i % bounds[-1] < bounds[c + 1]`.

    Parts are numbered by the flattened coordinate on the mesh `axes`.
    With `dim=None` no dim is cut: one part holds the tensor and the others hold nothing.
    """

    axes: Axes
    dim: int | None
    bounds: tuple[int, ...]

    @property
    def period(self) -> int:
        return self.bounds[-1]

    @property
    def parts(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    @property
    def sole(self) -> bool:
        """Whether one part holds everything."""
        bounds = self.bounds
        return not bounds[-1] or bounds[bisect.bisect_right(bounds, 0)] == bounds[-1]

    def on(self, dim: int | None) -> Split:
        return Split(self.axes, dim, self.bounds)

    def held_by_owner_of(self, index: int) -> Split:
        return Split(self.axes, None, tuple(int(bound > index % self.period) for bound in self.bounds))

    def nests_with(self, other: Split) -> bool:
        """Two cuts may share a dim if each piece of one is made of whole periods of the other."""
        if self.dim is None or self.dim != other.dim:
            return True
        return math.gcd(*self.bounds) % other.period == 0 or math.gcd(*other.bounds) % self.period == 0


class Layout(NamedTuple):
    """A tensor of `shape` on a mesh. Mesh axes that are neither split nor `partial` replicate it.

    A rank stores its indices in ascending order. Build layouts with `with_splits`, which keeps them canonical.
    """

    mesh: Shape
    shape: Shape
    splits: tuple[Split, ...] = ()
    partial: Axes = ()  # axes over which a reduction is pending
    reduction: str = "sum"

    def with_splits(self, splits: Iterable[Split], shape: Shape | None = None) -> Layout:
        shape = self.shape if shape is None else shape
        if 0 in shape:
            return Layout(self.mesh, shape)
        kept = []
        for split in splits:
            if split.dim is None and split.parts == 1:
                continue
            if split.sole:
                extent = 1 if split.dim is None else shape[split.dim]
                split = split._replace(bounds=tuple(extent if bound else 0 for bound in split.bounds))
            kept.append(split)
        return self._replace(shape=shape, splits=tuple(sorted(kept, key=lambda split: split.axes)))

    def with_partial(self, axes: Iterable[int], reduction: str = "sum") -> Layout:
        partial = tuple(sorted(axis for axis in axes if self.mesh[axis] > 1)) if self.numel else ()
        return self._replace(partial=partial, reduction=reduction if partial else "sum")

    def refined_by(self, splits: Iterable[Split]) -> Layout:
        """Add those of `splits` that each rank can make from its own piece."""
        layout = self
        for split in splits:
            if not set(split.axes) & layout.used_axes and all(map(split.nests_with, layout.splits)):
                layout = layout.with_splits((*layout.splits, split))
        return layout

    @property
    def complete(self) -> Layout:
        return Layout(self.mesh, self.shape, self.splits)

    @property
    def whole(self) -> Layout:
        return Layout(self.mesh, self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def largest_numel(self) -> int:
        """The most elements that a rank holds. Unlike the size of its own piece, every rank finds the same."""
        cuts = [split for split in self.splits if split.dim is not None and split.period]
        return self.numel * math.prod(max(cut.sizes) for cut in cuts) // math.prod(cut.period for cut in cuts)

    @property
    def split_axes(self) -> Axes:
        return tuple(sorted(axis for split in self.splits for axis in split.axes))

    @property
    def used_axes(self) -> set[int]:
        return {*self.split_axes, *self.partial}

    @property
    def has_free_axis(self) -> bool:
        used = self.used_axes
        return any(size > 1 and axis not in used for axis, size in enumerate(self.mesh))

    @property
    def is_spread(self) -> bool:
        """Whether no single rank holds all indices."""
        return not all(split.sole for split in self.splits)

    def splits_on(self, dim: int) -> list[Split]:
        """The cuts of one dim, coarsest first."""
        return sorted((s for s in self.splits if s.dim == dim), key=lambda s: (s.period, s.sole), reverse=True)

    def spreads(self, dim: int) -> bool:
        return any(split.dim == dim and not split.sole for split in self.splits)

    def part(self, axes: Axes, coordinate: Coordinate) -> int:
        part = 0
        for axis in axes:
            part = part * self.mesh[axis] + coordinate[axis]
        return part

    def span(self, split: Split, coordinate: Coordinate) -> range:
        part = self.part(split.axes, coordinate)
        return range(split.bounds[part], split.bounds[part + 1]) if part >= 0 else range(0)

    def holds(self, coordinate: Coordinate) -> bool:
        return coordinate[0] >= 0 and all(self.span(split, coordinate) for split in self.splits)

    def count_below(self, dim: int, index: int, coordinate: Coordinate) -> int:
        """How many of a rank's indices are smaller than `index`: its local position."""
        for split in self.splits_on(dim):
            span = self.span(split, coordinate)
            periods, rest = divmod(index, split.period)
            index = periods * len(span) + min(max(rest - span.start, 0), len(span))
        return index

    def local_shape(self, coordinate: Coordinate) -> Shape:
        if coordinate[0] < 0 or any(split.dim is None and not self.span(split, coordinate) for split in self.splits):
            return (0,) * max(len(self.shape), 1)
        return tuple(self.count_below(dim, extent, coordinate) for dim, extent in enumerate(self.shape))

    def runs(self, dim: int, coordinate: Coordinate) -> Runs:
        runs = [range(self.shape[dim])]
        for split in self.splits_on(dim):
            span = self.span(split, coordinate)
            if not span:
                return ()
            if not split.sole:
                runs = [range(at + span.start, at + span.stop) for run in runs for at in run[:: split.period]]
        return tuple(runs)

    def box(self, coordinate: Coordinate) -> Box | None:
        """The indices that a rank holds, or None if it holds none."""
        if not self.numel or not self.holds(coordinate):
            return None
        return tuple(self.runs(dim, coordinate) for dim in range(len(self.shape)))

    def __str__(self) -> str:
        words = []
        for split in self.splits:
            axes = "mesh axis " + "+".join(map(str, split.axes))
            if split.dim is None:
                words.append(f"held by part {split.sizes.index(1)} of {axes}")
            else:
                repeat = "" if split.period == self.shape[split.dim] else f" every {split.period}"
                words.append(f"dim {split.dim} cut {sizes_in_words(split.sizes)}{repeat} over {axes}")
        if self.partial:
            words.append(f"{self.reduction} pending over mesh axis {'+'.join(map(str, self.partial))}")
        return f"shape {self.shape}, " + (", ".join(words) or "replicated")


def along(mesh: Shape, axes: Sequence[int], coordinate: Coordinate) -> Iterator[Coordinate]:
    """The coordinates that differ from `coordinate` on `axes` only, in the order of their parts."""
    if coordinate[0] < 0:
        yield coordinate
        return
    other = list(coordinate)
    for values in itertools.product(*(range(mesh[axis]) for axis in axes)):
        for axis, value in zip(axes, values, strict=True):
            other[axis] = value
        yield tuple(other)


def coordinates(mesh: Shape) -> Iterator[Coordinate]:
    return itertools.product(*map(range, mesh))
