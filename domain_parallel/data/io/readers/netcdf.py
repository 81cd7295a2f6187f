"""NetCDF files, and whatever else xarray opens."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import REAL, Arrays, AxisValues, LazyArray, Limit, check_length
from ..dates import as_dates
from .containers import checked_hdf5, classic_length
from .conventions import decoded, kind_of, understood

if TYPE_CHECKING:
    from xarray import Dataset, Variable

COMPRESSIONS = ("zlib", "szip", "zstd", "bzip2", "blosc", "compressors")  # in a variable's encoding


def open_netcdf(path: Path, limit: Limit) -> Arrays:
    with open(path, "rb") as file:
        classic = file.read(3) == b"CDF"
    if classic:
        check_length(path, classic_length(path))  # the library would make up zeros for what is cut off
    elif find_spec("h5py"):
        checked_hdf5(path, limit).close()
    return netcdf_arrays(path, limit)


def netcdf_arrays(path: Path, limit: Limit) -> Arrays:
    """Integers that were never written hold the library's own fill value, which xarray takes for a number."""
    from netCDF4 import default_fillvals

    dataset = open_dataset(path, engine="netcdf4")
    for variable in dataset.variables.values():
        if variable.dtype.kind in "iu" and variable.dtype.itemsize > 1 and "_Unsigned" not in variable.attrs:
            variable.attrs.setdefault("_FillValue", default_fillvals[variable.dtype.str[1:]])
    return arrays_of(dataset, path, limit)


def open_dataset(path: Path, **options: Any) -> "Dataset":
    import xarray  # a second of start-up that other formats need not pay

    with warnings.catch_warnings(action="ignore"):  # remarks on metadata, which every rank would repeat
        # Times stay numbers, so that any calendar will do. No value is read before its size has been checked.
        return xarray.open_dataset(
            path.absolute(), cache=False, decode_cf=False, create_default_indexes=False, **options
        )


def as_array(variable: "Variable") -> LazyArray:
    dims, encoding = tuple(map(str, variable.dims)), variable.encoding
    chunks = (encoding.get("chunksizes") or encoding.get("chunks")) if any(map(encoding.get, COMPRESSIONS)) else None
    return decoded(
        LazyArray(variable.shape, lambda region: variable[region].values, dims, attrs=variable.attrs, chunks=chunks)
    )


def auxiliary_times(arrays: Arrays, known: Mapping[str, AxisValues], limit: Limit) -> dict[str, tuple[str, AxisValues]]:
    """Find dates for the axes that have none of their own, as WRF and NEMO write them, with the variables' names."""
    found: dict[str, tuple[str, AxisValues]] = {}
    for name, array in sorted(arrays.items(), key=lambda item: item[0] != "Times"):
        is_text = name == "Times" and len(array.shape) in (1, 2)  # WRF's, with an axis for the characters or without
        if not array.dims or not (is_text or (len(array.shape) == 1 and " since " in array.units)):
            continue
        own = known.get(dim := array.dims[0])
        has_dates = own and own.is_dated and (len(own.values) == 1 or np.ptp(own.values) > 0)
        if has_dates or dim in found or name == dim or kind_of(dim, own) not in ("t", None):
            continue
        limit.check(8 * math.prod(array.shape), f"the times {name}")
        values = np.ascontiguousarray(array.read((slice(None),) * len(array.shape)))
        values = values.view(f"S{values.shape[1]}")[:, 0] if values.ndim == 2 and values.dtype == "S1" else values
        attrs = {key: value for key, value in array.attrs.items() if key in ("units", "calendar")}
        time = as_dates(AxisValues(values, attrs)) if values.ndim == 1 else None
        if time and time.is_dated and time.is_numeric and (np.diff(time.values) > 0).all():
            found[dim] = name, time
    return found


def arrays_of(dataset: "Dataset", path: Path, limit: Limit) -> Arrays:
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    arrays = {name: as_array(variable) for name, variable in variables.items()}
    coordinates = {}
    for name, variable in variables.items():
        chunk = variable.encoding.get("chunksizes") or ()
        limit.check(math.prod(chunk) * variable.dtype.itemsize, f"a chunk of {name} in {path}")
        if variable.dims == (name,):
            limit.check(variable.size * max(variable.dtype.itemsize, 8), f"the coordinate {name} in {path}")
            coordinates[name] = AxisValues(arrays[name].read((slice(None),)), arrays[name].attrs)
    times = auxiliary_times(arrays, coordinates, limit)
    coordinates |= {dim: time for dim, (_, time) in times.items()}

    def named_by(array: LazyArray, *keys: str) -> list[str]:
        names = " ".join(str(array.attrs.get(key, "")) for key in keys).split()
        return [name for name in names if name in arrays and name not in coordinates]

    def with_coordinates(array: LazyArray) -> LazyArray:
        names = [name for name in named_by(array, "coordinates", "grid_mapping") if name in numeric]
        own = {dim: coordinates[dim] for dim in array.dims or () if dim in coordinates}
        return replace(array, coordinates=own, companions={name: arrays[name] for name in names})

    numeric = [name for name, variable in variables.items() if variable.dtype.kind in REAL]
    others = {name for array in arrays.values() for name in named_by(array, "coordinates", "bounds", "climatology")}
    others.update(coordinates, str(dataset.attrs.get("coordinates", "")).split(), (name for name, _ in times.values()))
    return {name: understood(with_coordinates(arrays[name])) for name in numeric if name not in others}
