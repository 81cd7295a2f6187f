"""What a model is given and what it is to return, for each task."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..io.arrays import Limit, Region
from ..io.dates import interval
from .fields import Field

GAP = 1.5  # a step between dates that is this many times longer or shorter than usual breaks a series; months do not


class Block(NamedTuple):
    """A region of some examples, as (example, channel, *region) in float64. The truth is `target + offset`."""

    input: np.ndarray
    target: np.ndarray
    offset: np.ndarray | float

    def example(self, row: int) -> "Block":
        offset = self.offset[row : row + 1] if isinstance(self.offset, np.ndarray) else self.offset
        return Block(self.input[row : row + 1], self.target[row : row + 1], offset)


class Part(NamedTuple):
    """Some channels and rows of one example's block. Reading by parts keeps the copies in float64 small."""

    side: str  # the name of that array in a `Block`
    step: int
    channels: slice
    rows: slice  # along the first axis of the region
    values: np.ndarray


@dataclass(frozen=True)
class Examples:
    """One example for each sample and time. With `history` above zero, the inputs come from that many earlier frames.

    Consecutive frames are nearly equal, so a forecast is given the latest frame and the changes that led to it, and
    returns the next change. Each of these is then normalised at its own scale. Its `inputs` are its `state`, followed
    by the fields that it is only given. Its `targets` are its state, followed by the diagnostics, which are no changes.
    """

    inputs: Sequence[Field]
    targets: Sequence[Field]
    history: int
    samples: Sequence[int]
    times: range  # of the frames that may be targets
    steps: int = 1  # the frames that a forecast predicts; see `ahead`
    labelled: bool = True  # if not, all targets are missing, and may lie past the end of the file
    refines: bool = False  # whether the first inputs are the targets made coarse, and the `offset` of the targets
    periodic: tuple[bool, ...] = ()  # for each grid axis
    area: np.ndarray | None = None  # the weights of the points, with a mean of 1 and size 1 along most grid axes
    limit: Limit = dataclasses.field(default_factory=Limit)
    diagnostics: int = 0  # the number of the last targets that a forecast is never given
    conditions: int = 0  # the number of the last inputs that reach the model as an argument of their own
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, inputs: Sequence[Field], targets: Sequence[Field], history: int = 0) -> "Examples":
        first = targets[0]
        if first.size("t") <= history:
            raise UserError(
                f"task.history={history} needs at least {history + 1} frames, but {first.path} has {first}. "
                "Lower task.history, or state the axes with data.axes."
            )
        samples, times = range(first.size("n")), range(history, first.size("t"))
        return cls(inputs, targets, history, samples, times, periodic=(False,) * len(first.grid))

    @functools.cached_property
    def starts(self) -> Sequence[int]:
        """Each example's time, which is that of its first target. No forecast reaches across a gap in the dates."""
        later = self.steps - 1 if self.labelled else 0
        starts = self.times[: max(len(self.times) - later, 0)]
        forcings = [field for field in self.given if self.history and "t" in field.axes]
        for field in forcings:
            starts = starts[: max(field.size("t") - self.steps + 2 - starts.start, 0)]
        if (breaks := self.breaks) is None:
            return starts
        # Without targets, only the forcings need frames after the start.
        last = later if self.labelled else self.steps - 2 if forcings else -1
        return [start for start in starts if breaks[start - self.history] == breaks[min(start + last, len(breaks) - 1)]]

    @functools.cached_property
    def breaks(self) -> np.ndarray | None:
        """For each frame of a forecast, the number of gaps in the dates ahead of it; or None if there is no gap."""
        if not (self.history and (time := self.targets[0].time) and time.is_dated and len(time.values) > 1):
            return None
        intervals, usual = np.diff(time.values.astype(np.float64)), interval(time) or 0
        if not (intervals > 0).all():
            raise UserError(f"the times of {self.targets[0]} in {self.path} do not increase. Sort them.")
        gaps = np.cumsum([0, *((intervals > GAP * usual) | (GAP * intervals < usual))])
        return gaps if gaps[-1] else None

    @functools.cached_property
    def _firsts(self) -> Sequence[int]:
        """The index of each sample's first example, and then the number of all. Short samples lack the last starts."""
        if not (frames := self.targets[0].array.frames):
            return range(0, len(self.samples) * len(self.starts) + 1, len(self.starts) or 1)
        needed = self.steps if self.labelled else int(not self.history)
        counts = (bisect.bisect_right(self.starts, frames[sample] - needed) for sample in self.samples)
        return [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def example(self, index: int) -> "Examples":
        """Return the examples that tell the fields and the grid of this one. Unlike clouds, all are alike."""
        return self

    @property
    def path(self) -> Path:
        return self.targets[0].path

    @property
    def grid(self) -> tuple[int, ...]:
        return self.inputs[0].grid

    @property
    def state(self) -> Sequence[Field]:
        """The targets whose latest frame, or whose block means, are the first inputs."""
        return self.targets[: len(self.targets) - self.diagnostics] if self.history or self.refines else ()

    @property
    def given(self) -> Sequence[Field]:
        """The inputs that are read as they are, for one time."""
        return self.inputs[len(self.state) :]

    @property
    def in_channels(self) -> int:
        return channels(self.inputs) + max(self.history - 1, 0) * channels(self.state)

    @property
    def out_channels(self) -> int:
        return channels(self.targets)

    @property
    def condition_channels(self) -> int:
        return channels(self.inputs[len(self.inputs) - self.conditions :])

    @property
    def input_labels(self) -> list[str]:
        state = labels(self.state)  # block means and coarse fields go by the names of their targets
        changes = [f"{label} change {number}" for number in range(1, self.history) for label in state]
        return [*state, *changes, *labels(self.given)]

    def weights(self, region: Region) -> np.ndarray | None:
        """Return the weight of each point of `region`, or None if all count alike."""
        return None if self.area is None else np.broadcast_to(self.area, self.grid)[region]

    @property
    def is_weighted(self) -> bool:
        return self.area is not None

    def weights_of(self, indices: Sequence[int], region: Region) -> np.ndarray | None:
        """Return the weights of these examples' points. Unlike those of clouds, they are alike for all."""
        return self.weights(region)

    def split(self) -> tuple["Examples", "Examples"]:
        """Hold out the last fifth: of the samples where there are several, and of the time otherwise."""
        cut = (len(self.samples) if len(self.samples) > 1 else self.times.stop) * 4 // 5
        return self.part("train", range(cut)), self.part("test", range(cut, max(len(self.samples), self.times.stop)))

    def part(self, name: str, span: range, along_time: bool = False) -> "Examples":
        """Keep some of the samples, or of the frames if there is one sample. Training's history lies within them."""
        if len(self.samples) > 1 and not along_time:
            part = replace(self, samples=self.samples[span.start : span.stop])
        else:
            first = max(span.start + self.history * (name == "train"), self.history)
            part = replace(self, times=range(first, min(span.stop, self.times.stop)))
        if not len(part):
            raise UserError(
                f"{self.targets[0]} in {self.path} is too short to leave any example for the {name} split. "
                f"Change data.split, or give data.test_path{', or lower task.history' if self.history > 1 else ''}."
            )
        return part

    def ahead(self, steps: int) -> "Examples":
        """Return the examples that have `steps` frames to predict, all within this split."""
        first, examples = self.targets[0], replace(self, steps=steps)
        if steps > 1 and not self.history:
            raise UserError(f"only a forecast can look {steps} steps ahead, and this task has no task.history.")
        ending = [field for field in self.given if "t" in field.axes and not field.computed]
        if ending and not (self.labelled or len(examples)):
            raise UserError(
                f"{min(ending, key=lambda field: field.size('t'))} is not predicted, "
                f"and ends too soon for {steps} steps. Start earlier, ask for fewer, or add its later frames."
            )
        if not len(examples):
            raise UserError(
                f"a forecast of {steps} step(s) from task.history={self.history} needs {self.history + steps} frames "
                f"without a gap, but this split of {first} in {first.path} has no such run. Ask for fewer."
            )
        return examples

    def position(self, index: int) -> tuple[int, int]:
        """Return an example's places among the `samples` and the `starts`."""
        row = bisect.bisect_right(self._firsts, index) - 1
        return row, index - self._firsts[row]

    def place(self, index: int) -> tuple[int, int]:
        """Return an example's sample and time."""
        row, column = self.position(index)
        return self.samples[row], self.starts[column]

    def find(self, row: int, time: int) -> int | None:
        """Return the index of the example of `samples[row]` at this time, if there is one."""
        column = bisect.bisect_left(self.starts, time)
        if column < len(self.starts) and self.starts[column] == time:
            return index if (index := self._firsts[row] + column) < self._firsts[row + 1] else None
        return None

    def read(self, indices: Sequence[int], region: Region) -> Block:
        """Read the block of the first step, with NaN wherever a value is missing or infinite."""
        return next(self.read_steps(indices, region))

    def read_steps(self, indices: Sequence[int], region: Region) -> Iterator[Block]:
        """Yield a block for each step. The target of the state is its change since the `offset`, its latest frame.

        All blocks have the first step's input.
        """
        self.check_size(region)
        shape, count = [part.stop - part.start for part in region], self.steps if self.labelled else 1
        inputs = np.empty((len(indices), self.in_channels, *shape))
        targets = np.full((count, len(indices), self.out_channels, *shape), np.nan)
        for row, index in enumerate(indices):
            for part in self.parts(index, region):
                (targets[part.step] if part.side == "target" else inputs)[row, part.channels, part.rows] = part.values
        offset: np.ndarray | float = inputs[:, : channels(self.state)] if self.state else 0.0
        if self.diagnostics:
            offset = np.concatenate(
                [inputs[:, : channels(self.state)], np.zeros_like(targets[0, :, channels(self.state) :])], 1
            )
        for step in range(self.steps):
            yield Block(inputs, targets[step % count], offset)

    def check_size(self, region: Region) -> None:
        width = self.in_channels + self.out_channels * (self.steps if self.labelled else 1)
        what = f"one rank's slab of one example of {self.targets[0]} in {self.path}"
        self.limit.check(
            8 * width * math.prod(part.stop - part.start for part in region), what, ", or raise mesh.domain"
        )

    def parts(self, index: int, region: Region, most: float = math.inf, steps: int | None = None) -> Iterator[Part]:
        """Read an example's input, and its targets for so many `steps`, about `most` values at a time."""
        (sample, time), count = self.place(index), (steps or self.steps) if self.labelled else 0
        for number, (field, own) in enumerate(with_channels(self.targets)):
            times = range(time - self.history * (number < len(self.state)), time + count)
            for tile in tiles(field, own, region, most / len(times)) if times else ():
                yield from self._parts_of_target(number, tile, sample, times, time)
        if self.refines and not count:
            yield from _as_they_are(self.inputs[: len(self.state)], 0, sample, time, region, most)
        yield from self.given_parts(index, region, most)

    def _parts_of_target(self, number: int, tile: "Tile", sample: int, times: range, time: int) -> Iterator[Part]:
        """The frames before `time` make the input, and the others the targets."""
        frames = (finite(frame) for frame in tile.read(self.targets[number], sample, times))
        offset = next(frames) if times.start < time else None
        for slot in range(1, time - times.start):
            before, offset = offset, next(frames)
            yield Part("input", 0, shifted(tile.channels, slot * channels(self.state)), tile.rows, offset - before)
        if self.refines:
            offset = finite(tile.read(self.inputs[number], sample, times)[0])
        if offset is not None:
            yield Part("input", 0, tile.channels, tile.rows, offset)
        for step, frame in enumerate(frames):
            if offset is not None:
                frame -= offset
            yield Part("target", step, tile.channels, tile.rows, frame)

    def given_parts(self, index: int, region: Region, most: float = math.inf, step: int = 0) -> Iterator[Part]:
        """Read the fields that are only given. A forecast has them at the time of its latest frame."""
        (sample, time), first = self.place(index), self.in_channels - channels(self.given)
        return _as_they_are(self.given, first, sample, time + step - bool(self.history), region, most)


def _as_they_are(
    fields: Sequence[Field], first: int, sample: int, time: int, region: Region, most: float
) -> Iterator[Part]:
    for field, own in with_channels(fields):
        for tile in tiles(field, shifted(own, first), region, most):
            yield Part("input", 0, tile.channels, tile.rows, finite(tile.read(field, sample, range(time, time + 1))[0]))


class Tile(NamedTuple):
    channels: slice  # of the example
    rows: slice  # along the first axis of the slab
    levels: slice  # along the field's first axis of channels
    region: Region

    def read(self, field: Field, sample: int, times: range) -> np.ndarray:
        return field.read(sample, times, self.region, self.levels)


def tiles(field: Field, own: slice, region: Region, most: float) -> Iterator[Tile]:
    """Cut a frame of a field into tiles of about `most` values. None cuts a chunk, which would be decoded again."""
    if not (points := math.prod(part.stop - part.start for part in region)):
        return
    array, slab, by_level = field.array, region[0], field.where("c")[:1]
    count = math.prod(array.shape[axis] for axis in by_level)
    chunks, each = array.chunks or (1,) * len(array.shape), field.size("c") // count

    def in_chunks(wanted: float, size: int, chunk: int) -> int:
        return max(int(min(wanted, size + chunk)) // chunk, 1) * chunk

    levels = in_chunks(most / (each * points), count, math.prod(chunks[axis] for axis in by_level))
    share = most / (each * points * min(levels, count))
    height = in_chunks(
        share * (slab.stop - slab.start) if share < 1 else math.inf, slab.stop, chunks[field.where("x")[0]]
    )
    for level, top in itertools.product(
        range(0, count, levels), range(slab.start // height * height, slab.stop, height)
    ):
        rows, last = slice(max(top, slab.start), min(top + height, slab.stop)), min(level + levels, count)
        yield Tile(
            shifted(slice(level * each, last * each), own.start),
            shifted(rows, -slab.start),
            slice(level, last),
            (rows, *region[1:]),
        )


def shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


def labels(fields: Sequence[Field]) -> list[str]:
    return [label for field in fields for label in field.labels]


def channels(fields: Sequence[Field]) -> int:
    return sum(field.size("c") for field in fields)


def with_channels(fields: Sequence[Field]) -> Iterator[tuple[Field, slice]]:
    start = 0
    for field in fields:
        yield field, slice(start, start := start + field.size("c"))


def finite(values: np.ndarray) -> np.ndarray:
    """Copy into float64, with NaN for infinities."""
    values = values.astype(np.float64)
    values[np.isinf(values)] = np.nan
    return values
