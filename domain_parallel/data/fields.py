"""Decides which arrays of a file are the fields of a task, and what their axes mean.

Axes are spelled with a letter each: n for samples, t for time, c for channels, and x, y or z for an axis of the grid.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..comm.job import UserError
from .arrays import Array, Region, reading

MOST_GUESSED_CHANNELS = 4
LETTERS = "a letter for each axis (n: sample, t: time, c: channel, x, y, z: grid)"


@dataclass(frozen=True)
class Field:
    """An array whose axes have a meaning."""

    name: str
    array: Array
    axes: str  # with x for every grid axis
    path: Path

    def size(self, letter: str) -> int:
        return math.prod(n for axis, n in zip(self.axes, self.array.shape) if axis == letter)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(n for axis, n in zip(self.axes, self.array.shape) if axis == "x")

    @property
    def grid_names(self) -> tuple[str, ...]:
        return tuple(name for axis, name in zip(self.axes, self.array.dims or ()) if axis == "x")

    def read(self, sample: int, times: range, region: Region) -> np.ndarray:
        """A block (time, channel, *region) in float64, with NaN wherever a value is missing or infinite."""
        shape = (len(times), self.size("c"), *(part.stop - part.start for part in region))
        if 0 in shape:
            return np.empty(shape)
        parts = iter(region)
        fixed = {"n": slice(sample, sample + 1), "t": slice(times.start, times.stop), "c": slice(None)}
        with reading(self.path):
            block = self.array.read(tuple(next(parts) if axis == "x" else fixed[axis] for axis in self.axes))
        order = sorted(range(len(self.axes)), key=lambda i: "ntcx".index(self.axes[i]))
        values = np.array(block.transpose(order), dtype=np.float64, order="C").reshape(shape)
        values[np.isinf(values)] = np.nan
        return values

    def __str__(self) -> str:
        words = {"n": "sample", "t": "time", "c": "channel", "x": "grid"}
        return f"{self.name} ({', '.join(f'{words[axis]} {n}' for axis, n in zip(self.axes, self.array.shape))})"


@dataclass(frozen=True)
class Source:
    """The arrays of one file, and the axes that the user stated: for all of them, or by name."""

    path: Path
    arrays: Mapping[str, Array]
    axes: str | Mapping[str, str] | None = None

    def error(self, problem: str) -> UserError:
        content = ", ".join(f"{name} {array}" for name, array in self.arrays.items())
        return UserError(f"{problem}\n{self.path} holds: {content}")

    def regression_fields(self, inputs: Sequence[str], targets: Sequence[str]) -> tuple[list[Field], list[Field]]:
        if not {*inputs, *targets} <= {*self.arrays} or not (inputs and targets):
            if (not inputs and "x" not in self.arrays) or (not targets and "y" not in self.arrays):
                raise self.error(
                    "task=regression needs input and target fields, and finds none named x and y. Name them with "
                    "data.inputs and data.targets, give a folder with x.npy and y.npy, or use task=forecast."
                )
            inputs, targets = inputs or ["x"], targets or ["y"]
        shapes = [self._array(name).shape for name in [*inputs, *targets]]
        # The grid is made of the last axes that all arrays have in common; what lies before it are channels.
        dims = 0
        while all(len(shape) > dims + 1 and shape[-1 - dims] == shapes[0][-1 - dims] for shape in shapes):
            dims += 1
        if dims and has_channel_axis(shapes[0][-dims:]):
            dims -= 1
        fields = [
            self._field(name, "n" + "c" * (len(shape) - 1 - dims) + "x" * dims if 1 <= dims <= 3 else None)
            for name, shape in zip([*inputs, *targets], shapes)
        ]
        self._check_alike(fields)
        return fields[: len(inputs)], fields[len(inputs) :]

    def forecast_fields(self, names: Sequence[str]) -> list[Field]:
        if not names:
            most = max(len(array.shape) for array in self.arrays.values())
            names = [name for name, array in self.arrays.items() if len(array.shape) == most]
            if len(names) > 1 and self.arrays[names[0]].dims is None:
                raise self.error("task=forecast cannot tell which arrays are series. Name them with data.inputs.")
        fields = [self._field(name, self._series_axes(self._array(name).shape)) for name in names]
        for field in fields:
            if "t" not in field.axes:
                raise self.error(f"task=forecast needs a time axis, which {field} lacks. Set data.inputs or data.axes.")
        self._check_alike(fields)
        return fields

    def _series_axes(self, shape: tuple[int, ...]) -> str | None:
        # Beside its initial states, an array is a set of trajectories.
        trajectories = any(other.shape == shape[:1] + shape[2:] for other in self.arrays.values())
        leading = "nt" if trajectories else "t"
        rest = shape[len(leading) :]
        if has_channel_axis(rest) and rest[0] <= MOST_GUESSED_CHANNELS:
            return leading + "c" + "x" * (len(rest) - 1)
        return leading + "x" * len(rest) if len(shape) <= 3 or trajectories else None

    def _array(self, name: str) -> Array:
        if name not in self.arrays:
            raise self.error(f"there is no field '{name}'. Check data.inputs and data.targets.")
        return self.arrays[name]

    def _field(self, name: str, convention: str | None) -> Field:
        """Stated axes come first, then those that the file tells; only arrays with nameless axes go by convention."""
        array = self.arrays[name]
        stated = self.axes.get(name) if isinstance(self.axes, Mapping) else self.axes
        spelled = stated or (array.axes if array.dims else convention)
        axes = re.sub("[yz]", "x", spelled or "")
        if (
            len(axes) == len(array.shape)
            and set(axes) <= set("ntcx")
            and 1 <= axes.count("x") <= 3
            and max(axes.count("n"), axes.count("t")) == 1
        ):
            return Field(name, array, axes, self.path)
        problem = f"'{stated}' does not fit {name} {array}" if stated else f"the axes of {name} {array} are not clear"
        raise self.error(
            f"{problem}. Set data.axes to {LETTERS}, with n, t or both and 1 to 3 grid axes: "
            "data.axes=ntxy, say, or by name 'data.axes={x:nxy,y:ncxy}'."
        )

    def _check_alike(self, fields: Sequence[Field]) -> None:
        if isinstance(self.axes, Mapping):
            for name in self.axes.keys() - self.arrays.keys():
                raise self.error(f"data.axes speaks of '{name}', but there is no such field.")

        def extent(field: Field) -> tuple[object, ...]:
            return field.size("n"), field.size("t"), field.grid, field.grid_names

        for field in fields:
            if extent(field) != extent(fields[0]):
                raise self.error(
                    f"{fields[0]} and {field} do not fit together: fields need the same samples, times and grid. "
                    "Choose others with data.inputs and data.targets, or state their axes with data.axes."
                )


def has_channel_axis(sizes: Sequence[int]) -> bool:
    """Whether the first of these axes, which follow the samples or times, is taken for channels and not for grid."""
    return len(sizes) > 3 or (len(sizes) == 3 and sizes[0] <= MOST_GUESSED_CHANNELS) or (len(sizes), sizes[0]) == (2, 1)
