"""Samples of any number of points. Each is an example on a grid of its own, whose last inputs are its positions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..grid.examples import Block, Examples, Part
from ..grid.fields import Field
from ..io.arrays import Arrays, LazyArray, Region
from ..io.readers.meshes import one_mesh

Shapes = dict[str, list[int]]  # by name, the shape of a field's value at one point


class Schema(NamedTuple):
    """What every sample of a data set has, in JSON's types."""

    positions: list[str]
    dims: int
    inputs: Shapes
    targets: Shapes


class Cloud(NamedTuple):
    """One sample. A file's has a grid of one axis, and a grid of more axes gives its points in row-major order."""

    name: str  # unique in its data set, and fit for a file
    examples: Examples
    number: int  # among those

    @property
    def path(self) -> Path:
        return self.examples.path

    @property
    def points(self) -> int:
        return math.prod(self.examples.grid)


@dataclass(frozen=True)
class Clouds:
    """A data set of points. It is read like `Examples`, so long as the samples of a batch have equally many points."""

    path: Path
    samples: Sequence[Cloud]
    schema: Schema
    grid: Examples | None = None  # if the points are those of a grid
    holds: Arrays = field(default_factory=dict)  # the first sample's arrays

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
            for side in (examples.inputs, examples.targets)
        )
        samples = [Cloud(f"sample_{index}", located, index) for index in range(len(examples))]
        return cls(examples.path, samples, Schema([places.name], len(grid), inputs, targets), examples)

    def __len__(self) -> int:
        return len(self.samples)

    def example(self, index: int) -> Examples:
        """Return the examples that tell the fields and the grid of this sample."""
        return self.samples[index].examples

    def read_steps(self, indices: Sequence[int], region: Region) -> Iterator[Block]:
        """Yield the one block of these samples, having checked their positions."""
        blocks = []
        for cloud in (self.samples[index] for index in indices):
            with one_mesh():
                blocks.append(cloud.examples.read([cloud.number], region))
            if len(bad := np.flatnonzero(np.isnan(blocks[-1].input[0, -self.schema.dims :]).any(0))):
                point = region[0].start + bad[0]
                raise UserError(f"point {point} of {cloud.name} in {cloud.path} has no finite position.")
        given, target, offset = zip(*blocks)
        yield Block(
            np.concatenate(given), np.concatenate(target), np.concatenate(offset) if np.ndim(offset[0]) else 0.0
        )

    def parts(self, index: int, region: Region, most: float = math.inf, steps: int | None = None) -> Iterator[Part]:
        """Yield a sample's input and target in one part each, since most of their formats are only read whole."""
        block = next(self.read_steps([index], region))
        for side in ("input", "target"):
            yield Part(side, 0, slice(0, getattr(block, side).shape[1]), slice(None), getattr(block, side)[0])

    def split(self) -> tuple["Clouds", "Clouds"]:
        """Hold out the last fifth."""
        cut = len(self) * 4 // 5
        return self.part("train", range(cut)), self.part("test", range(cut, len(self)))

    def part(self, name: str, span: range, along_time: bool = False) -> "Clouds":
        if not span:
            count = "one sample" if len(self) == 1 else f"{len(self)} samples"
            raise UserError(
                f"{self.path} holds {count}, so none is left for the {name} split. Give data.test_path, or a folder."
            )
        return replace(self, samples=self.samples[span.start : span.stop])


Dataset = Examples | Clouds
