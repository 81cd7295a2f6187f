"""Every other file that a run meets is read as its training data was, by label, or else objected to. It happens here.

Levels, the order of the grid and the time step are aligned. Other fields, units or levels are refused. Another region,
an overlap with the training set and values far from its range may be meant, so they give warnings.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import UserError
from .grid.examples import Examples
from .grid.fields import (
    Field,
    agree,
    difference,
    grids_are_crossed,
    levels_of,
    other_level,
    single_levels,
    units_differ,
)
from .grid.joining import with_its_date
from .grid.selection import Step, places_of, with_coordinate
from .grid.source import Source, with_levels_as_channels, without_time
from .io.arrays import UNNAMED, AxisValues, LazyArray, Reordering, listed
from .io.dates import Label, calendar, in_units_of, interval, same_step, span_text, step_text, tick
from .io.readers.conventions import kind_of
from .io.transforms import taken
from .outline import Outline, landmarks, restored
from .points.samples import Clouds, Dataset
from .slabs import Slabs
from .statistics import Statistics, measure

CHECKED_EXAMPLES = 4
FARTHEST_MEAN, WIDEST, NARROWEST = 6, 10, 1 / 200  # in standard deviations of the training data


def step_of(outline: Outline, start: Label = None) -> Step | None:
    """Return the step between dates that a forecast has learned, in phase with `start` or else with its training."""
    if not (outline.get("history") and (time := outline.get("time")) and time["step"]):
        return None
    seconds = tick(ends := restored(time["ends"]))
    return Step(time["step"] * seconds, True, "the model", start or ends) if seconds else None


def fields_like(
    given: Sequence[Field], targets: Sequence[Field], source: Source, outline: Outline, direct: bool = False
) -> tuple[list[Field], list[Field]]:
    """Find the recorded fields in another file, even where its other sizes would suggest another reading.

    With `direct`, the targets are mapped from `given` alone. Their grids are not compared yet.
    """
    seen, names = [*given, *targets], [field.name for field in (*given, *targets)]
    if len(names) == 1 and list(source.arrays) == [UNNAMED]:
        files = {path: {names[0]: arrays[UNNAMED]} for path, arrays in source.files.items()}
        source = replace(source, arrays={names[0]: source.arrays[UNNAMED]}, files=files)
    if isinstance(source.axes, Mapping):
        source = replace(source, axes={name: axes for name, axes in source.axes.items() if name in source.arrays})
    series = {field.name for field in seen if "t" in field.axes}
    if not (source.axes or source.join):

        def dated(arrays: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
            return {name: with_its_date(array) if name in series else array for name, array in arrays.items()}

        files = {path: dated(arrays) for path, arrays in source.files.items()}
        source = replace(source, arrays=dated(source.arrays), files=files)

    def misfit(old: Field, new: object, problem: str) -> UserError:
        return source.error(f"{new} does not fit the training field {old}: they differ in {problem}.")

    conventions = [field.axes[field.stacked :].replace("x", "" if field.is_scalar else "x") for field in seen]
    for field, axes in zip(seen, conventions):
        array = source.array(field.name)
        if not (array.dims or source.axes) and len(array.shape) != len(axes):
            raise misfit(field, f"{field.name} {array}", "the number of axes")
    forcings = [field.name for field in given if "t" in field.axes and outline.get("history")]
    fields = source.fields(names, conventions, [field.name for field in given if "t" not in field.axes], forcings)
    fields = [with_levels_as_channels(new, old) for old, new in zip(seen, fields)]
    fields = [
        new if set(old.axes) & set("nt") or new.size("t") > 1 else without_time(new) for old, new in zip(seen, fields)
    ]
    if direct and any("n" in field.axes for field in given) and not any("t" in field.axes for field in given):
        fields[len(given) :] = source.paired(fields[: len(given)], fields[len(given) :])[1]
    fields = [on_levels_of(old, new, outline) for old, new in zip(seen, fields)]
    for old, new in zip(seen, fields):
        if len(old.grid) != len(new.grid) or grids_are_crossed(old, new):
            raise misfit(old, new, "the number or order of the grid axes")
        if units_differ(old, new):
            raise misfit(old, new, f"the units, {new.array.units} and {old.array.units}")
        if problem := difference(old, new, "c"):
            raise misfit(
                old, new, f"{problem}: {', '.join(listed(new.labels))}, and not {', '.join(listed(old.labels))}"
            )
        if problem := other_level(old, new, _recorded_levels(old, outline)):
            raise misfit(old, new, problem)
    return fields[: len(given)], fields[len(given) :]


def _recorded_levels(old: Field, outline: Outline) -> list[AxisValues]:
    return [restored(own) for own in outline.get("single_levels", {}).get(old.name, {}).values()]


def on_levels_of(old: Field, new: Field, outline: Outline) -> Field:
    """Take the levels of training from a file that has more, or has them in another order."""
    single = [*_recorded_levels(old, outline), *single_levels(old).values()]
    for levels, axis in zip([*(old.array.coordinate(axis) for axis in old.where("c")), *single[:1]], new.where("c")):
        if levels and (own := new.array.coordinate(axis)) and not agree(levels, own):
            places = places_of(levels_of(levels).tolist(), own)
            new = new if None in places else new.taken(axis, np.array(places))
    return new


def in_order_of(model: Field, lead: Field) -> Callable[[Field], Field]:
    """Return what puts a field on the grid of `lead` into the order of `model`, the recorded one.

    A field with coordinates goes by its own, since it may come from another file than `lead`.
    """

    def ordered(field: Field) -> Field:
        for ours, theirs, axis, size in zip(model.where("x"), lead.where("x"), field.where("x"), field.grid):
            old, new = model.array.coordinate(ours), field.array.coordinate(axis) or lead.array.coordinate(theirs)
            if not (old and new and new.is_numeric and len(old.values) > 1 and len(new.values) == size > 1):
                continue
            if not agree(old, new):
                order, values = _order(old, new, kind_of(lead.dims[theirs], new) == "longitude")
                if (order != np.arange(size)).any():
                    moves = {**field.array.reordered, field.dims[axis]: Reordering(order, new)}
                    array = replace(taken(field.array, axis, order), reordered=moves)
                    field = with_coordinate(replace(field, array=array), axis, replace(new, values=values))
        return field

    return ordered


def _order(old: AxisValues, new: AxisValues, is_circle: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that give `new` the direction of `old`, and on a circle its origin; and the new labels."""
    ours, values = old.values.astype(np.float64), new.values.astype(np.float64)
    steps = np.diff(np.unwrap(ours, period=360) if is_circle else ours)
    if not ((steps > 0).all() or (steps < 0).all()):  # only the very same points can be matched
        is_same = len(ours) == len(values) and np.allclose(np.sort(ours), np.sort(values))
        order = values.argsort(stable=True)[ours.argsort(stable=True).argsort()] if is_same else np.arange(len(values))
        return order, values[order]
    sign = np.sign(steps[0])
    if not is_circle or np.ptp(values) >= 360:
        order = (sign * values).argsort(stable=True)
        return order, values[order]
    # A region begins after its widest gap, and a whole circle at the point that is nearest to the origin of training.
    order = (turned := sign * (values - ours[0]) % 360).argsort(stable=True)
    gaps, distances = np.diff(turned[order], prepend=turned.max() - 360), np.minimum(turned, 360 - turned)[order]
    order = np.roll(order, -(gaps.argmax() if gaps.max() > 1.5 * np.median(gaps) else distances.argmin()))
    values = np.unwrap(values[order], period=360)
    return order, values - 360 * np.round((values[0] - ours[0]) / 360)


def objections(outline: Outline, model: Field, new: Field) -> Iterator[str]:
    """Say how a field that has been aligned still differs from `model`, the recorded one."""
    is_moved = False
    for ours, theirs in zip(model.where("x"), new.where("x")):
        old, own = model.array.coordinate(ours), new.array.coordinate(theirs)
        if old and not own and kind_of(model.dims[ours], old) in ("latitude", "longitude"):
            yield (
                f"{new.path} has no coordinate for {model.dims[ours]}, so its {new.dims[theirs]} is taken to run "
                f"from {span_text(old)}, as the model has seen it."
            )
        if "coordinates" in outline and not old and new.dims[theirs] == new.array.flipped:
            yield (
                f"{new.path} is stored south first, and the model sees it north first. "
                "The training data had no latitudes: if it was south first too, drop them from this file."
            )
        if not (old and own and own.is_numeric):
            continue
        compared = slice(None) if len(old.values) == len(own.values) else [0, -1]
        shifts = own.values[compared].astype(np.float64) - old.values[compared]
        shifts = (shifts + 180) % 360 - 180 if kind_of(new.dims[theirs], own) == "longitude" else shifts
        finer, spacing = sorted(abs(interval(axis) or 0) for axis in (old, own))
        is_as_fine = len(old.values) == len(own.values) or finer > 0.999 * spacing
        if np.abs(shifts).max() > (0.25 if is_as_fine else 1.01) * spacing + 1e-6:
            is_moved = True
            yield (
                f"{new.path} covers another region than the training data: its {new.dims[theirs]} runs from "
                f"{span_text(own)}, and not from {span_text(old)}. data.select can cut a larger one down."
                if span_text(own) != span_text(old)
                else f"the points along {new.dims[theirs]} in {new.path} are spaced otherwise than in training."
            )
    if not is_moved and (marks := outline.get("landmarks")) and (own_marks := landmarks(new)):
        yield from _other_places(np.array(marks), np.array(own_marks), model, new)
    recorded, step = outline.get("time"), interval(new.time)
    if outline.get("history") and recorded and recorded["step"] and new.time and step:
        ends = restored(recorded["ends"])
        units = [_seconds_in_unit(time) for time in (ends, new.time)]
        before, now = units if all(units) else (1, 1)
        if (
            not (tick(ends) and tick(new.time))
            and (all(units) or ends.units.split(" since ")[0] == new.time.units.split(" since ")[0])
            and not same_step(recorded["step"] * before, step * now)
        ):
            yield (
                f"the frames of {new.path} are {step_text(new.time, step)} apart, but the model has learned steps of "
                f"{step_text(ends, recorded['step'])}."
            )


def _seconds_in_unit(time: AxisValues) -> float:
    """For dates, and for times such as the hours since the start of a simulation. Otherwise 0."""
    return tick(time) or tick(AxisValues(time.values, {"units": f"{time.units} since 2000-01-01"})) or 0


def _other_places(old: np.ndarray, own: np.ndarray, model: Field, new: Field) -> Iterator[str]:
    """Compare the `landmarks` of two grids. Those of two lists of cells match only if these are equally long."""
    if old.shape != own.shape or (len(new.grid) == 1 and new.grid != model.grid):
        return
    ours, theirs = (
        np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], 1)
        for north, east in map(np.radians, (old, own))
    )
    extent, distances = np.linalg.norm(ours[:, None] - ours, axis=2).max(), np.linalg.norm(ours - theirs, axis=1)
    across = min(*model.grid, *new.grid) if len(new.grid) > 1 else new.grid[0] ** 0.5
    if distances.max() > extent * (0.1 / across if new.grid == model.grid else 0.1 + 1 / across) + 1e-6:
        there, here = ("{:.5g}°N {:.5g}°E".format(*marks[:, distances.argmax()]) for marks in (old, own))
        yield (
            f"{new.path} covers another region than the training data, or has its points in another order: "
            f"the one that lay at {there} lies at {here}."
        )


def overlap(outline: Outline, examples: Examples, by_path: bool = True) -> Iterator[str]:
    """Say so if examples that are to be scored are among those of training: by their dates, or else `by_path`."""
    recorded, first, consequence = outline.get("time"), examples.targets[0], "so its scores are too good"
    is_same = by_path and outline.get("path") == str(examples.path.resolve())
    if (
        recorded
        and (recorded["samples"] == 1 or is_same)
        and first.time
        and tick(first.time)
        and tick(ends := restored(recorded["ends"]))
    ):
        if calendar(ends) == calendar(first.time):
            (start, stop), times = in_units_of(first.time, ends), first.time.values[np.array(examples.starts)]
            if count := int(((start <= times) & (times <= stop)).sum()):
                share = f"{count:,} of the {len(times):,} times in {examples.path}"
                yield f"{share} overlap the training set, from {span_text(ends)}, {consequence}."
    elif is_same:
        yield f"{examples.path} overlaps the training set, which is taken from it, {consequence}."


def unusual_values(examples: Dataset, slabs: Slabs, statistics: Statistics) -> Iterator[str]:
    """Compare a few examples with the training data, which finds other units that no file states. All ranks call it."""
    first, found = examples.example(0), measure(examples, slabs, CHECKED_EXAMPLES)
    mean, std = (
        np.concatenate([getattr(side, name) for side in (statistics.input, statistics.target)])
        for name in ("mean", "std")
    )
    # The changes between frames are as unusual as the frames, and the season may well be another than in training.
    skipped = {label for field in first.given if field.computed for label in field.labels}
    names = [name if " change " not in name and name not in skipped else "" for name in first.input_labels]
    names += [label * (field not in first.state) for field in first.targets for label in field.labels]
    varying = {label for field in (*first.inputs, *first.targets) if not field.is_scalar for label in field.labels}
    if isinstance(examples, Clouds):  # all axes of the positions have one scale, however thin a wing is
        varying -= set(first.input_labels[-examples.schema.dims :])
    for name, weight, own_mean, own_std, usual_mean, usual_std in zip(
        names, found.weight, found.mean, found.std, mean, std
    ):
        is_narrow = name in varying and 1e-9 * abs(own_mean) < own_std < NARROWEST * usual_std
        if (
            name
            and weight
            and (abs(own_mean - usual_mean) > FARTHEST_MEAN * usual_std or own_std > WIDEST * usual_std or is_narrow)
        ):
            yield (
                f"{name} in {examples.path} is {own_mean:.4g} ± {own_std:.3g}, "
                f"but was {usual_mean:.4g} ± {usual_std:.3g} in training. Are its units the same?"
            )
