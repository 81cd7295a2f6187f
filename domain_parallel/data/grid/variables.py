"""What a file of predictions holds: a variable for each target, laid out as the input file has it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..io.arrays import Arrays, AxisValues, Region, unused
from ..io.dates import continued, interval
from ..io.transforms import runs
from ..io.writers import CHUNK_VALUES
from .examples import Examples
from .fields import Field, agree

VALID_TIME = "valid_time"


@dataclass(frozen=True)
class Axis:
    name: str
    letter: str  # a field's letter, m for the members or l for the lead times
    size: int
    coordinate: AxisValues | None = None
    number: int = 0  # among the grid's axes, as a model sees them
    places: np.ndarray | None = None  # of its elements in the file, if the model sees them in another order


@dataclass(frozen=True)
class Variable:
    name: str
    field: Field
    axes: Sequence[Axis]  # in the order of the file

    @property
    def order(self) -> list[int]:
        """The axes in the order in which predictions come."""
        return sorted(range(len(self.axes)), key=lambda i: ("mlntcx".index(self.axes[i].letter), self.axes[i].number))

    @property
    def chunks(self) -> list[int]:
        """The size of a chunk: at most one example, and small enough to rewrite for each slab in it."""
        chunks = [axis.size if axis.letter in "cx" else 1 for axis in self.axes]
        for i in self.order:
            while chunks[i] > 1 and math.prod(chunks) > CHUNK_VALUES:
                chunks[i] = math.ceil(chunks[i] / 2)
        return chunks

    @property
    def companions(self) -> Arrays:
        """The coordinates to copy: those on the grid, such as 2-D latitudes, and scalars such as the projection."""
        grid = {axis.name for axis in self.axes if axis.letter == "x"}
        return {
            name: array
            for name, array in self.field.array.companions.items()
            if set(array.dims or ()) <= grid
            # The input's dates and lead time are not those of the predictions.
            and " since " not in array.units
            and array.attrs.get("standard_name", name) != "forecast_period"
        }

    def as_stored(
        self, values: np.ndarray, place: Mapping[str, int], region: Region
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield where parts of one example's `values` (channel, *region) lie in the file, and those in its order."""
        spans = []
        for axis in self.axes:
            start = place.get(axis.letter, 0)
            spans.append(
                region[axis.number]
                if axis.letter == "x"
                else slice(start, axis.size if axis.letter == "c" else start + 1)
            )
        block = values.reshape([spans[i].stop - spans[i].start for i in self.order]).transpose(np.argsort(self.order))
        choices = [[(span, slice(None))] for span in spans]
        for i, axis in enumerate(self.axes):
            if axis.places is not None:
                block, stored = block.take(axis.places[spans[i]].argsort(), i), np.sort(axis.places[spans[i]])
                choices[i] = [(run, slice(*stored.searchsorted([run.start, run.stop]))) for run in runs(stored)]
        for choice in itertools.product(*choices):
            in_file, in_block = zip(*choice)
            yield in_file, block[in_block]


def variables_of(examples: Examples, members: int | None, lead_time: bool) -> list[Variable]:
    taken = {dim for field in examples.targets for dim in field.dims}
    leading = []
    if members:
        numbers = AxisValues(np.arange(members), {"standard_name": "realization"})
        leading.append(Axis(unused("member", taken), "m", members, numbers))
    if lead_time:
        leading.append(Axis(unused("lead_time", taken), "l", examples.steps, lead_times(examples)))

    shared: dict[str, Axis] = {}
    layouts = []
    for field in examples.targets:
        axes = [*leading]
        for axis in axes_of(field, examples, lead_time):
            other = shared.setdefault(axis.name, axis)
            if other.size != axis.size or not agree(other.coordinate, axis.coordinate):  # such as other levels
                axis = replace(axis, name=f"{field.name}_{axis.name}".replace("/", "_"))
            axes.append(axis)
        layouts.append(axes)
    taken = {axis.name for axes in layouts for axis in axes}
    variables = []
    for field, axes in zip(examples.targets, layouts):
        taken.add(name := unused(field.name.replace("/", "_"), taken))  # a slash would make a group
        variables.append(Variable(name, field, axes))
    return variables


def axes_of(field: Field, examples: Examples, lead_time: bool) -> list[Axis]:
    axes = []
    for i, (letter, dim, size) in enumerate(zip(field.axes, field.dims, field.array.shape)):
        coordinate, order = field.array.coordinate(i), None
        if letter in "nt":
            # Beside lead times, the time is that of the last frame that the forecast was given.
            places = np.array(examples.samples) if letter == "n" else np.array(examples.starts) - lead_time
            coordinate, size = at(coordinate, places), len(places)
        if letter == "t" and examples.history and not lead_time and (valid := valid_times(examples)):
            coordinate = replace(valid, values=valid.values[0])  # which is not the file's next one ahead of a gap
        if letter == "t" and lead_time and coordinate:
            dim = "time" if dim == VALID_TIME else dim
            if coordinate.attrs.get("standard_name") == "time":
                coordinate = replace(coordinate, attrs={**coordinate.attrs, "standard_name": "forecast_reference_time"})
        if dim in field.array.reordered:
            order, coordinate = field.array.reordered[dim]
        if coordinate and dim == field.array.flipped:
            order = size - 1 - (np.arange(size) if order is None else order)
            coordinate = replace(coordinate, values=coordinate.values[::-1])
        axes.append(Axis(dim, letter, size, coordinate, field.axes[:i].count(letter), order))
    if field.array.swapped:
        first, second = map(field.dims.index, field.array.swapped)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


def at(coordinate: AxisValues | None, places: np.ndarray) -> AxisValues:
    """Return the values at these places, which may lie past the last; or else the places themselves."""
    if coordinate is None:
        return AxisValues(places)
    values = continued(coordinate, places)
    return AxisValues(places, {"long_name": "frame number"}) if values is None else replace(coordinate, values=values)


def valid_times(examples: Examples) -> AxisValues | None:
    """Return the time that each step of each forecast is for, as (lead time, start)."""
    if (time := examples.targets[0].time) is None:
        return None
    steps, starts = np.arange(examples.steps), np.array(examples.starts)
    if (values := continued(time, steps[:, None] + starts)) is None:
        return None
    if not examples.labelled and (breaks := examples.breaks) is not None:
        # Across a gap in the file, a forecast goes on by its own step.
        ends = np.minimum(starts + examples.steps, len(breaks)) - 1
        for column in np.flatnonzero(breaks[starts - 1] != breaks[ends]):
            own = time.values[: starts[column]][breaks[: starts[column]] == breaks[starts[column] - 1]]
            later = continued(replace(time, values=own, step=interval(time)), len(own) + steps)
            assert later is not None
            values = values.astype(np.result_type(values, later))
            values[:, column] = later
    return replace(time, values=values)


def lead_times(examples: Examples) -> AxisValues:
    time, steps = examples.targets[0].time, np.arange(1, examples.steps + 1)
    if time is None or (step := interval(time)) is None:
        return AxisValues(steps, {"long_name": "frames ahead"})
    units = {"units": time.units.split(" since ")[0]} if time.units else {}
    return AxisValues(steps * step, {"standard_name": "forecast_period", **units})
