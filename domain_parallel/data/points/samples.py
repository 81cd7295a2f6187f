"""Samples of any number of points, from point files or from a grid."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..grid.examples import Block, Examples, finite
from ..io.arrays import LazyArray, reading
from ..io.readers.meshes import one_mesh
from ..slabs import bounds

Shapes = dict[str, list[int]]  # by name, the shape of a field's value at one point


class Schema(NamedTuple):
    """What every sample of a data set has, in JSON's types."""

    positions: list[str]
    dims: int
    inputs: Shapes
    targets: Shapes

    @property
    def in_channels(self) -> int:
        return sum(map(math.prod, self.inputs.values()))

    @property
    def out_channels(self) -> int:
        return sum(map(math.prod, self.targets.values()))

    def target_channels(self) -> dict[str, slice]:
        ends = np.cumsum([math.prod(shape) for shape in self.targets.values()]).tolist()
        return {name: slice(start, stop) for name, start, stop in zip(self.targets, [0, *ends], ends)}


@dataclass(frozen=True)
class Cloud(ABC):
    name: str  # unique in its data set, and fit for a file
    path: Path
    points: int

    def cut(self, pieces: int) -> list[int]:
        return bounds(self.points, pieces)

    @abstractmethod
    def positions(self, rows: slice) -> np.ndarray:
        """(dim, point), in float64."""

    @abstractmethod
    def read(self, rows: slice) -> Block:
        """(1, channel, point), with NaN for missing values. The inputs end with the positions."""


class Column(NamedTuple):
    """An array, which has an axis of samples if `axes` has n, then one of points if it has p, and then channels."""

    array: LazyArray
    axes: str

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape[len(self.axes) :])

    def read(self, sample: int, rows: slice) -> np.ndarray:
        count, width = rows.stop - rows.start, math.prod(self.shape)
        if not count:
            return np.empty((width, 0))
        leading = [slice(sample, sample + 1) if axis == "n" else rows for axis in self.axes]
        values = np.reshape(self.array.read((*leading, *(slice(0, n) for n in self.shape))), (-1, width))
        return np.broadcast_to(values.T, (width, count))


@dataclass(frozen=True)
class FileCloud(Cloud):
    sample: int  # along the axis n
    places: Sequence[Column]
    inputs: Sequence[Column]
    targets: Sequence[Column]

    def _values(self, columns: Sequence[Column], rows: slice) -> np.ndarray:
        parts = [np.empty((0, rows.stop - rows.start)), *(column.read(self.sample, rows) for column in columns)]
        return finite(np.concatenate(parts, dtype=np.float64))

    def positions(self, rows: slice) -> np.ndarray:
        with reading(self.path):
            values = self._values(self.places, rows)
        if len(bad := np.flatnonzero(np.isnan(values).any(0))):
            raise UserError(f"point {rows.start + bad[0]} of {self.name} in {self.path} has no finite position.")
        return values

    def read(self, rows: slice) -> Block:
        with reading(self.path), one_mesh():
            given = np.concatenate([self._values(self.inputs, rows), self.positions(rows)])
            return Block(given[None], self._values(self.targets, rows)[None], 0.0)


@dataclass(frozen=True)
class GridCloud(Cloud):
    """The points i / n of an example on a grid, in row-major order. It is cut like the grid, between rows."""

    examples: Examples
    index: int

    def cut(self, pieces: int) -> list[int]:
        return [bound * math.prod(self.examples.grid[1:]) for bound in bounds(self.examples.grid[0], pieces)]

    def positions(self, rows: slice) -> np.ndarray:
        grid = self.examples.grid
        return np.array(np.unravel_index(np.arange(rows.start, rows.stop), grid)) / np.array(grid)[:, None]

    def read(self, rows: slice) -> Block:
        rest = self.examples.grid[1:]
        region = slice(rows.start // math.prod(rest), rows.stop // math.prod(rest)), *(slice(0, n) for n in rest)
        given, target = (
            values.reshape(*values.shape[:2], rows.stop - rows.start)
            for values in self.examples.read([self.index], region)[:2]  # type: ignore[union-attr]
        )
        return Block(np.concatenate([given, self.positions(rows)[None]], 1), target, 0.0)


@dataclass(frozen=True)
class Clouds:
    path: Path
    samples: Sequence[Cloud]
    schema: Schema
    grid: Examples | None = None  # if the points are those of a grid
    holds: dict[str, LazyArray] = field(default_factory=dict)  # the first sample's arrays

    @classmethod
    def of_grid(cls, examples: Examples) -> "Clouds":
        path, points = examples.inputs[0].path, math.prod(examples.grid)
        inputs, targets = (
            {own.name: [own.size("c")] * ("c" in own.axes) for own in side}
            for side in (examples.inputs, examples.targets)
        )
        samples = [GridCloud(f"sample_{index}", path, points, examples, index) for index in range(len(examples))]
        return cls(path, samples, Schema(["positions"], len(examples.grid), inputs, targets), examples)

    def __len__(self) -> int:
        return len(self.samples)

    def split(self) -> tuple["Clouds", "Clouds"]:
        """Holds out the last fifth."""
        if len(self) < 2:
            raise UserError(f"{self.path} holds one sample, so none can be held out. Give data.test_path, or a folder.")
        cut = len(self) * 4 // 5
        return replace(self, samples=self.samples[:cut]), replace(self, samples=self.samples[cut:])
