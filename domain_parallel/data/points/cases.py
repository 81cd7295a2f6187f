"""What lies beside the samples: a table with the parameters of each case, and the surface of each case's body."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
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
NUMBERING = re.compile(
    r"(run|case|sample|design|sim(ulation)?|geo(metry)?)?[ _-]?(id|n[or]\.?|number|index|name|#)?", re.I
)
FOLDERS = 3  # above a file, that may be named after its case

T = TypeVar("T")
Label = str | int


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


def _labels_in(name: str) -> list[Label]:
    """Return the name, and its number if it has just one."""
    numbers = re.findall(r"\d+", name)
    return [_spelled_alike(name), *map(int, numbers if len(numbers) == 1 else ())]


def _labels_of(case: Case) -> Iterator[tuple[Label, bool]]:
    """Yield what a case may be called, the most exact first, and whether it shares that with the files beside it."""
    path = case.path.absolute()
    if case.number is not None:
        yield from (
            (label, False) for label in (_spelled_alike(f"{case.group or path.stem}_{case.number}"), case.number)
        )
        return
    if case.group:
        yield from ((label, False) for label in _labels_in(case.group))
        return
    for start in range(len(path.parts)):
        tail = PurePosixPath(*path.parts[start:])
        yield from ((_spelled_alike(name), False) for name in (str(tail), str(tail).removesuffix(path.suffix)))
    yield from ((label, False) for label in _labels_in(path.stem)[1:])
    for folder in path.parents[:FOLDERS]:
        tails = [_spelled_alike(str(PurePosixPath(*folder.parts[start:]))) for start in range(len(folder.parts))]
        yield from ((label, True) for label in tails)
        yield from ((label, False) for label in _labels_in(folder.name)[1:])


class Pairing(Generic[T]):
    """Finds each case's entry by the name or the number of its file, its group or its folder."""

    def __init__(self, what: str, remedy: str) -> None:
        self._what, self._remedy = what, remedy
        self._entries: dict[Label, set[T]] = {}
        self._owners: dict[T, Case] = {}

    def add(self, entry: T, labels: Sequence[Label]) -> None:
        for label in labels:
            self._entries.setdefault(label, set()).add(entry)

    def find(self, case: Case) -> T:
        repeated = ""
        for label, is_shared in _labels_of(case):
            if len(entries := self._entries.get(label, set())) > 1:
                repeated = repeated or f" '{label}' fits {len(entries)}."
            elif entries:
                (entry,), own = entries, case._replace(path=case.path.resolve())
                if not is_shared and (other := self._owners.setdefault(entry, own)) != own:
                    raise UserError(f"{other} and {case} would have the same {self._what}. {self._remedy}")
                return entry
        raise UserError(f"there is no single {self._what} for {case}.{repeated} {self._remedy}")


class CaseTable:
    """`data.cases`: a row for each case, and a column for each parameter."""

    def __init__(self, path: Path, limit: Limit) -> None:
        if len(files := find_files(path)) > 1 or files[0].is_dir():
            raise UserError(f"data.cases must be one CSV or .xlsx file, but is {path}.")
        limit.check(8 * files[0].stat().st_size, str(path))
        self.table = table = Table(files[0])
        self.columns = table.vectors() | {name: [name] for name in table.columns if table.has_numbers(name)}
        remedy = "Give each case one row, with the name of its file or folder, or its number in a column `case`."
        self._rows = Pairing[int](f"row in {path}", remedy)
        numbering = next((name for name in table.columns if NUMBERING.fullmatch(name)), None)
        for name in table.columns:
            for row, text in enumerate(table.texts(name)):
                number = re.fullmatch(r"(\d+)([.,]0*)?", text)
                if name == numbering or name not in self.columns:
                    self._rows.add(
                        row, [int(number[1]), text] if number and name == numbering else [_spelled_alike(text)]
                    )

    def values(self, name: str, case: Case) -> np.ndarray:
        line = self.table.lines[self._rows.find(case)]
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
        self._files = Pairing[Path](f"surface in {path}", remedy)
        for file in files:
            limit.check(file.stat().st_size, f"{file}, which can only be read whole,")
            own, folder = _labels_in(file.stem), _labels_in(file.absolute().parent.name)
            self._files.add(file, [*own, *folder[: 1 if own[1:] else 2]])
        self._search = functools.lru_cache(maxsize=1)(self._surface)

    @staticmethod
    def _surface(file: Path) -> Surface:
        with reading(file):
            return Surface(*vtk.read_triangles(file))

    def distances(self, cases: Sequence[Case], places: Sequence[Field]) -> LazyArray:
        """Return the signed distances as (case, point). A rank measures its own points, once."""
        files, shelf = [self._only or self._files.find(case) for case in cases], Shelf()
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
            return Field(name, self._surfaces.distances(cases, places), "nx", case.path)
        assert self._table
        values = np.array([self._table.values(name, own) for own in cases])
        return Field(name, LazyArray(values.shape, values.__getitem__), "nc"[: values.ndim], case.path)

    def warnings(self) -> Iterator[str]:
        """Object to a file that nothing has been asked of."""
        if self._table and not self.used & self._table.columns.keys():
            columns = ", ".join(listed(list(self._table.columns)))
            yield f"the model is given nothing of {self.table_path}. Name its columns in data.inputs: {columns}."
        if self._surfaces and SIGNED_DISTANCE not in self.used:
            yield f"data.surface is not used. Name {SIGNED_DISTANCE} in data.inputs."
