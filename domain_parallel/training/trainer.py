"""One rank's part in a training run."""

import contextlib
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import debug, parallelize
from ..comm import transport
from ..data.io.tables import as_csv
from ..errors import UserError
from ..runtime import job
from ..tools.profiling import Stopwatch, profiler
from .callbacks import Callbacks, Run
from .capturing import for_inference
from .checkpoint import resume
from .checkpoint.saver import Saver
from .checkpoint.store import Checkpoint, Record, State
from .config.schema import AUTO, Config
from .folder import CASES, CHECKPOINTS, METRICS, PICTURE, PROFILE, REPORT, STATISTICS, SUMMARY, WEIGHTS, RunFolder
from .loop import fit
from .model import FieldToField
from .planning import with_best_mesh, with_mesh
from .recompute import recompute_blocks
from .report import page
from .report.terminal import Terminal, duration
from .schedule import Schedule
from .state import TrainState, weights_of
from .tasks.base import AnyBatch, Task
from .tasks.build import build_mesh, check_ranks_agree, open_task
from .tasks.point_models import PointsToPoints
from .tf32 import tf32
from .trained import checkpoint_of, load_run
from .validation import Validation
from .weights import build_on_meta, own_splits


def run(config: Config) -> Path:
    """Train from the start, or from the newest checkpoint in `run.dir`, and score the model. Return that folder."""
    job.set_timeout(config.run.timeout)
    config, choice = with_best_mesh(config) if config.mesh.domain == AUTO else (config, "")
    if config.mesh.domain is None and not config.mesh.ranks:
        config = with_mesh(config, domain=max(1, job.size() // config.mesh.replicas))
    with debug() if config.run.debug else contextlib.nullcontext(), tf32(config.train.tf32):
        return train_and_score(config, choice)


def train_and_score(config: Config, choice: str) -> Path:
    mesh = build_mesh(config)
    folder = RunFolder(config)
    earlier = run_to_start_from(config, folder)
    with job.together():
        task = open_task(config, mesh, like=earlier.record["outline"] if earlier else None)
        model = build_on_meta(config, task.build_model) if config.train.shard_parameters else task.build_model()
        weights_of(model)  # refuses now what the first checkpoint would refuse
        if config.train.activation_checkpointing:
            recompute_blocks(model)
        loss, callbacks = task.loss().function, Callbacks(config, mesh.device_type)
    config = config.replace(run=config.run.replace(dir=folder.name))
    if config.task.history is None:  # the data has settled it
        config = config.replace(task=config.task.replace(history=task.history))
    check_ranks_agree(task, config)
    description = resume.describe(config, task.sizes())
    parameters = sum(parameter.numel() for parameter in model.parameters())
    schedule = Schedule(config.optimizer.lr, config.train.epochs * math.ceil(len(task) / config.train.batch_size))
    model = parallelize(model, mesh, split=own_splits(model, mesh), shard_parameters=config.train.shard_parameters)
    parts = callbacks.parts() | {"loss": loss}
    if isinstance(loss, nn.Module):
        parallelize(loss, mesh)
    with job.together():
        state, terminal = TrainState(config, model, schedule, mesh.device_type, parts), Terminal(silent=job.rank() > 0)
        state.state_dict()  # likewise

    with folder.claimed():
        saved, damaged = resume.newest(folder.path / CHECKPOINTS)
        with job.together():
            if saved:
                resume.check_same_run(saved, description)
                state.restore(saved)
            elif earlier:
                state.load_weights(earlier)
        source = saved or earlier
        task.statistics = resume.statistics_of(source) if source else task.compute_statistics()
        statistics = resume.stored_statistics(task.statistics)
        record = {**description, "schedule": vars(schedule), "statistics": statistics, "outline": task.outline()}
        folder.begin(config, state.step, damaged)

        facts = [*task.describe(), ("model", f"{config.model.name}, {parameters:,} parameters")]
        if choice:
            facts.append(("mesh", choice))
        if earlier and not saved:
            facts.append(("starts from", f"step {earlier.step:,} of {config.train.init_from}"))
        terminal.rows(facts)
        for text in (*task.warnings(), *unfed_arguments(model)):
            job.warn(text)
            facts.append(("warning", text))
        validation = (
            Validation(config, task, state, saved.record.get("validation") if saved else None) if task.valid else None
        )
        first, own = state.step, Run(config, folder.path, job.rank(), model, state.optimizer, state.step)
        callbacks.tell("on_start", own)
        waiting = train(mesh, task, state, folder, record, validation, callbacks, own)

        folder.write(WEIGHTS, lambda file: torch.save(plain_weights(folder, model), file))
        folder.write_json(STATISTICS, statistics)
        best = validation.record if validation and validation.record["best_step"] else None
        if best and best["best_step"] != state.step:
            chosen = checkpoint_of(folder.path, alone=False)
            with job.together():
                state.load_weights(chosen)
        else:
            state.adopt_averages()
        with torch.no_grad():
            results = task.evaluate(for_inference(model, config, task, quiet=True))
        summary = {"parameters": parameters, **results.summary, "waiting_share": waiting}
        if best:
            summary |= {"best_step": best["best_step"], "valid_loss": best["best_loss"]}
            results.rows.insert(
                0, ("best", f"step {best['best_step']:,}, with a validation loss of {best['best_loss']:.4g}")
            )
        folder.write_json(SUMMARY, summary)
        if cases := results.cases:
            folder.write(CASES, lambda file: file.write(as_csv(cases)))
        folder.plot(state.step, results.summary)
        folder.write(PICTURE, lambda file: file.write(page.png(results.sections[0])))
        folder.write(REPORT, lambda file: file.write(page.page(config, facts, results, folder.logged())))
        callbacks.tell("on_end", own, summary)
    terminal.results(results)
    files = {"weights": WEIGHTS, "picture": PICTURE, "report": REPORT}
    if results.cases:
        files["cases"] = CASES
    if config.train.profile and state.step > first:
        files["traces"] = PROFILE
    terminal.rows([(label, str(folder.path / name)) for label, name in files.items()])
    return folder.path


def run_to_start_from(config: Config, folder: RunFolder) -> Checkpoint | None:
    """Open the checkpoint of `train.init_from`. A run that has one of its own no longer needs that folder."""
    if not config.train.init_from:
        return None
    if Path(config.train.init_from).expanduser().resolve() == folder.path.resolve():
        raise UserError("train.init_from must be another folder than run.dir. To go on with a run, leave it out.")
    has_begun = job.collect(any((folder.path / CHECKPOINTS).glob("step-*")))[0]
    return checkpoint_of(folder.path if has_begun else config.train.init_from, best=not has_begun, alone=False)


def unfed_arguments(model: nn.Module) -> list[str]:
    names = model.unfed if isinstance(model, FieldToField) and not isinstance(model, PointsToPoints) else []
    return [
        f"the model's argument `{name}` gets zeros. To give it a scalar of the data, name that in data.conditions."
        for name in names
    ]


def train(
    mesh: DeviceMesh,
    task: Task[AnyBatch],
    state: TrainState,
    folder: RunFolder,
    record: Record,
    validation: Validation | None,
    callbacks: Callbacks,
    own: Run,
) -> float:
    """Take the steps that are left. Return the share of the time for which ranks, on average, waited for messages."""
    config = own.config
    first, last = state.step, min(state.schedule.steps, config.train.steps or state.schedule.steps)
    start, terminal = time.monotonic(), Terminal(silent=job.rank() > 0)
    if validation and validation.is_exhausted:
        terminal.rows([("finished", f"early, at step {first:,}; a larger train.patience continues it")])
        return 0.0
    spent = job.collect(folder.logged()[-1:] if job.rank() == 0 else [])[0]
    terminal.announce(folder.path, first, last, state.schedule.steps)
    if first >= last:
        return 0.0

    saver = Saver(folder.path / CHECKPOINTS, config.train.keep_checkpoints, record, [folder.path / METRICS])
    file, stopwatch = folder.path / PROFILE / f"rank{job.rank()}.json", Stopwatch()
    tracing = profiler(file, last - first) if config.train.profile else contextlib.nullcontext()
    with terminal.progress(first, last) as show, transport.using(stopwatch), tracing as trace:

        def log(metrics: dict[str, float]) -> None:
            metrics["time"] = round(time.monotonic() - start + (spent[0].get("time", 0) if spent else 0), 3)
            folder.log(state.step, metrics)
            show(state.step, metrics["loss"])
            if validation and "valid_loss" in metrics:
                note = ", the best so far" if validation.record["best_step"] == state.step else ""
                terminal.rows([("validation", f"step {state.step:,}  loss {metrics['valid_loss']:.4g}{note}")])
            stopwatch.settle()
            if trace:
                trace.step()

        def tell(metrics: dict[str, float]) -> None:
            own.step = state.step
            for event in ("on_step", "on_validation")[: 1 + ("valid_loss" in metrics)]:
                callbacks.tell(event, own, metrics)

        fit(config, mesh, state, task, last, saver, log, validation, tell)
        waited = stopwatch.share()
    waiting = job.total(np.array([waited])).item() / job.size()
    share = f", {waiting:.0%} of it waiting for messages" if job.size() > 1 else ""
    terminal.rows([("trained", f"{state.step - first:,} steps in {duration(time.monotonic() - start)}{share}")])
    if state.step < last:
        terminal.rows([("stopped", f"early, after {config.train.patience} validation(s) without a new best")])
    return waiting


def plain_weights(folder: RunFolder, model: nn.Module) -> State:
    """Read the weights back from the disk, so that no device holds them whole, and name them as their class does."""
    prefix = "module." if isinstance(model, FieldToField) else ""
    return {name.removeprefix(prefix): value for name, value in load_run(folder.path).weights.items()}
