"""Sliding windows along one dim: which rows of the input and of the output touch each other."""

from __future__ import annotations

from typing import NamedTuple

from .cut import Split


def intersection(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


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
