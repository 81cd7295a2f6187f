"""Opens files as named arrays, without reading their values."""

import glob
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ....errors import UserError
from ..arrays import Arrays, LazyArray, Limit, listed, reading
from ..tables import TEXT_TABLES
from ..transforms import kept_whole
from ..vtk import pieces_of
from .csv_points import open_csv
from .grib import open_grib
from .hdf5 import open_hdf5
from .matlab import open_matlab
from .meshes import MESHES, open_mesh
from .netcdf import open_netcdf
from .plain import check_sums, open_folder, open_npy, open_npz, open_pt
from .zarr import is_store, open_zarr

READERS = {
    **dict.fromkeys([".nc", ".nc3", ".nc4", ".cdf"], open_netcdf),
    **dict.fromkeys([".h5", ".hdf5"], open_hdf5),
    **dict.fromkeys([".pt", ".pth"], open_pt),
    **dict.fromkeys([".grib", ".grib2", ".grb", ".grb2"], open_grib),
    ".mat": open_matlab,
    ".npy": open_npy,
    ".npz": open_npz,
    **dict.fromkeys(MESHES, open_mesh),
    **dict.fromkeys(TEXT_TABLES, open_csv),
}
ONLY_POINTS = (*MESHES, *TEXT_TABLES)
GRID_FORMATS = [suffix for suffix in READERS if suffix not in ONLY_POINTS]
# A folder's samples are its files of the first kind that it has: surfaces and tables often lie beside the samples.
SAMPLE_KINDS = (".npz", ".pt", ".pth", ".h5", ".hdf5", ".vtu", ".pvtu", ".vtk"), (".vtp",), (".stl",), TEXT_TABLES
POINT_FORMATS = [suffix for kind in SAMPLE_KINDS for suffix in kind]
SIGNATURES = {b"CDF": open_netcdf, b"GRIB": open_grib, b"\x93NUMPY": open_npy, b"MATLAB": open_matlab}
MISTAKES = {  # what a download may turn out to be
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed by gzip, bzip2, xz or zstd. Unpack it first",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, perhaps a server's error or its login. Download it again",
    (b"version https://git-lfs",): "only a pointer of Git LFS. Fetch the data with `git lfs pull`",
}


def find_files(path: Path) -> list[Path]:
    """Return the path itself if it exists, and otherwise what it matches as a glob, with run2 ahead of run10."""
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


def point_files(path: Path) -> list[Path]:
    """Return the files of a folder of samples, of a glob, or the one that is named. Pieces of a mesh are none."""
    files = find_files(path)
    if len(files) == 1 and files[0].is_dir() and not is_store(files[0]):
        with reading(files[0]):
            inside = find_files(files[0] / "[!.]*") if any(files[0].glob("[!.]*")) else []
        # With .npy files, the folder itself is a sample.
        kinds = SAMPLE_KINDS[:1] if any(file.suffix == ".npy" for file in inside) else SAMPLE_KINDS
        by_kind = ([file for file in inside if file.suffix.lower() in kind] for kind in kinds)
        files = next(filter(None, by_kind), files)
    pieces = set()
    for file in (file for file in files if file.suffix.lower() == ".pvtu"):
        with reading(file):
            pieces.update(pieces_of(file))
    return [file for file in files if file not in pieces]


def reader_for(path: Path) -> Callable[[Path, Limit], Arrays] | None:
    """Choose by a file's first bytes. The name decides among the formats within HDF5, and for those without a mark."""
    with open(path, "rb") as file:
        start, by_name = file.read(32), READERS.get(path.suffix.lower())
    for mark, mistake in MISTAKES.items():
        if start.startswith(mark):
            raise UserError(f"cannot read {path}: it is {mistake}.")
    if start.startswith(b"\x89HDF") and by_name not in (open_netcdf, open_hdf5, open_matlab):
        return open_hdf5 if find_spec("h5py") else open_netcdf
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        for end, reader in ((".npy", open_npz), ("data.pkl", open_pt)):
            if any(name.endswith(end) for name in names):
                return reader
        raise UserError(f"cannot read {path}: it is a zip archive of {', '.join(listed(names))}. Unpack it first.")
    return next((reader for mark, reader in SIGNATURES.items() if start.startswith(mark)), by_name)


def open_arrays(path: Path, limit: Limit, points: bool = False) -> Arrays:
    """Open the real-valued arrays of a file. Beside `points`, scalars count too, such as an angle of attack."""
    with reading(path):
        if path.is_dir():
            arrays = open_zarr(path, limit) if is_store(path) else open_folder(path, limit)
        elif path.is_file() and (reader := reader_for(path)) and (points or reader not in (open_mesh, open_csv)):
            arrays = reader(path, limit)
            if reader is open_npz and not points:  # clouds are opened for each sample
                check_sums(path)
        elif points:
            hint = " Give one of its blocks, by a glob such as '*/internal.vtu'." if path.suffix == ".vtm" else ""
            raise UserError(f"cannot read {path}: the known formats for points are {', '.join(POINT_FORMATS)}.{hint}")
        else:
            formats = f"{', '.join(GRID_FORMATS)}, zarr and a folder of .npy files"
            raise UserError(f"cannot read {path}: the known formats are {formats}.")
    if points and not path.is_dir():
        return arrays

    def as_field(name: str, array: LazyArray) -> LazyArray:
        limit.check(8 * max(array.shape), f"the longest axis of {name} {array} in {path}")
        if array.inflated_bytes:  # or each example would inflate all those ahead of it
            array = kept_whole(array, array.inflated_bytes, f"{name} in {path}", limit)
        return replace(array, read=reading(path)(array.read))

    fields = {name: as_field(name, array) for name, array in arrays.items() if array.shape and all(array.shape)}
    if not fields:
        is_folder = path.is_dir() and not is_store(path)
        pattern = "*/boundary*.vtp" if points else "*.nc"
        hint = f" For the files in this folder, give a glob such as '{path}/{pattern}'." if is_folder else ""
        raise UserError(f"{path} holds no array of real numbers at its top level.{hint}")
    return fields
