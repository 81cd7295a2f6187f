"""Inputs that follow from the date and the place, so that a forecast can run past the end of its file."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...errors import UserError
from ..io.arrays import AxisValues, LazyArray, Region
from ..io.dates import DAY, continued, dates_of, tick
from ..io.readers.conventions import kind_of
from ..io.transforms import broadcast, taken, transposed, with_axis, without_axis
from .fields import Field

HORIZON = 10**6  # frames past the end of the file


def _on_circle(turns: np.ndarray) -> list[np.ndarray]:
    return [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)]


def _cos_zenith(year: np.ndarray, day: np.ndarray, latitude: np.ndarray, longitude: np.ndarray) -> list[np.ndarray]:
    """By Spencer's (1971) series for the sun's declination and the equation of time. It is 0 at night."""
    (sin1, cos1), (sin2, cos2), (sin3, cos3) = (_on_circle(n * year) for n in (1, 2, 3))
    declination = 0.006918 - 0.399912 * cos1 + 0.070257 * sin1 - 0.006758 * cos2 + 0.000907 * sin2
    declination += 0.00148 * sin3 - 0.002697 * cos3
    delay = 0.0000075 + 0.001868 * cos1 - 0.032077 * sin1 - 0.014615 * cos2 - 0.040849 * sin2
    hour, north = 2 * np.pi * (day + longitude - 0.5) + delay, 2 * np.pi * latitude
    return [np.maximum(np.sin(north) * np.sin(declination) + np.cos(north) * np.cos(declination) * np.cos(hour), 0)]


# Each has its channels, what it needs, and its formula. All arguments are in turns: of a year, a day or a circle.
COMPUTED: dict[str, tuple[tuple[str, ...], tuple[str, ...], Callable[..., list[np.ndarray]]]] = {
    "time_of_day": (("sin", "cos"), ("day", "meridian"), lambda day, meridian: _on_circle(day + meridian)),
    "day_of_year": (("sin", "cos"), ("year",), _on_circle),
    "cos_zenith": ((), ("year", "day", "latitude", "longitude"), _cos_zenith),
    "latitude": (("sin", "cos"), ("latitude",), _on_circle),
    "longitude": (("sin", "cos"), ("longitude",), _on_circle),
}


def degrees_on_grid(field: Field, kind: str) -> LazyArray | None:
    """Find the latitude or the longitude of each point, among the other coordinates or on an axis."""
    names = [field.dims[axis] for axis in field.where("x")]
    found = [a for n, a in field.array.companions.items() if kind_of(n, AxisValues(np.empty(0), a.attrs)) == kind]
    for array in found:
        for dim in array.dims or ():
            axis = (array.dims or ()).index(dim)
            if dim not in names:  # WRF repeats them for each time
                array = without_axis(array, axis)
                continue
            places = np.arange(array.shape[axis])[:: -1 if dim == field.array.flipped else 1]
            array = taken(array, axis, places[own.places] if (own := field.array.reordered.get(dim)) else places)
        return _spread(array, names, field.grid)
    for dim in names:
        own_values = field.array.coordinates.get(dim)
        if own_values and own_values.is_numeric and kind_of(dim, own_values) == kind and not dim.startswith("grid_"):
            return _spread(LazyArray(own_values.values.shape, own_values.values.__getitem__, (dim,)), names, field.grid)
    return None


def _spread(array: LazyArray, names: list[str], grid: tuple[int, ...]) -> LazyArray:
    dims = list(array.dims or ())
    for name in (name for name in names if name not in dims):
        array = with_axis(array, 0, "x", name)
        dims.insert(0, name)
    return broadcast(transposed(array, list(map(dims.index, names))), grid)


def computed_field(name: str, model: Field) -> Field:
    """Make a forcing for the times and the grid of `model`. The time of day is the local one, if the place is known."""
    channels, needs, formula = COMPUTED[name]
    time, is_timed = model.time, bool({"year", "day"} & set(needs))
    places = {kind: degrees_on_grid(model, kind) for kind in ("latitude", "longitude")}
    if is_timed and not (time and tick(time) and time.is_shared):
        raise UserError(f"the forcing {name} needs dates that all samples share, which {model} in {model.path} lacks.")
    for kind in (kind for kind in needs if kind in places and not places[kind]):
        raise UserError(f"the forcing {name} needs the {kind}s in degrees, which {model} in {model.path} lacks.")
    places["meridian"] = places["longitude"]

    def turns(kind: str, frames: slice, region: Region) -> np.ndarray:
        if kind in places:
            return own.read(region).astype(np.float64) / 360 if (own := places[kind]) else np.zeros(())
        assert time is not None
        if (values := continued(time, np.arange(frames.start, frames.stop))) is None:
            raise UserError(f"{model.path} has one frame, so the dates that follow are not known to {name}.")
        dates = dates_of(time, values)
        days = np.array([(date.hour * 3600 + date.minute * 60 + date.second) / DAY for date in dates])
        lengths = [
            date.replace(month=12, day=1).dayofyr - 1 + date.replace(month=12, day=1).daysinmonth for date in dates
        ]
        found = days if kind == "day" else (np.array([date.dayofyr - 1 for date in dates]) + days) / lengths
        return found.reshape(-1, *[1] * len(region))

    def read(index: Region) -> np.ndarray:
        frames, rows, *region = index
        shape = (frames.stop - frames.start, *(len(range(n)[part]) for n, part in zip(model.grid, region)))
        values = formula(*(turns(kind, frames, tuple(region)) for kind in needs))[rows]
        return np.stack([np.broadcast_to(own, shape) for own in values], 1)

    grid = [model.dims[axis] for axis in model.where("x")]
    labels = {"channel": AxisValues(np.array(channels))} if channels else {}
    shape = (model.size("t") + HORIZON, len(channels) or 1, *model.grid)
    array = LazyArray(shape, read, ("time", "channel", *grid), coordinates=labels)
    field = Field(name, array, "tc" + "x" * len(grid), model.path, runs_on=True, computed=True)
    return field if is_timed else replace(field, array=without_axis(array, 0), axes=field.axes[1:])
