"""Opens a file of points as named arrays. A rank reads only the rows that it asks for, except of a mesh."""

import contextlib
import functools
import io
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ....errors import UserError
from ..arrays import FILE_LOCK, REAL, LazyArray, Limit, Region, library, reading
from . import OPENERS, find_files, open_arrays
from .zarr import is_store

MESHES = (".vtu", ".vtk")
SUFFIXES = (".npz", ".pt", ".pth", ".h5", ".hdf5", *MESHES)  # the files of a folder that are samples
CELL_CENTERS = "cell_centers"
SKIPPED_AT_ONCE = 1 << 18  # bytes


def point_files(path: Path) -> list[Path]:
    """The files of a folder, of a glob, or the one that is named."""
    files = find_files(path)
    if len(files) == 1 and files[0].is_dir() and not is_store(files[0]):
        with reading(files[0]):
            inside = find_files(files[0] / "[!.]*") if any(files[0].glob("[!.]*")) else []
        return [file for file in inside if file.suffix.lower() in SUFFIXES] or files
    return files


def open_points(path: Path, limit: Limit) -> dict[str, LazyArray]:
    """Unlike fields on a grid, these may be scalars, such as an angle of attack."""
    suffix, openers = path.suffix.lower(), {**OPENERS, ".npz": open_npz, **dict.fromkeys(MESHES, open_mesh)}
    if path.is_dir():
        return open_arrays(path, limit)
    if suffix not in openers or not path.is_file():
        hint = " Save a surface as an unstructured grid, .vtu." * (suffix == ".vtp")
        raise UserError(f"cannot read {path}: the known formats for points are {', '.join(SUFFIXES)}.{hint}")
    with reading(path):
        return openers[suffix](path, limit)


def open_npz(path: Path, limit: Limit) -> dict[str, LazyArray]:
    def read(member: zipfile.ZipInfo, start: int, header: tuple[Any, ...], region: Region) -> np.ndarray:
        shape, fortran, dtype = header
        order, spans = slice(None, None, -1 if fortran else 1), [range(n)[part] for part, n in zip(region, shape)]
        with opened_member(path, member) as file:
            block = read_block(file, file.tell() + start, shape[order], spans[order], dtype)
        return block.T if fortran else block

    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
            name = member.filename.removesuffix(".npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without bound
                raise ValueError(f"{name} is not compressed as numpy.savez_compressed does it")
            with archive.open(member) as file:
                head = io.BytesIO(file.read(1 << 14))  # numpy refuses longer headers, but only after reading them
            formats = np.lib.format
            old = formats.read_magic(head) == (1, 0)
            shape, fortran, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(head)
            if dtype.kind not in REAL:
                continue
            if head.tell() + math.prod(shape) * dtype.itemsize > member.file_size:
                raise ValueError(f"{name} is shorter than its shape {shape} needs")
            arrays[name] = LazyArray(shape, functools.partial(read, member, head.tell(), (shape, fortran, dtype)))
    return arrays


@contextlib.contextmanager
def opened_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """A stream at the member's first byte. For one that is not compressed it is the file itself, which can seek."""
    with open(path, "rb") as file:
        if member.compress_type == zipfile.ZIP_STORED:
            file.seek(member.header_offset + 26)  # the lengths of the two fields that end a member's header
            file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as inflated:
                yield inflated


def read_block(file: IO[bytes], start: int, shape: tuple[int, ...], spans: list[range], dtype: np.dtype) -> np.ndarray:
    """A block of an array in row-major order, from a stream that is only read forward."""
    sizes, stride = [len(span) for span in spans], math.prod(shape[1:]) * dtype.itemsize
    if 0 in sizes:
        return np.empty(sizes, dtype)
    if tuple(sizes[1:]) != shape[1:]:
        return np.stack([read_block(file, start + i * stride, shape[1:], spans[1:], dtype) for i in spans[0]])
    start += spans[0].start * stride if spans else 0
    if not isinstance(file, zipfile.ZipExtFile):  # whose `seek` inflates many megabytes at once
        file.seek(start)
    while (ahead := start - file.tell()) and file.read(min(ahead, SKIPPED_AT_ONCE)):
        pass
    return np.frombuffer(file.read(math.prod(sizes) * dtype.itemsize), dtype).reshape(sizes)


@functools.lru_cache(maxsize=1)
def load_mesh(path: Path) -> Any:
    """Call it inside `one_mesh`."""
    reader = getattr(library("meshio", "vtk", path), path.suffix.lower()[1:]).read  # `meshio.read` exits on errors
    return reader(str(path))


@contextlib.contextmanager
def one_mesh() -> Iterator[None]:
    """Within it, the arrays of a mesh share one reading of the file. After it, nothing of the mesh is held."""
    with FILE_LOCK:
        try:
            yield
        finally:
            load_mesh.cache_clear()


def mesh_arrays(mesh: Any) -> dict[str, Any]:
    """For each array, a function that gives it. Values of cells have their positions in `cell_centers`."""

    def centers() -> np.ndarray:
        def of(cells: Any) -> Any:
            if isinstance(cells, np.ndarray):
                return sum(mesh.points[corner] for corner in cells.T) / cells.shape[1]
            return [mesh.points[np.unique(np.concatenate(faces))].mean(0) for faces in cells]  # polyhedra

        return np.concatenate([of(block.data) for block in mesh.cells])

    arrays: dict[str, Any] = {"points": lambda: mesh.points} | ({CELL_CENTERS: centers} if mesh.cell_data else {})
    for prefix, table in (("point", mesh.point_data), ("cell", mesh.cell_data), ("field", mesh.field_data)):
        for name, values in table.items():
            give = functools.partial(np.concatenate if prefix == "cell" else np.asarray, values)
            arrays[f"{prefix}_{name}" if name in arrays else name] = give
    return arrays


def open_mesh(path: Path, limit: Limit) -> dict[str, LazyArray]:
    def read(name: str, region: Region) -> np.ndarray:
        return np.array(mesh_arrays(load_mesh(path))[name]()[region])

    limit.check(path.stat().st_size, f"{path}, which can only be read whole,", ", or save its arrays as HDF5")
    with one_mesh():
        found = ((name, give()) for name, give in mesh_arrays(load_mesh(path)).items())
        return {name: LazyArray(v.shape, functools.partial(read, name)) for name, v in found if v.dtype.kind in REAL}
