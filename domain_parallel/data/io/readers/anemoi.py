"""The zarr stores of anemoi-datasets: one array of (time, variable, member, cell), beside dates and positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Arrays, AxisValues, LazyArray, Limit, Region
from ..dates import as_dates
from ..transforms import taken, without_axis
from .conventions import understood

POSITIONS = {"latitudes": {"units": "degrees_north"}, "longitudes": {"units": "degrees_east"}}


def is_anemoi(arrays: Arrays) -> bool:
    shapes = {name: array.shape for name, array in arrays.items()}
    data = shapes.get("data", ())
    return len(data) == 4 and [shapes.get(name) for name in ("dates", *POSITIONS)] == [data[:1], data[3:], data[3:]]


def anemoi_arrays(arrays: Arrays, attrs: Mapping[str, Any], limit: Limit) -> Arrays:
    """Make an array of each variable. Cells that form a grid of latitudes and longitudes become that grid."""
    data, (frames, count, members, cells) = arrays["data"], arrays["data"].shape
    limit.check(16 * max(cells, frames), f"the coordinates of data {data}")
    names = attrs.get("variables") or sorted(order := attrs.get("name_to_index", {}), key=order.get)
    names = list(map(str, names)) if len(set(names)) == count else [f"variable_{i}" for i in range(count)]
    time = as_dates(AxisValues(arrays["dates"].read((slice(None),)), arrays["dates"].attrs))
    companions = {name: replace(arrays[name], dims=("cell",), attrs=units) for name, units in POSITIONS.items()}
    table = replace(data, dims=("time", "variable", "member", "cell"), coordinates={"time": time}, attrs={})
    table = replace(table, companions=companions)
    if absent := attrs.get("missing_dates"):
        skipped = as_dates(AxisValues(np.array(absent))).values
        table = taken(table, 0, np.flatnonzero(~np.isin(time.values, skipped)))
    table = _on_grid(
        table if members > 1 else without_axis(table, 2), *(a.read((slice(None),)) for a in companions.values())
    )
    fields = {name: understood(without_axis(table, 1, index)) for index, name in enumerate(names)}
    return fields | {"data": replace(data, is_auxiliary=True)} if "data" not in fields else fields


def _on_grid(array: LazyArray, latitudes: np.ndarray, longitudes: np.ndarray) -> LazyArray:
    width = int((latitudes == latitudes[0]).sum())
    if width < 2 or len(latitudes) % width:
        return array
    rows, columns = latitudes.reshape(-1, width), longitudes.reshape(-1, width)
    if (rows != rows[:, :1]).any() or (columns != columns[0]).any():
        return array

    def read(region: Region) -> np.ndarray:
        start, stop, _ = region[-2].indices(len(rows))
        block = array.read((*region[:-2], slice(start * width, stop * width)))
        return block.reshape(*block.shape[:-1], -1, width)[..., region[-1]]

    values = AxisValues(rows[:, 0], POSITIONS["latitudes"]), AxisValues(columns[0], POSITIONS["longitudes"])
    return LazyArray(
        (*array.shape[:-1], len(rows), width),
        read,
        (*(array.dims or ())[:-1], "latitude", "longitude"),
        coordinates={**array.coordinates, **dict(zip(("latitude", "longitude"), values))},
        chunks=array.chunks and (*array.chunks[:-1], -(-array.chunks[-1] // width), width),
    )
