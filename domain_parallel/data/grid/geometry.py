"""What the user says of the grid: which axes are periodic, and whether points count by their area on the globe."""

from collections.abc import Sequence

import numpy as np

from ...errors import UserError
from ..io.readers.conventions import kind_of
from .fields import Field


def periodic_axes(field: Field, wanted: Sequence[str | int]) -> tuple[bool, ...]:
    """Mark the grid axes that `wanted` gives by name or by number from 0. Nameless axes answer to x, y and z."""
    names = [field.dims[axis] for axis in field.where("x")]

    def plain(name: str) -> str:
        kind = kind_of(name, field.array.coordinates.get(name))
        return kind if kind in ("latitude", "longitude") else name.lower().removeprefix("grid_")

    def number(axis: str | int) -> int:
        for i, name in enumerate(names):
            if axis in (i, name) or plain(str(axis)) == plain(name):
                return i
        choices = ", ".join(f"{name} ({i})" for i, name in enumerate(names))
        raise UserError(f"data.periodic names '{axis}', but the grid axes of {field.name} are: {choices}.")

    chosen = set(map(number, wanted))
    return tuple(i in chosen for i in range(len(names)))


def area_weights(field: Field) -> np.ndarray:
    """Return the area of the band halfway to each latitude's neighbours. Unlike a cosine, it spares the poles."""
    name = field.array.latitude or ""
    latitudes = field.array.coordinates.get(name)
    if not (latitudes and name in field.grid_names and latitudes.is_numeric and (abs(latitudes.values) < 90.01).all()):
        raise UserError(
            f"data.latitude_weights needs a grid axis with latitudes in degrees, which {field.name} {field.array} in "
            f"{field.path} lacks. Give it a coordinate named latitude, or leave the key out."
        )
    centres = np.pad(latitudes.values.astype(np.float64), 1, mode="reflect", reflect_type="odd")
    edges = np.clip((centres[1:] + centres[:-1]) / 2, -90, 90)
    areas = -np.diff(np.sin(np.radians(edges))) if len(latitudes.values) > 1 else np.ones(1)
    if not (areas > 0).all():
        raise UserError(f"data.latitude_weights needs sorted latitudes, and those of {field.path} are not.")
    return (areas / areas.mean()).reshape([-1 if dim == name else 1 for dim in field.grid_names])
