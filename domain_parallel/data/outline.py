"""What a run remembers of its fields, so that it can read a new file alike and name its predictions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .grid.examples import Examples
from .grid.fields import Field
from .io.arrays import REAL, Attributes, AxisValues, missing

Outline = dict[str, Any]  # JSON


def outline_of(examples: Examples) -> Outline:
    """Record the names, axes, attributes and levels, in JSON's types."""

    def entry(field: Field) -> Outline:
        levels = {field.dims[axis]: found for axis in field.where("c") if (found := field.array.coordinate(axis))}
        return {
            "name": field.name,
            "axes": field.axes,
            "shape": list(field.array.shape),
            "dims": list(field.array.dims or ()),
            "stacked": field.stacked,
            "attrs": plain_attrs(field.array.attrs),
            "levels": {dim: [plain_values(own.values).tolist(), plain_attrs(own.attrs)] for dim, own in levels.items()},
        }

    inputs, targets = list(map(entry, examples.inputs)), list(map(entry, examples.targets))
    return {"inputs": inputs, "targets": targets, "history": examples.history}


def outlined_field(entry: Outline) -> Field:
    """Make the field that was recorded, of which all values are missing."""
    levels = {dim: AxisValues(np.array(values), attrs) for dim, (values, attrs) in entry["levels"].items()}
    array = replace(missing(tuple(entry["shape"])), dims=tuple(entry["dims"]) or None, attrs=entry["attrs"])
    return Field(entry["name"], replace(array, coordinates=levels), entry["axes"], Path(), entry["stacked"])


def on_grid_of(model: Field, target: Field) -> Field:
    """Make a field without values with the name and channels of `target`, and the other axes of `model`."""
    axes = [axis for axis in zip(model.axes, model.dims, model.array.shape) if axis[0] != "c"]
    coordinates = {dim: model.array.coordinates[dim] for _, dim, _ in axes if dim in model.array.coordinates}
    for axis in target.where("c"):
        axes.insert(axis, ("c", target.dims[axis], target.array.shape[axis]))
    letters, dims, shape = zip(*axes)
    coordinates.update(target.array.coordinates)
    array = replace(model.array, shape=shape, read=missing(shape).read, dims=dims, axes=None, coordinates=coordinates)
    return Field(target.name, replace(array, attrs=target.array.attrs), "".join(letters), model.path)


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
