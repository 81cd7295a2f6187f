"""Files that can only be parsed whole. A rank puts aside the rows that it has read, so later epochs parse nothing."""

import contextlib
import functools
import tempfile
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import IO, Generic, TypeVar

import numpy as np

from .arrays import FILE_LOCK, LazyArray, Region, reading

Content = TypeVar("Content")

MOST_CONSTANTS = 16  # values of an array that is the same for all points. It stays in memory.

# The arrays that have been read from any file. The files of a data set are alike, so one parse can serve them all.
_wanted: set[str] = set()


@functools.cache
def _scratch() -> IO[bytes]:
    """A temporary file without a name, which ends with the process."""
    return tempfile.TemporaryFile(buffering=0)  # noqa: SIM115


class Shelf:
    """Keeps arrays in a temporary file. Where the disk is full, it forgets them."""

    def __init__(self) -> None:
        self._places: dict[Hashable, int] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def get(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array that is kept for `key`, or else make and keep it."""
        with FILE_LOCK:
            if key in self._places:
                _scratch().seek(self._places[key])
                return np.load(_scratch())
            block = np.array(make())
            with contextlib.suppress(OSError):
                start = _scratch().seek(0, 2)
                np.save(_scratch(), block)
                self._places[key] = start
            return block


class WholeFile(Generic[Content]):
    """Makes lazy arrays of a file whose content `parse` gives. It holds none of that content between reads."""

    def __init__(self, path: Path, parse: Callable[[Path], Content]) -> None:
        self._path, self._parse, self._shelf = path, parse, Shelf()
        self._readers: dict[str, tuple[int, Callable[[Content, slice], np.ndarray]]] = {}

    def rows(self, name: str, count: int, of: Callable[[Content, slice], np.ndarray]) -> Callable[[slice], np.ndarray]:
        """Return a function that gives what `of` finds for some of `count` rows."""
        self._readers[name] = count, of
        return functools.partial(self._read, name)

    def array(
        self,
        name: str,
        shape: tuple[int, ...],
        of: Callable[[Content], np.ndarray],
        checksum: int | None = None,
        is_auxiliary: bool = False,
    ) -> LazyArray:
        rows = self.rows(name, shape[0], lambda content, part: of(content)[part])

        def read(region: Region) -> np.ndarray:
            return rows(region[0])[:, *region[1:]]

        return LazyArray(shape, read, checksum=checksum, is_auxiliary=is_auxiliary)

    def stored(self, name: str, values: np.ndarray, of: Callable[[Content], np.ndarray]) -> LazyArray:
        """Make an array of `values`, which have just been parsed and which `of` finds again."""
        checksum = zlib.crc32(np.ascontiguousarray(values).data)
        if values.size <= MOST_CONSTANTS:
            return LazyArray(values.shape, values.copy().__getitem__, checksum=checksum)
        return self.array(name, values.shape, of, checksum)

    def _read(self, name: str, part: slice) -> np.ndarray:
        count, content = self._readers[name][0], functools.cache(lambda: self._parse(self._path))
        rows = slice(*part.indices(count))

        def block(own: str) -> np.ndarray:
            return self._shelf.get((own, rows.start, rows.stop), lambda: self._readers[own][1](content(), rows))

        with reading(self._path):
            if (name, rows.start, rows.stop) not in self._shelf:
                _wanted.add(name)
                for other in _wanted & self._readers.keys() - {name}:
                    if self._readers[other][0] == count:
                        block(other)
            return block(name)
