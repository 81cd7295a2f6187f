"""The layouts of well-known data sets, whose files leave the meaning of their axes to their documentation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Arrays, AxisValues, LazyArray, Limit
from ..transforms import broadcast, concatenated, padded, with_axis
from .conventions import understood

NAMES = {"n": "sample", "t": "time", "c": "channel"}
FLAGS = {"n": "sample_varying", "t": "time_varying"}  # The Well's, on whether an array has that axis


def coordinate_of(vector: LazyArray, limit: Limit) -> AxisValues:
    limit.check(8 * math.prod(vector.shape), f"a coordinate {vector}")
    attrs = {key: value for key, value in vector.attrs.items() if key in ("units", "calendar", "axis", "standard_name")}
    return AxisValues(vector.read((slice(None),) * len(vector.shape)).ravel(), attrs)


def named(
    array: LazyArray, letters: str, vectors: Mapping[str, LazyArray | None], limit: Limit, **names: str
) -> LazyArray:
    """Name the axes that `letters` spells. Those `vectors`, by letter, that fit become their coordinates."""
    if len(letters) != len(array.shape):
        return array
    names = {**NAMES, **names}
    dims = [names.get(letter, letter) + ("_2" if letter in letters[:i] else "") for i, letter in enumerate(letters)]
    coordinates = {}
    for dim, letter, n in zip(dims, letters, array.shape):
        # PDEBench lists one time more than it has frames.
        if (vector := vectors.get(letter)) and math.prod(vector.shape) in (n, n + (letter == "t")):
            coordinate = coordinate_of(vector, limit)
            coordinates[dim] = replace(coordinate, values=coordinate.values[:n])
    axes = "".join(letter if letter in NAMES else "x" for letter in letters)
    return replace(array, dims=tuple(dims), axes=axes, coordinates=coordinates)


def recognised(arrays: Arrays, grid: Sequence[str], limit: Limit) -> Arrays:
    """Name the axes of an HDF5 file's arrays by its family, if it has one. `grid` is from The Well's attributes."""
    if any(name.startswith(("t0_fields/", "t1_fields/", "t2_fields/")) for name in arrays):
        return the_well(arrays, grid, limit)
    if arrays and all("/" in name and name.split("/")[0].isdecimal() for name in arrays):
        return sample_groups(arrays, limit)
    if any(array.dims for array in arrays.values()):
        return arrays
    if "tensor" in arrays or {"density", "Vx"} <= arrays.keys():
        return pdebench(arrays, limit)
    if "fields" in arrays and len(arrays["fields"].shape) == 4:
        return {**arrays, "fields": fourcastnet(arrays, limit)}
    return arrays


def pdebench(arrays: Arrays, limit: Limit) -> Arrays:
    vectors = {letter: arrays[name] for letter in "txyz" if (name := f"{letter}-coordinate") in arrays}
    most = max(len(array.shape) for array in arrays.values())
    steady = "nu" in arrays and len(arrays["nu"].shape) == most - 1  # Darcy flow, whose second axis is no time
    grid = "xyz"[: len(vectors.keys() - {"t"}) or max(most - 2, 0)]
    leading = {2: "nc" if steady else "nt", 1: "n" if steady or most > len(grid) + 1 else "t"}
    return {
        name: named(array, leading.get(len(array.shape) - len(grid), "") + grid, vectors, limit) if grid else array
        for name, array in arrays.items()
        if not name.endswith("-coordinate")
    }


def sample_groups(arrays: Arrays, limit: Limit) -> Arrays:
    """Stack the numbered groups, of which each is a sample. PDEBench's hold `data` (time, *grid, channel)."""
    groups = sorted({name.split("/")[0] for name in arrays}, key=int)
    first = {name.split("/", 1)[1]: array for name, array in arrays.items() if name.split("/")[0] == groups[0]}
    vectors = {letter: first.get(f"grid/{letter}") for letter in "txyz"}
    stacks = {}
    for name, array in first.items():
        if name.startswith("grid/"):
            continue
        members, is_series = [arrays.get(f"{group}/{name}") for group in groups], name == "data"
        for group, own in zip(groups, members):
            if own is None or own.shape[is_series:] != array.shape[is_series:]:
                raise ValueError(f"group {groups[0]} has {name} {array}, but group {group} has none of that shape")
        frames = tuple(own.shape[0] for own in members if own)
        stack = concatenated([with_axis(padded(own, 0, max(frames)), 0, "n", "sample") for own in members if own], 0)
        stack = replace(stack, frames=frames if len(set(frames)) > 1 else None)
        grid = "".join(letter for letter in "xyz" if vectors[letter]) or "xyz"[: max(len(array.shape) - 2, 1)]
        stacks[name] = named(stack, f"nt{grid}c", vectors, limit) if name == "data" else stack
    return stacks


def the_well(arrays: Arrays, grid: Sequence[str], limit: Limit) -> Arrays:
    fields, names = {}, dict(zip("xyz", grid), c="component")
    vectors = {letter: arrays.get(f"dimensions/{names.get(letter, letter)}") for letter in "xyz"}
    vectors["t"] = arrays.get("dimensions/time")
    for path, array in arrays.items():
        group, _, name = path.partition("/")
        if group not in ("t0_fields", "t1_fields", "t2_fields"):
            continue
        leading, order = "".join(axis for axis, flag in FLAGS.items() if array.attrs.get(flag, True)), int(group[1])
        stored = len(array.shape) - len(leading) - order
        varying = np.ravel(array.attrs.get("dim_varying", [True] * stored))
        if stored < len(varying):  # an axis along which nothing varies is either left out or of size one
            for axis in np.flatnonzero(varying == 0):
                array = with_axis(array, len(leading) + int(axis), "x", "")
        letters = leading + "xyz"[: max(stored, len(varying))] + "c" * order
        fields[path if name in fields else name] = array, letters

    sizes = {letter: math.prod(vector.shape) for letter, vector in vectors.items() if vector and letter != "t"}
    for array, letters in fields.values():
        sizes.update({axis: n for axis, n in zip(letters, array.shape) if axis in "xyz" and n > 1})

    def on_grid(array: LazyArray, letters: str) -> LazyArray:
        if len(letters) != len(array.shape):
            return array
        shape = tuple(sizes.get(letter, 1) if n == 1 else n for letter, n in zip(letters, array.shape))
        array = replace(broadcast(array, shape), attrs={"units": array.units} if array.units else {}, continues="n")
        return named(array, letters, vectors, limit, **names)

    found = {name: on_grid(*entry) for name, entry in fields.items()}
    for path, array in arrays.items():
        if path.startswith("scalars/") and (name := path.removeprefix("scalars/")) not in found:
            letters = "".join(axis for axis, flag in FLAGS.items() if array.attrs.get(flag, axis == "n"))
            array = replace(array, attrs={}, continues="n", is_auxiliary=True)
            found[name] = (
                named(array, letters, vectors, limit)
                if array.shape
                else named(with_axis(array, 0, "c", ""), "c", {}, limit)
            )
    return found


def fourcastnet(arrays: Arrays, limit: Limit) -> LazyArray:
    vectors = {"x": arrays.get("lat") or arrays.get("latitude"), "y": arrays.get("lon") or arrays.get("longitude")}
    array = named(arrays["fields"], "tcxy", vectors, limit, x="latitude", y="longitude")
    rows, columns = array.shape[2:]
    if not array.coordinates and columns == 2 * (rows - 1):  # square cells, from pole to pole
        limit.check(8 * columns, f"the longitudes of fields {array}")
        coordinates = {
            "latitude": AxisValues(np.linspace(90, -90, rows), {"units": "degrees_north"}),
            "longitude": AxisValues(np.linspace(0, 360, columns, endpoint=False), {"units": "degrees_east"}),
        }
        array = replace(array, coordinates=coordinates)
    return replace(understood(array), continues="t")


def fno_paper(arrays: Arrays, limit: Limit) -> Arrays:
    """Name the axes of trajectories `u` (sample, *grid, time), beside their initial states `a` or their times `t`."""
    u, a, t = arrays.get("u"), arrays.get("a"), arrays.get("t")
    if u is None or not 3 <= len(u.shape) <= 5:
        return arrays
    grid = "xyz"[: len(u.shape) - 2]
    if a and a.shape == u.shape[:-1]:
        arrays = {**arrays, "a": named(a, "n" + grid, {}, limit)}
    elif not (t and len(grid) == 2 and math.prod(t.shape) == u.shape[-1]):
        return arrays
    return {**arrays, "u": named(u, f"n{grid}t", {"t": t}, limit)}
