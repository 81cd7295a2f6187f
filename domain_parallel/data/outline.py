"""What a run remembers of its fields, so that it can read a new file alike and name its predictions."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .grid.examples import Examples, finite
from .grid.fields import Field, single_levels
from .grid.forcings import degrees_on_grid
from .io.arrays import REAL, Attributes, AxisValues, missing, reading
from .io.dates import interval
from .io.transforms import taken

Outline = dict[str, Any]  # JSON. Runs of release 0.1.0 have only its `inputs`, `targets` and `history`.

MOST_RECORDED = 20_000  # values of a coordinate


def outline_of(examples: Examples) -> Outline:
    """Record the names, roles, axes, attributes, levels, coordinates and times, in JSON's types."""

    def entry(field: Field) -> Outline:
        levels = {field.dims[axis]: found for axis in field.where("c") if (found := field.array.coordinate(axis))}
        return {
            "name": field.name,
            "axes": field.axes,
            "shape": list(field.array.shape),
            "dims": list(field.array.dims or ()),
            "stacked": field.stacked,
            "attrs": plain_attrs(field.array.attrs),
            "levels": {dim: stored(own) for dim, own in levels.items()},
        }

    inputs, targets = list(map(entry, examples.inputs)), list(map(entry, examples.targets))
    first, times = examples.targets[0], None
    if (time := first.time) and np.isfinite(time.values).all():
        ends = time.values[
            [max(examples.times.start - examples.history, 0), min(examples.times.stop, len(time.values)) - 1]
        ]
        times = {"ends": stored(replace(time, values=ends)), "step": interval(time), "samples": first.size("n")}
    axes = [first.array.coordinate(axis) for axis in first.where("x")]
    return {
        "inputs": inputs,
        "targets": targets,
        "history": examples.history,
        "roles": {
            "diagnostics": examples.diagnostics,
            "conditions": examples.conditions,
            "computed": [field.name for field in examples.given if field.computed],
            "coarse": [field.name for field in examples.inputs if field.is_coarse],
            "refines": examples.refines,
            "scalars": [field.name for field in examples.given if field.is_scalar],
        },
        "coordinates": [stored(own) if own and _is_recorded(own) else None for own in axes],
        "landmarks": landmarks(first),
        "single_levels": {
            field.name: {name: stored(own) for name, own in single_levels(field).items()}
            for field in (*examples.given, *examples.targets)
        },
        "time": times,
        "path": str(examples.path.resolve()),
        "coarse_path": next((str(field.path.resolve()) for field in examples.inputs if field.is_coarse), None),
    }


def _is_recorded(coordinate: AxisValues) -> bool:
    return coordinate.is_numeric and len(coordinate.values) <= MOST_RECORDED and np.isfinite(coordinate.values).all()


def landmarks(field: Field) -> list[list[float]] | None:
    """Return the latitudes and longitudes of a few points, if the axes do not tell them, as on a curvilinear grid."""
    found = []
    for kind in ("latitude", "longitude"):
        if not (any(own.shape for own in field.array.companions.values()) and (array := degrees_on_grid(field, kind))):
            return None
        for axis, size in enumerate(field.grid):
            array = taken(array, axis, np.linspace(0, size - 1, 3 if len(field.grid) > 1 else 9).round().astype(int))
        with reading(field.path):
            found.append(np.nan_to_num(finite(array.read((slice(None),) * len(field.grid)))).ravel().tolist())
    return found


def stored(coordinate: AxisValues) -> list[Any]:
    return [plain_values(coordinate.values).tolist(), plain_attrs(coordinate.attrs)]


def restored(entry: list[Any]) -> AxisValues:
    return AxisValues(np.array(entry[0]), entry[1])


def outlined_examples(outline: Outline, coarsen: int) -> Examples:
    """Make one example of the fields that were recorded, on the grid of training. All its values are missing."""
    inputs, targets = ([outlined_field(entry) for entry in outline[side]] for side in ("inputs", "targets"))
    roles, history, first = outline.get("roles", {}), outline.get("history", 0), targets[0]
    flags = {"computed": "computed", "is_scalar": "scalars", "is_coarse": "coarse"}
    marks: Iterator[dict[str, Any]] = (
        {flag: own.name in roles.get(key, ()) for flag, key in flags.items()} for own in inputs
    )
    inputs, refines = [replace(own, **mark) for own, mark in zip(inputs, marks)], roles.get("refines", coarsen > 1)
    axes = {
        first.dims[axis]: restored(own) for axis, own in zip(first.where("x"), outline.get("coordinates", ())) if own
    }
    targets[0] = replace(first, array=replace(first.array, coordinates={**first.array.coordinates, **axes}))
    counts = {name: roles.get(name, 0) for name in ("diagnostics", "conditions")}
    return Examples(inputs, targets, history, range(1), range(history, history + 1), refines=refines, **counts)


def outlined_field(entry: Outline) -> Field:
    """Make the field that was recorded, of which all values are missing."""
    levels = {dim: restored(own) for dim, own in entry["levels"].items()}
    array = replace(missing(tuple(entry["shape"])), dims=tuple(entry["dims"]) or None, attrs=entry["attrs"])
    return Field(entry["name"], replace(array, coordinates=levels), entry["axes"], Path(), entry["stacked"])


def on_grid_of(model: Field, target: Field) -> Field:
    """Make a field without values with the name and channels of `target`, and the other axes of `model`."""
    axes = [axis for axis in zip(model.axes, model.dims, model.array.shape) if axis[0] != "c"]
    coordinates = {dim: model.array.coordinates[dim] for _, dim, _ in axes if dim in model.array.coordinates}
    for axis in target.where("c"):
        axes.insert(axis, ("c", target.dims[axis], target.array.shape[axis]))
    letters, dims, shape = zip(*axes)
    coordinates |= {target.dims[axis]: own for axis in target.where("c") if (own := target.array.coordinate(axis))}
    array = replace(model.array, shape=shape, read=missing(shape).read, dims=dims, axes=None, coordinates=coordinates)
    companions = {name: own for name, own in array.companions.items() if name not in single_levels(model)}
    array = replace(array, attrs=target.array.attrs, chunks=None, companions=companions)
    return Field(target.name, array, "".join(letters), model.path)


def plain_values(values: np.ndarray) -> np.ndarray:
    """Convert to numbers in this machine's byte order, or text."""
    if values.dtype.kind in REAL:
        return values.astype("i1" if values.dtype.kind == "b" else values.dtype.newbyteorder("="))
    return np.array([item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in values])


def plain_attrs(attrs: Attributes) -> dict[str, object]:
    """Return the attributes that are text or finite numbers."""

    def is_plain(value: Any) -> bool:
        numbers = isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "iuf"
        return isinstance(value, str) or (numbers and np.ndim(value) < 2 and bool(np.isfinite(value).all()))

    return {key: np.asarray(value).tolist() for key, value in attrs.items() if is_plain(value)}
