"""VTK meshes and STL surfaces."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import vtk
from ..arrays import REAL, Arrays, Cells, Limit
from ..whole_files import WholeFile

MESHES = tuple(vtk.READERS)
CELL_CENTERS = "cell_centers"
COMPUTED = {"normals": (3,), "areas": (), "area_vectors": (3,)}  # of a surface, with their shapes at a point or a cell


class Parsed(NamedTuple):
    arrays: dict[str, np.ndarray]
    locations: dict[str, str]
    geometry: vtk.Geometry
    mesh: vtk.Mesh  # which owns the memory of the arrays


def _parse(path: Path) -> Parsed:
    geometry = vtk.Geometry(mesh := vtk.read_mesh(path))
    arrays, taken = {"points": geometry.points}, {CELL_CENTERS} if vtk.arrays_in(mesh.GetCellData()) else set()
    locations = {"points": "point"}
    for prefix, table in (("point", mesh.GetPointData()), ("cell", mesh.GetCellData()), ("field", mesh.GetFieldData())):
        for name, values in vtk.arrays_in(table).items():
            if values.dtype.kind in REAL and name != "vtkGhostType":
                own = f"{prefix}_{name}" if name in arrays or name in taken else name
                arrays[own], locations[own] = values, "" if prefix == "field" else prefix
    return Parsed(arrays, locations, geometry, mesh)


def _stored(name: str, parsed: Parsed) -> np.ndarray:
    return parsed.arrays[name]


def _computed(name: str, of_cells: bool, parsed: Parsed) -> np.ndarray:
    return getattr(parsed.geometry, name)(of_cells)


def _edges(of_cells: bool, parsed: Parsed, rows: slice) -> np.ndarray:
    return parsed.geometry.edges_into(rows, of_cells)


def open_mesh(path: Path, limit: Limit) -> Arrays:
    """Open the points and all data. `cell_centers` are the positions of the cells, and a surface has `COMPUTED` too."""
    size = sum(file.stat().st_size for file in (vtk.pieces_of(path) if path.suffix.lower() == ".pvtu" else [path]))
    limit.check(size, f"{path}, which can only be read whole,", ", or save its arrays as HDF5")
    file, (found, locations, geometry, mesh) = WholeFile(path, _parse), _parse(path)
    arrays = {
        name: replace(file.stored(name, values, partial(_stored, name)), location=locations[name])
        for name, values in found.items()
    }
    if geometry.cells and CELL_CENTERS not in arrays:
        arrays[CELL_CENTERS] = file.array(
            CELL_CENTERS,
            (geometry.cells, 3),
            lambda parsed: parsed.geometry.centers(),
            arrays["points"].checksum,
            is_auxiliary=not vtk.arrays_in(mesh.GetCellData()),
        )
    triangles = partial(vtk.read_triangles, path) if geometry.is_surface else None
    for prefix, positions in (("point", "points"), ("cell", CELL_CENTERS)) if geometry.dimension else ():
        count, of_cells = arrays[positions].shape[0], prefix == "cell"
        edges = file.rows(f"edges of {positions}", count, partial(_edges, of_cells))
        cells = Cells(edges, triangles, geometry.is_surface, geometry.shared if of_cells else 0)
        arrays[positions] = replace(arrays[positions], cells=cells)
        for name, shape in COMPUTED.items() if geometry.is_surface else ():
            if (own := f"{prefix}_{name}") not in arrays:
                of = partial(_computed, name, of_cells)
                array = file.array(own, (count, *shape), of, arrays["points"].checksum, is_auxiliary=True)
                arrays[own] = replace(array, location=prefix)
    return arrays
