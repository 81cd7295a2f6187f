"""From the `data` keys to clouds: to train on, to test on, and to predict for."""

import os
from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ..io.arrays import Limit
from ..io.readers import open_arrays, point_files
from ..io.readers.meshes import MESHES
from ..keys import DataKeys, TaskKeys, completed
from ..loading import load_labelled, load_splits, load_unlabelled
from ..outline import Outline, outline_of
from ..splits import Splits, split
from .cloud_source import POSITIONS, PointSource, groups_in
from .cylinder import cylinder_arrays
from .samples import Cloud, Clouds, Schema

GRID = "grid"  # as data.positions
FOR_POINTS = "model=transolver or model=gno"
EMBEDDED = Path("the embedded flow past a cylinder")
FEWEST_GRID_POINTS = 17  # a smaller grid is more likely the channels of points whose positions have another name


def stated_positions(data: DataKeys) -> list[str]:
    return [data.positions] if isinstance(data.positions, str) else list(data.positions or ())


def holds_points(data: DataKeys) -> bool:
    """Whether the first file is a mesh, or has an array that is named and shaped like positions."""
    if not data.path:
        return False
    try:
        file = point_files(Path(data.path).expanduser())[0]
        if file.suffix.lower() in MESHES:
            return True
        _, arrays = next(groups_in(open_arrays(file, Limit(data.limit_gb), points=True), []))
    except UserError:
        return False
    return any(len(array.shape) in (2, 3) and array.shape[-1] <= 3 for n, array in arrays.items() if n in POSITIONS)


def open_clouds(name: str | None, data: DataKeys, schema: Schema | None = None, labelled: bool = True) -> Clouds:
    """Open the samples at a path, named after what tells their files apart. Without `schema`, the first one tells."""
    positions, limit = stated_positions(data), Limit(data.limit_gb)
    inputs, targets, wanted = data.inputs, data.targets, [] if positions == [GRID] else positions
    if name:
        path = Path(name).expanduser()
        files = {file: open_arrays(file, limit, points=True) for file in point_files(path)}
        sources = [PointSource(file, *group) for file, arrays in files.items() for group in groups_in(arrays, wanted)]
    else:
        path, inputs, targets = EMBEDDED, inputs or ("distance", "normal", "inflow"), targets or ("pressure",)
        sources = [PointSource(path, str(i), cylinder_arrays(i, data.pde.points)) for i in range(data.pde.samples)]
    schema = schema or sources[0].choose(wanted, inputs, targets)
    schema = schema._replace(positions=wanted or schema.positions)

    folder = os.path.commonpath([source.path.absolute().parent for source in sources])
    several = len({source.path for source in sources}) > 1
    samples: list[Cloud] = []
    for source in sources:
        parts = source.path.absolute().relative_to(folder).with_suffix("").parts if several or not source.group else ()
        samples += source.samples("_".join(filter(None, [*parts, source.group])), schema, labelled, limit)
    if len({sample.name for sample in samples}) < len(samples):
        samples = [sample._replace(name=f"{sample.name}_{index}") for index, sample in enumerate(samples)]
    return Clouds(path, samples, schema, holds=sources[0].arrays)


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
        return _of_files(data, validates, needs_test)
    try:
        if (splits := _of_grid(data, task, validates)).train.samples[0].points >= FEWEST_GRID_POINTS:
            return splits
    except UserError as as_grid:
        try:
            return _of_files(data, validates, needs_test)
        except UserError as error:
            if (reason := str(as_grid).splitlines()[0]) == str(error):
                raise
            raise UserError(f"{error}\nNor can it be read as a grid: {reason}") from error
    return _of_files(data, validates, needs_test)


def _of_files(data: DataKeys, validates: bool, needs_test: bool) -> Splits[Clouds]:
    for_grids = ("axes", "join", "periodic", "latitude_weights", "select", "time_step", "forcings", "diagnostics")
    for key in [key for key in for_grids if getattr(data, key)] + ["coarsen"] * (data.coarsen > 1):
        raise UserError(f"data.{key} is for fields on a grid. Leave it out, or set data.positions={GRID}.")
    whole, paths = open_clouds(data.path, data), {"valid": data.valid_path, "test": data.test_path}
    if len(whole) == 1 and not (needs_test or data.test_path):
        return Splits(whole, None, replace(whole, samples=[]))
    wanted = [name for name, path in paths.items() if not path and (name == "test" or validates)]
    parts = split(whole, data.split, wanted, data.shuffle_split)
    parts |= {name: open_clouds(path, data, whole.schema) for name, path in paths.items() if path}
    return Splits(parts["train"], parts.get("valid"), parts["test"])


def _of_grid(data: DataKeys, task: TaskKeys, validates: bool) -> Splits[Clouds]:
    train, valid, test = load_splits(data, task, validates)
    return Splits(Clouds.of_grid(train), Clouds.of_grid(valid) if valid else None, Clouds.of_grid(test))


def outline_of_clouds(clouds: Clouds) -> Outline:
    """Record the schema, and the grid if there is one. Fields are listed, in the order of their channels."""
    schema = clouds.schema._asdict()
    schema |= {side: [list(item) for item in schema[side].items()] for side in ("inputs", "targets")}
    return {"points": schema, "grid": None if clouds.grid is None else outline_of(clouds.grid)}


def load_unlabelled_clouds(data: DataKeys, task: TaskKeys, outline: Outline, labelled: bool = False) -> Clouds:
    """Open samples for a run with this outline. One that trained on a grid takes point files too."""
    stored, positions = outline["points"], stated_positions(data)
    schema = Schema(stored["positions"], stored["dims"], dict(stored["inputs"]), dict(stored["targets"]))
    if outline["grid"] and positions in ([], [GRID]) and not holds_points(data):
        if labelled:
            return Clouds.of_grid(load_labelled(data, outline["grid"], data.path, Limit(data.limit_gb)))
        return Clouds.of_grid(load_unlabelled(data, task, outline["grid"]))
    return open_clouds(data.path, data, schema, labelled)
