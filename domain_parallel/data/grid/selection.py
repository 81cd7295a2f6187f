"""Choosing levels, regions and frames by their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...errors import UserError
from ..io.arrays import AxisValues, listed
from ..io.dates import Label, between, calendar, continued, in_units_of, interval, same_step, span_text, step_text, tick
from ..io.readers.conventions import is_level, kind_of
from .fields import Field, agree, levels_of

Labels = Label | Sequence[Label]


def names_axis(key: str, field: Field, axis: int) -> bool:
    """Whether a key is an axis's name, or says what it is: `level`, `time`, `latitude` or `longitude`."""
    dim, coordinate, kind = field.dims[axis], field.array.coordinate(axis), kind_of(key, None)
    if key.lower() == dim.lower() or (key == "level" and is_level(dim, coordinate)):
        return True
    return (
        field.axes[axis] == "t"
        if kind == "t"
        else kind in ("latitude", "longitude") and kind == kind_of(dim, coordinate)
    )


def ends_of(key: str, labels: Labels) -> tuple[Label, Label]:
    ends = list(labels) if isinstance(labels, Sequence) and not isinstance(labels, str) else [labels] * 2
    if len(ends) != 2:
        raise UserError(f"{key} must be a first and a last label, such as [2019-03-01,2019-03-20] or [30,60].")
    return ends[0], ends[1]


def places_of(labels: Sequence[object], coordinate: AxisValues) -> list[int | None]:
    """Find each label on an axis. Pressures are in hPa, or if more are found that way, in the file's units."""

    def place(label: object, values: np.ndarray) -> int | None:
        if coordinate.is_numeric and isinstance(label, int | float):
            hits = np.isclose(values, label, 1e-6, 0)
        else:
            texts = (v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in coordinate.values.tolist())
            hits = np.array([text == str(label) for text in texts])
        return int(hits.argmax()) if hits.any() else None

    forms = [levels_of(coordinate), coordinate.values]
    if coordinate.values.dtype.kind == "f":  # as the names of channels round them
        forms.append(np.array([float(f"{value:g}") for value in forms[0]]))
    readings = ([place(label, values) for label in labels] for values in forms)
    return min(readings, key=lambda places: places.count(None))


def with_coordinate(field: Field, axis: int, coordinate: AxisValues) -> Field:
    coordinates = {**field.array.coordinates, field.dims[axis]: coordinate}
    return replace(field, array=replace(field.array, coordinates=coordinates))


def _selected(field: Field, axis: int, key: str, labels: Labels) -> Field:
    """Channels and samples go by a list of labels, and the grid by its two ends. Without labels, indices count."""
    coordinate = field.array.coordinate(axis) or AxisValues(np.arange(field.array.shape[axis]))
    held = ", ".join(listed([str(value) for value in coordinate.values.tolist()]))
    if field.axes[axis] != "x" or key == "data.select.level":  # an ocean's depths may be an axis of the grid
        wanted = list(labels) if isinstance(labels, Sequence) and not isinstance(labels, str) else [labels]
        places = places_of(wanted, coordinate)
        if None in places or len(set(places)) < max(len(places), 1):
            raise UserError(f"{key}={wanted} must be distinct labels, and {field.name} in {field.path} has: {held}.")
        return field.taken(axis, np.array(places))
    ends = ends_of(key, labels)
    if not coordinate.is_numeric or not all(isinstance(end, int | float) for end in ends):
        raise UserError(f"{key} must be two numbers, such as [30,60], for an axis of numbers.")
    first, last = np.array(ends, np.float64)
    values, slack = coordinate.values.astype(np.float64), 1e-4 * abs(interval(coordinate) or 1)
    if is_circle := kind_of(field.dims[axis], coordinate) == "longitude":  # eastwards from the first end
        values = first - slack + (values - first + slack) % 360
        last += 360 * (last < first)
    inside = np.flatnonzero((values >= min(first, last) - slack) & (values <= max(first, last) + slack))
    if not len(inside):
        raise UserError(f"{key}={list(ends)} holds no point of {field.name} in {field.path}, which has: {held}.")
    if not is_circle:
        return field.taken(axis, inside)
    inside = inside[values[inside].argsort(stable=True)]
    turns = np.round((values[inside] - coordinate.values[inside]) / 360)
    return with_coordinate(
        field.taken(axis, inside), axis, replace(coordinate, values=coordinate.values[inside] + 360 * turns)
    )


@dataclass(frozen=True)
class Step:
    """The time from one frame to the next that a data set must have."""

    size: float
    in_seconds: bool  # otherwise in the units of the file's times
    source: str  # of this demand, for a message
    through: AxisValues | Label = None  # a time that the frames keep in step with, if the file has such frames


@dataclass(frozen=True)
class Selection:
    labels: Mapping[str, Labels]  # by axis: `data.select`
    step: Step | None = None
    is_complete: bool = True  # whether a key that no axis answers to is an error
    has_dates: bool = True  # whether the labels of the time apply

    def without_time(self) -> "Selection":
        """For another file than that of training."""
        return Selection(self.labels, is_complete=False, has_dates=False)

    def apply(self, fields: Sequence[Field], forcings: Sequence[str] = ()) -> list[Field]:
        """Select from each field. The `forcings` may have other frames than the rest, so long as they have theirs."""
        fields, span = list(fields), None
        for key, labels in self.labels.items():
            axes = [
                (i, axis) for i, own in enumerate(fields) for axis in range(len(own.axes)) if names_axis(key, own, axis)
            ]
            if not axes and self.is_complete:
                names = ", ".join(dict.fromkeys(dim for field in fields for dim in field.dims))
                raise UserError(f"data.select names '{key}', but the axes of the fields are: {names}.")
            for i, axis in axes:
                if fields[i].axes[axis] != "t":
                    fields[i] = _selected(fields[i], axis, f"data.select.{key}", labels)
                elif self.has_dates:
                    span = key, *ends_of(f"data.select.{key}", labels)
        timed = [field for field in fields if "t" in field.axes]
        if not (lead := next((field for field in timed if field.name not in forcings), None)):
            if self.step and self.is_complete:
                raise UserError(f"{self.step.source} needs fields with an axis of time.")
            return fields
        frames, step = self._frames(lead, span)

        def chosen(field: Field) -> Field:
            if "t" not in field.axes or field.size("t") != lead.size("t"):
                return field
            field = field.taken(field.axes.index("t"), frames) if len(frames) < lead.size("t") else field
            return (
                with_coordinate(field, field.axes.index("t"), replace(field.time, step=step)) if field.time else field
            )

        time = chosen(lead).time

        def by_dates(field: Field) -> Field:
            if not (time and tick(time) and tick(field.time)):
                return chosen(field)
            if field.name in forcings:
                return at_times(field, time)
            if not (span or self.step) or agree(lead.time, field.time):
                return chosen(field)
            # Its file has another period or step, but may well have the frames that are selected.
            if not (found := at_times(field, time)).runs_on:
                return field
            axis = field.axes.index("t")
            return with_coordinate(replace(found.taken(axis, np.arange(len(frames))), runs_on=False), axis, time)

        return list(map(by_dates, fields))

    def _frames(self, lead: Field, span: tuple[str, Label, Label] | None) -> tuple[np.ndarray, float | None]:
        """Return the frames to keep, and the step between them in the units of the time."""
        time, frames, step = lead.time, np.arange(lead.size("t")), self.step
        if span:
            frames = np.array(between(time or AxisValues(frames), *span[1:], f"data.select.{span[0]}"), int)
            if not len(frames):
                held = span_text(time or AxisValues(np.arange(lead.size("t"))))
                raise UserError(f"data.select.{span[0]} holds no frame of {lead.path}, which runs from {held}.")
        if step is None or (step.in_seconds and not tick(time) and not self.is_complete):
            return frames, interval(time)
        if step.in_seconds and not tick(time):
            raise UserError(
                f"{step.source} needs dates, which {lead.path} lacks. Give a number in the units of its time."
            )
        time = time or AxisValues(np.arange(lead.size("t")))
        unit = (tick(time) or 1) if step.in_seconds else 1
        wanted, own = step.size / unit, interval(time)
        if own is None or own <= 0 or same_step(own * unit, step.size):
            return frames, own or wanted
        if wanted < own or abs(wanted / own - round(wanted / own)) > 1e-3:
            raise UserError(
                f"{step.source} needs a time step of {step_text(time, wanted)}, or one that divides it, "
                f"but the frames of {lead.path} are {step_text(time, own)} apart."
            )
        values, anchors = time.values[frames].astype(np.float64), []
        if isinstance(step.through, AxisValues):
            anchors = list(in_units_of(time, step.through)) if calendar(time) == calendar(step.through) else []
        elif step.through is not None:
            anchors = list(time.values[between(time, step.through, step.through, "start")][:1])
        steps = ((values - anchor) / wanted for anchor in (*anchors, values[0]))
        return next(frames[hits] for n in steps if (hits := np.abs(n - n.round()) < 0.1 * own / wanted).any()), wanted


def at_times(forcing: Field, time: AxisValues) -> Field:
    """Take a forcing's frames at these times, and at as many of those that follow as it has."""
    own = forcing.time
    assert own is not None
    if calendar(own) != calendar(time):
        return forcing
    wanted = continued(time, np.arange(len(time.values) + forcing.size("t")))
    wanted, held = time.values if wanted is None else wanted, in_units_of(time, own).astype(np.float64)
    slack = (interval(time) or 1) / 100
    places = np.minimum(held.searchsorted(wanted - slack), len(held) - 1)
    count = int(np.cumprod(np.abs(held[places] - wanted) <= slack).sum())
    if count < len(time.values):
        raise UserError(
            f"{forcing.name} in {forcing.path} runs from {span_text(own)}, and lacks frames of the other fields, "
            f"which run from {span_text(time)}. Narrow them with data.select."
        )
    return replace(forcing.taken(forcing.axes.index("t"), places[:count]), runs_on=True)
