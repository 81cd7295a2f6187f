"""Arrays whose axes have a meaning.

Axes are spelled with a letter each: n for samples, t for time, c for channels, and x, y or z for an axis of the grid.
"""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..io.arrays import AxisValues, LazyArray, Region, reading
from ..io.dates import calendar, in_units_of
from ..io.readers.conventions import is_level
from ..io.transforms import taken

WORDS = {"n": "sample", "t": "time", "c": "channel", "x": "grid"}
SPELLINGS = {
    r"(deg(rees?)?_?)?kelvins?|^deg(rees?)?_?k$": "k",
    r"^((deg(rees?)?_?|°)c(elsius)?|celsius)$": "degc",
    r"met(er|re)(s(?=$|s))?": "m",
    r"seconds?": "s",
    r"pascals?": "pa",
    r"^(mb|mbar|millibars?)$": "hpa",
    r"^percent$": "%",
    r"^(kgkg-1|\(0-1\)|fraction)$": "1",
}


@dataclass(frozen=True)
class Field:
    name: str
    array: LazyArray
    axes: str  # with x for every grid axis
    path: Path
    stacked: bool = False  # whether the first axis comes from joining files, which lack it
    runs_on: bool = False  # whether it has the frames of the series that it is given with, and perhaps later ones
    computed: bool = False
    is_coarse: bool = False  # whether it is interpolated from `data.coarse_path`
    is_scalar: bool = False  # whether it has no grid in the file, and is only repeated at each point

    def size(self, letter: str) -> int:
        return math.prod(self.array.shape[axis] for axis in self.where(letter))

    def where(self, letter: str) -> list[int]:
        return [axis for axis, own in enumerate(self.axes) if own == letter]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.where("x"))

    @property
    def dims(self) -> tuple[str, ...]:
        """The file's names for the axes, or ours. Those of the grid avoid x and y, which are often fields."""
        if self.array.dims:
            return self.array.dims
        places = [(letter, self.axes[:axis].count(letter)) for axis, letter in enumerate(self.axes)]
        return tuple(f"grid_{'xyz'[i]}" if own == "x" else WORDS[own] + (f"_{i + 1}" if i else "") for own, i in places)

    @property
    def grid_names(self) -> tuple[str, ...]:
        """The file's names for the grid's axes, if it has any."""
        return tuple(self.dims[axis] for axis in self.where("x")) if self.array.dims else ()

    @property
    def time(self) -> AxisValues | None:
        found = self.array.coordinate(self.axes.index("t")) if "t" in self.axes else None
        return found if found and found.is_numeric else None

    @property
    def labels(self) -> list[str]:
        """A name for each channel, such as t2m, z500 or velocity_0."""

        def along(axis: int) -> list[str]:
            own, size = self.array.coordinate(axis), self.array.shape[axis]
            if own is None:
                return [f"_{i}" for i in range(size)] if size > 1 else [""]
            if not own.is_numeric:
                return [f"_{v.decode(errors='replace') if isinstance(v, bytes) else v}" for v in own.values.tolist()]
            joint = "" if is_level(self.dims[axis], own) and not self.name[-1:].isdigit() else "_"
            return [f"{joint}{value:g}" for value in levels_of(own)]

        return [self.name + "".join(parts) for parts in itertools.product(*map(along, self.where("c")))]

    def taken(self, axis: int, indices: np.ndarray) -> "Field":
        """Keep these elements along an axis, of the other coordinates too."""
        array, dim, frames = taken(self.array, axis, indices), self.dims[axis], self.array.frames
        if self.axes[axis] in "nt":
            companions = dict(array.companions)  # the first file's alone, and only their first element is ever read
            if frames:
                kept = np.take(frames, indices) if self.axes[axis] == "n" else indices.searchsorted(frames)
                frames = tuple(kept.tolist())
        else:
            stored = (self.array.shape[axis] - 1 - indices)[::-1] if dim == array.flipped else indices
            companions = {
                name: taken(own, own.dims.index(dim), stored) if own.dims and dim in own.dims else own
                for name, own in array.companions.items()
            }
        return replace(self, array=replace(array, companions=companions, frames=frames))

    def read(self, sample: int, times: range, region: Region, rows: slice = slice(None)) -> np.ndarray:
        """Read a block (time, channel, *region) in the stored type. It is constant along an axis that it lacks.

        `rows` are of the first axis of channels.
        """
        parts, channels = iter(region), iter([rows])
        fixed = {"n": slice(sample, sample + 1), "t": slice(times.start, times.stop)}
        index = [next(parts) if axis == "x" else fixed.get(axis) or next(channels, slice(None)) for axis in self.axes]
        with reading(self.path):
            block = self.array.read(tuple(index))
        order = sorted(range(len(self.axes)), key=lambda i: "ntcx".index(self.axes[i]))
        shape = (math.prod(block.shape[i] for i in self.where("c")), *(part.stop - part.start for part in region))
        return np.broadcast_to(block.transpose(order).reshape(-1, *shape), (len(times), *shape))

    def __str__(self) -> str:
        if self.computed:
            return f"{self.name} (computed)"
        return f"{self.name} ({', '.join(f'{WORDS[axis]} {n}' for axis, n in zip(self.axes, self.array.shape))})"


def levels_of(coordinate: AxisValues) -> np.ndarray:
    """Return the labels of an axis, with pressures in hPa."""
    return coordinate.values / 100 if coordinate.is_numeric and coordinate.units == "Pa" else coordinate.values


def scalar_coordinates(array: LazyArray) -> dict[str, AxisValues]:
    """Read the coordinates without an axis, such as the level of a file that holds one."""
    scalars = {name: own for name, own in array.companions.items() if not own.shape}
    return {name: AxisValues(np.reshape(own.read(()), 1), own.attrs) for name, own in scalars.items()}


def single_levels(field: Field) -> dict[str, AxisValues]:
    """Return the level of a field that has no axis for it."""
    return {
        name: own
        for name, own in scalar_coordinates(field.array).items()
        if is_level(name, own) and own.is_numeric and np.isfinite(own.values).all()
    }


def other_level(one: Field, other: Field, recorded: Iterable[AxisValues] = ()) -> str | None:
    """Say so if two fields lie on one level each, and not the same. A file may give the level an axis or not."""

    def levels(field: Field) -> list[AxisValues]:
        axes = ((field.dims[axis], field.array.coordinate(axis)) for axis in field.where("c"))
        lone = [own for dim, own in axes if own and own.is_numeric and len(own.values) == 1 and is_level(dim, own)]
        return [*single_levels(field).values(), *lone]

    ours, theirs = [*recorded, *levels(one)], levels(other)
    if ours and theirs and not any(agree(a, b) for a in ours for b in theirs):
        return f"the level, {levels_of(theirs[0])[0]:g} and {levels_of(ours[0])[0]:g}"
    return None


def difference(one: Field, other: Field, letters: str) -> str | None:
    """Say in what two fields differ along the axes of these letters, if they do."""
    for letter in letters:
        mine, theirs = one.where(letter), other.where(letter)
        if one.size(letter) != other.size(letter) or (letter == "x" and one.grid != other.grid):
            return f"the size of the {WORDS[letter]} axes"
        if letter == "x" and grids_are_crossed(one, other):
            return "the order of the grid axes"
        for i, j in zip(mine, theirs):
            with reading(other.path):
                if not agree(one.array.coordinate(i), other.array.coordinate(j)):
                    return f"the coordinate {one.dims[i]}"
    return None


def grids_are_crossed(one: Field, other: Field) -> bool:
    return any(name != theirs and name in other.grid_names for name, theirs in zip(one.grid_names, other.grid_names))


def units_differ(one: Field, other: Field) -> bool:
    return len({_spelled_alike(field.array.units) for field in (one, other)} - {""}) > 1


def _spelled_alike(units: str) -> str:
    """Give one spelling to m/s, m s-1 and m s**-1, and to the names of a unit."""
    text = re.sub(r"[\s*^.]", "", units.lower())
    text = re.sub(r"/([a-z]+)(\d*)", lambda match: f"{match[1]}-{match[2] or 1}", text)
    for pattern, name in SPELLINGS.items():
        text = re.sub(pattern, name, text)
    return text


def agree(one: AxisValues | None, other: AxisValues | None) -> bool:
    if one is None or other is None:
        return True
    if one.values.shape != other.values.shape or calendar(one) != calendar(other):
        return False
    if not (one.is_numeric and other.is_numeric):
        return one.values.tolist() == other.values.tolist()
    ours, theirs = levels_of(one), in_units_of(one, other) if one.is_dated else levels_of(other)
    if not (one.units and other.units):
        ours, theirs = one.values, other.values
    step = np.abs(np.diff(ours.astype(float))).min() if len(ours) > 1 else 0.01
    return np.allclose(ours, theirs, rtol=0, atol=np.nan_to_num(step) / 100, equal_nan=True)
