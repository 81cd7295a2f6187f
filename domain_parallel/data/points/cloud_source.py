"""Decides which arrays of a point file are positions, inputs and targets, and which samples the file holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ..grid.source import MOST_LISTED
from ..io.arrays import LazyArray
from ..io.readers.meshes import CELL_CENTERS
from .samples import Column, FileCloud, Schema

POSITIONS = ("positions", "position", "pos", "points", "coordinates", "coords", "xyz", "vertices", "nodes", "mesh_pos")
INPUTS, TARGETS = ("x", "features", "inputs", "input"), ("y", "targets", "target", "outputs", "output")
MOST_CONSTANTS = 16  # in an array that is the same for all points


def groups_in(arrays: dict[str, LazyArray], positions: Sequence[str]) -> Iterator[tuple[str, dict[str, LazyArray]]]:
    """A file has a sample in each of its groups, if it has no positions at the top and they do."""
    wanted = positions[:1] or POSITIONS
    groups: dict[str, dict[str, LazyArray]] = {}
    for name, array in arrays.items():
        group, _, own = name.partition("/")
        groups.setdefault(group, {})[own] = array
    samples = [group for group, own in groups.items() if any(name in own for name in wanted)]
    if not samples or any(name in arrays for name in wanted):
        yield "", arrays
        return
    yield from ((group, groups[group]) for group in sorted(samples, key=lambda name: (len(name), name)))


@dataclass(frozen=True)
class PointSource:
    """The arrays of a file, or of one of its groups."""

    path: Path
    group: str
    arrays: dict[str, LazyArray]

    def error(self, problem: str) -> UserError:
        content = [f"{name} {array}" for name, array in self.arrays.items()]
        more = f" and {len(content) - MOST_LISTED} more" * (len(content) > MOST_LISTED)
        where = f"{self.path}{f', in {self.group},' * bool(self.group)}"
        return UserError(f"{problem}\n{where} holds: {', '.join(content[:MOST_LISTED]) or 'no array of numbers'}{more}")

    def usual(self, names: Sequence[str], key: str, taken: Sequence[str] = ()) -> list[str]:
        found = [name for name in names if name in self.arrays and name not in taken]
        if len(found) > 1:
            raise self.error(f"both {found[0]} and {found[1]} might be the {key}. Choose with data.{key}.")
        return found

    def choose(self, positions: Sequence[str], inputs: Sequence[str], targets: Sequence[str]) -> Schema:
        """From the keys, where they are given, and from the usual names."""
        positions = list(positions) or self.usual(POSITIONS, "positions")
        if not positions:
            raise self.error(
                "a model for points needs their positions, and finds no array named positions, pos, points or coords. "
                "Name one with data.positions, or several as data.positions=[x,y]. "
                "For fields on a grid, set data.positions=grid."
            )
        inputs = inputs or self.usual(INPUTS, "inputs", [*positions, *targets])
        others = [name for name in self.arrays if name not in (*positions, *inputs)]
        targets = targets or self.usual(TARGETS, "targets", [*positions, *inputs]) or others * (len(others) == 1)
        if not targets:
            raise self.error("it is not clear which arrays are to be predicted. Name them with data.targets.")
        for name in set(targets) & {*inputs, *positions}:
            raise self.error(f"{name} cannot be both given and predicted. Check data.inputs and data.targets.")
        _, places, columns = self._columns(positions, [*inputs, *targets])
        given, wanted = ({name: columns[name].shape for name in names} for names in (inputs, targets))
        return Schema(positions, sum(math.prod(column.shape) for column in places), given, wanted)

    def samples(self, name: str, schema: Schema, labelled: bool) -> list[FileCloud]:
        positions = schema.positions
        if positions[0] not in self.arrays and len(positions) == 1 and positions[0] in POSITIONS:
            positions = self.usual(POSITIONS, "positions") or positions  # formats differ in the name
        shapes = schema.inputs | (schema.targets if labelled else {})
        count, places, columns = self._columns(positions, list(shapes))
        if (dims := sum(math.prod(column.shape) for column in places)) != schema.dims:
            raise self.error(f"these positions have {dims} coordinates, but the first training sample's {schema.dims}.")
        for field, column in columns.items():
            if math.prod(column.shape) != math.prod(shapes[field]):
                raise self.error(
                    f"{field} {column.array} has {math.prod(column.shape)} channel(s), "
                    f"but {math.prod(shapes[field])} in the first training sample."
                )
            if field in schema.targets and "p" not in column.axes:
                raise self.error(f"the target {field} {column.array} has no value for each point. Check data.targets.")
        points = places[0].array.shape[places[0].axes.index("p")]
        inputs = [columns[field] for field in schema.inputs]
        targets = [columns[field] for field in schema.targets if labelled]
        names = [name] if count is None else [f"{name}_{sample}" for sample in range(count)]
        return [FileCloud(own, self.path, points, sample, places, inputs, targets) for sample, own in enumerate(names)]

    def _array(self, name: str, keys: str) -> LazyArray:
        if name not in self.arrays:
            raise self.error(f"there is no array '{name}'. Check {keys}.")
        if 0 in self.arrays[name].shape:
            raise self.error(f"{name} is empty. Leave this file out.")
        return self.arrays[name]

    def _places(self, names: Sequence[str]) -> list[Column]:
        """One array with the coordinates last, or one for each coordinate."""
        arrays = [self._array(name, "data.positions") for name in names]
        shape = arrays[0].shape
        channels = len(shape) > 1 and (len(names) == 1 or shape[-1] == 1)
        leading, dims = len(shape) - channels, len(names) * (shape[-1] if channels else 1)
        if leading not in (1, 2) or dims > 3 or any(array.shape != shape for array in arrays):
            raise self.error(
                f"the positions {', '.join(names)} must be (points, dims) or (samples, points, dims) with 1 to 3 dims, "
                "or an array (points) for each dim. Check data.positions."
            )
        return [Column(array, "np"[-leading:]) for array in arrays]

    def _columns(
        self, positions: Sequence[str], names: Sequence[str]
    ) -> tuple[int | None, list[Column], dict[str, Column]]:
        """The length of the axis of samples if there is one, the positions, and the fields."""
        places = self._places(positions)
        *counts, points = places[0].array.shape[: len(places[0].axes)]
        arrays = {name: self._array(name, "data.inputs and data.targets") for name in names}

        def is_stacked(shape: tuple[int, ...]) -> bool:
            """A tiny cloud may have as many channels as points."""
            return shape[1:2] == (points,) and (shape[0] != points or points > MOST_CONSTANTS or counts == [points])

        count = next(iter([*counts, *(a.shape[0] for a in arrays.values() if is_stacked(a.shape))]), None)
        columns = {}
        for name, array in arrays.items():
            first = next(iter(array.shape), 0)
            axes = "np" if is_stacked(array.shape) else "n" if first == count else "p" if first == points else ""
            columns[name] = column = Column(array, axes)
            if ("n" in axes and first != count) or ("p" not in axes and math.prod(column.shape) > MOST_CONSTANTS):
                cells = CELL_CENTERS in self.arrays and self.arrays[CELL_CENTERS].shape[0] == first
                remedy = "Check data.inputs and data.targets, or for fields on a grid set data.positions=grid."
                remedy = f"For values of cells, set data.positions={CELL_CENTERS}." if cells else remedy
                samples = f"{count} samples of " * (count is not None)
                raise self.error(
                    f"{name} {array} does not fit the {samples}{points} points of {positions[0]}. {remedy}"
                )
        return count, places, columns
