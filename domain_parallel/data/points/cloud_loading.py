"""From the `data` keys to clouds: to train on, to test on, and to predict for."""

import os
from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ..io.arrays import Limit
from ..io.readers import open_arrays, point_files
from ..io.readers.meshes import MESHES
from ..loading import DataKeys, TaskKeys, load_examples, load_unlabelled
from ..outline import Outline, outline_of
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
        if file.suffix.lower() in (*MESHES, ".vtp"):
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
    positions = stated_positions(data)
    if positions == [GRID]:
        return _of_grid(data, task)
    if positions or not data.path or holds_points(data):
        return _of_files(data, split)
    try:
        train, test = _of_grid(data, task)
        if train.samples[0].points >= FEWEST_GRID_POINTS:
            return train, test
    except UserError as as_grid:
        try:
            return _of_files(data, split)
        except UserError as error:
            if (reason := str(as_grid).splitlines()[0]) == str(error):
                raise
            raise UserError(f"{error}\nNor can it be read as a grid: {reason}") from error
    return _of_files(data, split)


def _of_files(data: DataKeys, split: bool) -> tuple[Clouds, Clouds]:
    for_grids = {
        "axes": data.axes is not None,
        "join": data.join,
        "coarsen": data.coarsen > 1,
        "periodic": data.periodic,
        "latitude_weights": data.latitude_weights,
    }
    for key, is_set in for_grids.items():
        if is_set:
            raise UserError(f"data.{key} is for fields on a grid. Leave it out, or set data.positions={GRID}.")
    train = open_clouds(data.path, data)
    if data.test_path:
        return train, open_clouds(data.test_path, data, train.schema)
    return train.split() if split or len(train) > 1 else (train, replace(train, samples=[]))


def _of_grid(data: DataKeys, task: TaskKeys) -> tuple[Clouds, Clouds]:
    train, test = load_examples(data, task)
    return Clouds.of_grid(train), Clouds.of_grid(test)


def outline_of_clouds(clouds: Clouds) -> Outline:
    """Record the schema, and the grid if there is one. Fields are listed, in the order of their channels."""
    schema = clouds.schema._asdict()
    schema |= {side: [list(item) for item in schema[side].items()] for side in ("inputs", "targets")}
    return {"points": schema, "grid": None if clouds.grid is None else outline_of(clouds.grid)}


def load_unlabelled_clouds(data: DataKeys, task: TaskKeys, outline: Outline) -> Clouds:
    """Open samples without targets for a run with this outline. One that trained on a grid takes point files too."""
    stored, positions = outline["points"], stated_positions(data)
    schema = Schema(stored["positions"], stored["dims"], dict(stored["inputs"]), dict(stored["targets"]))
    if outline["grid"] and positions in ([], [GRID]) and not holds_points(data):
        return Clouds.of_grid(load_unlabelled(data, task, outline["grid"]))
    return open_clouds(data.path, data, schema, labelled=False)
