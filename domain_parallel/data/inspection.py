"""Says what a data set holds and how a task would read it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import cftime
from omegaconf import DictConfig

from ..errors import UserError
from .grid.examples import Examples
from .grid.fields import Field
from .grid.source import MOST_LISTED, Source
from .io.arrays import AxisValues, Limit
from .loading import examples_in, open_source
from .points.cloud_loading import FOR_POINTS, load_clouds
from .points.samples import Clouds, Shapes

Row = tuple[str, str]


def inspect(data: DictConfig, tasks: Mapping[str, DictConfig]) -> tuple[str, bool]:
    """The report, with a part for each of `tasks`, and whether any of them can read the data."""
    source = open_source(data.path, data, limit := Limit(data.limit_gb))
    parts, readable = [list(contents(source))], False
    for title, task in tasks.items():
        try:
            rows = list(grid_rows(source, *examples_in(source, data, task, limit), data))
            readable = True
        except UserError as error:
            rows = [("not possible", str(error).partition(f"\n{source.path} holds:")[0])]
        parts.append([(title, ""), *((f"  {label}", text) for label, text in rows)])
    return "\n\n".join("\n".join(line(*row) for row in rows) for rows in parts), readable


def line(label: str, text: str) -> str:
    """Control characters in a file's names are shown, not obeyed."""
    return f"{label:<16}{''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)}".rstrip()


def listed(label: str, texts: Sequence[str]) -> list[Row]:
    texts = [*texts[:MOST_LISTED], *[f"and {len(texts) - MOST_LISTED} more"] * (len(texts) > MOST_LISTED)]
    return [("" if i else label, text) for i, text in enumerate(texts)]


def contents(source: Source) -> Iterator[Row]:
    yield "data", str(source.path)
    if len(files := list(source.files)) > 1:
        yield "files", f"{len(files):,}, from {files[0]} to {files[-1]}"
    arrays = [f"{name} {array}" + f" [{array.units}]" * bool(array.units) for name, array in source.arrays.items()]
    yield from listed("first holds" if len(files) > 1 else "holds", arrays)


def grid_rows(source: Source, train: Examples, test: Examples, data: DictConfig) -> Iterator[Row]:
    first = max(train.targets, key=lambda field: len(field.axes))

    def describe(field: Field) -> str:
        lacking = [word for axis, word in (("n", "samples"), ("t", "times")) if axis in set(first.axes) - {*field.axes}]
        return str(field) + f", the same for all {' and '.join(lacking)}" * bool(lacking)

    yield from listed("inputs", [describe(field) for field in train.inputs])
    if train.history:
        yield "targets", f"the frame after every {train.history} of {', '.join(field.name for field in train.targets)}"
    else:
        yield from listed("targets", [str(field) for field in train.targets])
    if not first.array.dims and data.axes is None:
        yield "", "(the file does not name its axes; if they mean something else, set data.axes)"
    if unused := [name for name in source.arrays if name not in {own.name for own in (*train.inputs, *train.targets)}]:
        yield "not used", ", ".join(unused[:MOST_LISTED])

    axes, periodic = [], dict(zip(first.where("x"), train.periodic))
    for i, dim in enumerate(first.dims):
        notes = [span(coordinate)] if (coordinate := first.array.coordinate(i)) else []
        notes += ["stored in reverse"] * (dim == first.array.flipped) + ["periodic"] * periodic.get(i, False)
        notes += ["weighted by area"] * (dim == first.array.latitude and train.area is not None)
        axes += [f"{dim}: {', '.join(notes)}"] * bool(notes)
    yield from listed("axes", axes)
    yield "channels", f"{train.in_channels} in, {train.out_channels} out"
    skipped = sum(len(part.samples) * len(part.times) - len(part) for part in (train, test))
    gaps = f"; {skipped:,} more would reach across gaps in time" * bool(skipped)
    yield "examples", f"{len(train):,} to train on, {len(test):,} to test on{gaps}"
    size = 4 * (train.in_channels + train.out_channels) * math.prod(train.grid)
    power = min(int(math.log10(size)) // 3, 4)
    yield "one example", f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]} in float32"


def span(coordinate: AxisValues) -> str:
    ends, note = coordinate.values[[0, -1]], coordinate.units
    if coordinate.is_dated:
        with suppress(ValueError, OverflowError):  # such as "months since", which have no fixed length
            calendar = str(coordinate.attrs.get("calendar", "standard"))
            ends, note = cftime.num2date(ends, coordinate.units, calendar), f"({calendar} calendar)"
    texts = [f"{end:.6g}" if ends.dtype.kind == "f" else str(end) for end in ends]
    return f"{' to '.join(dict.fromkeys(texts))} {note}".rstrip()


def named(shapes: Shapes) -> str:
    return ", ".join(
        name + f" ({math.prod(shape)} channels)" * (math.prod(shape) > 1) for name, shape in shapes.items()
    )


def counted(*parts: Clouds) -> str:
    counts = [cloud.points for clouds in parts for cloud in clouds.samples]
    return " to ".join(f"{count:,}" for count in dict.fromkeys([min(counts), max(counts)]))


def understood(clouds: Clouds, test: Clouds) -> list[Row]:
    schema = clouds.schema
    positions = f"{', '.join(schema.positions)}, in {schema.dims}-D"
    if clouds.grid is not None:
        positions = f"those of a grid of {' x '.join(map(str, clouds.grid.grid))}, taken as scattered points"
    rows = [("positions", positions), ("inputs", named(schema.inputs) or "only the positions")]
    rows.append(("targets", named(schema.targets)))
    if unused := [name for name in clouds.holds if name not in (*schema.positions, *schema.inputs, *schema.targets)]:
        rows.append(("not used", ", ".join(text for _, text in listed("", unused))))
    return [*rows, ("points", f"{counted(clouds, test)} in a sample")]


def inspect_points(data: DictConfig, task: DictConfig) -> tuple[str, bool]:
    """The report, and whether a model for points can read the data."""
    try:
        train, test = load_clouds(data, task, split=False)
    except UserError as error:
        problem, *holds = str(error).split("\n", 1)
        return "\n".join(
            [line("data", str(data.path)), line("not possible", problem), *(line("", h) for h in holds)]
        ), False
    rows = [("data", str(train.path)), *listed("first holds", [f"{name} {a}" for name, a in train.holds.items()])]
    rows += [("", ""), (FOR_POINTS, "")]
    examples = f"{len(train):,} to train on, {len(test):,} to test on" + ": give data.test_path" * (not len(test))
    rows += [(f"  {label}", text) for label, text in [*understood(train, test), ("examples", examples)]]
    return "\n".join(line(*row) for row in rows), True
