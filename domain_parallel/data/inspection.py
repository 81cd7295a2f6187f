"""Says what a data set holds and how a task would read it."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError, printable
from ..tools.text import size_text
from .grid.examples import Examples, finite, tiles
from .grid.fields import Field
from .grid.source import Source
from .io.arrays import MOST_LISTED, AxisValues, LazyArray, Limit, listed
from .io.dates import interval, span_text, step_text, tick
from .io.readers.meshes import CELL_CENTERS
from .keys import DataKeys, TaskKeys
from .loading import open_source, splits_in
from .points.cloud_loading import FOR_POINTS, load_clouds
from .points.connectivity import CELLS
from .points.frames import TIMES
from .points.samples import Clouds, Shapes
from .splits import Splits
from .statistics import evenly_spaced

Row = tuple[str, str]  # a label and plain text

UNNAMED_AXES = ("", "(the file does not name its axes; if they mean something else, set data.axes)")
SAMPLED_FRAMES, SAMPLED_VALUES = 16, 1 << 24  # of a field, at most


def inspect(data: DataKeys, tasks: Mapping[str, TaskKeys], validates: bool = False) -> tuple[str, bool]:
    """Return the report, with a part for each of `tasks`, and whether any of them can read the data."""
    source = open_source(data.path, data, limit := Limit(data.limit_gb), all(task.history for task in tasks.values()))
    holds, readable = "first holds" if len(source.files) > 1 else "holds", False
    parts = [contents(source.path, source.arrays, holds, list(source.files))]
    for title, task in tasks.items():
        try:
            rows = list(grid_rows(source, splits_in(source, data, task, limit, validates), data))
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
    warnings = dict.fromkeys(text for part in (train, test) for own in part.samples for text in own.examples.warnings)
    rows = [*point_rows(train, test), ("examples", examples), *rows_of("warning", list(warnings))]
    return report(contents(train.path, train.holds, "first holds"), titled(FOR_POINTS, rows)), True


def titled(title: str, rows: Sequence[Row]) -> list[Row]:
    return [(title, ""), *((f"  {label}", text) for label, text in rows)]


def report(*parts: Sequence[Row]) -> str:
    return "\n\n".join("\n".join(line(*row) for row in rows) for rows in parts)


def line(label: str, text: str) -> str:
    """Format a row. Control characters in a file's names are shown, not obeyed."""
    return f"{label:<16}{printable(text)}".rstrip()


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


def values_text(field: Field) -> str:
    """Give a field's range and missing share, from evenly spaced frames if it is large."""
    count, region = field.size("n") * field.size("t"), tuple(slice(0, 1 if field.is_scalar else n) for n in field.grid)
    size = field.size("c") * math.prod(part.stop for part in region)
    chosen = evenly_spaced(count, min(SAMPLED_FRAMES, max(SAMPLED_VALUES // size, 1)))
    # Of a huge frame, a few of its tiles.
    parts = list(itertools.islice(tiles(field, slice(0, 0), region, SAMPLED_VALUES / 16), 1 << 12))
    parts = parts if size <= SAMPLED_VALUES else [parts[index] for index in evenly_spaced(len(parts), 16)]
    lowest, highest, known, seen = math.inf, -math.inf, 0, 0
    for (sample, time), tile in itertools.product((divmod(index, field.size("t")) for index in chosen), parts):
        if not field.array.frames or time < field.array.frames[sample]:
            values = finite(tile.read(field, sample, range(time, time + 1)))
            lowest, highest = (
                np.fmin.reduce(values, None, initial=lowest),
                np.fmax.reduce(values, None, initial=highest),
            )
            known, seen = known + np.isfinite(values).sum(), seen + values.size
    text = f"{lowest:.5g} to {highest:.5g} {field.array.units}".rstrip() + ", " if known else ""
    text += f"{1 - known / seen:.1%} missing" if known < seen else "none missing"
    return f"{field.name}: {text}" + (f" (in {len(chosen)} of {count:,} frames)" if len(chosen) < count else "")


def counts_text(splits: Splits[Examples] | Splits[Clouds]) -> str:
    parts = zip(splits, ("train", "validate", "test"))
    return ", ".join(f"{len(part):,} to {verb} on" for part, verb in parts if part is not None)


def grid_rows(source: Source, splits: Splits[Examples], data: DataKeys) -> Iterator[Row]:
    train, parts = splits.train, [part for part in splits if part]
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
    train.check_size(tuple(slice(0, 1 if axis == 0 else n) for axis, n in enumerate(train.grid)))
    read = [field for field in (*train.given, *train.targets) if not field.computed]
    yield from rows_of("values", [values_text(field) for field in read[:MOST_LISTED]])

    axes, periodic = [], dict(zip(first.where("x"), train.periodic))
    for i, dim in enumerate(first.dims):
        notes = [span(coordinate)] if (coordinate := first.array.coordinate(i)) else []
        if first.axes[i] == "t" and first.time and (step := interval(first.time)):
            notes.append(f"a time step of {step_text(first.time, step)}")
        if first.axes[i] == "t" and (frames := first.array.frames):
            notes.append(f"{min(frames)} to {max(frames)} frames in a sample")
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
    skipped = sum(len(part.samples) * len(part.times) - len(part) for part in parts if not first.array.frames)
    gaps = f"; {skipped:,} more would reach across gaps in time" if skipped else ""
    yield "examples", counts_text(splits) + gaps
    size = 4 * (train.in_channels + train.out_channels) * math.prod(train.grid)
    yield "one example", f"{size_text(size)} in float32"
    yield from (("warning", text) for text in dict.fromkeys(text for part in parts for text in part.warnings))


def span(coordinate: AxisValues) -> str:
    if tick(coordinate):
        return f"{span_text(coordinate)} ({coordinate.attrs.get('calendar', 'standard')} calendar)"
    ends, note = coordinate.values[[0, -1]], coordinate.units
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
    after = f"the frame after every {schema.history} of " if schema.history else ""
    series = [cloud.examples.targets[0].size("t") for cloud in clouds.samples if schema.history]
    frames = " to ".join(f"{n:,}" for n in sorted({min(series), max(series)})) if series else ""
    fields = [*schema.inputs, *schema.targets]
    fields += [f"cell_{name}" for name in fields if schema.positions == [CELL_CENTERS]]
    step = f", {schema.time_step:g} apart" if schema.time_step else ""
    return [
        ("positions", positions),
        ("inputs", named(schema.state | schema.inputs) or "only the positions"),
        ("targets", after + named(schema.targets)),
        *clouds.beside.examples(),
        *([("weights", f"{clouds.areas}, in the loss and the scores")] if clouds.areas else []),
        *([("frames", f"{frames} in each of {len(series):,} time series{step}")] if series else []),
        *not_used(
            [name for name, array in clouds.holds.items() if not (array.is_auxiliary or array.cells)],
            {
                *schema.positions,
                *fields,
                *clouds.beside.used,
                clouds.areas or "",
                *CELLS,
                *TIMES,
            },
        ),
        ("points", " to ".join(f"{n:,}" for n in sorted({min(counts), max(counts)})) + " in a sample"),
    ]
