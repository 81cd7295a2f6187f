"""An array on disk, of any format, and the care that reading one takes."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...errors import UserError

Region = tuple[slice, ...]
Attributes = Mapping[str, Any]  # of any type that a file declares
Arrays = dict[str, "LazyArray"]  # by name

UNNAMED = "array"  # the name of a file's only array, where the format has no names
REAL = "biuf"  # numpy's kinds of type
MOST_LISTED = 40

FILE_LOCK = threading.RLock()  # the HDF5 and NetCDF libraries are not thread-safe, even across files


@dataclass(frozen=True, eq=False)
class AxisValues:
    """The values along one axis."""

    values: np.ndarray
    attrs: Attributes = field(default_factory=dict)
    step: float | None = None  # between frames, where a single one cannot tell
    is_shared: bool = True  # if not, these times are the first sample's, and others have their own

    @property
    def units(self) -> str:
        return str(self.attrs.get("units", ""))

    @property
    def is_dated(self) -> bool:
        return " since " in self.units

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in REAL


class Reordering(NamedTuple):
    """How an axis was put into the order of the training data."""

    places: np.ndarray  # where each element was
    labels: AxisValues  # as they were


Triangles = tuple[np.ndarray, np.ndarray]  # the vertices (V, 3), and their numbers for each triangle (F, 3)


class Cells(NamedTuple):
    """What a mesh's cells say of its positions."""

    edges_into: Callable[[slice], np.ndarray]  # the edges (2, E) that end in these rows: see cells.py
    triangles: Callable[[int], Triangles | None] | None = None  # a surface to draw, in about so many at most
    is_surface: bool = False  # whether the file's reader computes its normals and areas
    shared: int = 0  # if the positions are those of the cells, the corners that neighbours have in common


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array on disk. `read` takes a slice for each axis and returns that block, with NaN for missing values."""

    shape: tuple[int, ...]
    read: Callable[[Region], np.ndarray]
    dims: tuple[str, ...] | None = None  # the axes' names, where the file has them
    axes: str | None = None  # their meaning, where the file tells it: see grid/fields.py
    attrs: Attributes = field(default_factory=dict)
    coordinates: Mapping[str, AxisValues] = field(default_factory=dict)  # by the name of the axis
    companions: Mapping[str, "LazyArray"] = field(default_factory=dict)  # other coordinates, to be written beside it
    latitude: str | None = None  # the name of that axis
    continues: str | None = None  # the axis letter along which the next file goes on, where the layout settles it
    inflated_bytes: int = 0  # its size, if reading a block means inflating all that lies ahead of it
    chunks: tuple[int, ...] | None = None  # the shape of the blocks that are only decoded whole
    frames: tuple[int, ...] | None = None  # of each sample, if they differ. Missing values fill up the shorter ones.
    is_auxiliary: bool = False  # whether it is used only if it is named
    checksum: int | None = None  # of its values, if opening the file has read them anyway
    location: str = ""  # on a mesh: "point" or "cell", if it has a value for each
    cells: Cells | None = None  # if these are the positions of a mesh
    remark: str = ""  # on a choice that the reader had to make, for a warning
    # How the file differs from what `read` returns, so that predictions can be stored the file's way.
    swapped: tuple[str, ...] = ()
    flipped: str | None = None
    reordered: Mapping[str, Reordering] = field(default_factory=dict)  # by the name of the axis, after it was flipped

    @property
    def units(self) -> str:
        return str(self.attrs.get("units", ""))

    @property
    def south_first(self) -> bool:
        latitudes = self.coordinates.get(self.latitude or "")
        return latitudes is not None and latitudes.is_numeric and bool(latitudes.values[0] < latitudes.values[-1])

    def coordinate(self, axis: int) -> AxisValues | None:
        return self.coordinates.get(self.dims[axis]) if self.dims else None

    def __str__(self) -> str:
        sizes = [f"{dim}: {n}" for dim, n in zip(self.dims, self.shape)] if self.dims else map(str, self.shape)
        return f"({', '.join(sizes)})"


@dataclass
class Limit:
    """Bounds the memory that a file can claim by the sizes that it declares."""

    gigabytes: float = float("inf")
    kept: int = 0

    def check(self, size: int, what: str, remedy: str = "") -> None:
        if size > self.gigabytes * 1e9:
            raise UserError(
                f"{what} would take {size / 1e9:.3g} GB of memory, more than data.limit_gb={self.gigabytes:g}. "
                f"If that size is right, raise the limit{remedy}."
            )

    def keep(self, size: int, what: str) -> None:
        """Count an array that stays in memory, because its format cannot be read in part."""
        if self.kept:
            what += ", with the arrays read before it"
        self.check(self.kept + size, f"{what}, which can only be read whole,", ", or save it as HDF5, NetCDF or .npy")
        self.kept += size


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever a library raises for a damaged one, which follows no common type."""
    try:
        with FILE_LOCK:
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}, which may be damaged or of another format: {reason(error)}") from error


def listed(texts: Sequence[str]) -> list[str]:
    """Shorten a long list to its first entries and the number of the others."""
    return [*texts[:MOST_LISTED], f"and {len(texts) - MOST_LISTED} more"] if len(texts) > MOST_LISTED else [*texts]


def content_error(problem: str, where: object, arrays: Mapping[str, LazyArray]) -> UserError:
    """Make an error that goes on to list what the file holds."""
    content = ", ".join(listed([f"{name} {array}" for name, array in arrays.items()]))
    return UserError(f"{problem}\n{where} holds: {content or 'no array of numbers'}")


def unused(name: str, taken: Collection[str]) -> str:
    return unused(name + "_", taken) if name in taken else name


def reason(error: Exception) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


def missing(shape: tuple[int, ...]) -> LazyArray:
    """Make an array of which all values are missing."""
    return LazyArray(shape, np.broadcast_to(np.nan, shape).__getitem__)


def check_length(path: Path, needed: int) -> None:
    if (found := path.stat().st_size) < needed:
        raise UserError(f"cannot read {path}: it is truncated, with {found:,} of {needed:,} bytes. Copy it again.")


def library(module: str, extra: str, path: Path) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{path} needs {module.split('.')[0].removesuffix('modules')}, which comes with the extra '{extra}': "
            f'pip install "domain-parallel[{extra}]"'
        ) from error
