"""Tables with a header, as spreadsheets and solvers save them."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import chardet
import numpy as np

from ...errors import UserError
from .arrays import library, reading

TEXT_TABLES = (".csv", ".tsv")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
DELIMITERS = "\t;,| "  # commas come late, since they may be decimal
MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
SAMPLED_LINES = 200

NUMBER = re.compile(r"[-+]?(?=[.,]?\d)[\d.,]+(e[-+]?\d+)?", re.I)
IN_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # or with three decimals
IN_MILLIONS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})+")
WITH_UNITS = re.compile(r"(.+?)\s*(?:\[\s*(\D.*?)\s*\]|(?<=\s)\(\s*(.*?)\s*\))")
COMMENT = re.compile("^[#%] +", re.MULTILINE)  # NumPy and COMSOL write their headers as one
COMPONENT = re.compile(r"(.+)[:_]([0-9]+|[xyzXYZ])")

Line = tuple[int, list[str]]  # its number in the file, and its cells


def encoding_of(raw: bytes) -> str | None:
    """Tell the encoding of a text that a user has saved, or None if it is no text."""
    return chardet.detect(raw, include_encodings=ENCODINGS, max_bytes=len(raw) or 1)["encoding"]


def _plain(cell: str) -> str:
    """Drop the spaces and apostrophes that group digits."""
    return re.sub(r"(?<=\d)[\s'’](?=\d{3}(?!\d))", "", cell.strip()).replace("−", "-")


def _decimal_mark(text: str) -> str | None:
    """Return the mark that a number can only have as its decimal mark."""
    marks = re.findall("[.,]", text) if NUMBER.fullmatch(text) and not IN_THOUSANDS.fullmatch(text) else []
    return marks[-1] if marks and marks.count(marks[-1]) == 1 else None


def _delimiter_of(text: str) -> str:
    """Choose the delimiter that cuts most lines into equally many cells."""
    lines = [line for line in itertools.islice(io.StringIO(text), SAMPLED_LINES) if line.strip()]

    def agreeing(delimiter: str) -> int:
        widths = Counter(len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(DELIMITERS[:-1], key=agreeing)
    return best if agreeing(best) > len(lines) / 4 else " "  # titles and names have spaces too


def _lines_of(path: Path) -> tuple[list[Line], set[int], str]:
    """Return the lines that are not blank, the numbers of those that are comments, and the delimiter."""
    comments: set[int] = set()
    if path.suffix.lower() == ".xlsx":
        book = library("openpyxl", "excel", path).load_workbook(path, read_only=True, data_only=True)
        rows = (["" if cell is None else str(cell) for cell in row] for row in book.worksheets[0].values)
        lines, delimiter = list(enumerate(rows, 1)), ""
        book.close()
    else:
        raw = path.read_bytes()
        if not (encoding := encoding_of(raw)):
            raise UserError(f"cannot read {path} as text. Save it as CSV in UTF-8, or as .xlsx.")
        text = io.StringIO(raw.decode(encoding), newline=None).read()
        comments = {number for number, line in enumerate(text.split("\n"), 1) if COMMENT.match(line)}
        text = COMMENT.sub("", text)
        delimiter = _delimiter_of(text)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, row) for row in reader]
    return [(number, row) for number, row in lines if "".join(row).strip()], comments, delimiter


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _cells(place: int, lines: Iterable[Line]) -> list[str]:
    return [row[place].strip() if place < len(row) else "" for _, row in lines]


class Table:
    """A file's columns as text. Titles above the header, and a row of units below it, are left out."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            lines, comments, delimiter = _lines_of(path)
        header, self.lines = self._parted(lines, comments)
        self.width = max(number for number, cell in enumerate(header, 1) if cell.strip())
        for number, row in self.lines:
            if len(row) > self.width and _filled(row[self.width :]):
                raise UserError(f"line {number} of {path} has more cells than its header has names.")
        self.columns: dict[str, int] = {}  # by name, their places
        self.units: dict[str, str] = {}
        self._name_columns([re.sub(r"^#(?=\w)", "", cell.strip()) for cell in header])
        cells = [cell for _, row in self.lines[:SAMPLED_LINES] for cell in row]
        self._marks = {mark for cell in cells if (mark := _decimal_mark(_plain(cell)))}
        grouping = {found[1] for cell in cells if (found := IN_MILLIONS.fullmatch(_plain(cell)))}
        self._marks |= {"," if mark == "." else "." for mark in grouping}
        self._is_certain = len(self._marks) == 1
        self._marks = self._marks or {"," if delimiter == ";" else "."}

    def _parted(self, lines: list[Line], comments: set[int]) -> tuple[list[str], list[Line]]:
        """The values begin with the first row that has a number and is about as full as most."""
        widths = Counter(_filled(row) for number, row in lines[:SAMPLED_LINES] if number not in comments)
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        for first, (number, row) in enumerate(lines[:SAMPLED_LINES]):
            above = max((own for _, own in lines[:first]), key=_filled, default=[])
            if number not in comments and any(NUMBER.fullmatch(_plain(cell)) for cell in row):
                if _filled(above) >= max(usual - 1, 2):
                    return above, [line for line in lines[first:] if line[0] not in comments]
                if _filled(row) >= usual:
                    break
        raise UserError(f"{self.path} needs a row of names, and below it rows with numbers.")

    def _name_columns(self, header: Sequence[str]) -> None:
        matches = [WITH_UNITS.fullmatch(cell) for cell in header]
        short = Counter(match[1] if match else cell for cell, match in zip(header, matches))
        for place, (cell, match) in enumerate(zip(header, matches)):
            name = match[1] if match and short[match[1]] == 1 else cell
            if name in self.columns and self.texts(name) == _cells(place, self.lines):
                continue  # Fluent repeats the coordinates if they are asked for
            if name in self.columns:
                raise UserError(f"{self.path} has two columns named '{name}'. Rename one.")
            if name:
                self.columns[name], self.units[name] = place, (match[2] or match[3] or "") if match else ""

    def vectors(self) -> dict[str, list[str]]:
        """Find the columns that are components of one vector, such as U:0 and U:1, or inflow_x and inflow_y."""
        groups: dict[str, dict[int, str]] = {}
        for match in filter(None, map(COMPONENT.fullmatch, self.columns)):
            place = int(match[2]) if match[2].isdigit() else "xyz".index(match[2].lower())
            groups.setdefault(match[1], {})[place] = match[0]
        return {
            name: [parts[place] for place in range(len(parts))]
            for name, parts in groups.items()
            if name not in self.columns and len(parts) > 1 and max(parts) == len(parts) - 1
        }

    def texts(self, column: str, lines: Iterable[Line] | None = None) -> list[str]:
        return _cells(self.columns[column], self.lines if lines is None else lines)

    def has_numbers(self, column: str) -> bool:
        texts = itertools.islice(filter(None, self.texts(column)), SAMPLED_LINES)
        return any(NUMBER.fullmatch(_plain(text)) or text.lower() in ("true", "false", "nan") for text in texts)

    def numbers(self, column: str, lines: Sequence[Line] | None = None) -> np.ndarray:
        """Read a column, or its cells in some lines, with NaN for those that are empty."""
        lines = self.lines if lines is None else lines
        texts = self.texts(column, lines)
        if self._marks == {"."} and not re.search(r"[^-+.0-9eE]", "".join(texts)):
            with contextlib.suppress(ValueError):
                return np.array(texts, np.float64)  # far quicker than cell by cell
        return np.array([self._number(text, column, number) for text, (number, _) in zip(texts, lines)])

    def _number(self, cell: str, column: str, line: int) -> float:
        text, where = _plain(cell).lower(), f"line {line} of {self.path} has '{cell}' for {column}"
        if text in MISSING or text.lstrip("+-") in ("nan", "inf", "infinity"):
            return np.nan
        if text in ("true", "false"):
            return float(text == "true")
        mark = _decimal_mark(text)
        if grouped := IN_THOUSANDS.fullmatch(text):
            if not self._is_certain and self._marks != {grouped[1]}:
                raise UserError(f"{where}, which may have thousands or decimals. Save numbers without grouping.")
            mark = grouped[1] if grouped[1] in self._marks else None
        whole, _, decimals = text.rpartition(mark) if mark else (text, "", "")
        if not (NUMBER.fullmatch(text) and re.fullmatch(r"[^.,]*|[-+]?\d{1,3}([.,]\d{3})+", whole)):
            raise UserError(f"{where}, which is no number.")
        return float(re.sub("[.,]", "", whole) + (f".{decimals}" if mark else ""))


def _as_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, but not behind an apostrophe."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith((*"=+-@",)) else value
    return "" if value != value else value


def as_csv(columns: Mapping[str, Iterable[object]]) -> bytes:
    """Write a table that spreadsheets open, with empty cells for NaN."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_cell, row) for row in itertools.chain([columns], zip(*columns.values())))
    return text.getvalue().encode(errors="replace")
