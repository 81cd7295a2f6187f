"""Writes predictions at points, in the input's order, one rank's rows at a time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..grid.examples import with_channels
from ..io.arrays import unused
from ..io.output import Output
from ..io.readers.meshes import CELL_CENTERS, MESHES
from ..io.writers import CHUNK_VALUES, LABELLED, WRITERS, NewArray, Put, new_mesh, write_vector
from .samples import Cloud, Clouds

STAND_INS = {".pvtu": ".vtu", ".stl": ".vtp"}  # for the formats that are only read


def output_files(output: Path, samples: Sequence[Cloud]) -> list[Path]:
    """Return each sample's file. A star stands for its name, and a folder takes files of the input's format."""
    if not output.suffix and "*" not in output.name:
        owns = (cloud.path.suffix for cloud in samples)
        suffixes = [own if own.lower() in WRITERS else STAND_INS.get(own.lower(), ".npz") for own in owns]
        return [output / (cloud.name + suffix) for cloud, suffix in zip(samples, suffixes)]
    if output.suffix.lower() not in WRITERS:
        raise UserError(f"cannot tell a format from the name {output}. End it in one of {', '.join(WRITERS)}.")
    if output.suffix.lower() in MESHES and len(samples) > 1 and "*" not in output.name:
        raise UserError(
            f"a {output.suffix} file holds one sample, but there are {len(samples):,}. "
            f"Let a star stand for their names, as in 'output={output.with_suffix('') / f'*{output.suffix}'}'."
        )
    return [output.with_name(output.name.replace("*", cloud.name)) for cloud in samples]


class PointWriter(Output):
    """Writes a file for each sample, or one for all.

    In one NetCDF file or zarr store the samples follow each other along the axis `point`, as in CF's contiguous ragged
    arrays. In the other formats each is a group.
    """

    def __init__(self, output: str | Path, clouds: Clouds) -> None:
        path = Path(output).expanduser()
        super().__init__(path, list(dict.fromkeys(output_files(path, clouds.samples))))
        self.clouds = clouds
        self._open: int | None = None  # the number of the file
        self._arrays: dict[str, tuple[Put, int]] = {}  # those being written, with the rows that they have got

    def write(self, index: int, positions: np.ndarray, values: np.ndarray) -> None:
        """Write a sample, in order. The arrays are this rank's rows of it, which may be none, channels first."""
        schema, cloud = self.clouds.schema, self.clouds.samples[index]
        name = unused(schema.positions[0] if len(schema.positions) == 1 else "positions", schema.targets)
        self.gather(np.moveaxis(positions, 0, -1).reshape(-1, schema.dims), name, partial(self._append, index))
        for field, channels in with_channels(cloud.examples.targets):
            rows = np.moveaxis(values[channels], 0, -1).reshape(-1, *schema.targets[field.name])
            self.gather(rows.astype(np.float32), field.name, partial(self._append, index))

    def _append(self, index: int, rows: np.ndarray, name: str) -> None:
        cloud, number = self.clouds.samples[index], min(index, len(self.files) - 1)
        samples = self.clouds.samples if len(self.files) == 1 else [cloud]
        file = self.folder / self.files[number].name
        if number != self._open:
            self._open = number
            self._open_file(file, samples)
        if name not in self._arrays:
            self._arrays[name] = self._create(self._new_array(file, samples, cloud, name, rows)), 0
        put, start = self._arrays.pop(name)
        put((slice(start, start + len(rows)),), rows)
        if start + len(rows) < (self._points if file.suffix.lower() in LABELLED else cloud.points):
            self._arrays[name] = put, start + len(rows)

    def _open_file(self, file: Path, samples: Sequence[Cloud]) -> None:
        self.opened.close()
        writer, source = WRITERS[file.suffix.lower()], samples[0].path
        if writer is new_mesh and source.suffix.lower() in MESHES:
            writer = partial(new_mesh, like=source, on_cells=self.clouds.schema.positions == [CELL_CENTERS])
        self._create = self.opened.enter_context(writer(file))
        counts = np.array([cloud.points for cloud in samples])
        self._points, self._taken = int(counts.sum()), {"sample", "point", "point_count"}
        if file.suffix.lower() in LABELLED:
            write_vector(self._create, "sample", "sample", np.array([cloud.name for cloud in samples]), {})
            write_vector(self._create, "point_count", "sample", counts, {"sample_dimension": "point"})

    def _new_array(self, file: Path, samples: Sequence[Cloud], cloud: Cloud, name: str, rows: np.ndarray) -> NewArray:
        if file.suffix.lower() in LABELLED:
            name, points = unused(name.replace("/", "_"), self._taken), self._points
            self._taken.add(name)
        else:
            name, points = f"{cloud.name}/{name}" if len(samples) > 1 else name, cloud.points
        channels = {f"{name}_channel_{i + 1}" if i else f"{name}_channel": n for i, n in enumerate(rows.shape[1:])}
        chunks = [min(points, CHUNK_VALUES // 4), *channels.values()]
        return NewArray(name, {"point": points, **channels}, rows.dtype, chunks=chunks)
