"""From the `data` and `task` keys to examples: to train on, to validate and test on, and to predict for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import UserError
from ..instantiation import arguments_of, built
from .alignment import fields_like, in_order_of, objections, overlap, step_of
from .downscaling import PREFIX, fields_with_coarse, refined
from .grid.examples import Examples
from .grid.fields import Field
from .grid.forcings import COMPUTED, computed_field
from .grid.geometry import area_weights, periodic_axes
from .grid.joining import join_levels
from .grid.pde import pde_arrays
from .grid.selection import Selection, Step
from .grid.source import Source, split_static
from .io.arrays import Arrays, Limit
from .io.dates import Label, between, seconds_in, span_text, tick
from .io.readers import find_files, open_arrays
from .io.readers.conventions import kind_of
from .io.readers.datasets import dataset_arrays
from .io.transforms import block_means, repeated
from .keys import DataKeys, TaskKeys, completed
from .outline import Outline, on_grid_of, outline_of, outlined_examples
from .splits import Splits, split

USUAL_HISTORY = 4


def load_examples(data: DataKeys, task: TaskKeys) -> tuple[Examples, Examples]:
    """Open the training and the test examples."""
    train, _, test = load_splits(data, task)
    return train, test


def load_splits(
    data: DataKeys, task: TaskKeys, validates: bool = False, like: Outline | None = None
) -> Splits[Examples]:
    """Open a run's examples, with some for validation if it `validates`. They may be `like` an earlier run's."""
    data, limit = completed(data), Limit(data.limit_gb)
    source = open_source(data.path, data, limit, bool(getattr(task, "history", 0)))
    return splits_in(source, data, task, limit, validates, like)


def open_source(
    name: str | None, data: DataKeys, limit: Limit, is_series: bool = False, from_files: bool = False
) -> Source:
    step, source = data.time_step, f"data.time_step={data.time_step}"
    size = seconds_in(step) if isinstance(step, str) else step
    selection = Selection(data.select, Step(size, isinstance(step, str), source) if size else None)
    if (keys := data.dataset) and not from_files:
        if name and "path" not in arguments_of("data", keys["_target_"]):
            raise UserError(f"{keys['_target_']} has no argument `path`, so it cannot be given {name}.")
        arrays = dataset_arrays(built("data", {**keys, "path": name} if name else keys), keys["_target_"], is_series)
        return Source(Path(name or keys["_target_"]), arrays, data.axes, selection=selection)
    if not name:
        embedded = pde_arrays(data.pde.samples, data.pde.grid, data.pde.channels)
        return Source(Path("the embedded data set"), embedded, data.axes, selection=selection)
    path = Path(name).expanduser()
    files = {file: open_arrays(file, limit) for file in find_files(path)}
    joined = files if data.axes or data.join == "samples" else join_levels(files, dates=not data.join)
    found: Arrays = {}
    for content in joined.values():
        found |= {key: array for key, array in content.items() if key not in found}
    return Source(path, found, data.axes, joined, data.join, selection)


def splits_in(
    source: Source, data: DataKeys, task: TaskKeys, limit: Limit, validates: bool = False, like: Outline | None = None
) -> Splits[Examples]:
    whole = examples_in(source, data, task, limit)
    if like:
        earlier = outlined_examples(like, data.coarsen)
        names = [
            [field.name for field in (*own.inputs, *own.targets)] + [f"{own.history} frame(s)"]
            for own in (whole, earlier)
        ]
        if names[0] != names[1]:
            raise UserError(
                f"train.init_from has a model for {', '.join(names[1])}, but this run has {', '.join(names[0])}."
            )
        selection = replace(source.selection, step=source.selection.step or step_of(like))
        whole = examples_like(like, replace(source, selection=selection), data, limit)
    paths = {"valid": data.valid_path, "test": data.test_path}
    wanted = [name for name, path in paths.items() if not path and (name == "test" or validates)]
    parts = split(whole, data.split, wanted, data.shuffle_split)
    for name in parts.keys() - {"train"} if like else ():
        seen = (
            f"for the run that trained these weights, {text}"
            for text in overlap(like or {}, parts[name], by_path=False)
        )
        parts[name] = replace(parts[name], warnings=(*parts[name].warnings, *seen))
    outline = outline_of(parts["train"]) if any(paths.values()) else {}
    parts |= {name: load_labelled(data, outline, path, limit, True) for name, path in paths.items() if path}
    return Splits(parts["train"], parts.get("valid"), parts["test"])


def examples_in(source: Source, data: DataKeys, task: TaskKeys, limit: Limit) -> Examples:
    """Give the fields their roles. What is only given ends with the forcings, and then the conditions."""
    history = getattr(task, "history", 0)
    if history is None:  # a diffusion model forecasts where nothing else is there to be predicted
        has_targets = data.coarsen > 1 or data.coarse_path or data.targets or source.has_pair(data.inputs)
        history = 0 if has_targets else USUAL_HISTORY
    if data.diagnostics and not history:
        raise UserError("data.diagnostics is for a forecast. In this task, name them in data.targets.")
    computed = [name for name in data.forcings if name in COMPUTED and name not in source.arrays]
    for name in (name for name in data.forcings if name not in (*source.arrays, *computed)):
        raise source.error(
            f"there is no forcing '{name}', neither here nor among those computed: {', '.join(COMPUTED)}."
        )
    further = [*(name for name in data.forcings if name not in computed), *data.conditions]
    inputs, refines = [name for name in data.inputs if name not in (*computed, *further)], data.coarsen > 1
    if history:
        fields = source.forecast_fields(inputs, further, data.diagnostics)
        first, last = len(fields) - len(further) - len(data.diagnostics), len(fields) - len(data.diagnostics)
        given, targets = split_static(fields[:first])
        given, targets = given + fields[first:last], targets + fields[last:]
    elif data.coarse_path:
        low = _coarse_source(data.coarse_path, data, limit)
        given, targets, refines = fields_with_coarse(source, low, [*inputs, *further], data.targets)
    elif refines:
        given, targets = source.downscaling_fields([*inputs, *further], data.targets)
    else:
        given, targets = source.regression_fields(inputs, data.targets, further)
    for field in (field for field in targets if field.is_scalar):
        raise source.error(f"{field.name} has no grid, so it cannot be predicted.")
    for field in (field for field in given if field.name in data.conditions and not field.is_scalar):
        raise source.error(f"a condition is a few numbers for a sample or a time, but {field} has a grid.")
    cut = len(given) - len(data.conditions)
    given[cut:cut] = [computed_field(name, targets[0]) for name in computed]
    examples = Examples.of(inputs_of(given, targets, data, history, len(data.diagnostics)), targets, history)
    roles = replace(examples, refines=refines, diagnostics=len(data.diagnostics), conditions=len(data.conditions))
    return configured(roles, data, limit)


def _coarse_source(name: str | None, data: DataKeys, limit: Limit, has_dates: bool = False) -> Source:
    """The fine data settles the region, and unless this `has_dates`, the frames."""
    settled = ("latitude", "longitude", "x", "t")[: 4 - has_dates]
    labels = {key: own for key, own in data.select.items() if kind_of(key, None) not in settled}
    return replace(open_source(name, data, limit, from_files=True), selection=Selection(labels, is_complete=False))


def _step_for(outline: Outline, source: Source, start: Label = None) -> Step | None:
    return step_of(outline, start) or (source.selection.step if outline.get("history") else None)


def load_labelled(
    data: DataKeys, outline: Outline, name: str | None, limit: Limit, is_held_out: bool = False
) -> Examples:
    """Open examples to score, for a run with this outline. A file that `is_held_out` is not cut to the run's dates."""
    source = open_source(name, data, limit, bool(outline.get("history")))
    selection = source.selection.without_time() if is_held_out else source.selection
    source = replace(source, selection=replace(selection, step=_step_for(outline, source)))
    examples = examples_like(outline, source, data, limit)
    return replace(examples, warnings=(*examples.warnings, *overlap(outline, examples)))


def load_unlabelled(
    data: DataKeys,
    task: TaskKeys,
    outline: Outline,
    steps: int = 1,
    every_window: bool = False,
    coarse: bool | None = None,
    start: Label = None,
) -> Examples:
    """Open examples without targets from `data.path`, for a run that trained on fields with this outline.

    A forecast starts from the last frames, from those that end at the date `start`, or from every run of `task.history`
    frames. A file to downscale may be `coarse` already.
    """
    data, outline, limit = completed(data), {"history": getattr(task, "history", 0), **outline}, Limit(data.limit_gb)
    source = open_source(data.path, data, limit, bool(outline["history"]))
    source = replace(source, selection=Selection(data.select, _step_for(outline, source, start), is_complete=False))
    examples = examples_like(outline, source, data, limit, labelled=False, coarse=coarse)
    return with_starts(examples, source.path, steps, every_window, start)


def with_starts(examples: Examples, path: Path, steps: int, every_window: bool, start: Label) -> Examples:
    """Keep those of the examples without targets that `load_unlabelled` is asked for."""
    first, times, history = examples.targets[0], examples.times, examples.history
    if start is not None:
        frames = between(first.time, start, start, "start")
        if not frames or frames[0] + bool(history) not in times:
            problem = f"leaves too few frames for task.history={history}" if frames else "is no frame"
            raise UserError(f"start={start} {problem} in {path}, which runs from {span_text(first.time)}.")
        times = range(frames[0] + bool(history), frames[0] + bool(history) + 1)
    elif history and not every_window:
        if first.array.frames:
            raise UserError(f"the samples in {path} end at different times. Give start=all, or a time.")
        times = times[-1:]
    examples = replace(examples, times=times)
    if len(longer := examples.ahead(steps)) < len(examples):
        note = f"the forcings in {path} end too soon, so {len(examples) - len(longer):,} starts are left out."
        return replace(longer, warnings=(*longer.warnings, note))
    return longer


def examples_like(
    outline: Outline, source: Source, data: DataKeys, limit: Limit, labelled: bool = True, coarse: bool | None = None
) -> Examples:
    """Open the recorded fields in another source. Without labels, those that are never given need not be there."""
    old = outlined_examples(outline, data.coarsen)
    history, model, low = old.history, old.targets[0], [own for own in old.inputs if own.is_coarse]
    wanted = old.targets if labelled else () if low else old.state
    others = [own for own in old.given if not own.is_coarse]
    given, found = [own for own in others if not own.computed], list(wanted)
    if given or found:
        given, found = fields_like(given, wanted, source, outline, direct=not old.state)
    if old.refines and not (labelled or low):
        found = [
            on_fine_grid(before, in_order_of(model, own)(own), data.coarsen, coarse)
            for before, own in zip(wanted, found)
        ]
        given = [in_order_of(model, own)(own) for own in given]
    elif given or found:
        given, found = ([*map(in_order_of(model, _lead(found or given)), side)] for side in (given, found))
    if low:
        stored = [replace(own, name=own.name.removeprefix(PREFIX)) for own in low]
        name = _coarse_path_for(source, found[0], data, outline) if labelled else data.coarse_path or data.path
        other = _coarse_source(name, data, limit, not labelled)
        grid = _lead(found or given) if found or given else model
        low = [refined(own, grid, grid if found else None) for own in fields_like(stored, [], other, outline)[0]]
    source.check_alike([*low, *given], found)
    lead, read = _lead(found or [*low, *given]), iter(given)
    targets = [*found, *(on_grid_of(lead, target) for target in old.targets[len(found) :])]
    given = low + [computed_field(own.name, targets[0]) if own.computed else next(read) for own in others]
    inputs, frames = inputs_of(given, targets, data, history, old.diagnostics), targets[0].size("t")
    if labelled:
        examples = Examples.of(inputs, targets, history)
    elif frames < history:
        raise source.error(f"the model starts from {history} frames (task.history), but is given {targets[0]}.")
    else:
        examples = Examples(
            inputs,
            targets,
            history,
            range(targets[0].size("n")),
            range(history, frames + bool(history)),
            labelled=False,
        )
    warnings = tuple(objections(outline, old.targets[0], targets[0]))
    roles = replace(examples, refines=old.refines, diagnostics=old.diagnostics, conditions=old.conditions)
    return configured(replace(roles, warnings=warnings), data, limit)


def _coarse_path_for(source: Source, target: Field, data: DataKeys, outline: Outline) -> str | None:
    """Only dates can pair other targets with the coarse data of training."""
    name = data.coarse_path or data.path
    if not name or str(Path(name).expanduser().resolve()) != outline.get("coarse_path"):
        return name
    if outline["coarse_path"] == outline["path"]:  # one file held both
        return str(source.path)
    if str(source.path.resolve()) != outline["path"] and not tick(target.time):
        raise UserError(
            f"{source.path} has no dates by which to find its inputs in {name}, the coarse data of training. "
            "Hold examples out with data.split, or evaluate it with a data.coarse_path of its own."
        )
    return name


def _lead(fields: Sequence[Field]) -> Field:
    """Return the field that tells the grid, the samples and the times."""
    return max(fields, key=lambda field: (not field.is_scalar, len(set(field.axes) & set("nt"))))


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


def inputs_of(
    given: Sequence[Field], targets: Sequence[Field], data: DataKeys, history: int, diagnostics: int
) -> list[Field]:
    def coarse(field: Field) -> Field:
        array = block_means(field.array, field.where("x"), data.coarsen)
        return replace(field, name=f"{field.name} in blocks of {data.coarsen}", array=array)

    state = targets[: len(targets) - diagnostics]
    return [*(state if history else map(coarse, state) if data.coarsen > 1 else ()), *given]


def configured(examples: Examples, data: DataKeys, limit: Limit) -> Examples:
    first = examples.targets[0]
    limit.check(40 * first.size("n") * first.size("t"), f"a list of the examples of {first} in {first.path}")
    limit.check(200 * (examples.in_channels + examples.out_channels), f"a list of the channels of {first.path}")
    if data.coarsen > max(first.grid):
        raise UserError(f"data.coarsen={data.coarsen} is more than the grid of {first} has points along any axis.")
    area = area_weights(first) if data.latitude_weights and examples.labelled else None
    periodic = periodic_axes(first, data.periodic)
    remarks = (
        f"{own.name} in {own.path} {own.array.remark}"
        for own in (*examples.given, *examples.targets)
        if own.array.remark
    )
    examples = replace(examples, periodic=periodic, area=area, limit=limit)
    return replace(examples, warnings=(*examples.warnings, *remarks)).ahead(1)
