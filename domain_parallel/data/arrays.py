"""Opens a file as named arrays, without reading their values."""

import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..comm.job import UserError

Region = tuple[slice, ...]

UNNAMED = "array"  # the name of a file's only array, where the format has no names

LATITUDE = {"lat", "latitude"}
LONGITUDE = {"lon", "longitude"}
AXIS_BY_NAME = {
    **dict.fromkeys(["sample", "samples", "batch", "member", "number", "realization", "trajectory"], "n"),
    **dict.fromkeys(["time", "valid_time", "t", "month"], "t"),
    **dict.fromkeys(["channel", "level", "lev", "plev", "pressure_level", "isobaricinhpa"], "c"),
    **dict.fromkeys([*LATITUDE, *LONGITUDE, "x", "y", "z"], "x"),
}


@dataclass(frozen=True)
class Array:
    """An array on disk. `read` takes a slice for each axis and returns that block, with NaN for missing values."""

    shape: tuple[int, ...]
    read: Callable[[Region], np.ndarray]
    dims: tuple[str, ...] | None = None  # the axes' names, where the format has them
    axes: str | None = None  # their meaning, where the file tells it: see fields.py
    units: str = ""
    south_first: bool = False

    def __str__(self) -> str:
        sizes = [f"{dim}: {n}" for dim, n in zip(self.dims, self.shape)] if self.dims else map(str, self.shape)
        return f"({', '.join(sizes)})"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever a library raises for a damaged one, which follows no common type."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        raise UserError(f"cannot read {path}, which may be damaged or of another format: {reason}") from error


def open_arrays(path: Path) -> dict[str, Array]:
    """The real-valued arrays of a file that have two axes or more, and so may be fields."""
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist (looked for {path.absolute()}).")
    opener = open_folder if path.is_dir() else OPENERS.get(path.suffix.lower())
    if opener is None:
        raise UserError(f"cannot read {path}: the known formats are {', '.join(OPENERS)} and a folder of .npy files.")
    with reading(path):
        arrays = {name: array for name, array in opener(path).items() if len(array.shape) > 1 and all(array.shape)}
    if not arrays:
        raise UserError(f"{path} holds no array of real numbers with a sample or time axis and a grid.")
    return arrays


def open_pt(path: Path) -> dict[str, Array]:
    try:
        content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than plain tensors, and loading it could run code. Save a dict of tensors instead."
        ) from error

    def as_array(tensor: torch.Tensor) -> Array:
        return Array(tuple(tensor.shape), lambda region: tensor.detach()[region].double().numpy())

    named = content if isinstance(content, dict) else {UNNAMED: content}
    return {
        str(name): as_array(value)
        for name, value in named.items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_complex()
    }


def open_npy(path: Path) -> dict[str, Array]:
    values = np.lib.format.open_memmap(path, mode="r")  # refuses pickles
    return {UNNAMED: Array(values.shape, values.__getitem__)} if values.dtype.kind in "biuf" else {}


def open_folder(path: Path) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for file in sorted(path.glob("*.npy")):
        with reading(file):
            arrays.update((file.stem, array) for array in open_npy(file).values())
    return arrays


def open_netcdf(path: Path) -> dict[str, Array]:
    import xarray  # a second of start-up that other formats need not pay

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # remarks on metadata, which every rank would repeat
        dataset = xarray.open_dataset(
            path, engine="netcdf4", cache=False, decode_times=False, decode_timedelta=False, decode_coords="all"
        )
    return {str(name): netcdf_array(value) for name, value in dataset.data_vars.items() if value.dtype.kind in "biuf"}


def netcdf_array(field: Any) -> Array:
    """Describes an xarray variable, with latitude ahead of longitude whichever way they are stored."""
    names = [str(dim).lower() for dim in field.dims]
    latitude = [i for i, name in enumerate(names) if name in LATITUDE]
    geographic = latitude + [i for i, name in enumerate(names) if name in LONGITUDE]
    order = list(range(field.ndim))  # at most one swap, so it is its own inverse
    if len(geographic) == 2:
        order[min(geographic)], order[max(geographic)] = geographic
    dims = tuple(field.dims[i] for i in order)

    def meaning(dim: str) -> str:
        attributes = field[dim].attrs
        if attributes.get("axis") == "T" or " since " in str(attributes.get("units")):
            return "t"
        return AXIS_BY_NAME.get(dim.lower(), "x")

    def read(region: Region) -> np.ndarray:
        return field.variable[tuple(region[i] for i in order)].values.transpose(order)

    axes = "".join(map(meaning, dims))
    latitudes = field[field.dims[latitude[0]]].values if latitude else []
    return Array(
        shape=tuple(field.shape[i] for i in order),
        read=read,
        dims=dims,
        axes=axes if "n" in axes or "t" in axes else None,
        units=str(field.attrs.get("units", "")),
        south_first=len(latitudes) > 1 and bool(latitudes[0] < latitudes[-1]),
    )


OPENERS = {".pt": open_pt, ".pth": open_pt, ".npy": open_npy, ".nc": open_netcdf, ".nc4": open_netcdf}
