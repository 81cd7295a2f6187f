"""What a model is given and what it is to return, for each task, and which examples are held out."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..io.arrays import Limit, Region
from .fields import Field

GAP = 1.5  # a step between dates that is this many times the usual one breaks a series; months stay below it


class Block(NamedTuple):
    """A region of some examples, as (example, channel, *region) in float64. The truth is `target + offset`."""

    input: np.ndarray
    target: np.ndarray
    offset: np.ndarray | float

    def example(self, row: int) -> "Block":
        offset = self.offset[row : row + 1] if isinstance(self.offset, np.ndarray) else self.offset
        return Block(self.input[row : row + 1], self.target[row : row + 1], offset)


@dataclass(frozen=True)
class Examples:
    """One example for each sample and time. With `history` above zero, the inputs come from that many earlier frames.

    Consecutive frames are nearly equal, so a forecast is given the latest frame and the changes that led to it, and
    returns the next change. Each of these is then normalised at its own scale. Its `inputs` are its `targets`, followed
    by the fields that it is only given.
    """

    inputs: Sequence[Field]
    targets: Sequence[Field]
    history: int
    samples: range
    times: range  # of the frames that may be targets
    steps: int = 1  # the frames that a forecast predicts; see `ahead`
    labelled: bool = True  # if not, all targets are missing, and may lie past the end of the file
    refines: bool = False  # whether the first inputs are the targets made coarse, and the `offset` of the targets
    periodic: tuple[bool, ...] = ()  # for each grid axis
    area: np.ndarray | None = None  # the weights of the points, with a mean of 1 and size 1 along most grid axes
    limit: Limit = dataclasses.field(default_factory=Limit)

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
        starts, time = self.times[: max(len(self.times) - later, 0)], self.targets[0].time
        if not (self.history and time and time.is_dated and len(time.values) > 1):
            return starts
        intervals = np.diff(time.values.astype(np.float64))
        if not (intervals > 0).all():
            raise UserError(f"the times of {self.targets[0]} in {self.path} do not increase. Sort them.")
        gaps = np.cumsum([0, *(intervals > GAP * np.sort(intervals)[(len(intervals) - 1) // 2])])
        last = later if self.labelled else -1
        return [start for start in starts if gaps[start - self.history] == gaps[start + last]] if gaps[-1] else starts

    def __len__(self) -> int:
        return len(self.samples) * len(self.starts)

    def example(self, index: int) -> "Examples":
        """Return the examples that tell the fields and the grid of this one. Unlike clouds, all are alike."""
        return self

    @property
    def path(self) -> Path:
        return self.inputs[0].path

    @property
    def grid(self) -> tuple[int, ...]:
        return self.inputs[0].grid

    @property
    def in_channels(self) -> int:
        return channels(self.inputs) + max(self.history - 1, 0) * self.out_channels

    @property
    def out_channels(self) -> int:
        return channels(self.targets)

    @property
    def given(self) -> Sequence[Field]:
        """The inputs that are read as they are, for one time."""
        return self.inputs[len(self.targets) :] if self.history else self.inputs

    def weights(self, region: Region) -> np.ndarray | None:
        """Return the weight of each point of `region`, or None if all count alike."""
        return None if self.area is None else np.broadcast_to(self.area, self.grid)[region]

    def split(self) -> tuple["Examples", "Examples"]:
        """Hold out the last fifth: of the samples where there are several, and of the time otherwise."""
        if len(self.samples) > 1:
            cut = len(self.samples) * 4 // 5
            return replace(self, samples=self.samples[:cut]), replace(self, samples=self.samples[cut:])
        cut = self.times.stop * 4 // 5
        parts = replace(self, times=range(self.times.start, cut)), replace(self, times=range(cut, self.times.stop))
        if not all(map(len, parts)):
            raise UserError(
                f"{self.targets[0]} in {self.path} is too short to hold out a fifth and train on the rest. "
                f"Give data.test_path{' or lower task.history' if self.history > 1 else ''}."
            )
        return parts

    def ahead(self, steps: int) -> "Examples":
        """Return the examples that have `steps` frames to predict, all within this split."""
        first, examples = self.targets[0], replace(self, steps=steps)
        if steps > 1 and not self.history:
            raise UserError(f"only a forecast can look {steps} steps ahead, and this task has no task.history.")
        for field in self.given:
            if steps > 1 and "t" in field.axes and not self.labelled:
                raise UserError(f"{field} is not predicted, so its future is unknown. Forecast one step only.")
        if not len(examples):
            raise UserError(
                f"a forecast of {steps} step(s) from task.history={self.history} needs {self.history + steps} frames "
                f"without a gap, but this split of {first} in {first.path} has no such run. Ask for fewer."
            )
        return examples

    def place(self, index: int) -> tuple[int, int]:
        """Return an example's sample and time."""
        return self.samples[index // len(self.starts)], self.starts[index % len(self.starts)]

    def read(self, indices: Sequence[int], region: Region) -> Block:
        """Read the block of the first step, with NaN wherever a value is missing or infinite."""
        return next(self.read_steps(indices, region))

    def read_steps(self, indices: Sequence[int], region: Region) -> Iterator[Block]:
        """Yield a block for each step. Every target is the change since the latest frame of the history, the `offset`.

        Later blocks share the first one's input, unless given fields have moved on in time.
        """
        places, shape = [self.place(index) for index in indices], [part.stop - part.start for part in region]
        size = 8 * (self.in_channels + self.out_channels * (self.steps if self.labelled else 1)) * math.prod(shape)
        what = f"one rank's slab of one example of {self.targets[0]} in {self.path}"
        self.limit.check(size, what, ", or raise mesh.domain")
        width, past = self.out_channels, self.history * self.out_channels

        def fill(out: np.ndarray, fields: Sequence[Field], shift: int) -> np.ndarray:
            for row, (sample, time) in zip(out, places if out.size else ()):
                for field, own in with_channels(fields):
                    row[own] = field.read(sample, range(time + shift, time + shift + 1), region)[0]
            return finite(out)

        inputs = np.empty((len(places), self.in_channels, *shape))
        target = np.full((len(places), width, *shape), np.nan)
        fill(inputs[:, past:], self.given, -bool(self.history))
        if not self.history:
            offset: np.ndarray | float = inputs[:, :width] if self.refines else 0.0
            if self.labelled:
                np.subtract(fill(target, self.targets, 0), offset, out=target)
            yield Block(inputs, target, offset)
            return

        for row, out, (sample, time) in zip(inputs, target, places if target.size else ()):
            for field, own in with_channels(self.targets):
                slots = [row[start : start + width][own] for start in range(0, past, width)] + [out[own]]
                store_changes(field.read(sample, range(time - self.history, time + self.labelled), region), slots)
        latest = finite(inputs)[:, :width]
        block = Block(inputs, finite(target), latest)
        yield block
        for step in range(1, self.steps):
            if any("t" in field.axes for field in self.given):
                inputs = inputs.copy()
                fill(inputs[:, past:], self.given, step - 1)
            if self.labelled:
                target = fill(np.empty_like(target), self.targets, step)
                target -= latest
                block = Block(inputs, target, latest)
            yield block


def store_changes(frames: np.ndarray, slots: Sequence[np.ndarray]) -> None:
    """Fill the first slot with the history's latest frame, and the others with the changes between the frames."""
    slots[0][...] = frames[len(slots) - 2]
    with np.errstate(invalid="ignore"):
        for slot, before, after in zip(slots[1:], frames, frames[1:]):
            np.subtract(after, before, out=slot, dtype=np.float64)


def channels(fields: Sequence[Field]) -> int:
    return sum(field.size("c") for field in fields)


def with_channels(fields: Sequence[Field]) -> Iterator[tuple[Field, slice]]:
    start = 0
    for field in fields:
        yield field, slice(start, start := start + field.size("c"))


def finite(values: np.ndarray) -> np.ndarray:
    values[np.isinf(values)] = np.nan
    return values
