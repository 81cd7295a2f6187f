"""NetCDF files, and whatever else xarray opens."""

import math
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..arrays import REAL, Arrays, AxisValues, LazyArray, Limit, check_length
from .containers import checked_hdf5, classic_length
from .conventions import decoded, understood


def open_netcdf(path: Path, limit: Limit) -> Arrays:
    with open(path, "rb") as file:
        classic = file.read(3) == b"CDF"
    if classic:
        check_length(path, classic_length(path))  # the library would make up zeros for what is cut off
    elif find_spec("h5py"):
        checked_hdf5(path, limit).close()
    return open_dataset(path, limit, engine="netcdf4")


def open_dataset(path: Path, limit: Limit, **options: Any) -> Arrays:
    import xarray  # a second of start-up that other formats need not pay

    with warnings.catch_warnings(action="ignore"):  # remarks on metadata, which every rank would repeat
        # Times stay numbers, so that any calendar will do. No value is read before its size has been checked.
        dataset = xarray.open_dataset(
            path.absolute(), cache=False, decode_cf=False, create_default_indexes=False, **options
        )

    def as_array(variable: xarray.Variable) -> LazyArray:
        dims = tuple(map(str, variable.dims))
        array = LazyArray(variable.shape, lambda region: variable[region].values, dims, attrs=variable.attrs)
        return decoded(array)

    variables = {str(name): variable for name, variable in dataset.variables.items()}
    arrays = {name: as_array(variable) for name, variable in variables.items()}
    coordinates = {}
    for name, variable in variables.items():
        chunk = variable.encoding.get("chunksizes") or ()
        limit.check(math.prod(chunk) * variable.dtype.itemsize, f"a chunk of {name} in {path}")
        if variable.dims == (name,):
            limit.check(variable.size * max(variable.dtype.itemsize, 8), f"the coordinate {name} in {path}")
            coordinates[name] = AxisValues(arrays[name].read((slice(None),)), arrays[name].attrs)

    def named_by(array: LazyArray, *keys: str) -> list[str]:
        names = " ".join(str(array.attrs.get(key, "")) for key in keys).split()
        return [name for name in names if name in arrays and name not in coordinates]

    def with_coordinates(array: LazyArray) -> LazyArray:
        names = [name for name in named_by(array, "coordinates", "grid_mapping") if name in numeric]
        own = {dim: coordinates[dim] for dim in array.dims or () if dim in coordinates}
        return replace(array, coordinates=own, companions={name: arrays[name] for name in names})

    numeric = [name for name, variable in variables.items() if variable.dtype.kind in REAL]
    others = {name for array in arrays.values() for name in named_by(array, "coordinates", "bounds", "climatology")}
    others.update(coordinates, str(dataset.attrs.get("coordinates", "")).split())
    return {name: understood(with_coordinates(arrays[name])) for name in numeric if name not in others}
