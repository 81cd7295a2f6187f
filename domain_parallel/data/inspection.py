"""Says what a data set holds and how a task would read it."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import cftime

from ..errors import UserError
from ..tools.text import size_text
from .grid.examples import Examples
from .grid.fields import Field
from .grid.source import Source
from .io.arrays import AxisValues, LazyArray, Limit, listed
from .loading import DataKeys, TaskKeys, examples_in, open_source
from .points.cloud_loading import FOR_POINTS, load_clouds
from .points.samples import Clouds, Shapes

Row = tuple[str, str]  # a label and plain text

UNNAMED_AXES = ("", "(the file does not name its axes; if they mean something else, set data.axes)")


def inspect(data: DataKeys, tasks: Mapping[str, TaskKeys]) -> tuple[str, bool]:
    """Return the report, with a part for each of `tasks`, and whether any of them can read the data."""
    source = open_source(data.path, data, limit := Limit(data.limit_gb))
    holds, readable = "first holds" if len(source.files) > 1 else "holds", False
    parts = [contents(source.path, source.arrays, holds, list(source.files))]
    for title, task in tasks.items():
        try:
            rows = list(grid_rows(source, *examples_in(source, data, task, limit), data))
            readable = True
        except UserError as error:
            rows = [("not possible", str(error).partition(f"\n{source.path} holds:")[0])]
        parts.append(titled(title, rows))
    return report(*parts), readable


def inspect_points(data: DataKeys, task: TaskKeys) -> tuple[str, bool]:
    """Return the report, and whether a model for points can read the data."""
    try:
        train, test = load_clouds(data, task, split=False)
    except UserError as error:
        return report([("data", str(data.path)), *zip(["not possible", ""], str(error).split("\n", 1))]), False
    examples = f"{len(train):,} to train on, {len(test):,} to test on" + ("" if len(test) else ": give data.test_path")
    rows = [*point_rows(train, test), ("examples", examples)]
    return report(contents(train.path, train.holds, "first holds"), titled(FOR_POINTS, rows)), True


def titled(title: str, rows: Sequence[Row]) -> list[Row]:
    return [(title, ""), *((f"  {label}", text) for label, text in rows)]


def report(*parts: Sequence[Row]) -> str:
    return "\n\n".join("\n".join(line(*row) for row in rows) for rows in parts)


def line(label: str, text: str) -> str:
    """Format a row. Control characters in a file's names are shown, not obeyed."""
    return f"{label:<16}{''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)}".rstrip()


def rows_of(label: str, texts: Sequence[str]) -> list[Row]:
    return [("" if i else label, text) for i, text in enumerate(listed(texts))]


def contents(path: Path, arrays: Mapping[str, LazyArray], label: str, files: Sequence[Path] = ()) -> list[Row]:
    rows = [("data", str(path))]
    if len(files) > 1:
        rows.append(("files", f"{len(files):,}, from {files[0]} to {files[-1]}"))
    texts = [f"{name} {array} [{array.units}]" if array.units else f"{name} {array}" for name, array in arrays.items()]
    return rows + rows_of(label, texts)


def not_used(arrays: Iterable[str], used: Container[str]) -> list[Row]:
    unused = [name for name in arrays if name not in used]
    return [("not used", ", ".join(listed(unused)))] if unused else []


def grid_rows(source: Source, train: Examples, test: Examples, data: DataKeys) -> Iterator[Row]:
    first = max(train.targets, key=lambda field: len(field.axes))

    def describe(field: Field) -> str:
        lacking = [word for axis, word in (("n", "samples"), ("t", "times")) if axis in set(first.axes) - {*field.axes}]
        return f"{field}, the same for all {' and '.join(lacking)}" if lacking else str(field)

    yield from rows_of("inputs", [describe(field) for field in train.inputs])
    if train.history:
        yield "targets", f"the frame after every {train.history} of {', '.join(field.name for field in train.targets)}"
    else:
        yield from rows_of("targets", [str(field) for field in train.targets])
    if not first.array.dims and data.axes is None:
        yield UNNAMED_AXES
    yield from not_used(source.arrays, {own.name for own in (*train.inputs, *train.targets)})

    axes, periodic = [], dict(zip(first.where("x"), train.periodic))
    for i, dim in enumerate(first.dims):
        notes = [span(coordinate)] if (coordinate := first.array.coordinate(i)) else []
        if dim == first.array.flipped:
            notes.append("stored in reverse")
        if periodic.get(i):
            notes.append("periodic")
        if dim == first.array.latitude and train.area is not None:
            notes.append("weighted by area")
        if notes:
            axes.append(f"{dim}: {', '.join(notes)}")
    yield from rows_of("axes", axes)
    yield "channels", f"{train.in_channels} in, {train.out_channels} out"
    skipped = sum(len(part.samples) * len(part.times) - len(part) for part in (train, test))
    gaps = f"; {skipped:,} more would reach across gaps in time" if skipped else ""
    yield "examples", f"{len(train):,} to train on, {len(test):,} to test on{gaps}"
    size = 4 * (train.in_channels + train.out_channels) * math.prod(train.grid)
    yield "one example", f"{size_text(size)} in float32"


def span(coordinate: AxisValues) -> str:
    ends, note = coordinate.values[[0, -1]], coordinate.units
    if coordinate.is_dated:
        with suppress(ValueError, OverflowError):  # such as "months since", which have no fixed length
            calendar = str(coordinate.attrs.get("calendar", "standard"))
            ends, note = cftime.num2date(ends, coordinate.units, calendar), f"({calendar} calendar)"
    texts = [f"{end:.6g}" if ends.dtype.kind == "f" else str(end) for end in ends]
    return f"{' to '.join(dict.fromkeys(texts))} {note}".rstrip()


def point_rows(clouds: Clouds, test: Clouds) -> list[Row]:
    def named(shapes: Shapes) -> str:
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        return ", ".join(f"{name} ({n} channels)" if n > 1 else name for name, n in sizes.items())

    schema, counts = clouds.schema, [cloud.points for cloud in (*clouds.samples, *test.samples)]
    positions = f"{', '.join(schema.positions)}, in {schema.dims}-D"
    if clouds.grid is not None:
        positions = f"those of a grid of {' x '.join(map(str, clouds.grid.grid))}, taken as scattered points"
    return [
        ("positions", positions),
        ("inputs", named(schema.inputs) or "only the positions"),
        ("targets", named(schema.targets)),
        *not_used(clouds.holds, {*schema.positions, *schema.inputs, *schema.targets}),
        ("points", " to ".join(f"{n:,}" for n in sorted({min(counts), max(counts)})) + " in a sample"),
    ]
