"""Writes predictions on a grid to NetCDF or zarr, one rank's slab at a time."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from .grid.examples import Examples, with_channels
from .grid.variables import VALID_TIME, valid_times, variables_of
from .io.arrays import Attributes, LazyArray, Region
from .io.output import Output
from .io.writers import CHUNK_VALUES, LABELLED, WRITERS, Create, NewArray, Put, write_vector
from .outline import plain_attrs, plain_values
from .slabs import Slabs

# Attributes that would be false of the predictions, or name variables that are not written.
NOT_COPIED = {
    *("actual_range", "valid_range", "valid_min", "valid_max", "least_significant_digit"),
    *("ancillary_variables", "bounds", "cell_measures", "climatology", "coordinates", "grid_mapping"),
}


class PredictionWriter(Output):
    """Writes a variable for each target of `examples`. All ranks enter it as a context manager, and call it alike.

    `members` adds an axis `member`. A forecast of several steps has an axis `lead_time`, as has one that asks for it.
    `attrs` are those of the whole file.
    """

    def __init__(
        self,
        path: str | Path,
        examples: Examples,
        slabs: Slabs,
        members: int | None = None,
        lead_time: bool = False,
        attrs: Attributes | None = None,
    ) -> None:
        path = Path(path).expanduser()
        if path.suffix.lower() not in LABELLED:
            raise UserError(f"cannot tell a format from the name {path}. End it in .nc or .zarr.")
        super().__init__(path, [path])
        self.examples, self.slabs, self.members, self._attrs = examples, slabs, members, attrs
        self._lead_time = bool(examples.history) and (lead_time or examples.steps > 1)
        self._puts: list[Put] = []

    def begin(self) -> None:
        create = self.opened.enter_context(WRITERS[self.path.suffix.lower()](self.folder / self.path.name, self._attrs))
        self._variables = variables = variables_of(self.examples, self.members, self._lead_time)
        for name, axis in {axis.name: axis for variable in variables for axis in variable.axes}.items():
            if axis.coordinate:
                write_vector(create, name, name, plain_values(axis.coordinate.values), copied(axis.coordinate.attrs))
        for name, array in {name: array for own in variables for name, array in own.companions.items()}.items():
            copy_array(create, name, array)
        dims = {axis.letter: axis for axis in variables[0].axes}
        taken = {name for own in variables for name in (own.name, *own.companions, *(axis.name for axis in own.axes))}
        if valid := valid_times(self.examples) if self._lead_time and VALID_TIME not in taken else None:
            sizes, values = {dims[letter].name: dims[letter].size for letter in "lt"}, plain_values(valid.values)
            attrs = {key: value for key, value in copied(valid.attrs).items() if key in ("units", "calendar")}
            create(NewArray(VALID_TIME, sizes, values.dtype, attrs | {"standard_name": "time"}))(
                (slice(None),) * 2, values
            )
        for variable in variables:
            attrs, projection = copied(variable.field.array.attrs), variable.field.array.attrs.get("grid_mapping")
            if projection in variable.companions:
                attrs["grid_mapping"] = projection
            if others := [name for name in variable.companions if name != projection] + [VALID_TIME] * bool(valid):
                attrs["coordinates"] = " ".join(others)
            sizes = {axis.name: axis.size for axis in variable.axes}
            self._puts.append(create(NewArray(variable.name, sizes, np.dtype("f4"), attrs, variable.chunks)))

    def write(self, indices: Sequence[int], values: np.ndarray, member: int = 0, step: int = 0) -> None:
        """Write this rank's slab of the batch `indices`: (example, channel, *region), in the data's units.

        NaN marks what is missing. `member` and `step` count from 0.
        """
        own, region = list(indices[self.slabs.rows(len(indices))]), self.slabs.region(self.examples.grid)
        expected = (len(own), self.examples.out_channels, *(part.stop - part.start for part in region))
        if values.shape != expected:
            raise ValueError(f"this rank's slab has shape {expected}, but the values have {values.shape}")
        self._write(own, values, member, step)

    def write_examples(self, slabs: Mapping[int, np.ndarray], step: int = 0) -> None:
        """Write this rank's slabs of any examples, by index, however they were dealt to the replicas."""
        self._write(list(slabs), np.array(list(slabs.values())), 0, step)

    def _write(self, own: list[int], values: np.ndarray, member: int, step: int) -> None:
        region = self.slabs.region(self.examples.grid)
        if not (0 <= member < (self.members or 1) and 0 <= step < self.examples.steps):
            raise ValueError(f"the output has no member {member} at step {step}")

        def write_slab(slab: np.ndarray, note: tuple[list[int], Region]) -> None:
            for index, example in zip(note[0], slab):
                sample, time = self.examples.position(index)
                place = {"m": member, "l": step, "n": sample, "t": time}
                for variable, put, (_, own) in zip(self._variables, self._puts, with_channels(self.examples.targets)):
                    for where, block in variable.as_stored(example[own], place, note[1]):
                        put(where, block)

        self.gather(values.astype(np.float32, copy=False), (own, region), write_slab)


def copied(attrs: Attributes) -> dict[str, object]:
    return {key: value for key, value in plain_attrs(attrs).items() if key not in NOT_COPIED and key[:1] != "_"}


def copy_array(create: Create, name: str, array: LazyArray) -> None:
    """Copy an array in bands of rows, since a coordinate may be as large as a field."""
    put = create(NewArray(name, dict(zip(array.dims or (), array.shape)), np.dtype("f8"), copied(array.attrs)))
    length, rows = array.shape[0] if array.shape else 1, max(CHUNK_VALUES // math.prod(array.shape[1:]), 1)
    for start in range(0, length, rows):
        band = (slice(start, min(start + rows, length)), *(slice(None) for _ in array.shape))[: len(array.shape)]
        put(band, array.read(band))
