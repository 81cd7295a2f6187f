"""What a model is given and what it is to return, for each task, and which examples are held out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..comm.job import UserError
from .arrays import Region
from .fields import Field


class Block(NamedTuple):
    """A region of some examples, as (example, channel, *region) in float64. The truth is `target + offset`."""

    input: np.ndarray
    target: np.ndarray
    offset: np.ndarray | float


@dataclass(frozen=True)
class Examples:
    """One example for each sample and time. With `history` above zero, the inputs come from that many earlier frames.

    Consecutive frames are nearly equal, so a forecast is given the latest frame and the changes that led to it, and
    returns the next change. Each of these is then normalised at its own scale.
    """

    inputs: Sequence[Field]
    targets: Sequence[Field]
    history: int
    samples: range
    times: range

    @classmethod
    def of(cls, inputs: Sequence[Field], targets: Sequence[Field], history: int = 0) -> "Examples":
        first = inputs[0]
        if first.size("t") <= history:
            raise UserError(
                f"task.history={history} needs at least {history + 1} frames, but {first.path} has {first}. "
                "Lower task.history, or state the axes with data.axes."
            )
        return cls(inputs, targets, history, range(first.size("n")), range(history, first.size("t")))

    def __len__(self) -> int:
        return len(self.samples) * len(self.times)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.inputs[0].grid

    @property
    def in_channels(self) -> int:
        return sum(field.size("c") for field in self.inputs) * max(self.history, 1)

    @property
    def out_channels(self) -> int:
        return sum(field.size("c") for field in self.targets)

    def split(self) -> tuple["Examples", "Examples"]:
        """Holds out the last fifth: of the samples where there are several, and of the time otherwise."""
        if len(self.samples) > 1:
            cut = len(self.samples) * 4 // 5
            return replace(self, samples=self.samples[:cut]), replace(self, samples=self.samples[cut:])
        cut = self.times.stop * 4 // 5
        if cut <= self.times.start:
            raise UserError(
                f"{self.inputs[0]} in {self.inputs[0].path} is too short to hold out a fifth and train on the rest. "
                f"Give data.test_path{' or lower task.history' if self.history > 1 else ''}."
            )
        return replace(self, times=range(self.times.start, cut)), replace(self, times=range(cut, self.times.stop))

    def read(self, indices: Sequence[int], region: Region) -> Block:
        if not self.history:
            return Block(
                self._frames(self.inputs, indices, region)[:, 0], self._frames(self.targets, indices, region)[:, 0], 0.0
            )
        frames = self._frames(self.inputs, indices, region)
        latest, changes = frames[:, -2], np.diff(frames, axis=1)
        return Block(np.concatenate([latest, *changes[:, :-1].swapaxes(0, 1)], axis=1), changes[:, -1], latest)

    def _frames(self, fields: Sequence[Field], indices: Sequence[int], region: Region) -> np.ndarray:
        """(example, time, channel, *region), for the times from `history` frames before an example's own up to it."""
        channels = sum(field.size("c") for field in fields)
        frames = np.empty((len(indices), self.history + 1, channels, *(part.stop - part.start for part in region)))
        for out, index in zip(frames, indices):
            sample, time = self.samples[index // len(self.times)], self.times[index % len(self.times)]
            times = range(time - self.history, time + 1)
            np.concatenate([field.read(sample, times, region) for field in fields], axis=1, out=out)
        return frames
