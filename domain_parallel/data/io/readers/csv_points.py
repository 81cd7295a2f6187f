"""CSV files with a row for each point, as ParaView, Fluent and spreadsheets export them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ....errors import UserError
from ..arrays import Arrays, LazyArray, Limit, Region
from ..tables import Table
from ..whole_files import WholeFile

BYTES_IN_MEMORY = 8  # for each byte of the file, while its cells are text
COORDINATE = re.compile(r"([xyz])([-_ ]?coord(inate)?)?", re.I)


def _values(columns: Sequence[str], table: Table) -> np.ndarray:
    values = np.stack([table.numbers(column) for column in columns], 1)
    return values if len(columns) > 1 else values[:, 0]


def _raise(error: UserError, region: Region) -> np.ndarray:
    raise error


def _coordinates(table: Table) -> list[str]:
    """Find the columns x, y and perhaps z."""
    found = {match[1].lower(): match[0] for match in filter(None, map(COORDINATE.fullmatch, table.columns))}
    return [found[axis] for axis in "xyz" if axis in found] if {"x", "y"} <= found.keys() else []


def open_csv(path: Path, limit: Limit) -> Arrays:
    """Open each column of numbers, and each vector of them. The coordinates are also the array `points`."""
    limit.check(BYTES_IN_MEMORY * path.stat().st_size, f"{path}, which can only be read whole,", ", or save it as HDF5")
    file, table = WholeFile(path, Table), Table(path)
    for number, row in table.lines:
        if len(row) < table.width:
            raise UserError(f"line {number} of {path} has fewer cells than its header has names. Is it truncated?")
    vectors = {"points" if name == "Points" else name: columns for name, columns in table.vectors().items()}
    if (coordinates := _coordinates(table)) and "points" not in (*vectors, *table.columns):
        vectors["points"] = coordinates
    components, arrays = {column for columns in vectors.values() for column in columns}, {}
    for name, columns in (vectors | {name: [name] for name in table.columns if table.has_numbers(name)}).items():
        try:
            array = file.stored(name, _values(columns, table), partial(_values, columns))
        except UserError as error:  # which matters only if the column is used
            if table.columns[columns[0]] == 0:  # or if it labels a row that is no point, such as a mean
                raise
            array = LazyArray(
                (len(table.lines), len(columns))[: 1 + (len(columns) > 1)], partial(_raise, UserError(str(error)))
            )
        arrays[name] = replace(array, attrs={"units": table.units[columns[0]]}, is_auxiliary=name in components)
    return arrays
