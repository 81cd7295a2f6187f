"""Decides which arrays of a point file are positions, inputs and targets, and which samples the file holds."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import UserError
from ..grid.examples import Examples, channels
from ..grid.fields import Field
from ..io.arrays import Arrays, LazyArray, Limit, content_error, missing
from ..io.readers.meshes import CELL_CENTERS, COMPUTED
from ..io.transforms import broadcast, with_axis
from ..io.whole_files import MOST_CONSTANTS
from .cases import SIGNED_DISTANCE, Case, CaseFiles
from .connectivity import cells_of
from .samples import Cloud, Schema

POSITIONS = ("positions", "position", "pos", "points", "coordinates", "coords", "xyz", "vertices", "nodes", "mesh_pos")
INPUTS, TARGETS = ("x", "features", "inputs", "input"), ("y", "targets", "target", "outputs", "output")
REMEDIES = {
    **dict.fromkeys(
        COMPUTED,
        "It is computed only for a mesh whose cells are all plain polygons. Take out any lines, and turn strips, "
        "quadratic cells or a structured grid into triangles, as ParaView's Triangulate does.",
    ),
    SIGNED_DISTANCE: "Give the surface that it is measured to with data.surface.",
}

Found = tuple[int | None, list[Field], dict[str, Field]]  # the length of any axis of samples, the positions, the fields


def groups_in(arrays: Arrays, positions: Sequence[str]) -> Iterator[tuple[str, Arrays]]:
    """Yield the groups that have positions, by name; or the whole file, if it has positions at the top or nowhere."""
    wanted = positions[:1] or POSITIONS
    groups: dict[str, Arrays] = {}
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
    arrays: Arrays
    beside: CaseFiles = field(default_factory=CaseFiles)

    @property
    def case(self) -> Case:
        return Case(self.path, self.group)

    def error(self, problem: str) -> UserError:
        error = content_error(problem, f"{self.path}, in {self.group}," if self.group else self.path, self.arrays)
        if table := self.beside.table_path:
            return UserError(f"{error}{content_error('', table, self.beside.outlined())}")
        return error

    def usual(self, names: Sequence[str], key: str, taken: Sequence[str] = ()) -> list[str]:
        found = [name for name in names if name in self.arrays and name not in taken]
        found = [name for name in found if key == "positions" or not self.arrays[name].is_auxiliary]
        if len(found) > 1:
            raise self.error(f"both {found[0]} and {found[1]} might be the {key}. Choose with data.{key}.")
        return found

    def choose_positions(self, stated: Sequence[str]) -> list[str]:
        positions = list(stated) or self.usual(POSITIONS, "positions")
        if not positions:
            raise self.error(
                "a model for points needs their positions, and finds no array named positions, pos, points or coords. "
                "Name one with data.positions, or several as data.positions=[x,y]. "
                "For fields on a grid, set data.positions=grid."
            )
        return positions

    def choose(self, positions: Sequence[str], inputs: Sequence[str], targets: Sequence[str]) -> Schema:
        """Choose the arrays: by the keys where they are given, and otherwise by the usual names."""
        positions, distance = self.choose_positions(positions), {SIGNED_DISTANCE} & {*self.beside.names}
        inputs = inputs or [*self.usual(INPUTS, "inputs", [*positions, *targets]), *distance]
        taken = (*positions, *inputs, *(("points", CELL_CENTERS) if CELL_CENTERS in self.arrays else ()))
        others = [name for name, own in self.arrays.items() if name not in taken and not own.is_auxiliary]
        targets = targets or self.usual(TARGETS, "targets", [*positions, *inputs])
        if not (targets := targets or (others if len(others) == 1 else [])):
            raise self.error("it is not clear which arrays are to be predicted. Name them with data.targets.")
        for name in set(targets) & {*inputs, *positions}:
            raise self.error(f"{name} cannot be both given and predicted. Check data.inputs and data.targets.")
        _, places, fields = self._fields(positions, [*inputs, *targets])
        given, wanted = ({name: value_shape(fields[name]) for name in names} for names in (inputs, targets))
        return Schema(positions, channels(places), given, wanted)

    def samples(self, name: str, schema: Schema, labelled: bool, limit: Limit) -> list[Cloud]:
        """Return the samples here, having checked that they fit `schema`."""
        positions = schema.positions
        if positions[0] not in self.arrays and len(positions) == 1 and positions[0] in POSITIONS:
            positions = self.usual(POSITIONS, "positions") or positions  # formats differ in the name
        shapes = schema.inputs | (schema.targets if labelled else schema.state)
        count, places, fields = self._fields(positions, list(shapes))
        if (dims := channels(places)) != schema.dims:
            raise self.error(f"these positions have {dims} coordinates, but the first training sample's {schema.dims}.")
        for own, found in fields.items():
            if (width := found.size("c")) != (first := math.prod(shapes[own])):
                raise self.error(
                    f"{own} {found.array} has {width} channel(s), but {first} in the first training sample."
                )
            if own in schema.targets and "x" not in found.axes:
                raise self.error(f"the target {own} {found.array} has no value for each point. Check data.targets.")

        @functools.cache
        def further(own: str) -> Field:
            return self._fields(positions, [*shapes, own])[2][own]

        return self._clouds(name, schema, labelled, limit, (count, places, fields), further)

    def _clouds(
        self, name: str, schema: Schema, labelled: bool, limit: Limit, found: Found, further: Callable[[str], Field]
    ) -> list[Cloud]:
        count, places, fields = found
        (points,) = places[0].grid
        for own in schema.targets.keys() - fields.keys():
            fields[own] = self._field(own, missing((points, *schema.targets[own])), "x")
        inputs = [at_each_point(fields[own], points) for own in schema.inputs] + places
        targets = [fields[own] for own in schema.targets]
        examples = Examples(inputs, targets, 0, range(count or 1), range(1), labelled=labelled, limit=limit)
        return [self._cloud(name, examples, i, i, found, further) for i in examples.samples]

    def _cloud(
        self, name: str, examples: Examples, number: int, sample: int, found: Found, further: Callable[[str], Field]
    ) -> Cloud:
        count, places, _ = found
        own = sample if "n" in places[0].axes else 0
        cells = places[0].array.cells or cells_of(self.arrays, places, own, self.path)
        geometry = self.path, self.group, own
        return Cloud(name if count is None else f"{name}_{sample}", examples, number, geometry, cells, further)

    def _field(self, name: str, array: LazyArray, leading: str) -> Field:
        return Field(name, array, leading.ljust(len(array.shape), "c"), self.path)

    def _array(self, name: str, keys: str) -> LazyArray:
        if name not in self.arrays:
            table = "" if self.beside.table_path else " A table with the cases' parameters is given by data.cases."
            raise self.error(f"there is no array '{name}'. {REMEDIES.get(name) or f'Check {keys}.{table}'}")
        if 0 in self.arrays[name].shape:
            raise self.error(f"{name} is empty. Leave this file out.")
        return self.arrays[name]

    def _places(self, names: Sequence[str]) -> list[Field]:
        """Return the positions: one array with the coordinates last, or one for each coordinate."""
        arrays = [self._array(name, "data.positions") for name in names]
        shape = arrays[0].shape
        has_channels = len(shape) > 1 and (len(names) == 1 or shape[-1] == 1)
        leading, dims = (len(shape) - 1, len(names) * shape[-1]) if has_channels else (len(shape), len(names))
        if leading not in (1, 2) or dims > 3 or any(array.shape != shape for array in arrays):
            raise self.error(
                f"the positions {', '.join(names)} must be (points, dims) or (samples, points, dims) with 1 to 3 dims, "
                "or an array (points) for each dim. Check data.positions."
            )
        return [self._field(name, array, "nx"[-leading:]) for name, array in zip(names, arrays)]

    def _fields(self, positions: Sequence[str], names: Sequence[str]) -> Found:
        places, added = self._places(positions), [name for name in names if name in self.beside.names]
        for name in (name for name in added if name in self.arrays):
            raise self.error(f"{name} is in this file, and data.cases or data.surface gives it too. Rename one.")
        location = "cell" if positions[0] == CELL_CENTERS else places[0].array.location
        arrays = {name: self._array_at(name, location or "point") for name in names if name not in added}
        count, places, fields = self._with_axes(places, arrays)
        return count, places, fields | {name: self.beside.field(name, self.case, count, places) for name in added}

    def _array_at(self, name: str, location: str) -> LazyArray:
        """A mesh may have an array of one name at its points and on its cells. The second is then `cell_NAME`."""
        own, other = self.arrays.get(name), self.arrays.get(f"{location}_{name}")
        if own and own.location in ("", location):
            return self._array(name, "data.inputs and data.targets")
        if other and other.location == location:
            return other
        if own:
            remedy = f"set data.positions={CELL_CENTERS}" if own.location == "cell" else "leave data.positions out"
            raise self.error(f"{name} {own} has no value for each {location}. For values of {own.location}s, {remedy}.")
        return self._array(name, "data.inputs and data.targets")

    def _with_axes(self, places: list[Field], arrays: Arrays) -> Found:
        """Tell from their shapes what the arrays' axes mean."""
        *counts, points = places[0].array.shape[: places[0].axes.index("x") + 1]

        def is_stacked(shape: tuple[int, ...]) -> bool:
            """Whether the samples come ahead of the points. A tiny cloud may have as many channels as points."""
            return shape[1:2] == (points,) and (shape[0] != points or points > MOST_CONSTANTS or counts == [points])

        count = next(iter([*counts, *(a.shape[0] for a in arrays.values() if is_stacked(a.shape))]), None)
        fields = {}
        for name, array in arrays.items():
            first = next(iter(array.shape), 0)
            axes = "nx" if is_stacked(array.shape) else "n" if first == count else "x" if first == points else ""
            fields[name] = own = self._field(name, array, axes)
            if ("n" in axes and first != count) or ("x" not in axes and own.size("c") > MOST_CONSTANTS):
                raise self._misfit(name, array, places[0], "" if count is None else f"{count} samples of ")
        return count, places, fields

    def _misfit(self, name: str, array: LazyArray, positions: Field, samples: str) -> UserError:
        remedy = "Check data.inputs and data.targets, or for fields on a grid set data.positions=grid."
        return self.error(
            f"{name} {array} does not fit the {samples}{positions.size('x')} points of {positions.name}. {remedy}"
        )


def value_shape(field: Field) -> list[int]:
    return [field.array.shape[axis] for axis in field.where("c")]


def at_each_point(field: Field, points: int) -> Field:
    """Repeat a field that is the same at all points."""
    if "x" in field.axes:
        return field
    array = with_axis(field.array, len(field.axes), "x", "point")
    return replace(field, array=broadcast(array, (*field.array.shape, points)), axes=field.axes + "x")
