"""The cells of a mesh that is stored as plain arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..grid.fields import Field
from ..io.arrays import Arrays, Cells, LazyArray, Triangles
from ..io.cells import edges_of_table
from ..io.transforms import transposed, without_axis
from ..io.whole_files import WholeFile

CELLS = ("cells", "faces", "face", "triangles", "elements", "connectivity", "edge_index", "edges")
MOST_CORNERS = 8  # a table with no more rows than this, and more columns, has a column for each cell


def cells_of(arrays: Arrays, places: Sequence[Field], sample: int, path: Path) -> Cells | None:
    """Find an array with the numbers of each cell's corners."""
    if not (name := next((name for name in CELLS if name in arrays and len(arrays[name].shape) in (2, 3)), None)):
        return None
    array, points = arrays[name], places[0].size("x")
    if len(array.shape) == 3:  # for each sample, or repeated for each frame
        array = without_axis(array, 0, sample if sample < array.shape[0] else 0)
    if array.shape[0] <= MOST_CORNERS < array.shape[1] or (name == "edge_index" and array.shape[0] == 2):
        array = transposed(array, (1, 0))

    def corners(_: Path) -> np.ndarray:
        return _checked(array, points, f"{name} in {path}")

    def edges(table: np.ndarray, rows: slice) -> np.ndarray:
        return edges_of_table(rows, table, points)

    def triangles(most: int) -> Triangles | None:
        if array.shape[1] not in (3, 4) or array.shape[0] > most:
            return None
        vertices = np.concatenate([own.read(sample, range(1), (slice(0, points),))[0] for own in places]).T
        try:
            faces = corners(path)
        except UserError:  # a model that needs no cells has been trained all the same
            return None
        return (np.pad(vertices, [(0, 0), (0, 3 - vertices.shape[1])]), faces) if faces.shape[1] == 3 else None

    return Cells(WholeFile(path, corners).rows("edges", points, edges), triangles)


def _checked(array: LazyArray, points: int, where: str) -> np.ndarray:
    table = np.asarray(array.read((slice(None), slice(None))))
    if len(table) > MOST_CORNERS and (table[:, 0] == table.shape[1] - 1).all():  # VTK's count of the corners
        table = table[:, 1:]
    if table.size and not (table.max() < points and (table % 1 == 0).all()):
        raise UserError(f"{where} must number the {points:,} points from 0, but goes up to {table.max()}.")
    return table.astype(np.int64)
