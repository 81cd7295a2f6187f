"""VTK meshes, which can only be read whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..arrays import FILE_LOCK, REAL, Arrays, LazyArray, Limit, Region, library

if TYPE_CHECKING:
    from meshio import CellBlock, Mesh

MESHES = (".vtu", ".vtk")
CELL_CENTERS = "cell_centers"


@functools.lru_cache(maxsize=1)
def load_mesh(path: Path) -> "Mesh":
    """Read a mesh. Call it inside `one_mesh`, which empties the cache."""
    reader = getattr(library("meshio", "vtk", path), path.suffix.lower()[1:]).read  # `meshio.read` exits on errors
    return reader(str(path))


@contextlib.contextmanager
def one_mesh() -> Iterator[None]:
    """Let the arrays of a mesh share one reading of its file, and hold nothing of it afterwards."""
    with FILE_LOCK:
        try:
            yield
        finally:
            load_mesh.cache_clear()


def mesh_arrays(mesh: "Mesh") -> dict[str, Callable[[], np.ndarray]]:
    """Return a function for each array that gives it. Values of cells have their positions in `cell_centers`."""

    def centers(cells: "CellBlock") -> np.ndarray:
        if isinstance(cells.data, np.ndarray):
            return sum(mesh.points[corner] for corner in cells.data.T) / cells.data.shape[1]
        return np.array([mesh.points[np.unique(np.concatenate(faces))].mean(0) for faces in cells.data])  # polyhedra

    arrays = {"points": lambda: mesh.points}
    if mesh.cell_data:
        arrays[CELL_CENTERS] = lambda: np.concatenate([centers(cells) for cells in mesh.cells])
    for prefix, table in (("point", mesh.point_data), ("cell", mesh.cell_data), ("field", mesh.field_data)):
        for name, values in table.items():
            give = functools.partial(np.concatenate if prefix == "cell" else np.asarray, values)
            arrays[f"{prefix}_{name}" if name in arrays else name] = give
    return arrays


def open_mesh(path: Path, limit: Limit) -> Arrays:
    def read(name: str, region: Region) -> np.ndarray:
        return np.array(mesh_arrays(load_mesh(path))[name]()[region])

    limit.check(path.stat().st_size, f"{path}, which can only be read whole,", ", or save its arrays as HDF5")
    with one_mesh():
        found = ((name, give()) for name, give in mesh_arrays(load_mesh(path)).items())
        return {name: LazyArray(v.shape, functools.partial(read, name)) for name, v in found if v.dtype.kind in REAL}
