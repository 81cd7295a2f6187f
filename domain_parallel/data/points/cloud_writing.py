"""Writes predictions at points, in the input's order. Only rank 0 touches the output, a rank's share at a time."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np

from ...errors import UserError
from ...runtime import job
from ..grid.variables import CHUNK_VALUES, unused
from ..io.arrays import FILE_LOCK, reason
from ..io.output import funnel
from ..io.readers.meshes import MESHES, one_mesh
from .samples import Cloud, Clouds
from .sinks import SINKS, Append, Sink


def output_files(output: Path, samples: Sequence[Cloud]) -> list[Path]:
    """Each sample's file. A star stands for its name, and a folder takes files of the input's format."""
    if not output.suffix and "*" not in output.name:
        suffixes = [cloud.path.suffix if cloud.path.suffix.lower() in SINKS else ".npz" for cloud in samples]
        return [output / (cloud.name + suffix) for cloud, suffix in zip(samples, suffixes)]
    if output.suffix.lower() not in SINKS:
        raise UserError(f"cannot tell a format from the name {output}. End it in one of {', '.join(SINKS)}.")
    if output.suffix.lower() in MESHES and len(samples) > 1 and "*" not in output.name:
        raise UserError(
            f"a {output.suffix} file holds one sample, but there are {len(samples):,}. "
            f"Let a star stand for their names, as in 'output={output.with_suffix('') / f'*{output.suffix}'}'."
        )
    return [output.with_name(output.name.replace("*", cloud.name)) for cloud in samples]


class PointWriter:
    """A context manager, which all ranks enter and call alike. The files appear when it is left without an error."""

    def __init__(self, output: str | Path, clouds: Clouds) -> None:
        self.output, self.clouds = Path(output).expanduser(), clouds
        self.files = output_files(self.output, clouds.samples)
        self._samples: dict[Path, list[Cloud]] = {}
        for file, cloud in zip(self.files, clouds.samples):
            self._samples.setdefault(file, []).append(cloud)
        self._partial = self.files[0].parent / f".predictions.{os.getpid()}.partial"
        self._sink: Sink | None = None

    def __enter__(self) -> Self:
        with job.together(), self._writing():
            if job.rank() == 0:
                self._check_free()
                self._partial.mkdir(parents=True)
        return self

    def write(self, index: int, values: np.ndarray | None) -> None:
        """`values` is this rank's rows (channel, point) of a sample, if it has a part in it. Samples come in order."""
        cloud, schema = self.clouds.samples[index], self.clouds.schema
        with job.together(), self._writing():
            if job.rank() == 0:
                self._begin(cloud, self.files[index])
        for name, channels in schema.target_channels().items():
            self._write_field(cloud, name, np.empty(0) if values is None else values[channels].T)

    def _begin(self, cloud: Cloud, file: Path) -> None:
        schema = self.clouds.schema
        with one_mesh():
            if self._sink is None or self._sink.path.name != file.name:
                self._close()
                self._sink = SINKS[file.suffix.lower()](self._partial / file.name, self._samples[file], schema)
            name = unused(schema.positions[0] if len(schema.positions) == 1 else "positions", schema.targets)
            append = self._sink.array(cloud, name, (cloud.points, schema.dims), np.dtype("f8"))
            for start in range(0, cloud.points, CHUNK_VALUES):
                append(cloud.positions(slice(start, min(start + CHUNK_VALUES, cloud.points))).T)

    def _write_field(self, cloud: Cloud, name: str, rows: np.ndarray) -> None:
        shape = self.clouds.schema.targets[name]
        append: Append | None = None

        def consume(block: np.ndarray, _: None) -> None:
            nonlocal append
            assert self._sink
            with self._writing():
                append = append or self._sink.array(cloud, name, (cloud.points, *shape), block.dtype)
                append(block.reshape(-1, *shape))

        funnel(rows, None, consume)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure:  # otherwise no message: the other ranks may be gone
                with job.together(), self._writing(), one_mesh():
                    if job.rank() == 0:
                        self._close()
                        self._check_free()
                        for file in self._samples:
                            (self._partial / file.name).rename(file)
        finally:
            if job.rank() == 0:
                with FILE_LOCK, suppress(Exception):  # what stopped the writing may well stop this too
                    self._close()
                shutil.rmtree(self._partial, ignore_errors=True)

    def _close(self) -> None:
        sink, self._sink = self._sink, None
        if sink:
            sink.close()

    def _check_free(self) -> None:
        for file in filter(os.path.lexists, self._samples):
            raise UserError(f"{file} already exists. Give another output, or remove this one.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with FILE_LOCK:
                yield
        except UserError:
            raise
        except Exception as error:  # the libraries follow no common type
            cause = getattr(error, "strerror", None) or reason(error)
            raise UserError(f"cannot write {self.output}: {cause}. Check the folder and its free space.") from error
