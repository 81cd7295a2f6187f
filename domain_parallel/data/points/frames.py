"""Joins files that each hold one time of a fixed mesh or point set."""

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..io.arrays import Arrays, LazyArray, Region
from ..io.whole_files import MOST_HELD

NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
TIMES = ("TimeValue", "TIME", "Time", "time", "times", "t")  # the names of a file's own time or times
ROWS_AT_ONCE = 1 << 18


class Frames(NamedTuple):
    """The files of one time series, in order."""

    name: Path  # theirs, without the number of the frame
    files: list[Path]
    numbers: list[float]  # in their names, or the times that a collection gives


def series_among(files: Sequence[Path]) -> list[Frames]:
    """Group files whose paths differ only in their last number that varies, as do run2/p_0.5.vtu and run2/p_1.vtu."""
    alike: dict[tuple[str, ...], dict[Path, list[str]]] = {}
    for file in files:
        parts = NUMBER.split(str(file))
        alike.setdefault(tuple(parts[::2]), {})[file] = parts
    series: dict[str, list[tuple[float, Path]]] = {}
    for group in alike.values():
        varying = [place for place, own in enumerate(zip(*group.values())) if len(set(own)) > 1]
        # A path may give the time twice, as in 0.5/wall_0.5.vtp.
        timed = [i for i in varying if all(own[i] == own[varying[-1]] for own in group.values())]
        for file, parts in group.items():
            name = "".join(part for place, part in enumerate(parts) if place not in timed)
            series.setdefault(name, []).append((float(parts[timed[0]]) if timed else 0.0, file))
    return [
        Frames(_tidied(name), [file for _, file in sorted(own)], [number for number, _ in sorted(own)])
        for name, own in series.items()
    ]


def _tidied(name: str) -> Path:
    path = Path(name)
    stem, suffix = ("", path.name) if path.name.startswith(".") else (path.stem, path.suffix)
    return path.with_name((stem.strip("_-. ") or "series") + suffix)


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
    return LazyArray((len(arrays), *first.shape), read, attrs=first.attrs, is_auxiliary=first.is_auxiliary)


def joined(frames: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
    """Return the arrays that all frames have, with an axis of time in front; and of those, the ones that never change.

    The second have no such axis. A large array is known to be one only if its format is parsed whole.
    """
    timed, fixed = {}, {}
    for name, first in frames[0].items():
        if all(name in own and own[name].shape == first.shape for own in frames):
            timed[name] = _stacked([own[name] for own in frames])
            is_known = first.checksum is not None or np.prod(first.shape) <= MOST_HELD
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
