"""VTK meshes and STL surfaces. They can only be parsed whole, so a rank puts aside the rows that it has read."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from .. import vtk
from ..arrays import FILE_LOCK, REAL, Arrays, LazyArray, Limit, Region

MESHES = tuple(vtk.READERS)
CELL_CENTERS = "cell_centers"
COMPUTED = {"normals": (3,), "areas": ()}  # of a surface, with their shapes at a point or a cell


@functools.lru_cache(maxsize=1)
def _parsed(path: Path) -> tuple[dict[str, np.ndarray], vtk.Geometry, vtk.Mesh]:
    """Read a mesh, which owns the memory of its arrays. Call it inside `one_mesh`, which empties the cache."""
    geometry = vtk.Geometry(mesh := vtk.read_mesh(path))
    arrays, taken = {"points": geometry.points}, {CELL_CENTERS} if vtk.arrays_in(mesh.GetCellData()) else set()
    for prefix, table in (("point", mesh.GetPointData()), ("cell", mesh.GetCellData()), ("field", mesh.GetFieldData())):
        for name, values in vtk.arrays_in(table).items():
            if values.dtype.kind in REAL and name != "vtkGhostType":
                arrays[f"{prefix}_{name}" if name in arrays or name in taken else name] = values
    return arrays, geometry, mesh


@contextlib.contextmanager
def one_mesh() -> Iterator[None]:
    """Let the arrays of a mesh share one reading of its file, and hold nothing of it afterwards."""
    with FILE_LOCK:
        try:
            yield
        finally:
            _parsed.cache_clear()


@functools.cache
def _scratch() -> IO[bytes]:
    """A temporary file without a name, which ends with the process."""
    return tempfile.TemporaryFile(buffering=0)  # noqa: SIM115


def _kept(shape: tuple[int, ...], whole: Callable[[], np.ndarray], is_auxiliary: bool = False) -> LazyArray:
    """Make an array that asks for the `whole` only once for each region. Where the disk is full, it asks again."""
    places: dict[Hashable, int] = {}

    def read(region: Region) -> np.ndarray:
        key = tuple(part.indices(n) for part, n in zip(region, shape))
        with FILE_LOCK:
            if key in places:
                _scratch().seek(places[key])
                return np.load(_scratch())
            block = np.array(whole()[region])
            with contextlib.suppress(OSError):
                start = _scratch().seek(0, 2)
                np.save(_scratch(), block)
                places[key] = start
            return block

    return LazyArray(shape, read, is_auxiliary=is_auxiliary)


def open_mesh(path: Path, limit: Limit) -> Arrays:
    """Open the points and all data. `cell_centers` are the positions of the cells, and a surface has `COMPUTED` too."""

    def stored(name: str) -> np.ndarray:
        return _parsed(path)[0][name]

    def computed(name: str, *arguments: bool) -> np.ndarray:
        return getattr(_parsed(path)[1], name)(*arguments)

    size = sum(file.stat().st_size for file in (vtk.pieces_of(path) if path.suffix.lower() == ".pvtu" else [path]))
    limit.check(size, f"{path}, which can only be read whole,", ", or save its arrays as HDF5")
    with one_mesh():
        found, geometry, mesh = _parsed(path)
        arrays = {name: _kept(values.shape, functools.partial(stored, name)) for name, values in found.items()}
        if geometry.cells:
            has_data = bool(vtk.arrays_in(mesh.GetCellData()))
            arrays.setdefault(
                CELL_CENTERS, _kept((geometry.cells, 3), functools.partial(computed, "centers"), not has_data)
            )
        for name, shape in COMPUTED.items() if geometry.is_surface else ():
            for prefix, count in (("point", len(geometry.points)), ("cell", geometry.cells)):
                array = _kept((count, *shape), functools.partial(computed, name, prefix == "cell"), True)
                arrays.setdefault(f"{prefix}_{name}", array)
    return arrays
