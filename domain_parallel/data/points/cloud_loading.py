"""From the `data` keys to clouds: to train on, to test on, and to predict for."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ..io.arrays import Arrays, Limit, reading
from ..io.dates import Label
from ..io.readers import ONLY_POINTS, open_arrays, point_files
from ..io.vtk import frames_of
from ..keys import DataKeys, TaskKeys, completed
from ..loading import load_labelled, load_splits, load_unlabelled, with_starts
from ..outline import Outline, outline_of
from ..splits import Splits, split
from .cases import CaseFiles
from .cloud_source import POSITIONS, PointSource, groups_in
from .cylinder import cylinder_arrays
from .frames import Frames, by_own_times, series_among
from .samples import Cloud, Clouds, Schema
from .series_source import SeriesSource

GRID = "grid"  # as data.positions
FOR_POINTS = "model=transolver or model=gno"
EMBEDDED = Path("the embedded flow past a cylinder")
COLLECTION = ".pvd"  # ParaView's list of a file for each time
ONLY_FOR_POINTS = ("cases", "surface", "area_weights")  # of the data keys
FEWEST_GRID_POINTS = 17  # a smaller grid is more likely the channels of points whose positions have another name


def stated_positions(data: DataKeys) -> list[str]:
    return [data.positions] if isinstance(data.positions, str) else list(data.positions or ())


def holds_points(data: DataKeys) -> bool:
    """Whether the first file is a mesh, or has an array that is named and shaped like positions."""
    if not data.path:
        return False
    try:
        file = point_files(Path(data.path).expanduser())[0]
        if file.suffix.lower() in (*ONLY_POINTS, COLLECTION):
            return True
        _, arrays = next(groups_in(open_arrays(file, Limit(data.limit_gb), points=True), []))
    except UserError:
        return False
    return any(len(array.shape) in (2, 3) and array.shape[-1] <= 3 for n, array in arrays.items() if n in POSITIONS)


def _opened(file: Path, limit: Limit) -> Arrays:
    """A NetCDF file may have declared the positions as coordinates of its fields."""
    arrays = open_arrays(file, limit, points=True)
    companions = {name: own for array in arrays.values() for name, own in array.companions.items()}
    return arrays | {name: replace(own, is_auxiliary=True) for name, own in companions.items() if name not in arrays}


def _sources(
    path: Path, data: DataKeys, positions: Sequence[str], history: int, beside: CaseFiles
) -> list[PointSource]:
    """Open the files. For a forecast, those without an axis of time are joined along it."""
    limit, files, collections = Limit(data.limit_gb), [], []
    collected = sorted(path.glob(f"[!.]*{COLLECTION}")) if history and os.path.isdir(path) else []
    for file in collected or point_files(path):
        if file.suffix.lower() == COLLECTION:
            with reading(file):
                frames = frames_of(file)
            collections.append(Frames(file, list(frames.values()), list(frames)))
        elif not (beside.table_path and file.samefile(beside.table_path)):
            files.append(file)
    listed = dict.fromkeys(file for frames in collections for file in frames.files)
    contents = {file: _opened(file, limit) for file in {**listed, **dict.fromkeys(files)}}
    if not contents:
        raise UserError(f"{path} holds only the table of cases. data.path names the files of the samples.")
    if not history:
        return [PointSource(file, *own, beside) for file in contents for own in groups_in(contents[file], positions)]
    series, single = [], []
    for file in (file for file in files if file not in listed):
        found = [SeriesSource(file, *own, beside, data.time_step) for own in groups_in(contents[file], positions)]
        if found[0].group or (file.suffix.lower() not in ONLY_POINTS and found[0].has_time(positions)):
            series += found
        else:
            single.append(file)
    joined = [*collections, *(by_own_times(own, contents) for own in series_among(single))]
    return [*series, *(SeriesSource.of_frames(own, contents, positions, beside, data.time_step) for own in joined)]


def _case_files(data: DataKeys) -> CaseFiles:
    return CaseFiles(data.cases, data.surface, Limit(data.limit_gb))


def open_clouds(
    name: str | None,
    data: DataKeys,
    schema: Schema | None = None,
    labelled: bool = True,
    history: int = 0,
    beside: CaseFiles | None = None,
) -> Clouds:
    """Open the samples at a path, named after what tells their files apart. Without `schema`, the first one tells."""
    positions, limit, beside = stated_positions(data), Limit(data.limit_gb), beside or _case_files(data)
    inputs, targets, wanted = data.inputs, data.targets, [] if positions == [GRID] else positions
    history = schema.history if schema else history
    if history and schema and schema.positions[0] not in POSITIONS:
        wanted = wanted or schema.positions
    if name:
        sources = _sources(path := Path(name).expanduser(), data, wanted, history, beside)
    elif history:
        raise UserError(f"{EMBEDDED} is steady. To forecast, give data.path, or set data.positions={GRID}.")
    else:
        path, inputs, targets = EMBEDDED, inputs or ("distance", "normal", "inflow"), targets or ("pressure",)
        sources = [
            PointSource(path, str(i), cylinder_arrays(i, data.pde.points), beside) for i in range(data.pde.samples)
        ]
    beside.meet([source.case.path for source in sources])
    if not schema:
        first = sources[0]
        schema = (
            first.choose_series(wanted, data, history)
            if isinstance(first, SeriesSource)
            else first.choose(wanted, inputs, targets)
        )
    schema = schema._replace(positions=wanted or schema.positions)

    paths = [source.case.path.absolute() for source in sources]
    folder, several = os.path.commonpath([own.parent for own in paths]), len(set(paths)) > 1
    samples: list[Cloud] = []
    for source, own in zip(sources, paths):
        parts = own.relative_to(folder).with_suffix("").parts if several or not source.group else ()
        samples += source.samples("_".join(filter(None, [*parts, source.group])), schema, labelled, limit)
    if len({sample.name for sample in samples}) < len(samples):
        samples = [sample._replace(name=f"{sample.name}_{index}") for index, sample in enumerate(samples)]
    areas = ("areas" if data.area_weights is True else data.area_weights) if labelled else None
    for sample in samples if areas else ():
        assert sample.field and areas
        sample.field(areas)
    return Clouds(
        path, samples, schema, holds=sources[0].arrays | beside.outlined(), areas=areas or None, beside=beside
    )


def load_clouds(data: DataKeys, task: TaskKeys, split: bool = True) -> tuple[Clouds, Clouds]:
    """Open the training and the test samples. Without `split`, a single sample is no error."""
    train, _, test = load_cloud_splits(completed(data), task, needs_test=split)
    return train, test


def load_cloud_splits(
    data: DataKeys, task: TaskKeys, validates: bool = False, needs_test: bool = True
) -> Splits[Clouds]:
    positions = stated_positions(data)
    if positions == [GRID] or data.dataset:
        return _of_grid(data, task, validates)
    if positions or not data.path or holds_points(data):
        return _of_files(data, task, validates, needs_test)
    try:
        if (splits := _of_grid(data, task, validates)).train.samples[0].points >= FEWEST_GRID_POINTS:
            return splits
    except UserError as as_grid:
        try:
            return _of_files(data, task, validates, needs_test)
        except UserError as error:
            if (reason := str(as_grid).splitlines()[0]) == str(error):
                raise
            raise UserError(f"{error}\nNor can it be read as a grid: {reason}") from error
    return _of_files(data, task, validates, needs_test)


def _of_files(data: DataKeys, task: TaskKeys, validates: bool, needs_test: bool) -> Splits[Clouds]:
    history = getattr(task, "history", 0) or 0
    for_grids = ["axes", "join", "periodic", "latitude_weights", "select"]
    for key in [key for key in for_grids if getattr(data, key)] + ["coarsen"] * (data.coarsen > 1):
        raise UserError(f"data.{key} is for fields on a grid. Leave it out, or set data.positions={GRID}.")
    for key in (key for key in ("time_step", "forcings", "diagnostics") if getattr(data, key) and not history):
        raise UserError(f"at points, data.{key} is for task=forecast. Leave it out, or set data.positions={GRID}.")
    whole, paths = open_clouds(data.path, data, history=history), {"valid": data.valid_path, "test": data.test_path}
    if len(whole) == 1 and not (needs_test or data.test_path):
        return Splits(whole, None, replace(whole, samples=[]))
    wanted = [name for name, path in paths.items() if not path and (name == "test" or validates)]
    parts = split(whole, data.split, wanted, data.shuffle_split)
    parts |= {name: open_clouds(path, data, whole.schema, beside=whole.beside) for name, path in paths.items() if path}
    return Splits(parts["train"], parts.get("valid"), parts["test"])


def refuse_keys_of_points(data: DataKeys) -> None:
    for key in (key for key in ONLY_FOR_POINTS if getattr(data, key)):
        raise UserError(f"data.{key} is for files of points or meshes, with {FOR_POINTS}, and this data is a grid.")


def _of_grid(data: DataKeys, task: TaskKeys, validates: bool) -> Splits[Clouds]:
    refuse_keys_of_points(data)
    train, valid, test = load_splits(data, task, validates)
    return Splits(Clouds.of_grid(train), Clouds.of_grid(valid) if valid else None, Clouds.of_grid(test))


def outline_of_clouds(clouds: Clouds) -> Outline:
    """Record the schema, and the grid if there is one. Fields are listed, in the order of their channels."""
    schema = {
        key: value for key, value in clouds.schema._asdict().items() if value or key not in Schema._field_defaults
    }
    schema |= {side: [list(item) for item in schema[side].items()] for side in ("inputs", "targets")}
    return {"points": schema, "grid": None if clouds.grid is None else outline_of(clouds.grid)}


def schema_of(outline: Outline) -> Schema:
    stored = outline["points"]
    return Schema(**{**stored, "inputs": dict(stored["inputs"]), "targets": dict(stored["targets"])})


def load_unlabelled_clouds(
    data: DataKeys,
    task: TaskKeys,
    outline: Outline,
    labelled: bool = False,
    steps: int = 1,
    every_window: bool = True,
    start: Label = None,
) -> Clouds:
    """Open samples for a run with this outline. One that trained on a grid takes point files too.

    A forecast starts as that of `load_unlabelled` does.
    """
    data = completed(data)
    if outline["grid"] and stated_positions(data) in ([], [GRID]) and not holds_points(data):
        if labelled:
            return Clouds.of_grid(load_labelled(data, outline["grid"], data.path, Limit(data.limit_gb)))
        return Clouds.of_grid(load_unlabelled(data, task, outline["grid"], steps, every_window, start=start))
    clouds = open_clouds(data.path, data, schema_of(outline), labelled)
    if labelled or not clouds.schema.history:
        return clouds
    return clouds.changed(lambda examples: with_starts(examples, examples.path, steps, every_window, start))
