"""Samples of any number of points. Each is an example on a grid of its own, whose last inputs are its positions."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..grid.examples import Block, Examples, Part, finite
from ..grid.fields import Field
from ..io.arrays import Arrays, Cells, LazyArray, Region
from .cases import CaseFiles

Shapes = dict[str, list[int]]  # by name, the shape of a field's value at one point


class Schema(NamedTuple):
    """What every sample of a data set has, in JSON's types."""

    positions: list[str]
    dims: int
    inputs: Shapes  # of a forecast, those that it does not predict
    targets: Shapes
    history: int = 0  # above zero, a forecast from so many frames
    diagnostics: int = 0  # the number of the last targets that a forecast is never given
    forcings: Sequence[str] = ()  # the inputs that change with time
    time_step: float | None = None  # between frames, in the files' units or in seconds, if the files have times

    @property
    def state(self) -> Shapes:
        """The targets that a forecast is given too."""
        return dict(list(self.targets.items())[: len(self.targets) - self.diagnostics]) if self.history else {}


class Cloud(NamedTuple):
    """One sample. A file's has a grid of one axis, and a grid of more axes gives its points in row-major order.

    A time series has `examples` of its own, one for each time that a forecast starts from.
    """

    name: str  # unique in its data set, and fit for a file
    examples: Examples
    number: int  # among those
    geometry: Hashable = None  # equal for samples that have their positions from the same array
    cells: Cells | None = None
    field: Callable[[str], Field] | None = None  # gives any further array of a file's sample, by name
    frames: Sequence[Path] = ()  # the file of each time, if each has its own

    @property
    def path(self) -> Path:
        return self.examples.path

    @property
    def points(self) -> int:
        return math.prod(self.examples.grid)

    @property
    def frame(self) -> int:
        """The first frame that this example predicts."""
        return self.examples.place(self.number)[1]

    def read(self, name: str, region: Region = (), step: int = 0) -> np.ndarray:
        """Read a further array as (channel, point), or without a region as (channel), for the time of a step."""
        assert self.field
        own, (sample, frame) = self.field(name), self.examples.place(self.number)
        if ("x" in own.axes) != bool(region):
            wanted = "a value at each point" if region else "one value for a case"
            raise UserError(f"{name} {own.array} in {own.path} must have {wanted}.")
        if any(part.stop == part.start for part in region):
            return np.empty((own.size("c"), 0))
        frame = min(frame + step, own.size("t") - 1)
        return finite(own.read(sample, range(frame, frame + 1), region)[0])


@dataclass(frozen=True)
class Clouds:
    """A data set of points. It is read like `Examples`, so long as the samples of a batch have equally many points."""

    path: Path
    samples: Sequence[Cloud]
    schema: Schema
    grid: Examples | None = None  # if the points are those of a grid
    holds: Arrays = field(default_factory=dict)  # the first sample's arrays
    areas: str | None = None  # the array that weighs the points
    beside: CaseFiles = field(default_factory=CaseFiles)

    @classmethod
    def of_grid(cls, examples: Examples) -> "Clouds":
        """Take each example for a cloud of the points i / n."""
        grid = examples.grid

        def positions(region: Region) -> np.ndarray:
            axes = [np.arange(*part.indices(n)) / n for part, n in zip(region[1:], grid)]
            return np.stack(np.meshgrid(*axes, indexing="ij"))[region[0]]

        places = Field("positions", LazyArray((len(grid), *grid), positions), "c" + "x" * len(grid), examples.path)
        located = replace(examples, inputs=[*examples.inputs, places], area=None)
        inputs, targets = (
            {own.name: [own.size("c")] if "c" in own.axes else [] for own in side}
            for side in (examples.given if examples.history else examples.inputs, examples.targets)
        )
        if examples.history:
            samples = [Cloud(f"sample_{n}", replace(located, samples=[n]), 0, grid) for n in examples.samples]
        else:
            samples = [Cloud(f"sample_{index}", located, index, grid) for index in range(len(examples))]
        schema = Schema([places.name], len(grid), inputs, targets, examples.history, examples.diagnostics)
        return cls(examples.path, samples, schema, examples)

    @functools.cached_property
    def firsts(self) -> Sequence[int]:
        """The index of each sample's first example, and then the number of all."""
        if not self.schema.history:
            return range(len(self.samples) + 1)
        return [0, *itertools.accumulate(len(cloud.examples) for cloud in self.samples)]

    def __len__(self) -> int:
        return self.firsts[-1]

    def at(self, index: int) -> Cloud:
        """Return the sample of an example. That of a time series has the example's `number`."""
        cloud = self.samples[row := bisect.bisect_right(self.firsts, index) - 1]
        return cloud._replace(number=index - self.firsts[row]) if self.schema.history else cloud

    def example(self, index: int) -> Examples:
        """Return the examples that tell the fields and the grid of this one."""
        return self.at(index).examples

    def changed(self, change: Callable[[Examples], Examples]) -> "Clouds":
        """Change the examples of each time series."""
        return replace(self, samples=[cloud._replace(examples=change(cloud.examples)) for cloud in self.samples])

    def ahead(self, steps: int) -> "Clouds":
        """Return the examples that have `steps` frames to predict."""
        return self.changed(lambda examples: examples.ahead(steps)) if steps > 1 else self

    @property
    def is_weighted(self) -> bool:
        return self.areas is not None

    def weights_of(self, indices: Sequence[int], region: Region) -> np.ndarray | None:
        """Return the weight of each point as (example, 1, point), or None if all count alike."""
        if self.areas is None:
            return None
        clouds = [self.at(index) for index in indices]
        weights = np.stack([cloud.read(self.areas, region) for cloud in clouds])
        for cloud, own in zip(clouds, weights):
            if len(own) > 1 or not (own >= 0).all():
                raise UserError(
                    f"{self.areas} of {cloud.name} in {cloud.path} must be one number of at least 0 a point."
                )
        return weights

    def read_steps(self, indices: Sequence[int], region: Region) -> Iterator[Block]:
        """Yield a block of these examples for each step, having checked their positions."""
        clouds, joined = [self.at(index) for index in indices], None
        for blocks in zip(*(cloud.examples.read_steps([cloud.number], region) for cloud in clouds)):
            given, target, offset = zip(*blocks)
            if joined is None:
                for cloud, own in zip(clouds, given):
                    _check_positions(cloud, own[0, -self.schema.dims :], region)
                offsets = np.concatenate(offset) if np.ndim(offset[0]) else 0.0
                joined = Block(np.concatenate(given), np.concatenate(target), offsets)
            elif clouds[0].examples.labelled:
                joined = joined._replace(target=np.concatenate(target))
            yield joined

    def parts(self, index: int, region: Region, most: float = math.inf, steps: int | None = None) -> Iterator[Part]:
        """Yield each field of an example in one part, since most of their formats are only read whole."""
        cloud = self.at(index)
        for part in cloud.examples.parts(cloud.number, region, steps=steps):
            if part.side == "input" and part.channels.start >= cloud.examples.in_channels - self.schema.dims:
                _check_positions(cloud, part.values, region)
            yield part

    def given_parts(self, index: int, region: Region, most: float = math.inf, step: int = 0) -> Iterator[Part]:
        cloud = self.at(index)
        return cloud.examples.given_parts(cloud.number, region, step=step)

    def split(self) -> tuple["Clouds", "Clouds"]:
        """Hold out the last fifth."""
        cut = len(self.samples) * 4 // 5
        return self.part("train", range(cut)), self.part("test", range(cut, len(self.samples)))

    def part(self, name: str, span: range, along_time: bool = False) -> "Clouds":
        if not span:
            count = "one sample" if len(self.samples) == 1 else f"{len(self.samples)} samples"
            raise UserError(
                f"{self.path} holds {count}, so none is left for the {name} split. Give data.test_path, or a folder."
            )
        return replace(self, samples=self.samples[span.start : span.stop])


def _check_positions(cloud: Cloud, positions: np.ndarray, region: Region) -> None:
    if len(bad := np.flatnonzero(np.isnan(positions).any(0))):
        raise UserError(f"point {region[0].start + bad[0]} of {cloud.name} in {cloud.path} has no finite position.")


Dataset = Examples | Clouds
