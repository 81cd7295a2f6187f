"""Joins the files of a glob along their samples or their time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...errors import UserError
from ..io.arrays import LazyArray, reading
from ..io.transforms import broadcast, concatenated, with_axis
from .fields import WORDS, Field, agree, calendar, difference, in_units_of, units_differ

Files = Mapping[Path, Mapping[str, LazyArray]]

LETTER_OF_JOIN = {"samples": "n", "time": "t"}


def join_files(fields: Sequence[Field], files: Files, stated: str | None) -> list[Field]:
    """Continue each field, which is from the first file that has it, through the others."""
    if len(files) < 2 and not stated:
        return list(fields)
    pieces = [pieces_of(field, files) for field in fields]
    longest = max(pieces, key=lambda own: (len(own), sum(letter in own[0].axes for letter in "nt")))
    if len(longest) == 1 and not stated:
        return list(fields)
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
            return "n" if all(agree(times[0], time) for time in times) else "t"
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
        # Simulations may each have times of their own, so long as they have equally many.
        problem = difference(first, piece, "cx" if letter == "n" else "ncx")
        if letter == "n" and first.size("t") != piece.size("t"):
            problem = "the number of frames"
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
    return replace(first, array=replace(first.array, shape=whole.shape, read=whole.read, coordinates=coordinates))
