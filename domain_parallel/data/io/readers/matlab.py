"""MATLAB files. Axes are in the order that MATLAB shows, whatever the version."""

import functools
import math
from pathlib import Path

import numpy as np

from ....errors import UserError
from ..arrays import Arrays, LazyArray, Limit, Region, check_length, library
from ..transforms import kept_whole, transposed
from .containers import checked_hdf5
from .families import fno_paper
from .hdf5 import datasets_of

HEADER = 128
ITEM_SIZES = {"double": 8, "single": 4, "logical": 1, **{f"{u}int{8 * n}": n for u in ("", "u") for n in (1, 2, 4, 8)}}


def open_matlab(path: Path, limit: Limit) -> Arrays:
    with open(path, "rb") as file:
        start = file.read(520)
    is_hdf5 = b"\x89HDF" in (start[:4], start[512:516])
    return fno_paper(open_version_7_3(path, limit) if is_hdf5 else open_version_5(path, limit), limit)


def open_version_7_3(path: Path, limit: Limit) -> Arrays:
    library("h5py", "matlab", path)
    with checked_hdf5(path, limit) as file:
        arrays = datasets_of(file, path, limit)
    return {
        name: transposed(LazyArray(array.shape, array.read), range(len(array.shape))[::-1])
        for name, array in arrays.items()
        if not name.startswith("#") and array.attrs.get("MATLAB_class", "double") in ITEM_SIZES
    }


def open_version_5(path: Path, limit: Limit) -> Arrays:
    io = library("scipy.io", "matlab", path)
    with open(path, "rb") as file:
        mark = file.read(HEADER)[-2:]
        while mark in (b"IM", b"MI") and (tag := file.read(8)):  # each variable begins with its type and its length
            length = int.from_bytes(tag[4:], "little" if mark == b"IM" else "big")
            check_length(path, file.seek(8 - len(tag) + length, 1))

    def load(name: str, region: Region) -> np.ndarray:
        values = io.loadmat(str(path), variable_names=[name], appendmat=False)[name]
        if np.iscomplexobj(values):
            raise UserError(f"{name} in {path} is complex. Save its real and imaginary parts as two arrays.")
        return values[region]

    arrays = {}
    for name, shape, kind in io.whosmat(str(path), appendmat=False):
        if kind in ITEM_SIZES:
            array = LazyArray(shape, functools.partial(load, name))
            arrays[name] = kept_whole(array, math.prod(shape) * ITEM_SIZES[kind], f"{name} in {path}", limit)
    return arrays
