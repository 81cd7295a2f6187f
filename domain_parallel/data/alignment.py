"""Every other file that a run meets is read as its training data was, by label, or else objected to. It happens here.

Levels, the order of the grid and the time step are aligned. Other fields, units or levels are refused. Another region,
an overlap with the training set and values far from its range may be meant, so they give warnings.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import UserError
from .grid.examples import Examples
from .grid.fields import Field, agree, difference, grids_are_crossed, levels_of, units_differ
from .grid.selection import Step, places_of, with_coordinate
from .grid.source import Source, with_levels_as_channels, without_time
from .io.arrays import UNNAMED, AxisValues, Reordering, listed
from .io.dates import Label, calendar, in_units_of, interval, same_step, span_text, step_text, tick
from .io.readers.conventions import kind_of
from .io.transforms import taken
from .outline import Outline, restored, single_levels
from .points.samples import Dataset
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
        for level in map(restored, outline.get("single_levels", {}).get(old.name, {}).values()):
            if (own := single_levels(new)) and not any(agree(level, other) for other in own.values()):
                raise misfit(old, new, f"the level, {next(iter(own.values())).values[0]:g} and {level.values[0]:g}")
    return fields[: len(given)], fields[len(given) :]


def on_levels_of(old: Field, new: Field, outline: Outline) -> Field:
    """Take the levels of training from a file that has more, or has them in another order."""
    single = [restored(own) for own in outline.get("single_levels", {}).get(old.name, {}).values()]
    for levels, axis in zip([*(old.array.coordinate(axis) for axis in old.where("c")), *single[:1]], new.where("c")):
        if levels and (own := new.array.coordinate(axis)) and not agree(levels, own):
            places = places_of(levels_of(levels).tolist(), own)
            new = new if None in places else new.taken(axis, np.array(places))
    return new


def in_order_of(model: Field, lead: Field) -> Callable[[Field], Field]:
    """Return what puts a field on the grid of `lead` into the order of `model`, the recorded one."""
    orders = []
    for number, (ours, theirs) in enumerate(zip(model.where("x"), lead.where("x"))):
        old, new = model.array.coordinate(ours), lead.array.coordinate(theirs)
        if old and new and new.is_numeric and min(len(old.values), len(new.values)) > 1 and not agree(old, new):
            order, values = _order(old, new, kind_of(lead.dims[theirs], new) == "longitude")
            if (order != np.arange(len(order))).any():
                orders.append((number, Reordering(order, new), replace(new, values=values)))

    def ordered(field: Field) -> Field:
        for number, reordering, coordinate in orders:
            axis = field.where("x")[number]
            moves = {**field.array.reordered, field.dims[axis]: reordering}
            array = replace(taken(field.array, axis, reordering.places), reordered=moves)
            field = with_coordinate(replace(field, array=array), axis, coordinate)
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
    for ours, theirs in zip(model.where("x"), new.where("x")):
        old, own = model.array.coordinate(ours), new.array.coordinate(theirs)
        if not (old and own and own.is_numeric):
            continue
        shifts = own.values[[0, -1]].astype(np.float64) - old.values[[0, -1]]
        shifts = (shifts + 180) % 360 - 180 if kind_of(new.dims[theirs], own) == "longitude" else shifts
        spacing = max(abs(interval(axis) or 0) for axis in (old, own))
        if np.abs(shifts).max() > (0.25 if len(old.values) == len(own.values) else 1.01) * spacing + 1e-6:
            yield (
                f"{new.path} covers another region than the training data: its {new.dims[theirs]} runs from "
                f"{span_text(own)}, and not from {span_text(old)}. data.select can cut a larger one down."
            )
    recorded, step = outline.get("time"), interval(new.time)
    if outline.get("history") and recorded and recorded["step"] and new.time and step:
        ends = restored(recorded["ends"])
        if (
            not (tick(ends) and tick(new.time))
            and ends.units == new.time.units
            and not same_step(recorded["step"], step)
        ):
            yield (
                f"the frames of {new.path} are {step_text(new.time, step)} apart, but the model has learned steps of "
                f"{step_text(ends, recorded['step'])}."
            )


def overlap(outline: Outline, examples: Examples) -> Iterator[str]:
    """Say so if examples that are to be scored are among those of training."""
    recorded, first, consequence = outline.get("time"), examples.targets[0], "so its scores are too good"
    if (
        recorded
        and recorded["samples"] == 1
        and first.time
        and tick(first.time)
        and tick(ends := restored(recorded["ends"]))
    ):
        if calendar(ends) == calendar(first.time):
            (start, stop), times = in_units_of(first.time, ends), first.time.values[np.array(examples.starts)]
            if count := int(((start <= times) & (times <= stop)).sum()):
                share = f"{count:,} of the {len(times):,} times in {examples.path}"
                yield f"{share} overlap the training set, from {span_text(ends)}, {consequence}."
    elif outline.get("path") == str(examples.path.resolve()):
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
