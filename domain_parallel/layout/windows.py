"""Sliding windows: which rows of the input and of the output touch each other, and the halos that follow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import NamedTuple

from .cut import Box, Coordinate, Layout, Runs, Split

Frame = tuple[range, ...]  # the global rows of a block along some dims; empty if there is no block
Reach = Callable[[range], range | Runs]  # the rows of one tensor that some rows of another depend on
Subscript = tuple[EllipsisType | slice, ...]


def frame_of(box: Box | None, dims: Iterable[int]) -> Frame:
    return tuple(box[dim][0] for dim in dims) if box else ()


def intersect(a: Iterable[range], b: Iterable[range]) -> Frame:
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def within(frame: Iterable[range], rows: Iterable[range]) -> Subscript:
    """The subscript of `rows` in a block whose last dims hold `frame`."""
    return ..., *(slice(b.start - a.start, b.stop - a.start) for a, b in zip(frame, rows, strict=True))


def pad_widths(frame: Frame, to: Frame) -> list[int]:
    """The widths for `F.pad` that turn a block whose last dims hold `frame` into one that holds `to`."""
    return [n for a, b in zip(frame[::-1], to[::-1], strict=True) for n in (a.start - b.start, b.stop - a.stop)]


def widened(rows: range, width: int, extent: int, periodic: bool) -> Runs:
    """`rows` with `width` more on each side, which wrap round the domain's edges or stop there."""
    start, stop = rows.start - width, rows.stop + width
    laps = range(start // extent * extent, stop, extent) if periodic else [0]
    return tuple(range(max(start - lap, 0), min(stop - lap, extent)) for lap in laps)


def halo_box(source: Layout, target: Layout, reach: Mapping[int, Reach], coordinate: Coordinate) -> Box | None:
    """The indices of `source` that a rank's piece of `target` depends on, or None if there are none."""
    if (held := target.box(coordinate)) is None:
        return None
    box = [source.runs(dim, coordinate) for dim in range(len(source.shape))]
    for dim, rows_for in reach.items():
        if not (rows := rows_for(held[dim][0])):
            return None
        box[dim] = (rows,) if isinstance(rows, range) else rows
    return tuple(box)


class Window(NamedTuple):
    """Coarse row `o` touches the fine rows from `o * stride - padding` on, over a length of `reach`.

    A convolution reads fine rows and writes coarse ones; a `transposed` one does the opposite.
    """

    reach: int
    stride: int
    padding: int
    transposed: bool

    def _fine(self, coarse: range) -> range:
        return range(coarse.start * self.stride - self.padding, coarse[-1] * self.stride - self.padding + self.reach)

    def _coarse(self, fine: range) -> range:
        first = -((self.reach - 1 - fine.start - self.padding) // self.stride)
        return range(first, (fine[-1] + self.padding) // self.stride + 1)

    def inputs_for(self, outputs: range) -> range:
        return self._coarse(outputs) if self.transposed else self._fine(outputs)

    def outputs_for(self, inputs: range) -> range:
        return self._fine(inputs) if self.transposed else self._coarse(inputs)

    def taps(self, inputs: range, outputs: range, dilation: int) -> range:
        """The entries of the kernel that can join one of `inputs` to one of `outputs`."""
        fine, coarse = (outputs, inputs) if self.transposed else (inputs, outputs)
        first = fine.start - coarse[-1] * self.stride + self.padding
        last = fine[-1] - coarse.start * self.stride + self.padding
        return range(max(-(-first // dilation), 0), min(last, self.reach - 1) // dilation + 1)

    def of_taps(self, taps: range, dilation: int) -> Window:
        return self._replace(reach=(len(taps) - 1) * dilation + 1, padding=self.padding - taps.start * dilation)

    def output_split(self, split: Split, extent: int) -> Split:
        """An output row goes to the holder of its window's centre, so strides keep the balance."""
        centre = (self.reach - 1) // 2 - self.padding

        def bound(row: int) -> int:
            if row in (0, split.period):
                return extent if row else 0
            if self.transposed:
                return min(max(row * self.stride + (self.reach - self.stride) // 2 - self.padding, 0), extent)
            return min(max(-((centre - row) // self.stride), 0), extent)

        return split._replace(bounds=tuple(map(bound, split.bounds)))

    def local(self, inputs: range, outputs: range) -> tuple[int, range]:
        """A symmetric padding with which a kernel, given only `inputs`, yields all that they add to `outputs`.

        Also returns the rows that it then yields, which may be more or fewer than `outputs`.
        """
        if self.transposed:
            full = self._fine(inputs)
            padding = max(0, min(outputs.start - full.start, full.stop - outputs.stop))
            return padding, range(full.start + padding, full.stop - padding)
        needed = self._fine(outputs)
        left, right = inputs.start - needed.start, needed.stop - inputs.stop
        extra = -((left - max(left, right, 0)) // self.stride)
        padding = left + extra * self.stride
        count = (len(inputs) + 2 * padding - self.reach) // self.stride + 1
        return padding, range(outputs.start - extra, outputs.start - extra + count)
