"""Joins files that each hold one time of a fixed mesh or point set."""

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..io.arrays import Arrays, LazyArray, Region
from ..io.whole_files import MOST_CONSTANTS

NUMBER = re.compile(r"((?:(?<![^\W_])-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")  # a hyphen after a word is no minus
WHOLE_NUMBER = re.compile(r"(\d+)")
TIMES = ("TimeValue", "TIME", "Time", "time", "times", "t")  # the names of a file's own time or times
ROWS_AT_ONCE = 1 << 18


class Frames(NamedTuple):
    """The files of one time series, in order."""

    name: Path  # theirs, without the number of the frame
    files: list[Path]
    numbers: list[float]  # in their names, or the times that a collection gives


def series_among(files: Sequence[Path], number: re.Pattern[str] = NUMBER) -> list[Frames]:
    """Group files whose paths differ only in their last number that varies, as do run2/p_0.5.vtu and run2/p_1.vtu."""
    alike: dict[tuple[str, ...], dict[Path, list[str]]] = {}
    for file in files:
        parts = number.split(str(file))
        alike.setdefault(tuple(parts[::2]), {})[file] = parts
    series: dict[str, list[tuple[float, Path]]] = {}
    for group in alike.values():
        columns = list(zip(*group.values()))
        varying = [place for place, own in enumerate(columns) if len(set(own)) > 1]
        # A path may give the time twice, or the step beside it, as in 0.5/wall_100.vtp.
        timed = [i for i in varying if _go_together(columns[i], columns[varying[-1]])]
        for file, parts in group.items():
            name = "".join(part for place, part in enumerate(parts) if place not in timed)
            series.setdefault(name, []).append((float(parts[timed[-1]]) if timed else 0.0, file))
    for own in (own for own in series.values() if len(dict(own)) < len(own)):
        if number is WHOLE_NUMBER:
            raise UserError(
                f"two files beside {own[0][1]} have the same number, so their order is not clear. Rename one."
            )
        return series_among(files, WHOLE_NUMBER)  # in flow100.1 and flow100.10, the dot is no decimal mark
    return [
        Frames(_tidied(name), [file for _, file in sorted(own)], [time for time, _ in sorted(own)])
        for name, own in series.items()
    ]


def _go_together(one: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other)))


def _tidied(name: str) -> Path:
    path = Path(name)
    stem, suffix = ("", path.name) if path.name.startswith(".") else (path.stem, path.suffix)
    return path.with_name((stem.strip("_-. ") or "series") + suffix)


def by_own_times(frames: Frames, files: Mapping[Path, Arrays]) -> Frames:
    """Order the files by the times that they hold, if they hold any."""
    found = [times_in(files[file], 1) for file in frames.files]
    times = [own[1].item() for own in found if own]
    if len(times) < len(found) or len(set(times)) == 1:
        return frames
    if len(set(times)) < len(times):
        raise UserError(
            f"the files from {frames.files[0]} to {frames.files[-1]} seem to be one time series, but some have the "
            "same time. Put each series in a folder of its own."
        )
    return Frames(frames.name, [file for _, file in sorted(zip(times, frames.files))], sorted(times))


def checksum_of(array: LazyArray) -> int:
    if array.checksum is not None:
        return array.checksum
    checksum = 0
    for start in range(0, array.shape[0] if array.shape else 1, ROWS_AT_ONCE):
        region = (slice(start, start + ROWS_AT_ONCE), *(slice(None) for _ in array.shape))[: len(array.shape)]
        checksum = zlib.crc32(np.ascontiguousarray(array.read(region)).data, checksum)
    return checksum


def _stacked(arrays: Sequence[LazyArray]) -> LazyArray:
    def read(region: Region) -> np.ndarray:
        return np.stack([own.read(region[1:]) for own in arrays[region[0]]])

    first = arrays[0]
    return LazyArray(
        (len(arrays), *first.shape), read, attrs=first.attrs, is_auxiliary=first.is_auxiliary, location=first.location
    )


def joined(frames: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
    """Return the arrays that all frames have, with an axis of time in front; and of those, the ones that never change.

    The second have no such axis. A large array is known to be one only if its format is parsed whole.
    """
    timed, fixed = {}, {}
    for name, first in frames[0].items():
        if all(name in own and own[name].shape == first.shape for own in frames):
            timed[name] = _stacked([own[name] for own in frames])
            is_known = first.checksum is not None or np.prod(first.shape) <= MOST_CONSTANTS
            if is_known and len({checksum_of(own[name]) for own in frames}) == 1:
                fixed[name] = first
    return timed, fixed


def times_in(arrays: Mapping[str, LazyArray], count: int) -> tuple[str, np.ndarray] | None:
    """Find an array with one number for each of `count` frames, which increase."""
    for name in (name for name in TIMES if name in arrays and np.prod(arrays[name].shape) == count):
        values = np.ravel(arrays[name].read(tuple(slice(None) for _ in arrays[name].shape))).astype(np.float64)
        if (np.diff(values) > 0).all():
            return name, values
    return None
