"""Time series on a fixed mesh or point set: in one file with an axis of time, or in a file for each time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..grid.examples import Examples, channels
from ..grid.fields import Field
from ..io.arrays import Arrays, AxisValues, LazyArray, Limit, missing
from ..io.dates import interval, seconds_in, tick
from ..io.readers.conventions import kind_of
from ..io.readers.meshes import CELL_CENTERS
from ..io.transforms import without_axis
from ..io.whole_files import MOST_CONSTANTS
from ..keys import DataKeys
from .cases import SIGNED_DISTANCE, Case, CaseFiles
from .cloud_source import POSITIONS, Found, PointSource, at_each_point, value_shape
from .connectivity import CELLS
from .frames import Frames, checksum_of, joined, times_in
from .samples import Cloud, Schema

SAME_STEP, EVEN_STEPS = 0.02, 0.1  # relative differences: solvers round their times, and adapt their steps
MOVES = "the points of {} move, and a forecast needs a fixed mesh or point set. Interpolate the frames onto one."


@dataclass(frozen=True)
class SeriesSource(PointSource):
    """Fields are (time, point, ...) or (sample, time, point, ...), and those without the time never change."""

    time_step: str | float | None = None  # as in the key
    frames: Frames | None = None  # if each time has a file
    fixed: Arrays = field(default_factory=dict)  # of those files' arrays, the ones that are alike in all
    times: np.ndarray | None = None  # if a collection gives them

    @classmethod
    def of_frames(
        cls,
        frames: Frames,
        files: Mapping[Path, Arrays],
        positions: Sequence[str],
        beside: CaseFiles,
        time_step: str | float | None,
    ) -> "SeriesSource":
        contents = [files[file] for file in frames.files]
        first = PointSource(frames.files[0], "", contents[0], beside)
        timed, fixed = joined(contents)
        for name in first.choose_positions([own for own in positions if own in contents[0] or own not in POSITIONS]):
            array = first._array(name, "data.positions")
            checksum = checksum_of(array)
            for file, own in zip(frames.files[1:], contents[1:]):
                if name not in own or own[name].shape != array.shape or checksum_of(own[name]) != checksum:
                    raise UserError(MOVES.format(f"{frames.files[0]} and {file}"))
            timed[name] = array
        # What follows from the geometry is the first frame's.
        timed |= {
            name: own for name, own in contents[0].items() if name in CELLS or own.cells or _is_computed(name, own)
        }
        times = np.array(frames.numbers) if frames.name.suffix.lower() == ".pvd" else None
        return cls(frames.files[0], "", timed, beside, time_step, frames, fixed, times)

    @property
    def case(self) -> Case:
        return Case(self.frames.name) if self.frames else super().case

    def has_time(self, positions: Sequence[str]) -> bool:
        """Whether an array has an axis ahead of the points."""
        names = [own for own in positions if own in self.arrays] or self.usual(POSITIONS, "positions")
        return bool(names) and bool(self._timed(names))

    def _timed(self, positions: Sequence[str]) -> list[str]:
        places, taken = self._places(positions)[0], (*positions, *CELLS, "points", CELL_CENTERS)
        location, names = "cell" if positions[0] == CELL_CENTERS else "point", []
        for name, own in self.arrays.items():
            axes = self._named_axes(own, places)
            is_timed = _ahead(own.shape, places.size("x")) if axes is None else {"t", "x"} <= {*axes}
            if is_timed and name not in taken and not own.is_auxiliary and own.location in ("", location):
                plain = name.removeprefix("cell_")
                names.append(plain if own.location == "cell" and plain in self.arrays else name)
        return names

    def _named_axes(self, array: LazyArray, positions: Field) -> str | None:
        """Go by the names of the axes, if the file has one for the time. All that are unknown are then channels."""

        def kinds(own: LazyArray) -> list[str | None]:
            return [kind_of(dim, own.coordinates.get(dim)) for dim in own.dims or ()]

        if not array.dims or not any("t" in kinds(own) for own in self.arrays.values()):
            return None
        axes = [kind if kind in ("n", "t") else "c" for kind in kinds(array)]
        fitting = [axis for axis, size in enumerate(array.shape) if size == positions.size("x") and axes[axis] == "c"]
        for axis in sorted(fitting, key=lambda axis: (array.dims or ())[axis] not in positions.grid_names)[:1]:
            axes[axis] = "x"
        return "".join(map(str, axes))

    def choose_series(self, positions: Sequence[str], data: DataKeys, history: int) -> Schema:
        """Choose the fields to forecast: those of `data.inputs` that change, or else all that do."""
        positions, further = self.choose_positions(positions), [*data.forcings, *data.diagnostics]
        names = [name for name in data.inputs if name not in further]
        if is_default := not names:
            names = [name for name in self._timed(positions) if name not in further]
        _, places, fields = self._fields(positions, [*names, *further])
        state = [name for name in names if {"t", "x"} <= {*fields[name].axes} and name not in self.fixed]
        if not state:
            raise self.error(
                "task=forecast needs a field that changes, as (time, points, ...) or in a numbered file for each time. "
                f"Name it in data.inputs{f', or set data.positions={CELL_CENTERS}' * (CELL_CENTERS in self.arrays)}."
            )
        inputs = [*(name for name in names if name not in state and not is_default), *data.forcings]
        given, wanted = (
            {own: value_shape(fields[own]) for own in side} for side in (inputs, [*state, *data.diagnostics])
        )
        if is_default and SIGNED_DISTANCE in self.beside.names:
            given[SIGNED_DISTANCE] = []
        forcings = [name for name in inputs if "t" in fields[name].axes and name not in self.fixed]
        time = fields[state[0]].time
        step = _step_of(time) * self._stride(time, None) if time and interval(time) else None
        return Schema(positions, channels(places), given, wanted, history, len(data.diagnostics), forcings, step)

    def _with_axes(self, places: list[Field], arrays: Arrays) -> Found:
        points = places[0].size("x")
        named = {name: axes for name, array in arrays.items() if (axes := self._named_axes(array, places[0]))}
        fields = {name: self._field(name, arrays[name], axes) for name, axes in named.items()}
        leads = {name: _ahead(array.shape, points) for name, array in arrays.items()}
        for name, own in fields.items():
            if "x" not in own.axes and own.size("c") > MOST_CONSTANTS:
                raise self._misfit(name, own.array, places[0], "")
            leads[name] = tuple(own.size(letter) for letter in "nt" if letter in own.axes and "t" in own.axes)
        longest = max((lead for lead in leads.values() if lead), key=lambda lead: (len(lead), lead), default=(1,))
        count, frames = (None, *longest)[-2:]
        assert frames is not None
        time = self._time(frames)
        for name, array in (item for item in arrays.items() if item[0] not in named):
            is_scalar = (lead := leads[name]) is None
            options = {(frames,): "t"} | ({(count,): "n", (count, frames): "nt"} if count else {}) | {(): ""}
            if lead is None:
                lead = max((own for own in options if array.shape[: len(own)] == own), key=len)
            while lead not in options and lead[0] == 1:
                array, lead = without_axis(array, 0), lead[1:]
            own = self._field(name, array, options.get(lead, "") + "x" * (not is_scalar))
            if lead not in options or (is_scalar and own.size("c") > MOST_CONSTANTS):
                raise self._misfit(name, array, places[0], f"{f'{count} samples of ' * bool(count)}{frames} frames of ")
            fields[name] = _labelled(own, time)
        return count, [self._at_rest(own, count) for own in places], fields

    def _at_rest(self, positions: Field, count: int | None) -> Field:
        """Take the first frame's positions, if they are repeated for each."""
        if "n" not in positions.axes or (length := positions.size("n")) == count:
            return positions
        first, *others = (without_axis(positions.array, 0, frame) for frame in (0, length // 3, length - 1))
        if any(checksum_of(own) != checksum_of(first) for own in others):
            raise UserError(MOVES.format(self.path))
        return replace(positions, array=first, axes=positions.axes[1:])

    def _time(self, frames: int) -> AxisValues | None:
        if self.times is not None:
            return AxisValues(self.times)
        found = times_in(self.arrays, frames)
        return AxisValues(found[1], self.arrays[found[0]].attrs) if found else None

    def _stride(self, time: AxisValues | None, trained: float | None) -> int:
        """Count the file's frames in a step of the model. Without times, `data.time_step` is that count."""
        own = _step_of(time) if time and interval(time) else None
        if own and trained:
            wanted, source = trained, f"the first training sample has a time step of {trained:g}"
        else:
            step, source = self.time_step or own or 1, f"data.time_step is {self.time_step}"
            if isinstance(step, str) and not tick(time):
                raise UserError(f"{source}, but {self.path} has no dates. Give a number in the units of its times.")
            wanted = seconds_in(step) if isinstance(step, str) else step * ((self.time_step and tick(time)) or 1)
        ratio = wanted / (own or 1)
        if abs(ratio - round(ratio)) > SAME_STEP * ratio:
            raise UserError(f"{source}, which is no multiple of the step of {own or 1:g} in {self.path}.")
        return round(ratio)

    def _clouds(
        self, name: str, schema: Schema, labelled: bool, limit: Limit, found: Found, further: Callable[[str], Field]
    ) -> list[Cloud]:
        count, places, fields = found
        for own in fields:
            is_timed = own in schema.targets or own in schema.forcings
            if not is_timed and own in self.fixed and "t" in fields[own].axes:
                fields[own] = replace(fields[own], array=without_axis(fields[own].array, 0), axes=fields[own].axes[1:])
            if is_timed != ("t" in fields[own].axes):
                raise self.error(
                    f"{own} {'changed' if is_timed else 'did not change'} with time in the first training sample."
                )
        lead, (points,) = fields[next(iter(schema.targets))], places[0].grid
        stride = self._stride(lead.time, schema.time_step)
        # A forecast from the end of the file needs its last frame.
        kept = np.arange(0 if labelled else (lead.size("t") - 1) % stride, lead.size("t"), stride)

        def thinned(own: Field) -> Field:
            return own.taken(own.axes.index("t"), kept) if stride > 1 and "t" in own.axes else own

        leading = "ntx" if count else "tx"
        for own in schema.targets.keys() - fields.keys():
            absent = missing((*map(lead.size, leading), *schema.targets[own]))
            dims = dict(zip(lead.axes, lead.dims))
            fields[own] = _labelled(self._field(own, absent, leading), lead.time, dims)
        targets = [thinned(fields[own]) for own in schema.targets]
        given = [at_each_point(thinned(fields[own]), points) for own in schema.inputs]
        inputs, history = [*targets[: len(schema.state)], *given, *places], schema.history
        if (times := range(history, len(kept) + (not labelled))).stop <= history:
            raise UserError(
                f"task.history={history} needs at least {history + labelled} frames, but {self.case} has {len(kept)}."
            )
        examples = Examples(
            inputs, targets, history, [0], times, 1, labelled, limit=limit, diagnostics=schema.diagnostics
        )
        examples = replace(examples, warnings=self._uneven(targets[0].time))
        files = [self.frames.files[frame] for frame in kept] if self.frames else []
        return [
            self._cloud(name, replace(examples, samples=[i]), 0, i, found, lambda own: thinned(further(own)))._replace(
                frames=files
            )
            for i in range(count or 1)
        ]

    def _uneven(self, time: AxisValues | None) -> tuple[str, ...]:
        """Dates have their gaps skipped, as on a grid. Other times may be uneven for many reasons."""
        steps = np.diff(time.values if time else self.frames.numbers if self.frames else [])
        if tick(time) or not len(steps) or np.ptp(steps) <= EVEN_STEPS * np.median(steps):
            return ()
        return (
            f"the frames of {self.case} are from {steps.min():g} to {steps.max():g} apart, "
            "but are taken for equal steps. Is one missing?",
        )


def _is_computed(name: str, array: LazyArray) -> bool:
    return array.is_auxiliary and name.startswith(("point_", "cell_"))


def _ahead(shape: tuple[int, ...], points: int) -> tuple[int, ...] | None:
    """Return the sizes ahead of the axis of points, if there is one. A few points may be as many as the channels."""
    places = [axis for axis, size in enumerate(shape[:3]) if size == points]
    return shape[: places[-1 if points > MOST_CONSTANTS else min(1, len(places) - 1)]] if places else None


def _step_of(time: AxisValues) -> float:
    return (interval(time) or 1) * (tick(time) or 1)


def _labelled(own: Field, time: AxisValues | None, like: Mapping[str, str] | None = None) -> Field:
    """Name the axes of an array that does not, and give it the times."""
    if own.array.dims:
        return own
    names = {letter: (like or {}).get(letter, name) for letter, name in zip("ntx", ("sample", "time", "point"))}
    dims = tuple(names.get(letter) or f"{own.name}_{dim}" for letter, dim in zip(own.axes, own.dims))
    return replace(
        own, array=replace(own.array, dims=dims, coordinates={names["t"]: time} if time and "t" in own.axes else {})
    )
