"""Inputs from a coarse data set of their own, `data.coarse_path`, at the dates and on the grid of the targets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import UserError
from .alignment import on_levels_of
from .grid.examples import finite
from .grid.fields import Field, difference, grids_are_crossed, other_level, units_differ
from .grid.selection import at_times
from .grid.source import Source
from .io.arrays import AxisValues, Region
from .io.dates import span_text, tick
from .io.readers.conventions import kind_of
from .io.transforms import put

PREFIX = "coarse_"


def fields_with_coarse(
    source: Source, coarse: Source, inputs: Sequence[str], targets: Sequence[str]
) -> tuple[list[Field], list[Field], bool]:
    """Return the inputs, with the coarse ones first; the targets; and whether those inputs begin with the targets'.

    Both sources may be one file, so a name stands for a coarse array unless `source` has another of that name.
    """

    def shape_in(own: Source, name: str) -> tuple[int, ...] | None:
        return own.arrays[name].shape if name in own.arrays else None

    is_coarse = {
        name: shape_in(source, name) in (None, shape_in(coarse, name)) and name in coarse.arrays for name in inputs
    }
    given, wanted = source.downscaling_fields([name for name in inputs if not is_coarse[name]], targets)
    twins = [own for own in wanted if own.name in coarse.arrays and source.path.resolve() != coarse.path.resolve()]
    names = [own.name for own in twins] + [name for name in inputs if is_coarse[name]]
    if not (names := names or ["x"] * ("x" in coarse.arrays)):
        raise coarse.error("data.coarse_path has none of the targets. Name its fields in data.inputs.")
    lead, extra = wanted[0], "c" * 3
    conventions = [
        lead.axes.replace("c", "").replace(
            "x", extra[: len(coarse.array(name).shape) - len(lead.axes.replace("c", ""))] + "x", 1
        )
        for name in names
    ]
    fields = coarse.fields(names, conventions, static=names)
    fields[: len(twins)] = [on_levels_of(fine, own, {}) for fine, own in zip(twins, fields)]
    for fine, own in zip(twins, fields):
        if problem := "the units" if units_differ(fine, own) else difference(fine, own, "c") or other_level(own, fine):
            raise coarse.error(f"{own} and the fine {fine} differ in {problem}.")
    return [*(refined(own, lead, lead) for own in fields), *given], wanted, len(twins) == len(wanted)


def refined(field: Field, grid: Field, times: Field | None) -> Field:
    """Interpolate a field linearly to the grid of one field, and take its frames at the dates of another."""
    if times and times.time and tick(times.time) and tick(field.time):
        field = at_times(field, times.time)
        field = replace(field.taken(field.axes.index("t"), np.arange(times.size("t"))), runs_on=False)
    if len(field.grid) != len(grid.grid) or grids_are_crossed(field, grid):
        raise UserError(f"the coarse {field} and the fine {grid} differ in the number or order of the grid axes.")
    array, dims, coordinates = field.array, field.dims, dict(field.array.coordinates)
    stencils = {}
    for ours, theirs in zip(field.where("x"), grid.where("x")):
        stencils[ours] = _stencil(field, ours, grid.array.coordinate(theirs), grid.array.shape[theirs])
        coordinates.pop(dims[ours], None)
        dims = put(dims, ours, grid.dims[theirs])

    def read(region: Region) -> np.ndarray:
        own = {axis: (indices[:, region[axis]], shares[region[axis]]) for axis, (indices, shares) in stencils.items()}
        for axis, (indices, _) in own.items():
            region = put(region, axis, slice(indices.min(), indices.max() + 1))
        values = finite(array.read(region))
        both = np.stack([np.nan_to_num(values), ~np.isnan(values)])  # missing neighbours count for nothing
        for axis, (indices, shares) in own.items():
            before, after = (both.take(side - indices.min(), axis + 1) for side in indices)
            both = before + (after - before) * shares.reshape(-1, *[1] * (values.ndim - axis - 1))
        return np.divide(both[0], both[1], out=np.full_like(both[0], np.nan), where=both[1] > 1e-9)

    sizes = iter(grid.grid)
    shape = tuple(next(sizes) if letter == "x" else n for letter, n in zip(field.axes, array.shape))
    fine = replace(grid.array, shape=shape, read=read, dims=dims if grid.array.dims else None, axes=None, chunks=None)
    coordinates |= {dim: own for dim, own in grid.array.coordinates.items() if dim in grid.grid_names}
    fine = replace(fine, coordinates=coordinates, attrs=array.attrs, frames=array.frames, remark=array.remark)
    return replace(field, name=PREFIX + field.name, array=fine, is_coarse=True)


def _stencil(field: Field, axis: int, fine: AxisValues | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each fine point's two coarse neighbours along an axis, and the share of the second."""
    own, count, dim = field.array.coordinate(axis), field.array.shape[axis], field.dims[axis]
    if bool(own) != bool(fine):
        raise UserError(f"only one of the coarse and the fine data has a coordinate for {dim}. Give it to both.")
    order = np.arange(count)
    if own and fine:
        nodes, points = own.values.astype(np.float64), fine.values.astype(np.float64)
        spacing = np.median(np.abs(np.diff(np.sort(nodes)))) if count > 1 else 0
        if kind_of(dim, own) == "longitude":
            nodes, order = np.concatenate([nodes % 360 + turn for turn in (-360, 0, 360)]), np.tile(order, 3)
            points = points % 360
        nodes, order = np.sort(nodes), order[nodes.argsort()]
    else:  # both fill the same box
        nodes, points, spacing = (order + 0.5) / count, (np.arange(size) + 0.5) / size, 1 / count
    after = nodes.searchsorted(points).clip(0, len(nodes) - 1)
    before = np.maximum(after - 1, 0)
    distances, width = np.abs(nodes[[before, after]] - points), nodes[after] - nodes[before]
    if (distances.min(0) > 1.01 * spacing).any():
        raise UserError(
            f"the coarse {dim} in {field.path} runs from {span_text(own)}, which does not cover {span_text(fine)}."
        )
    shares = ((points - nodes[before]) / np.where(width > 0, width, 1)).clip(0, 1)
    return order[[before, after]], np.where(width > 2.5 * spacing, distances.argmin(0), shares)  # none across a gap
