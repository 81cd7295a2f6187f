"""Writes predictions to NetCDF or zarr, a slab at a time. Only rank 0 touches the output, so no disk is shared."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import UserError
from ..runtime import job
from .grid.examples import Examples, with_channels
from .grid.variables import CHUNK_VALUES, Variable, variables_of
from .io.arrays import FILE_LOCK, LazyArray, Region, reason
from .io.output import funnel
from .io.transforms import mirror
from .io.writers import STORES, Store
from .outline import plain_attrs, plain_values
from .slabs import Slabs

# Attributes that would be false of the predictions, or name variables that are not written.
NOT_COPIED = {
    *("actual_range", "valid_range", "valid_min", "valid_max", "least_significant_digit"),
    *("ancillary_variables", "bounds", "cell_measures", "climatology", "coordinates", "grid_mapping"),
}


class PredictionWriter:
    """A context manager, which all ranks enter and call alike. The output appears when it is left without an error.

    `members` adds an axis `member`. A forecast of several steps has an axis `lead_time`, as has one that asks for it.
    """

    def __init__(
        self, path: str | Path, examples: Examples, slabs: Slabs, members: int | None = None, lead_time: bool = False
    ) -> None:
        self.path, self.examples, self.slabs, self.members = Path(path).expanduser(), examples, slabs, members
        self._lead_time = bool(examples.history) and (lead_time or examples.steps > 1)
        self._partial = self.path.parent / f".{self.path.name}.{os.getpid()}.partial"
        self._store: Store | None = None
        self._variables: list[tuple[Variable, Any]] = []

    def __enter__(self) -> Self:
        self._on_rank_0(self._create)
        return self

    def write(self, indices: Sequence[int], values: np.ndarray, member: int = 0, step: int = 0) -> None:
        """`values` is this rank's slab of the batch `indices`: (example, channel, *region), in the data's units.

        NaN marks what is missing. `member` and `step` count from 0.
        """
        own, region = list(indices[self.slabs.rows(len(indices))]), self.slabs.region(self.examples.grid)
        expected = (len(own), self.examples.out_channels, *(part.stop - part.start for part in region))
        if values.shape != expected:
            raise ValueError(f"this rank's slab has shape {expected}, but the values have {values.shape}")
        if not (0 <= member < (self.members or 1) and 0 <= step < self.examples.steps):
            raise ValueError(f"the output has no member {member} at step {step}")

        def consume(slab: np.ndarray, note: tuple[list[int], Region]) -> None:
            with self._writing():
                for index, example in zip(note[0], slab):
                    sample, time = divmod(index, len(self.examples.starts))
                    self._put(example, {"m": member, "l": step, "n": sample, "t": time}, note[1])

        funnel(values, (own, region), consume)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._discard()  # without a message: the other ranks may be gone
        else:
            self._on_rank_0(self._finish)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with FILE_LOCK:
                yield
        except UserError:
            raise
        except Exception as error:  # the libraries follow no common type
            cause = getattr(error, "strerror", None) or reason(error)
            raise UserError(f"cannot write {self.path}: {cause}. Check the folder and its free space.") from error

    def _on_rank_0(self, action: Callable[[], None]) -> None:
        try:
            with job.together(), self._writing():
                if job.rank() == 0:
                    action()
        except BaseException:
            self._discard()
            raise

    def _check_free(self) -> None:
        if os.path.lexists(self.path):
            raise UserError(f"{self.path} already exists. Give another output, or remove this one.")

    def _create(self) -> None:
        if self.path.suffix.lower() not in STORES:
            raise UserError(f"cannot tell a format from the name {self.path}. End it in .nc or .zarr.")
        self._check_free()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        store = self._store = STORES[self.path.suffix.lower()](self._partial)
        variables = variables_of(self.examples, self.members, self._lead_time)
        for name, axis in {axis.name: axis for variable in variables for axis in variable.axes}.items():
            if axis.coordinate:
                values = plain_values(axis.coordinate.values)
                store.create(name, {name: axis.size}, values.dtype, copied(axis.coordinate.attrs), None)[:] = values
        for name, array in {name: array for own in variables for name, array in own.companions.items()}.items():
            copy_array(store, name, array)
        for variable in variables:
            attrs, projection = copied(variable.field.array.attrs), variable.field.array.attrs.get("grid_mapping")
            if projection in variable.companions:
                attrs["grid_mapping"] = projection
            if others := [name for name in variable.companions if name != projection]:
                attrs["coordinates"] = " ".join(others)
            sizes = {axis.name: axis.size for axis in variable.axes}
            self._variables.append(
                (variable, store.create(variable.name, sizes, np.dtype("f4"), attrs, variable.chunks))
            )

    def _put(self, example: np.ndarray, place: Mapping[str, int], region: Region) -> None:
        for (variable, stored), (_, channels) in zip(self._variables, with_channels(self.examples.targets)):
            parts = []
            for axis in variable.axes:
                if axis.letter == "x":
                    parts.append(mirror(region[axis.number], axis.size) if axis.flipped else region[axis.number])
                else:
                    start = place.get(axis.letter, 0)
                    parts.append(slice(start, axis.size if axis.letter == "c" else start + 1))
            block = example[channels].reshape([parts[i].stop - parts[i].start for i in variable.order])
            flips = tuple(i for i, axis in enumerate(variable.axes) if axis.flipped)
            stored[tuple(parts)] = np.flip(block.transpose(np.argsort(variable.order)), flips)

    def _finish(self) -> None:
        assert self._store
        self._store.close()
        self._check_free()
        self._partial.rename(self.path)
        self._store = None

    def _discard(self) -> None:
        if job.rank() == 0:
            with FILE_LOCK, suppress(Exception):  # what stopped the writing may well stop this too
                if self._store:
                    self._store.close()
            shutil.rmtree(self._partial, ignore_errors=True)
            with suppress(OSError):
                self._partial.unlink()


def copied(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in plain_attrs(attrs).items() if key not in NOT_COPIED and key[:1] != "_"}


def copy_array(store: Store, name: str, array: LazyArray) -> None:
    """In bands of rows, since a coordinate may be as large as a field."""
    stored = store.create(name, dict(zip(array.dims or (), array.shape)), np.dtype("f8"), copied(array.attrs), None)
    if not array.shape:
        stored[...] = array.read(())
        return
    rows = max(CHUNK_VALUES // int(np.prod(array.shape[1:])), 1)
    for start in range(0, array.shape[0], rows):
        band = (slice(start, min(start + rows, array.shape[0])), *[slice(None)] * (len(array.shape) - 1))
        stored[band] = array.read(band)
