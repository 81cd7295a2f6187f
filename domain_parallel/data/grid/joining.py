"""Joins the files of a glob along their levels, and their samples or their time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..io.arrays import AxisValues, LazyArray, reading
from ..io.dates import as_dates, calendar, in_units_of
from ..io.readers.conventions import is_level, kind_of
from ..io.transforms import broadcast, concatenated, padded, with_axis
from .fields import WORDS, Field, agree, difference, levels_of, other_level, scalar_coordinates, units_differ

Files = Mapping[Path, Mapping[str, LazyArray]]

LETTER_OF_JOIN = {"samples": "n", "time": "t"}


def join_levels(files: Files, dates: bool) -> Files:
    """Join the files that hold a variable on different levels. The first file of each such set gets all of them.

    A level may be a coordinate without an axis. With `dates`, so may the time of a file that holds one frame.
    """
    joined = {path: dict(arrays) for path, arrays in files.items()}
    for name in dict.fromkeys(name for arrays in files.values() for name in arrays):
        pieces = {path: arrays[name] for path, arrays in files.items() if name in arrays}
        if len(pieces) > 1 and all(array.axes and array.dims for array in pieces.values()):
            pieces = _with_scalar_axis(pieces, "c")
            pieces = _with_scalar_axis(pieces, "t") if dates else pieces
            for path in pieces:
                del joined[path][name]
            for path, array in _by_level(name, pieces).items():
                joined[path][name] = array
    return joined


def _with_scalar_axis(pieces: dict[Path, LazyArray], letter: str) -> dict[Path, LazyArray]:
    """Give an axis to a scalar level (c) or time (t) in which the files differ."""
    first = next(iter(pieces.values()))
    if letter == "t" and set(first.axes or "") & set("nt"):
        return pieces
    scalars = {path: scalar_coordinates(array) for path, array in pieces.items()}
    for dim, own in _valid_time_first(next(iter(scalars.values()))):
        found = [of_file[dim] for of_file in scalars.values() if dim in of_file]
        is_wanted = kind_of(dim, own) == "t" if letter == "t" else is_level(dim, own)
        if is_wanted and len(found) == len(pieces) and not all(agree(own, other) for other in found):
            return {path: _promoted(array, letter, dim, value) for (path, array), value in zip(pieces.items(), found)}
    return pieces


def with_its_date(array: LazyArray) -> LazyArray:
    """Give an axis of time to a single frame, such as an analysis, whose time is a coordinate without one."""
    if array.axes and array.dims and "t" not in array.axes:
        for dim, own in _valid_time_first(scalar_coordinates(array)):
            if kind_of(dim, own) == "t":
                return _promoted(array, "t", dim, own)
    return array


def _valid_time_first(scalars: Mapping[str, AxisValues]) -> list[tuple[str, AxisValues]]:
    return sorted(scalars.items(), key=lambda item: ("valid" not in item[0], item[0] != "time"))


def _promoted(array: LazyArray, letter: str, dim: str, value: AxisValues) -> LazyArray:
    array = with_axis(array, 0 if letter == "t" else (array.axes or "").find("x"), letter, dim)
    coordinates = {**array.coordinates, dim: as_dates(value) if letter == "t" else value}
    others = {name: other for name, other in array.companions.items() if name != dim}
    return replace(array, coordinates=coordinates, companions=others)


def _by_level(name: str, pieces: dict[Path, LazyArray]) -> dict[Path, LazyArray]:
    first = next(iter(pieces.values()))
    dims, letters = first.dims or (), first.axes or ""
    axis = next((i for i, dim in enumerate(dims) if letters[i] == "c" and is_level(dim, first.coordinate(i))), None)
    if axis is None or any(own.dims != dims or not own.coordinate(axis) for own in pieces.values()):
        return pieces
    sets: dict[tuple[object, ...], list[Field]] = {}
    for path, array in pieces.items():
        levels = tuple(levels_of(array.coordinates[dims[axis]]).tolist())
        sets.setdefault(levels, []).append(Field(name, array, letters, path))
    if len(sets) < 2 or len({level for levels in sets for level in levels}) < sum(map(len, sets)):
        return pieces

    def start(piece: Field) -> float:
        time = first.coordinate(letters.index("t")) if piece.time else None
        return float(in_units_of(time, piece.time)[0]) if time and piece.time else 0

    def stacked_levels(own: Sequence[Field]) -> LazyArray:
        labels = [piece.array.coordinates[dims[axis]] for piece in own]
        for piece, label in zip(own, labels):
            problem = "the units" if units_differ(own[0], piece) or label.units != labels[0].units else None
            if problem := problem or difference(own[0], piece, "ntx"):
                raise UserError(f"{own[0].path} and {piece.path} hold other levels of {name}, but differ in {problem}.")
        coordinate = replace(labels[0], values=np.concatenate([label.values for label in labels]))
        whole = concatenated([piece.array for piece in own], axis)
        return replace(whole, coordinates={**whole.coordinates, dims[axis]: coordinate})

    if len({len(own) for own in sets.values()}) > 1:
        raise UserError(f"{name} has more files for some levels than for others. Narrow the glob, or add the rest.")
    columns = [sorted(sets[levels], key=start) for levels in sorted(sets)]
    return {own[0].path: stacked_levels(own) for own in zip(*columns)}


def join_files(fields: Sequence[Field], files: Files, stated: str | None) -> list[Field]:
    """Continue each field, which is from the first file that has it, through the others."""
    if len(files) < 2 and not stated:
        return list(fields)
    pieces = [pieces_of(field, files) for field in fields]
    longest = max(pieces, key=lambda own: (len(own), sum(letter in own[0].axes for letter in "nt")))
    if len(longest) == 1 and not stated:
        return list(fields)
    for first, *others in pieces if stated != "samples" else ():
        for piece in others:
            if problem := other_level(first, piece):
                raise UserError(
                    f"{first.name} in {piece.path} and in {first.path} differ in {problem}. To be joined as channels, "
                    "they need one name for it and no data.axes. Set data.join=samples if they are samples."
                )
    letter = LETTER_OF_JOIN[stated] if stated else evident_axis(longest)
    counts = {piece.path: piece.size(letter) for own in pieces for piece in own if letter in piece.axes}

    def joined(field: Field, own: list[Field]) -> Field:
        if letter not in field.axes:
            # Across samples, what is constant in a file may differ in the next.
            if len(own) < len(longest) or (counts and (letter == "t" or len(own) == 1)):
                return field
            own = [stacked(piece, letter, counts.get(piece.path, 1)) for piece in own]
        return replace(chain(own, letter), path=field.path)

    return [joined(field, own) for field, own in zip(fields, pieces)]


def pieces_of(field: Field, files: Files) -> list[Field]:
    pieces = []
    for path, arrays in files.items():
        if (array := arrays.get(field.name)) is None:
            # Coordinates would show a hole; without them, a file that is passed over would go unnoticed.
            if not field.array.coordinates and set(field.axes) & set("nt"):
                raise UserError(f"{path} has no {field.name}, unlike other files of {field.path}. Narrow the glob.")
            continue
        if len(array.shape) != len(field.axes) or array.axes != field.array.axes:
            raise UserError(
                f"the files of {field.path} do not fit together: {field.name} is {field.array} in the first, "
                f"but {array} in {path}. Narrow the glob."
            )
        pieces.append(replace(field, array=array, path=path))
    return pieces


def evident_axis(pieces: Sequence[Field]) -> str:
    first, times = pieces[0], [piece.time for piece in pieces if piece.time]
    if first.array.continues:
        return first.array.continues
    if len(times) == len(pieces) and ("n" not in first.axes or times[0].is_dated):
        with reading(first.path):
            # Trajectories of unequal lengths begin alike.
            shortest = min(len(time.values) for time in times)
            starts = [replace(time, values=time.values[:shortest]) for time in times]
            lengths_may_differ = not times[0].is_dated or all(len(time.values) == shortest for time in times)
            return "n" if lengths_may_differ and all(agree(starts[0], time) for time in starts) else "t"
    if "n" in first.axes:
        return "n"
    raise UserError(
        f"{first} is in {len(pieces)} files, from {first.path} to {pieces[-1].path}. Set data.join=time if each goes "
        "on where the one before ends, or data.join=samples if each is a sample of its own."
    )


def stacked(piece: Field, letter: str, count: int) -> Field:
    array = broadcast(with_axis(piece.array, 0, letter, WORDS[letter]), (count, *piece.array.shape))
    return replace(piece, array=array, axes=letter + piece.axes, stacked=True)


def chain(pieces: Sequence[Field], letter: str) -> Field:
    first, axis = pieces[0], pieces[0].axes.index(letter)
    for piece in pieces[1:]:
        problem = difference(first, piece, "cx" if letter == "n" else "ncx")  # simulations have times of their own
        if letter == "t" and first.time and piece.time and calendar(first.time) != calendar(piece.time):
            problem = "the calendar"
        if units_differ(first, piece):
            problem = f"the units, {first.array.units} and {piece.array.units}"
        if problem:
            raise UserError(
                f"{first} in {first.path} and {piece} in {piece.path} do not fit together: they differ in {problem}. "
                "Narrow the glob, or set data.join."
            )

    coordinates = {dim: values for dim, values in first.array.coordinates.items() if dim != first.dims[axis]}
    frames = None
    if letter == "n" and "t" in first.axes:
        longest, at = max(pieces, key=lambda piece: piece.size("t")), first.axes.index("t")
        lengths = [n for piece in pieces for n in piece.array.frames or [piece.size("t")] * piece.size("n")]
        frames = tuple(lengths) if len(set(lengths)) > 1 else None
        if time := longest.array.coordinate(at):
            beginnings = (replace(time, values=time.values[: piece.size("t")]) for piece in pieces)
            with reading(first.path):
                is_shared = all(agree(own, piece.array.coordinate(at)) for own, piece in zip(beginnings, pieces))
            coordinates[first.dims[at]] = replace(time, is_shared=is_shared)
        pieces = [replace(piece, array=padded(piece.array, at, longest.size("t"))) for piece in pieces]
    along = [coordinate for piece in pieces if (coordinate := piece.array.coordinate(axis))]
    if len(along) == len(pieces):
        with reading(first.path):
            parts = [(in_units_of(along[0], coordinate), piece) for coordinate, piece in zip(along, pieces)]
        if letter == "t" and all(piece.time for piece in pieces):
            parts.sort(key=lambda part: part[0][0])
            for (early, one), (late, other) in pairwise(parts):
                if late[0] <= early[-1]:
                    raise UserError(
                        f"the times of {one.path} and {other.path} overlap. Narrow the glob, or set "
                        "data.join=samples if each file is a sample of its own."
                    )
        pieces = [piece for _, piece in parts]
        coordinates[first.dims[axis]] = replace(along[0], values=np.concatenate([values for values, _ in parts]))
    whole = concatenated([piece.array for piece in pieces], axis)
    array = replace(first.array, shape=whole.shape, read=whole.read, coordinates=coordinates, frames=frames)
    return replace(first, array=array)
