"""Arrays whose axes have a meaning.

Axes are spelled with a letter each: n for samples, t for time, c for channels, and x, y or z for an axis of the grid.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..io.arrays import AxisValues, LazyArray, Region, reading

WORDS = {"n": "sample", "t": "time", "c": "channel", "x": "grid"}
SAME_CALENDAR = {
    **dict.fromkeys(["gregorian", "proleptic_gregorian"], "standard"),
    "365_day": "noleap",
    "366_day": "all_leap",
}


@dataclass(frozen=True)
class Field:
    name: str
    array: LazyArray
    axes: str  # with x for every grid axis
    path: Path
    stacked: bool = False  # whether the first axis comes from joining files, which lack it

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

    def read(self, sample: int, times: range, region: Region) -> np.ndarray:
        """Read a block (time, channel, *region) in the stored type. It is constant along an axis that it lacks."""
        parts = iter(region)
        fixed = {"n": slice(sample, sample + 1), "t": slice(times.start, times.stop), "c": slice(None)}
        with reading(self.path):
            block = self.array.read(tuple(next(parts) if axis == "x" else fixed[axis] for axis in self.axes))
        order = sorted(range(len(self.axes)), key=lambda i: "ntcx".index(self.axes[i]))
        shape = (self.size("c"), *(part.stop - part.start for part in region))
        return np.broadcast_to(block.transpose(order).reshape(-1, *shape), (len(times), *shape))

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(f'{WORDS[axis]} {n}' for axis, n in zip(self.axes, self.array.shape))})"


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
    spellings = {re.sub(r"[\s*^.]", "", field.array.units.lower()).replace("kelvin", "k") for field in (one, other)}
    return len(spellings - {""}) > 1


def agree(one: AxisValues | None, other: AxisValues | None) -> bool:
    if one is None or other is None:
        return True
    if one.values.shape != other.values.shape or calendar(one) != calendar(other):
        return False
    if not (one.is_numeric and other.is_numeric):
        return one.values.tolist() == other.values.tolist()
    step = np.abs(np.diff(one.values.astype(float))).min() if len(one.values) > 1 else 0.01
    return np.allclose(one.values, in_units_of(one, other), rtol=0, atol=step / 100, equal_nan=True)


def calendar(coordinate: AxisValues) -> str:
    name = str(coordinate.attrs.get("calendar", "standard")).lower()
    return SAME_CALENDAR.get(name, name)


def in_units_of(model: AxisValues, coordinate: AxisValues) -> np.ndarray:
    """Convert dates to the units of `model`. Files of one series often count their times from different dates."""
    if model.units == coordinate.units or not (model.is_dated and coordinate.is_dated):
        return coordinate.values
    import cftime

    name = str(model.attrs.get("calendar", "standard")).lower()
    return np.asarray(cftime.date2num(cftime.num2date(coordinate.values, coordinate.units, name), model.units, name))
