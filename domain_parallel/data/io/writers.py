"""New files of each format, behind one interface: a context manager that gives a function to create arrays with."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from . import vtk
from .arrays import Attributes, Region, library
from .tables import as_csv

CHUNK_VALUES = 1 << 18


class NewArray(NamedTuple):
    """An array to create. Only NetCDF and zarr take the names of its axes, its attributes and its chunks."""

    name: str
    sizes: Mapping[str, int]
    dtype: np.dtype
    attrs: Attributes = {}
    chunks: Sequence[int] | None = None  # with these, it is NaN wherever nothing is put

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())


Put = Callable[[Region, np.ndarray], object]  # writes a block of an array
Create = Callable[[NewArray], Put]


@contextmanager
def new_netcdf(path: Path, attrs: Attributes | None = None) -> Iterator[Create]:
    import netCDF4

    def create(new: NewArray) -> Put:
        for dim in new.sizes.keys() - file.dimensions.keys():
            file.createDimension(dim, new.sizes[dim])
        kind, fill = str if new.dtype.kind == "U" else new.dtype, np.nan if new.chunks else None
        variable = file.createVariable(new.name, kind, tuple(new.sizes), chunksizes=new.chunks, fill_value=fill)
        variable.setncatts(new.attrs)
        if new.chunks:
            variable.set_var_chunk_cache(size=1 << 22)  # the default would keep tens of megabytes for each variable
        return variable.__setitem__

    with netCDF4.Dataset(path.absolute(), "w", clobber=False) as file:
        file.setncatts(attrs or {})
        yield create


@contextmanager
def new_zarr(path: Path, attrs: Attributes | None = None) -> Iterator[Create]:
    """Write format 2, which old and new readers open."""
    zarr = library("zarr", "zarr", Path("an output named .zarr"))
    group = zarr.open_group(path.absolute(), mode="w-", zarr_format=2, attributes=dict(attrs or {}))
    yield (
        lambda new: (
            group.create_array(
                new.name,
                shape=new.shape,
                dtype=new.dtype,
                chunks=tuple(new.chunks) if new.chunks else "auto",
                fill_value=np.nan if new.chunks else None,
                attributes={**new.attrs, "_ARRAY_DIMENSIONS": list(new.sizes)},
                config={"write_empty_chunks": not new.chunks},  # without a fill value, an absent chunk is undefined
            ).__setitem__
        )
    )
    zarr.consolidate_metadata(group.store)


@contextmanager
def new_hdf5(path: Path) -> Iterator[Create]:
    with library("h5py", "hdf5", Path("an output named .h5")).File(path, "x") as file:
        yield lambda new: file.create_dataset(new.name, new.shape, new.dtype).__setitem__


@contextmanager
def new_npz(path: Path) -> Iterator[Create]:
    """Write a stream, so each array must be complete before the next, and its blocks must be rows in order."""

    def create(new: NewArray) -> Put:
        latest.close()
        member = latest.enter_context(archive.open(f"{new.name}.npy", "w", force_zip64=True))
        header = {"descr": new.dtype.str, "fortran_order": False, "shape": new.shape}
        np.lib.format.write_array_header_1_0(member, header)
        return lambda region, rows: member.write(rows.tobytes())

    with zipfile.ZipFile(path, "x") as archive, ExitStack() as latest:
        yield create


@contextmanager
def new_pt(path: Path) -> Iterator[Create]:
    """Hold the arrays whole, since torch saves them at once."""
    arrays: dict[str, np.ndarray] = {}
    yield lambda new: arrays.setdefault(new.name, np.empty(new.shape, new.dtype)).__setitem__
    with open(path, "xb") as file:
        torch.save({name: torch.from_numpy(values) for name, values in arrays.items()}, file)


@contextmanager
def new_mesh(path: Path, like: Path | None = None, on_cells: bool = False, with_data: bool = True) -> Iterator[Create]:
    """Put the arrays on the mesh `like`, or on a vertex for each point. The first array holds the positions."""
    arrays: dict[str, np.ndarray] = {}
    yield lambda new: arrays.setdefault(new.name, np.empty(new.shape, new.dtype)).__setitem__
    (_, points), *fields = arrays.items()
    mesh = vtk.read_mesh(like) if like else vtk.cloud_of(points, path)
    vtk.write_mesh(path, mesh if with_data else vtk.without_data(mesh), dict(fields), bool(like) and on_cells)


@contextmanager
def new_csv(path: Path) -> Iterator[Create]:
    """Write a row for each point, with a vector's columns named as ParaView names them."""
    arrays: dict[str, np.ndarray] = {}
    yield lambda new: arrays.setdefault(new.name, np.empty(new.shape, new.dtype)).__setitem__
    columns = {
        f"{name}:{number}" if values[0].size > 1 else name: column
        for name, values in arrays.items()
        for number, column in enumerate(values.reshape(len(values), -1).T)
    }
    with open(path, "xb") as file:
        file.write(as_csv(columns))


WRITERS: dict[str, Callable[..., AbstractContextManager[Create]]] = {
    ".npz": new_npz,
    **dict.fromkeys([".pt", ".pth"], new_pt),
    **dict.fromkeys([".h5", ".hdf5"], new_hdf5),
    **dict.fromkeys(vtk.WRITERS, new_mesh),
    **dict.fromkeys([".nc", ".nc4"], new_netcdf),
    ".zarr": new_zarr,
    ".csv": new_csv,
}
LABELLED = (".nc", ".nc4", ".zarr")  # the formats with named axes, which also take attributes of the whole file


def write_vector(create: Create, name: str, dim: str, values: np.ndarray, attrs: Attributes) -> None:
    create(NewArray(name, {dim: len(values)}, values.dtype, attrs))((slice(None),), values)
