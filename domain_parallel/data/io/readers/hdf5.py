"""HDF5 files."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import REAL, Arrays, LazyArray, Limit, Region, library
from .containers import checked_hdf5
from .conventions import decoded, understood
from .families import coordinate_of, recognised
from .netcdf import netcdf_arrays

if TYPE_CHECKING:
    from h5py import Dataset, File, HLObject


def open_hdf5(path: Path, limit: Limit) -> Arrays:
    with checked_hdf5(path, limit) as file:
        if "_NCProperties" in file.attrs:
            return netcdf_arrays(path, limit)
        arrays = datasets_of(file, path, limit)
        grid = file["dimensions"].attrs.get("spatial_dims", []) if "dimensions" in file else []
    return recognised(arrays, [str(text(name)) for name in grid], limit)


def text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def datasets_of(file: "File", path: Path, limit: Limit) -> Arrays:
    """Open the real-valued datasets, by their paths in the file. Dimension scales or labels name their axes."""
    h5py = library("h5py", "hdf5", path)
    arrays: Arrays = {}

    def as_array(dataset: "Dataset") -> LazyArray:
        name = dataset.name

        def read(region: Region) -> np.ndarray:
            with h5py.File(path, "r", locking=False) as opened:  # a glob may match more files than can stay open
                return np.asarray(opened[name][region])

        attrs = {key: text(dataset.attrs[key]) for key in dataset.attrs if not key.startswith(("DIMENSION_", "REFER"))}
        return decoded(
            LazyArray(dataset.shape, read, attrs=attrs, chunks=dataset.chunks if dataset.compression else None)
        )

    def visit(name: str, item: "HLObject") -> None:
        if not isinstance(item, h5py.Dataset) or item.dtype.kind not in REAL:
            return
        if not item.shape and not (item.shape == () and name.startswith("scalars/")):  # The Well's parameters
            return
        arrays[name] = as_array(item)
        if "DIMENSION_LIST" in item.attrs or "DIMENSION_LABELS" in item.attrs:
            scales = [axis[0] if len(axis) else None for axis in item.dims]
            dims: list[str] = [
                axis.label or (scale.name.split("/")[-1] if scale else "") for axis, scale in zip(item.dims, scales)
            ]
            if all(dims):
                coordinates = {
                    dim: coordinate_of(as_array(scale), limit)
                    for dim, scale, n in zip(dims, scales, item.shape)
                    if scale and scale.shape == (n,)
                }
                arrays[name] = understood(replace(arrays[name], dims=tuple(dims), coordinates=coordinates))

    file.visititems(visit)
    return arrays
