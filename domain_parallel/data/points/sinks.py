"""New files of points, which take each array of a sample as blocks of rows, in order."""

import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any
from xml.sax.saxutils import escape

import numpy as np
import torch

from ..grid.variables import CHUNK_VALUES, unused
from ..io.arrays import library
from ..io.readers.meshes import CELL_CENTERS, MESHES, load_mesh
from ..io.writers import STORES
from .samples import Cloud, Schema

Append = Callable[[np.ndarray], None]


def appending(target: Any, start: int = 0) -> Append:
    def append(rows: np.ndarray) -> None:
        nonlocal start
        target[start : start + len(rows)] = rows
        start += len(rows)

    return append


class Sink(ABC):
    """With several `samples`, the arrays of each are a group of its name."""

    def __init__(self, path: Path, samples: Sequence[Cloud], schema: Schema) -> None:
        self.path, self.samples, self.schema = path, samples, schema

    def key(self, cloud: Cloud, name: str) -> str:
        return f"{cloud.name}/" * (len(self.samples) > 1) + name

    @abstractmethod
    def array(self, cloud: Cloud, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Append:
        """The positions come first."""

    @abstractmethod
    def close(self) -> None: ...


class Npz(Sink):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.archive = zipfile.ZipFile(self.path, "x")
        self.member: IO[bytes] | None = None

    def array(self, cloud: Cloud, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Append:
        if self.member:
            self.member.close()
        member = self.member = self.archive.open(f"{self.key(cloud, name)}.npy", "w", force_zip64=True)
        np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": shape})

        def append(rows: np.ndarray) -> None:
            member.write(rows.astype(dtype).tobytes())

        return append

    def close(self) -> None:
        if self.member:
            self.member.close()
        self.archive.close()


class Hdf5(Sink):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.file = library("h5py", "hdf5", Path("an output named .h5")).File(self.path, "x")

    def array(self, cloud: Cloud, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Append:
        return appending(self.file.create_dataset(self.key(cloud, name), shape, dtype))

    def close(self) -> None:
        self.file.close()


class Pt(Sink):
    """Its library writes it at once, so it is held whole."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.arrays: dict[str, np.ndarray] = {}

    def array(self, cloud: Cloud, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Append:
        return appending(self.arrays.setdefault(self.key(cloud, name), np.empty(shape, dtype)))

    def close(self) -> None:
        with open(self.path, "xb") as file:
            torch.save({name: torch.from_numpy(values) for name, values in self.arrays.items()}, file)


class Vtk(Pt):
    """The input's own mesh if it has one, and otherwise a vertex for each point."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.meshio = library("meshio", "vtk", Path(f"an output named {self.path.suffix}"))

    def close(self) -> None:
        (_, points), *fields = self.arrays.items()
        source, kind = self.samples[0].path, self.path.suffix.lower()[1:]
        # The library writes names as they are.
        names = [escape(name, {'"': "&quot;"}) if kind == "vtu" else re.sub(r"\s", "_", name) for name, _ in fields]
        values = {name: v.reshape(len(v), -1) if v.ndim > 2 else v for name, (_, v) in zip(names, fields)}
        if source.suffix.lower() in MESHES:
            points, cells = load_mesh(source).points, load_mesh(source).cells
        else:
            points, cells = np.pad(points, [(0, 0), (0, 3 - points.shape[1])]), [("vertex", np.c_[: len(points)])]
        if source.suffix.lower() in MESHES and self.schema.positions == [CELL_CENTERS]:
            ends = np.cumsum([len(block) for block in cells])[:-1]
            mesh = self.meshio.Mesh(points, cells, cell_data={name: np.split(v, ends) for name, v in values.items()})
        else:
            mesh = self.meshio.Mesh(points, cells, point_data=values)
        getattr(self.meshio, kind).write(str(self.path), mesh)


class Ragged(Sink):
    """NetCDF or zarr. The samples follow each other along the axis `point`, as in CF's contiguous ragged arrays."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.store = STORES[self.path.suffix.lower()](self.path)
        self.appends: dict[str, Append] = {}
        self.taken = {"sample", "point", "point_count"}
        columns = {"sample": [c.name for c in self.samples], "point_count": [c.points for c in self.samples]}
        for name, values in ((name, np.array(column)) for name, column in columns.items()):
            attrs = {"sample_dimension": "point"} if name == "point_count" else {}
            self.store.create(name, {"sample": len(values)}, values.dtype, attrs, None)[:] = values

    def array(self, cloud: Cloud, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Append:
        if name not in self.appends:
            self.taken.add(own := unused(name.replace("/", "_"), self.taken))
            total = sum(sample.points for sample in self.samples)
            sizes = {"point": total} | {f"{own}_channel" + f"_{i + 1}" * (i > 0): n for i, n in enumerate(shape[1:])}
            chunks = [min(total, CHUNK_VALUES // 4), *shape[1:]]
            self.appends[name] = appending(self.store.create(own, sizes, dtype, {}, chunks))
        return self.appends[name]

    def close(self) -> None:
        self.store.close()


SINKS: dict[str, type[Sink]] = {
    ".npz": Npz,
    **dict.fromkeys([".pt", ".pth"], Pt),
    **dict.fromkeys([".h5", ".hdf5"], Hdf5),
    **dict.fromkeys(MESHES, Vtk),
    **dict.fromkeys(STORES, Ragged),
}
