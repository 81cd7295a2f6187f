"""Opens files as named arrays, without reading their values."""

import glob
import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....errors import UserError
from ..arrays import LazyArray, Limit, Region, reading
from .hdf5 import open_hdf5
from .matlab import open_matlab
from .netcdf import open_netcdf
from .plain import open_folder, open_npy, open_npz, open_pt
from .zarr import is_store, open_zarr

OPENERS = {
    **dict.fromkeys([".nc", ".nc3", ".nc4", ".cdf"], open_netcdf),
    **dict.fromkeys([".h5", ".hdf5"], open_hdf5),
    **dict.fromkeys([".pt", ".pth"], open_pt),
    ".mat": open_matlab,
    ".npy": open_npy,
    ".npz": open_npz,
}


def find_files(path: Path) -> list[Path]:
    """The path itself if it exists, and otherwise what it matches as a glob, with run2 ahead of run10."""
    # macOS stores accents as characters of their own, which look the same as those that are typed.
    for spelling in (str(path), *(unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD"))):
        if os.path.exists(spelling):
            return [Path(spelling)]
    # A folder that exists is meant literally too, whatever brackets its name has.
    root = next(parent for parent in [*path.parents, Path()] if os.path.isdir(parent))
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    if not names:
        problem = "matches no file" if re.search(r"[*?]", str(path)) else "does not exist"
        raise UserError(f"{path} {problem} (looked for {path.absolute()}).")

    def natural(name: str) -> list[int | str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    return [root / name for name in sorted(sorted(names), key=natural)]


def open_arrays(path: Path, limit: Limit) -> dict[str, LazyArray]:
    """The real-valued arrays of a file that may be fields."""
    with reading(path):
        opener = (open_zarr if is_store(path) else open_folder) if path.is_dir() else OPENERS.get(path.suffix.lower())
        if opener is None or not (path.is_dir() or path.is_file()):
            raise UserError(
                f"cannot read {path}: the known formats are {', '.join(OPENERS)}, zarr and a folder of .npy files."
            )
        arrays = {name: array for name, array in opener(path, limit).items() if array.shape and all(array.shape)}
    if not arrays:
        hint = f" For the files in this folder, give a glob such as '{path}/*.nc'." if opener is open_folder else ""
        raise UserError(f"{path} holds no array of real numbers at its top level.{hint}")

    def guarded(array: LazyArray) -> LazyArray:
        def read(region: Region) -> np.ndarray:
            with reading(path):
                return array.read(region)

        return replace(array, read=read)

    for name, array in arrays.items():
        limit.check(8 * max(array.shape), f"the longest axis of {name} {array} in {path}")
    return {name: guarded(array) for name, array in arrays.items()}
