"""What lies beside the samples: a table with the parameters of each case, and the surface of each case's body."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ...errors import UserError
from ...points.surface import Surface
from ..grid.fields import Field
from ..io import vtk
from ..io.arrays import Arrays, LazyArray, Limit, Region, listed, missing, reading
from ..io.readers import find_files
from ..io.readers.meshes import MESHES
from ..io.tables import Table
from ..io.whole_files import Shelf

SIGNED_DISTANCE = "signed_distance"
# The names of a table's column with the cases' numbers. Those of the second kind often just count its rows.
NUMBERINGS = (
    re.compile(r"(run|case|sample|design|sim(ulation)?|geo(metry)?)[ _-]?(id|n[or]\.?|number|index|name|#)?", re.I),
    re.compile(r"id|n[or]\.?|number|index|name|#", re.I),
)
NUMBER = re.compile(r"([^\W\d_]*)[ _-]??((?:(?<![^\W_])-)?\d+(?:\.\d+)?)")  # with the word ahead of it
FOLDERS = 5  # above a lone file, that may be named after its case

T = TypeVar("T")
Label = str | float


class Case(NamedTuple):
    """Where a sample lies."""

    path: Path
    group: str = ""
    number: int | None = None  # along a file's axis of samples

    def __str__(self) -> str:
        within = ", ".join(filter(None, [self.group, "" if self.number is None else f"sample {self.number}"]))
        return f"{self.path} ({within})" if within else str(self.path)


def _spelled_alike(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()


class Marks(NamedTuple):
    """What tells a file from the others of its set."""

    names: list[str]  # its own, the most exact first
    folders: list[str]  # the nearest first
    numbers: list[tuple[str, float]]  # in all of those, each with the word ahead of it


def _numbers_in(name: str) -> list[tuple[str, float]]:
    return [(word.casefold(), float(number)) for word, number in NUMBER.findall(name)]


def _tails(path: Path) -> list[str]:
    return [_spelled_alike(str(PurePosixPath(*path.parts[start:]))) for start in range(len(path.parts))]


def marks_of(files: Sequence[Path]) -> dict[Path, Marks]:
    """Leave out the folders and the numbers that all files have, such as a solver's last iteration."""
    paths = {file: Path(os.path.abspath(file)) for file in files}
    top = Path(os.path.commonpath([path.parent for path in paths.values()])) if len(paths) > 1 else Path.cwd()
    folders = {
        file: [own for own in path.parents if not top.is_relative_to(own)][: None if len(paths) > 1 else FOLDERS]
        for file, path in paths.items()
    }
    numbers = {
        file: [
            (depth, place, number)
            for depth, name in enumerate([file.stem, *(folder.name for folder in folders[file])])
            for place, number in enumerate(_numbers_in(name))
        ]
        for file in paths
    }
    common = set.intersection(*map(set, numbers.values())) if len(paths) > 1 else set()
    return {
        file: Marks(
            [name for tail in _tails(path) for name in (tail, tail.removesuffix(path.suffix.casefold()))],
            [name for folder in folders[file] for name in _tails(folder)],
            [own[-1] for own in numbers[file] if own not in common],
        )
        for file, path in paths.items()
    }


class Pairing(Generic[T]):
    """Finds each case's entry by the name of its file, its group or its folder, or else by the number in those."""

    def __init__(self, what: str, remedy: str, word: str = "") -> None:
        """`word` marks the number that counts, where a path has several."""
        self._what, self._remedy, self._word = what, remedy, word.casefold()
        self._entries: dict[Label, set[T]] = {}
        self._owners: dict[T, Case] = {}
        self.first: tuple[Case, T] | None = None

    def add(self, entry: T, labels: Iterable[Label]) -> None:
        for label in labels:
            self._entries.setdefault(label, set()).add(entry)

    def _error(self, case: Case, reason: str = "") -> UserError:
        return UserError(f"there is no single {self._what} for {case}.{reason} {self._remedy}")

    def _labels(self, case: Case, marks: Marks) -> Iterator[tuple[Label, bool]]:
        """Yield what a case may be called, and whether that is a folder, which it may share with other cases."""
        if case.number is not None:
            marks = Marks([_spelled_alike(f"{case.group or case.path.stem}_{case.number}")], [], [("", case.number)])
        elif case.group:
            marks = Marks([_spelled_alike(case.group)], [], _numbers_in(case.group))
        yield from ((name, False) for name in marks.names)
        yield from ((name, True) for name in marks.folders)
        marked = {number for word, number in marks.numbers if word and self._word.startswith(word)}
        if len(numbers := marked or {number for _, number in marks.numbers}) > 1:
            raise self._error(case, f" Its path has several numbers: {', '.join(f'{n:g}' for n in sorted(numbers))}.")
        yield from ((number, False) for number in numbers)

    def find(self, case: Case, marks: Marks) -> T:
        for label, is_folder in self._labels(case, marks):
            if len(entries := self._entries.get(label, set())) == 1:
                (entry,), own = entries, case._replace(path=case.path.resolve())
                if not is_folder and (other := self._owners.setdefault(entry, own)) != own:
                    raise UserError(f"{other} and {case} would have the same {self._what}. {self._remedy}")
                self.first = self.first or (case, entry)
                return entry
            if entries and not is_folder:
                raise self._error(case, f" '{label if isinstance(label, str) else f'{label:g}'}' fits {len(entries)}.")
        raise self._error(case)


class CaseTable:
    """`data.cases`: a row for each case, and a column for each parameter."""

    def __init__(self, path: Path, limit: Limit) -> None:
        if len(files := find_files(path)) > 1 or files[0].is_dir():
            raise UserError(f"data.cases must be one CSV or .xlsx file, but is {path}.")
        limit.check(8 * files[0].stat().st_size, str(path))
        self.table = table = Table(files[0])
        self.columns = table.vectors() | {name: [name] for name in table.columns if table.has_numbers(name)}
        remedy = "Give each case one row, with the name of its file or folder, or its number in a column `case`."
        kinds = (
            [name for name in table.columns if name in self.columns and kind.fullmatch(name)] for kind in NUMBERINGS
        )
        numbering = next(filter(None, kinds), [])
        self.rows = Pairing[int](f"row in {path}", remedy, numbering[0] if len(numbering) == 1 else "")
        for name in table.columns:
            for row, text in enumerate(table.texts(name)):
                if number := re.fullmatch(r"(-?\d+)([.,]0*)?", text):
                    self.rows.add(row, [float(number[1])] if [name] == numbering else [])
                elif name not in self.columns or name in numbering:
                    self.rows.add(row, [_spelled_alike(text)])

    def values(self, name: str, case: Case, marks: Marks) -> np.ndarray:
        line = self.table.lines[self.rows.find(case, marks)]
        values = np.concatenate([self.table.numbers(column, [line]) for column in self.columns[name]])
        if not np.isfinite(values).all():
            raise UserError(f"line {line[0]} of {self.table.path} has no {name} for {case}.")
        return values if len(values) > 1 else values[0]


class Surfaces:
    """`data.surface`: one file for all cases, or one for each."""

    def __init__(self, path: Path, limit: Limit) -> None:
        files = find_files(path)
        self._only = path if path.is_file() else None
        if len(files) == 1 and files[0].is_dir():
            inside = [file for file in files[0].glob("[!.]*") if file.suffix.lower() in MESHES]
            files = [file for file in inside if file.suffix.lower() == ".stl"] or inside
        if not files or any(file.suffix.lower() not in MESHES for file in files):
            raise UserError(f"data.surface={path} must be files of these formats: {', '.join(MESHES)}.")
        remedy = "Give each case one, with the same name or number, or in the same folder."
        self.files, labels = Pairing[Path](f"surface in {path}", remedy), {}
        for file, marks in marks_of(files).items():
            limit.check(file.stat().st_size, f"{file}, which can only be read whole,")
            numbers = {number for _, number in marks.numbers}
            labels[file] = {*marks.names, *marks.folders, *(numbers if len(numbers) == 1 else ())}
        counts = Counter(label for own in labels.values() for label in own)
        for file, own in labels.items():
            self.files.add(file, (label for label in own if counts[label] == 1))
        self._search = functools.lru_cache(maxsize=1)(self._surface)

    @staticmethod
    def _surface(file: Path) -> Surface:
        with reading(file):
            return Surface(*vtk.read_triangles(file))

    def distances(self, cases: Sequence[Case], marks: Marks, places: Sequence[Field]) -> LazyArray:
        """Return the signed distances as (case, point). A rank measures its own points, once."""
        files, shelf = [self._only or self.files.find(case, marks) for case in cases], Shelf()
        if (dims := sum(field.size("c") for field in places)) != 3:
            raise UserError(f"{SIGNED_DISTANCE} needs positions with 3 coordinates, but {cases[0]} has {dims}.")

        def measured(sample: int, rows: slice) -> np.ndarray:
            points = np.concatenate([field.read(sample, range(1), (rows,))[0] for field in places]).T
            return self._search(files[sample]).signed_distance(points.astype(np.float64))

        def read(region: Region) -> np.ndarray:
            rows = slice(*region[1].indices(places[0].size("x")))
            samples = range(len(cases))[region[0]]
            return np.stack(
                [shelf.get((n, rows.start, rows.stop), functools.partial(measured, n, rows)) for n in samples]
            )

        return LazyArray((len(cases), places[0].size("x")), read)


class CaseFiles:
    """The arrays that `data.cases` and `data.surface` add to every sample."""

    def __init__(self, cases: str | None = None, surface: str | None = None, limit: Limit | None = None) -> None:
        self._table = CaseTable(Path(cases).expanduser(), limit or Limit()) if cases else None
        self._surfaces = Surfaces(Path(surface).expanduser(), limit or Limit()) if surface else None
        self.names = [*(self._table.columns if self._table else ()), *([SIGNED_DISTANCE] if self._surfaces else ())]
        self.used: set[str] = set()
        self._marks: dict[Path, Marks] = {}

    def meet(self, files: Sequence[Path]) -> None:
        """Learn what tells apart the files of a data set, before any is asked for."""
        if self.names:
            self._marks |= marks_of(files)

    def examples(self) -> Iterator[tuple[str, str]]:
        """Show how the first case was paired, so that a mistake is seen."""
        if self._table and self._table.rows.first:
            case, row = self._table.rows.first
            yield "cases", f"{case} has line {self._table.table.lines[row][0]} of {self.table_path}, and so on"
        if self._surfaces and self._surfaces.files.first:
            case, file = self._surfaces.files.first
            yield "surfaces", f"{case} has {file}, and so on"

    @property
    def table_path(self) -> Path | None:
        return self._table.table.path if self._table else None

    def outlined(self) -> Arrays:
        """Return the table's parameters without their values, to list them."""
        columns = self._table.columns if self._table else {}
        return {name: missing((len(own),) if len(own) > 1 else ()) for name, own in columns.items()}

    def field(self, name: str, case: Case, count: int | None, places: Sequence[Field]) -> Field:
        """Return an array for one case, or for `count` along an axis of samples."""
        cases = [case] if count is None else [case._replace(number=number) for number in range(count)]
        self.used.add(name)
        if self._surfaces and name == SIGNED_DISTANCE:
            return Field(name, self._surfaces.distances(cases, self._marks[case.path], places), "nx", case.path)
        assert self._table
        values = np.array([self._table.values(name, own, self._marks[case.path]) for own in cases])
        return Field(name, LazyArray(values.shape, values.__getitem__), "nc"[: values.ndim], case.path)

    def warnings(self) -> Iterator[str]:
        """Object to a file that nothing has been asked of."""
        if self._table and not self.used & self._table.columns.keys():
            columns = ", ".join(listed(list(self._table.columns)))
            yield f"the model is given nothing of {self.table_path}. Name its columns in data.inputs: {columns}."
        if self._surfaces and SIGNED_DISTANCE not in self.used:
            yield f"data.surface is not used. Name {SIGNED_DISTANCE} in data.inputs."
