"""The usual values of the targets, from which `evaluate` counts anomalies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..errors import UserError
from .alignment import fields_like, in_order_of
from .grid.examples import Examples, channels, finite
from .grid.fields import Field, difference
from .io.arrays import AxisValues, LazyArray, Limit, Region
from .io.dates import dates_of, tick
from .io.readers.conventions import understood
from .io.transforms import concatenated, with_axis, without_axis
from .keys import DataKeys
from .loading import open_source
from .statistics import MOST_EXAMPLES, evenly_spaced

Climatology = Callable[[int], np.ndarray]  # from a frame to this rank's (channel, *region)
CYCLES = {"dayofyear": "dayofyr", "month": "month", "hour": "hour"}  # as xarray names these axes, and as cftime does


def climatology_of(path: str | None, examples: Examples, data: DataKeys, region: Region) -> Climatology:
    """Take the file at `path`, or else the examples' own targets. Without an axis in `CYCLES`, take their mean."""
    if not path:
        mean = _mean(
            examples.targets, [examples.place(index) for index in evenly_spaced(len(examples), MOST_EXAMPLES)], region
        )
        return lambda frame: mean
    source = open_source(path, data, Limit(data.limit_gb), from_files=True)
    tables = {field.name: _as_series(source.array(field.name)) for field in examples.targets}
    cycles = {own.name: cycle for own, (_, cycle) in zip(examples.targets, tables.values()) if cycle}
    if cycles:
        source = replace(source, arrays={name: array for name, (array, _) in tables.items()}, files={})
    selection = replace(source.selection.without_time(), step=None)
    fields = fields_like([], examples.targets, replace(source, selection=selection), {})[1]
    fields = [in_order_of(examples.targets[0], field)(field) for field in fields]
    for field in fields:
        labels = [field.array.coordinate(axis) for axis in field.where("x")]
        if field.grid != examples.grid or (
            difference(examples.targets[0], field, "x") and not _only_turned(examples.targets[0], labels)
        ):
            raise UserError(f"the climatology {field} in {path} is not on the grid of {examples.targets[0]}.")
    if not cycles:
        frames = fields[0].size("t")
        mean = _mean(
            fields,
            [divmod(index, frames) for index in evenly_spaced(fields[0].size("n") * frames, 4 * MOST_EXAMPLES)],
            region,
        )
        return lambda frame: mean
    if not ((time := examples.targets[0].time) and tick(time)):
        raise UserError(f"the climatology in {path} goes by dates, which {examples.path} lacks.")

    def read(field: Field, frame: int) -> np.ndarray:
        date, index = dates_of(time, time.values[frame]).item(), 0
        for dim, labels in cycles.get(field.name, {}).items():
            if (value := getattr(date, CYCLES[dim])) not in labels:
                raise UserError(f"the climatology in {path} lacks {dim} {value}, which {date} needs.")
            index = index * len(labels) + labels.index(value)
        return _mean([field], [(0, index)], region)

    return lambda frame: np.concatenate([read(field, frame) for field in fields])


def _only_turned(model: Field, coordinates: list[AxisValues | None]) -> bool:
    """Whether the labels are those of `model`, but for whole turns of longitude."""
    pairs = zip((model.array.coordinate(axis) for axis in model.where("x")), coordinates)
    return all(
        np.allclose((a.values - b.values + 180) % 360, 180, atol=1e-3) for a, b in pairs if a and b and a.is_numeric
    )


def _as_series(array: LazyArray) -> tuple[LazyArray, dict[str, list[int]]]:
    """Merge the axes of the calendar into one of time. Also return their labels."""
    dims = array.dims or ()
    cycles = {dim: array.coordinates[dim].values.tolist() for dim in dims if dim in CYCLES and dim in array.coordinates}
    if not cycles:
        return array, {}
    frames = [array]
    for dim, labels in cycles.items():
        frames = [
            without_axis(own, (own.dims or ()).index(dim), index) for own in frames for index in range(len(labels))
        ]
    series = concatenated([with_axis(frame, 0, "t", "time") for frame in frames], 0)
    return understood(series), cycles


def _mean(fields: Sequence[Field], places: list[tuple[int, int]], region: Region) -> np.ndarray:
    shape = [part.stop - part.start for part in region]
    total, count = np.zeros((2, channels(fields), *shape))
    for sample, time in places if math.prod(shape) else ():
        frame = finite(np.concatenate([field.read(sample, range(time, time + 1), region)[0] for field in fields]))
        total += np.nan_to_num(frame)
        count += ~np.isnan(frame)
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)
