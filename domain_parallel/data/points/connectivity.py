"""The cells of a mesh that is stored as plain arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..grid.fields import Field
from ..io.arrays import Arrays, Cells, LazyArray, Triangles
from ..io.cells import edges_into
from ..io.transforms import transposed, without_axis
from ..io.whole_files import WholeFile

CELLS = ("cells", "faces", "triangles", "elements", "connectivity", "edge_index", "edges")


def cells_of(arrays: Arrays, places: Sequence[Field], sample: int, path: Path) -> Cells | None:
    """Find an array with the numbers of each cell's corners. Negative ones fill up the smaller cells."""
    if not (name := next((name for name in CELLS if name in arrays and len(arrays[name].shape) in (2, 3)), None)):
        return None
    array, points = arrays[name], places[0].size("x")
    if len(array.shape) == 3:  # for each sample, or repeated for each frame
        array = without_axis(array, 0, sample if sample < array.shape[0] else 0)
    if name.startswith("edge") and array.shape[0] == 2 != array.shape[1]:
        array = transposed(array, (1, 0))

    def corners(_: Path) -> np.ndarray:
        return _checked(array, points, f"{name} in {path}")

    def edges(table: np.ndarray, rows: slice) -> np.ndarray:
        return edges_into(rows, np.r_[0, (table >= 0).sum(1).cumsum()], table[table >= 0], points)

    def triangles(most: int) -> Triangles | None:
        if array.shape[1] != 3 or array.shape[0] > most:
            return None
        vertices = np.concatenate([own.read(sample, range(1), (slice(0, points),))[0] for own in places]).T
        try:
            return np.pad(vertices, [(0, 0), (0, 3 - vertices.shape[1])]), corners(path)
        except UserError:  # a model that needs no cells has been trained all the same
            return None

    return Cells(WholeFile(path, corners).rows("edges", points, edges), triangles)


def _checked(array: LazyArray, points: int, where: str) -> np.ndarray:
    table = np.asarray(array.read((slice(None), slice(None))))
    if table.size and not (table.max() < points and (table % 1 == 0).all()):
        raise UserError(f"{where} must number the {points:,} points from 0, but goes up to {table.max()}.")
    return table.astype(np.int64)
