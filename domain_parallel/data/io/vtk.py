"""Meshes as VTK's own library reads and writes them, and what follows from their cells."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np

from ...errors import UserError
from ...points.orientation import following, outward
from .arrays import Triangles, check_length, library, unused
from .cells import edges_into

Mesh = Any  # a vtkDataSet

READERS = {
    ".vtu": ("vtkIOXML", "vtkXMLUnstructuredGridReader"),
    ".vtp": ("vtkIOXML", "vtkXMLPolyDataReader"),
    ".pvtu": ("vtkIOXML", "vtkXMLPUnstructuredGridReader"),
    ".vtk": ("vtkIOLegacy", "vtkDataSetReader"),
    ".stl": ("vtkIOGeometry", "vtkSTLReader"),
}
WRITERS = {
    ".vtu": ("vtkIOXML", "vtkXMLUnstructuredGridWriter"),
    ".vtp": ("vtkIOXML", "vtkXMLPolyDataWriter"),
    ".vtk": ("vtkIOLegacy", "vtkDataSetWriter"),
}
END = "domain_parallel_end"
POLYGONS = (5, 7, 9)  # VTK's numbers for triangles, polygons and quads


def _module(name: str, path: Path) -> Any:
    return library(f"vtkmodules.{name}", "vtk", path)


@contextlib.contextmanager
def _raising(path: Path) -> Iterator[None]:
    """VTK prints what goes wrong, and goes on with what it has. Raise that instead."""
    core = _module("vtkCommonCore", path)
    before, heard = core.vtkOutputWindow.GetInstance(), core.vtkStringOutputWindow()
    core.vtkOutputWindow.SetInstance(heard)
    core.vtkLogger.SetStderrVerbosity(core.vtkLogger.VERBOSITY_OFF)
    try:
        yield
    finally:
        core.vtkOutputWindow.SetInstance(before)
        core.vtkLogger.SetStderrVerbosity(core.vtkLogger.VERBOSITY_INFO)
    if lines := [line for line in (heard.GetOutput() or "").splitlines() if line.strip()]:
        raise ValueError(lines[min(1, len(lines) - 1)].partition("): ")[2] or lines[-1])


def _listed_in(path: Path, names: Iterable[str]) -> list[Path]:
    """Return the files that `path` lists, which must lie in its folder or below."""
    files = [path.parent / name for name in names]
    for file in files:
        if not file.resolve().is_relative_to(path.parent.resolve()):
            raise UserError(f"{path} refers to {file}, outside its folder, which is never followed. Move that there.")
        if not file.is_file():
            raise UserError(f"{path} needs its piece {file}, which does not exist. Copy that too.")
    return files


def pieces_of(path: Path) -> list[Path]:
    """Return the pieces of a .pvtu file."""
    return _listed_in(path, (piece.get("Source", "") for piece in ElementTree.parse(path).iter("Piece")))


def frames_of(path: Path) -> dict[float, Path]:
    """Return the files of a .pvd collection, by their times and in that order."""
    entries = sorted(
        (float(own.get("timestep", 0)), own.get("file", "")) for own in ElementTree.parse(path).iter("DataSet")
    )
    frames = dict(zip((time for time, _ in entries), _listed_in(path, (name for _, name in entries))))
    if not entries or len(frames) < len(entries):
        raise UserError(
            f"{path} must list one file for each time. Merge the parts of a time, or give a glob of one part."
        )
    return frames


def read_mesh(path: Path) -> Mesh:
    """Read all pieces of a file, without the cells that they repeat as ghosts."""
    module, name = READERS[suffix := path.suffix.lower()]
    reader = getattr(_module(module, path), name)()
    reader.SetFileName(str(path))
    if suffix == ".pvtu":
        pieces_of(path)
    for kind in ("Scalars", "Vectors", "Normals", "Tensors", "ColorScalars", "TCoords", "Fields") * (suffix == ".vtk"):
        getattr(reader, f"ReadAll{kind}On")()  # or only the first of each
    with open(path, "rb") as file:
        start = file.read(1024)
    if suffix == ".stl" and len(start) >= 84 and b"facet" not in start.lower():
        check_length(path, 84 + 50 * int.from_bytes(start[80:84], "little"))
    if is_text := suffix == ".vtk" and b"".join(start.splitlines()[2:3]).strip().upper() == b"ASCII":
        # VTK fills up a text that ends too soon with whatever is in memory. It then fails to find this last array.
        text = path.read_bytes() + f"\n\nFIELD end 1\n{END} 1 1 int\n1\n".encode()
        reader.ReadFromInputStringOn()
        reader.SetBinaryInputString(text, len(text))
    with _raising(path):
        reader.Update()
    if (mesh := reader.GetOutput()) is None or not mesh.GetNumberOfPoints():
        raise ValueError("it holds no points")
    if is_text:
        tables = [own for own in (mesh.GetPointData(), mesh.GetCellData(), mesh.GetFieldData()) if own.HasArray(END)]
        if not tables:
            raise ValueError("it ends before the values that it declares")
        tables[0].RemoveArray(END)
    if mesh.HasAnyGhostCells() and hasattr(mesh, "RemoveGhostCells"):
        mesh.RemoveGhostCells()
    return mesh


def _as_numpy(array: Any) -> np.ndarray:
    return _module("util.numpy_support", Path()).vtk_to_numpy(array)


def _unstructured(mesh: Mesh) -> Mesh:
    """The same points and cells, in the same order."""
    if mesh.IsA("vtkUnstructuredGrid"):
        return mesh
    converter = _module("vtkFiltersCore", Path()).vtkAppendFilter()
    converter.AddInputData(mesh)
    converter.Update()
    return converter.GetOutput()


def arrays_in(table: Any) -> dict[str, np.ndarray]:
    """Return the numbers among a mesh's point, cell or field data."""
    arrays = (table.GetArray(index) for index in range(table.GetNumberOfArrays()))
    return {
        array.GetName(): _as_numpy(array)
        for array in arrays
        if array and array.GetName() and not array.IsA("vtkBitArray")
    }


class Geometry:
    """A mesh's points and the corners of its cells."""

    def __init__(self, mesh: Mesh) -> None:
        self._grid = grid = _unstructured(mesh)  # which owns the memory of these arrays
        self.points, self.cells = _as_numpy(grid.GetPoints().GetData()), grid.GetNumberOfCells()
        if self.cells:
            cells = grid.GetCells()
            self._offsets, self._corners = _as_numpy(cells.GetOffsetsArray()), _as_numpy(cells.GetConnectivityArray())
            if (np.diff(self._offsets) < 1).any() or not 0 <= self._corners.min() <= self._corners.max() < len(
                self.points
            ):
                raise ValueError("a cell has no corners, or one that is no point")

    @property
    def is_surface(self) -> bool:
        return bool(self.cells) and np.isin(_as_numpy(self._grid.GetDistinctCellTypesArray()), POLYGONS).all().item()

    @property
    def dimension(self) -> int:
        """That of the cells: 0 for mere vertices, 2 for a surface and 3 for a volume."""
        return self._grid.GetMaxSpatialDimension() if self.cells else 0

    @property
    def shared(self) -> int:
        """The fewest points that two cells have in common across a face. A quadratic cell has more on each edge."""
        if self.dimension < 2:
            return 1
        cells = map(self._grid.GetCell, range(self.cells))
        edge = next(cell for cell in cells if cell.GetCellDimension() > 1).GetEdge(0)
        return edge.GetNumberOfPoints() + (self.dimension == 3)

    def edges_into(self, rows: slice, of_cells: bool) -> np.ndarray:
        return edges_into(rows, self._offsets, self._corners, len(self.points), self.shared if of_cells else 0)

    def centers(self) -> np.ndarray:
        """The mean of each cell's corners."""
        sums = np.add.reduceat(self.points[self._corners], self._offsets[:-1], dtype=np.float64)
        return sums / np.diff(self._offsets)[:, None]

    @functools.cached_property
    def _area_vectors(self) -> np.ndarray:
        """Each polygon's normal times its area."""
        spokes = self.points[self._corners] - (centers := self.centers()).repeat(np.diff(self._offsets), 0)
        vectors = np.add.reduceat(np.cross(spokes, spokes[following(self._offsets)]), self._offsets[:-1]) / 2
        return outward(self.points, self._offsets, self._corners, centers, vectors)

    def _at_points(self, values: np.ndarray) -> np.ndarray:
        """Share each cell's values equally among its corners."""
        counts, sums = np.diff(self._offsets), np.zeros((len(self.points), *values.shape[1:]))
        np.add.at(sums, self._corners, (values.T / counts).T.repeat(counts, 0))
        return sums

    def areas(self, of_cells: bool) -> np.ndarray:
        areas = np.linalg.norm(self._area_vectors, axis=1)
        return areas if of_cells else self._at_points(areas)

    def area_vectors(self, of_cells: bool) -> np.ndarray:
        """What a pressure is multiplied by. At a point on an edge, it is shorter than the normal times the area."""
        return self._area_vectors if of_cells else self._at_points(self._area_vectors)

    def normals(self, of_cells: bool) -> np.ndarray:
        vectors = self.area_vectors(of_cells)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths > 0, lengths, 1)


def _filtered(mesh: Mesh, step: Any) -> Mesh:
    step.SetInputData(mesh)
    step.Update()
    return step.GetOutput()


def read_triangles(path: Path, most: float = math.inf) -> Triangles:
    """Read a surface, or the boundary of a volume, as triangles. More than `most` are merged to about so many."""
    core = _module("vtkFiltersCore", path)
    splitter = core.vtkTriangleFilter()
    splitter.PassVertsOff()
    splitter.PassLinesOff()
    boundary = _filtered(read_mesh(path), _module("vtkFiltersGeometry", path).vtkDataSetSurfaceFilter())
    if not (surface := _filtered(boundary, splitter)).GetNumberOfPolys():
        raise UserError(f"{path} holds no surface: it has no polygons.")
    if surface.GetNumberOfPolys() > most:
        measure = core.vtkMassProperties()
        measure.SetInputData(surface)
        side, merger = math.sqrt(2 * measure.GetSurfaceArea() / most), core.vtkQuadricClustering()
        extents = np.diff(surface.GetBounds())[::2]
        merger.SetNumberOfDivisions(*np.clip(extents / side, 2, 256).astype(int).tolist())
        surface = _filtered(surface, merger)
    corners = _as_numpy(surface.GetPolys().GetConnectivityArray())
    return _as_numpy(surface.GetPoints().GetData()).astype(np.float64), corners.reshape(-1, 3).copy()


def without_data(mesh: Mesh) -> Mesh:
    """Return the points and cells alone."""
    bare = mesh.NewInstance()
    bare.CopyStructure(mesh)
    return bare


def cloud_of(points: np.ndarray, path: Path) -> Mesh:
    """Make a mesh with a vertex for each point."""
    mesh, places = _module("vtkCommonDataModel", path).vtkPolyData(), _module("vtkCommonCore", path).vtkPoints()
    places.SetData(
        _module("util.numpy_support", path).numpy_to_vtk(np.pad(points, [(0, 0), (0, 3 - points.shape[1])]), deep=True)
    )
    mesh.SetPoints(places)
    return _filtered(mesh, _module("vtkFiltersGeneral", path).vtkVertexGlyphFilter())


def write_mesh(path: Path, mesh: Mesh, arrays: Mapping[str, np.ndarray], on_cells: bool) -> None:
    """Write a mesh with further arrays. One of its own that has such a name stays, as `true_NAME`."""
    module, kind = WRITERS[suffix := path.suffix.lower()]
    if suffix == ".vtp" and not mesh.IsA("vtkPolyData"):
        raise UserError("a .vtp file takes only a mesh that was polygonal data. End the output in .vtu.")
    mesh = _unstructured(mesh) if suffix == ".vtu" else mesh
    table = mesh.GetCellData() if on_cells else mesh.GetPointData()
    for name, values in arrays.items():
        if table.HasArray(name):
            table.GetAbstractArray(name).SetName(unused(f"true_{name}", {*arrays_in(table), *arrays}))
        array = _module("util.numpy_support", path).numpy_to_vtk(values.reshape(len(values), -1), deep=True)
        array.SetName(name)
        table.AddArray(array)
    writer = getattr(_module(module, path), kind)()
    writer.SetFileName(str(path))
    writer.SetInputData(mesh)
    if suffix == ".vtk":
        writer.SetFileTypeToBinary()
        writer.SetFileVersion(42)  # which older programs read too
    else:
        writer.SetDataModeToBinary()  # valid XML, unlike raw bytes at the end
        for own in (mesh.GetPointData(), mesh.GetCellData(), mesh.GetFieldData()):  # VTK writes names as they are
            for array in map(own.GetAbstractArray, range(own.GetNumberOfArrays())):
                array.SetName(escape(array.GetName() or "", {'"': "&quot;"}))
    with _raising(path):
        if not writer.Write():
            raise OSError("VTK could not write it")
