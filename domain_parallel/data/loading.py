"""From the `data` and `task` keys to examples: to train on, to test on, and to predict for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from ..errors import UserError
from .grid.examples import Examples
from .grid.fields import Field, difference, grids_are_crossed, units_differ
from .grid.geometry import area_weights, periodic_axes
from .grid.pde import pde_arrays
from .grid.source import Source, split_static
from .io.arrays import UNNAMED, Arrays, Limit
from .io.readers import find_files, open_arrays
from .io.transforms import block_means, repeated
from .outline import Outline, on_grid_of, outlined_field

USUAL_HISTORY = 4


class PdeKeys(Protocol):
    grid: tuple[int, ...]
    channels: int | tuple[int, int] | None
    samples: int
    points: int


class DataKeys(Protocol):
    """The `data` section of a configuration, which the trainer declares and checks."""

    path: str | None
    test_path: str | None
    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    positions: str | tuple[str, ...] | None
    axes: str | dict[str, str] | None
    join: Literal["time", "samples"] | None
    coarsen: int
    periodic: tuple[int | str, ...]
    latitude_weights: bool
    limit_gb: float

    @property
    def pde(self) -> PdeKeys: ...


class TaskKeys(Protocol):
    history: int | None


def load_examples(data: DataKeys, task: TaskKeys) -> tuple[Examples, Examples]:
    """Open the training and the test examples."""
    limit = Limit(data.limit_gb)
    return examples_in(open_source(data.path, data, limit), data, task, limit)


def open_source(name: str | None, data: DataKeys, limit: Limit) -> Source:
    if not name:
        embedded = pde_arrays(data.pde.samples, data.pde.grid, data.pde.channels)
        return Source(Path("the embedded data set"), embedded, data.axes)
    path = Path(name).expanduser()
    files = {file: open_arrays(file, limit) for file in find_files(path)}
    arrays: Arrays = {}
    for content in files.values():
        arrays |= {key: array for key, array in content.items() if key not in arrays}
    return Source(path, arrays, data.axes, files, data.join)


def examples_in(source: Source, data: DataKeys, task: TaskKeys, limit: Limit) -> tuple[Examples, Examples]:
    history = getattr(task, "history", 0)
    if history is None:  # a diffusion model forecasts where nothing else is there to be predicted
        history = 0 if data.coarsen > 1 or data.targets or source.has_pair(data.inputs) else USUAL_HISTORY
    if history:
        given, targets = split_static(source.forecast_fields(data.inputs))
    elif data.coarsen > 1:
        given, targets = source.downscaling_fields(data.inputs, data.targets)
    else:
        given, targets = source.regression_fields(data.inputs, data.targets)

    def examples(given: Sequence[Field], targets: Sequence[Field]) -> Examples:
        return configured(Examples.of(inputs_of(given, targets, data, history), targets, history), data, limit)

    train, direct = examples(given, targets), not history and data.coarsen == 1
    if not data.test_path:
        return train.split()
    return train, examples(*fields_like(given, targets, open_source(data.test_path, data, limit), direct))


def load_unlabelled(
    data: DataKeys,
    task: TaskKeys,
    outline: Outline,
    steps: int = 1,
    every_window: bool = False,
    coarse: bool | None = None,
) -> Examples:
    """Open examples without targets from `data.path`, for a run that trained on fields with this outline.

    A forecast starts from the last frames, or from every run of `task.history` frames. A file to downscale may be
    `coarse` already.
    """
    history, limit = outline.get("history", getattr(task, "history", 0)), Limit(data.limit_gb)
    source = open_source(data.path, data, limit)
    given, targets = ([outlined_field(entry) for entry in outline[side]] for side in ("inputs", "targets"))
    if history or data.coarsen > 1:  # the first inputs are made of the targets' own arrays
        adapt = None if history else partial(on_fine_grid, factor=data.coarsen, coarse=coarse)
        given, targets = fields_like(given[len(targets) :], targets, source, adapt=adapt)
    else:
        given, _ = fields_like(given, [], source)
        model = max(given, key=lambda field: len(set(field.axes) & set("nt")))
        targets = [on_grid_of(model, target) for target in targets]

    first = targets[0]
    frames = first.size("t")
    if frames < history:
        raise source.error(f"the model starts from {history} frames (task.history), but is given {first}.")
    times = range(history if every_window else frames, frames + 1) if history else range(frames)
    inputs = inputs_of(given, targets, data, history)
    examples = Examples(inputs, targets, history, range(first.size("n")), times, labelled=False)
    return configured(examples, data, limit).ahead(steps)


def on_fine_grid(old: Field, new: Field, factor: int, coarse: bool | None) -> Field:
    """Repeat a field to downscale that is coarse already, so that its block means are its own values."""
    usual = tuple(-(-n // factor) for n in old.grid)
    if coarse is None and new.grid not in (old.grid, usual):
        raise UserError(
            f"the run refines a grid of {usual} to {old.grid}, and {new} in {new.path} has neither. "
            "Add coarse=true to refine it, or coarse=false to start from its block means."
        )
    if not (new.grid != old.grid if coarse is None else coarse):
        return new
    grid = old.grid if new.grid == usual else [n * factor for n in new.grid]
    return replace(new, array=repeated(new.array, dict(zip(new.where("x"), grid)), factor))


def inputs_of(given: Sequence[Field], targets: Sequence[Field], data: DataKeys, history: int) -> list[Field]:
    def coarse(field: Field) -> Field:
        array = block_means(field.array, field.where("x"), data.coarsen)
        return replace(field, name=f"{field.name} in blocks of {data.coarsen}", array=array)

    return [*(targets if history else map(coarse, targets) if data.coarsen > 1 else ()), *given]


def configured(examples: Examples, data: DataKeys, limit: Limit) -> Examples:
    first = examples.targets[0]
    limit.check(40 * first.size("n") * first.size("t"), f"a list of the examples of {first} in {first.path}")
    if data.coarsen > max(first.grid):
        raise UserError(f"data.coarsen={data.coarsen} is more than the grid of {first} has points along any axis.")
    area = area_weights(first) if data.latitude_weights and examples.labelled else None
    periodic = periodic_axes(first, data.periodic)
    return replace(examples, refines=data.coarsen > 1, periodic=periodic, area=area, limit=limit).ahead(1)


def fields_like(
    given: Sequence[Field],
    targets: Sequence[Field],
    source: Source,
    direct: bool = False,
    adapt: Callable[[Field, Field], Field] | None = None,
) -> tuple[list[Field], list[Field]]:
    """Find the training file's fields in another, even where its other sizes would suggest another reading.

    With `direct`, the targets are mapped from `given` alone. `adapt` gets each target as it was and as it is found.
    """
    seen, inputs = [*given, *targets], len(given)
    names = [field.name for field in seen]
    if len(names) == 1 and list(source.arrays) == [UNNAMED]:
        files = {path: {names[0]: arrays[UNNAMED]} for path, arrays in source.files.items()}
        source = replace(source, arrays={names[0]: source.arrays[UNNAMED]}, files=files)
    if isinstance(source.axes, Mapping):
        source = replace(source, axes={name: axes for name, axes in source.axes.items() if name in source.arrays})

    def misfit(old: Field, new: object, problem: str) -> UserError:
        return source.error(f"{new} does not fit the training field {old}: they differ in {problem}.")

    conventions = [field.axes[field.stacked :] for field in seen]
    for field, axes in zip(seen, conventions):
        array = source.array(field.name)
        if not (array.dims or source.axes) and len(array.shape) != len(axes):
            raise misfit(field, f"{field.name} {array}", "the number of axes")
    fields = source.fields(names, conventions)
    if adapt:
        fields[inputs:] = map(adapt, seen[inputs:], fields[inputs:])
    if direct:
        fields[inputs:] = source.paired(fields[:inputs], fields[inputs:])[1]
    else:
        source.check_alike(fields[:inputs], fields[inputs:])
    for old, new in zip(seen, fields):
        if len(old.grid) != len(new.grid) or grids_are_crossed(old, new):
            raise misfit(old, new, "the number or order of the grid axes")
        if units_differ(old, new):
            raise misfit(old, new, f"the units, {new.array.units} and {old.array.units}")
        if problem := difference(old, new, "c"):
            raise misfit(old, new, problem)
    return fields[:inputs], fields[inputs:]
