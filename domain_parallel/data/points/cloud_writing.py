"""Writes predictions at points, in the input's order, one rank's rows at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..grid.examples import Examples, with_channels
from ..io.arrays import Attributes, LazyArray, Region, unused
from ..io.output import Output
from ..io.readers.meshes import CELL_CENTERS, MESHES
from ..io.writers import CHUNK_VALUES, LABELLED, WRITERS, NewArray, Put, new_mesh, write_vector
from ..slabs import Slabs
from ..writing import PredictionWriter
from .samples import Cloud, Clouds

STAND_INS = {".pvtu": ".vtu", ".stl": ".vtp", ".tsv": ".csv"}  # for the formats that are only read

# Takes a batch's indices, a step, and by index this rank's rows of the positions and of the predictions that it has.
Write = Callable[[Sequence[int], int, Mapping[int, tuple[np.ndarray, np.ndarray]]], None]


def _needs_star(output: Path, what: str, count: int) -> UserError:
    return UserError(
        f"a {output.suffix} file holds one {what}, but there are {count:,}. "
        f"Let a star stand for their names, as in 'output={output.with_suffix('') / f'*{output.suffix}'}'."
    )


def output_files(output: Path, samples: Sequence[Cloud]) -> list[Path]:
    """Return each sample's file. A star stands for its name, and a folder takes files of the input's format."""
    if not output.suffix and "*" not in output.name:
        owns = (cloud.path.suffix for cloud in samples)
        suffixes = [own if own.lower() in WRITERS else STAND_INS.get(own.lower(), ".npz") for own in owns]
        return [output / (cloud.name + suffix) for cloud, suffix in zip(samples, suffixes)]
    if output.suffix.lower() not in WRITERS:
        raise UserError(f"cannot tell a format from the name {output}. End it in one of {', '.join(WRITERS)}.")
    if output.suffix.lower() in (*MESHES, ".csv") and len(samples) > 1 and "*" not in output.name:
        raise _needs_star(output, "sample", len(samples))
    return [output.with_name(output.name.replace("*", cloud.name)) for cloud in samples]


def predicted_frames(clouds: Clouds) -> Clouds:
    """Make a sample of each step of each forecast, named after its frame, and after its start if several reach it."""
    forecasts, frames = [clouds.at(index) for index in range(len(clouds))], []
    digits = len(str(max(cloud.frame + cloud.examples.steps for cloud in forecasts)))
    for cloud in forecasts:
        overlap = len(cloud.examples) > 1 and cloud.examples.steps > 1
        start = f"_from_{cloud.frame - 1:0{digits}}" if overlap else ""
        for frame in range(cloud.frame, cloud.frame + cloud.examples.steps):
            frames.append(
                cloud._replace(name=f"{cloud.name}{start}_{frame:0{digits}}", frames=cloud.frames[frame : frame + 1])
            )
    return replace(clouds, samples=frames)


def with_coordinates(clouds: Clouds, cloud: Cloud) -> Examples:
    """Return the examples of a time series, whose targets have the positions as their coordinates."""
    examples, first = cloud.examples, cloud.examples.targets[0]
    if clouds.grid is not None:
        return examples
    places, (dim,) = examples.inputs[-len(clouds.schema.positions) :], first.grid_names

    def coordinate(axis: int, region: Region) -> np.ndarray:
        return np.concatenate([own.read(examples.samples[0], range(1), region)[0] for own in places])[axis]

    taken = {*clouds.schema.targets, *(name for own in examples.targets for name in own.dims)}
    coordinates = {
        unused(name, taken): LazyArray((cloud.points,), partial(coordinate, axis), (dim,))
        for axis, name in enumerate("xyz"[: clouds.schema.dims])
    }
    targets = [replace(own, array=replace(own.array, companions=coordinates)) for own in examples.targets]
    return replace(examples, targets=targets)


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
        writer, schema, cloud = WRITERS[file.suffix.lower()], self.clouds.schema, samples[0]
        if writer is new_mesh and cloud.path.suffix.lower() in MESHES:
            # Past the end of a time series, no file has arrays that are true at that time.
            like, with_data = (cloud.frames[0], True) if cloud.frames else (cloud.path, not schema.history)
            writer = partial(new_mesh, like=like, on_cells=schema.positions == [CELL_CENTERS], with_data=with_data)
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


@contextmanager
def writer_for(output: Path, clouds: Clouds, slabs: Slabs, origin: Attributes) -> Iterator[Write]:
    """Choose how predictions are stored. NetCDF and zarr keep a grid's axes, and a time series' times."""
    history, steps = clouds.schema.history, clouds.example(0).steps
    is_labelled, is_one_file = output.suffix.lower() in LABELLED, "*" not in output.name
    if is_labelled and is_one_file and clouds.grid is not None:
        with PredictionWriter(output, clouds.grid, slabs, attrs=origin) as writer:
            yield partial(_write_slabs, [writer], [0])
    elif is_labelled and history:
        if is_one_file and len(clouds.samples) > 1:
            raise _needs_star(output, "time series", len(clouds.samples))
        with ExitStack() as stack:
            writers = [
                stack.enter_context(PredictionWriter(file, with_coordinates(clouds, cloud), slabs, attrs=origin))
                for file, cloud in zip(output_files(output, clouds.samples), clouds.samples)
            ]
            yield partial(_write_slabs, writers, clouds.firsts)
    else:
        with PointWriter(output, predicted_frames(clouds) if history else clouds) as points:

            def write(indices: Sequence[int], step: int, rows: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
                for index in indices:
                    points.write(index * steps + step, *rows.get(index, np.empty((2, 0, 0))))

            yield write


def _write_slabs(
    writers: Sequence[PredictionWriter],
    firsts: Sequence[int],
    indices: Sequence[int],
    step: int,
    rows: Mapping[int, tuple[np.ndarray, np.ndarray]],
) -> None:
    """Give each writer those examples of a batch that follow its first one."""
    for writer, first in zip(writers, firsts):
        own = range(first, first + len(writer.examples))
        if any(index in own for index in indices):
            writer.write_examples({index - first: rows[index][1] for index in rows if index in own}, step=step)
