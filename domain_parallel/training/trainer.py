"""One rank's part in a training run."""

import contextlib
import math
import time

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import debug, parallelize
from ..comm import transport
from ..runtime import job
from ..tools.profiling import Stopwatch, profiler
from .capturing import for_inference
from .checkpoint import resume
from .checkpoint.saver import Saver
from .checkpoint.store import Record, State
from .config.schema import AUTO, Config
from .folder import CHECKPOINTS, METRICS, PICTURE, PROFILE, REPORT, STATISTICS, SUMMARY, WEIGHTS, RunFolder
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
from .tf32 import tf32
from .trained import load_run
from .weights import build_on_meta, own_splits


def run(config: Config) -> None:
    """Train from the start, or from the newest checkpoint in `run.dir`, and then score the model."""
    job.set_timeout(config.run.timeout)
    config, choice = with_best_mesh(config) if config.mesh.domain == AUTO else (config, "")
    if config.mesh.domain is None and not config.mesh.ranks:
        config = with_mesh(config, domain=max(1, job.size() // config.mesh.replicas))
    with debug() if config.run.debug else contextlib.nullcontext(), tf32(config.train.tf32):
        train_and_score(config, choice)


def train_and_score(config: Config, choice: str) -> None:
    mesh = build_mesh(config)
    folder = RunFolder(config)
    with job.together():
        task = open_task(config, mesh)
        model = build_on_meta(config, task.build_model) if config.train.shard_parameters else task.build_model()
        weights_of(model)  # refuses now what the first checkpoint would refuse
        if config.train.activation_checkpointing:
            recompute_blocks(model)
    config = config.replace(run=config.run.replace(dir=folder.name))
    if config.task.history is None:  # the data has settled it
        config = config.replace(task=config.task.replace(history=task.history))
    check_ranks_agree(task, config)
    description = resume.describe(config, task.sizes())
    parameters = sum(parameter.numel() for parameter in model.parameters())
    schedule = Schedule(config.optimizer.lr, config.train.epochs * math.ceil(len(task) / config.train.batch_size))
    model = parallelize(model, mesh, split=own_splits(model, mesh), shard_parameters=config.train.shard_parameters)
    state, terminal = TrainState(config, model, schedule, mesh.device_type), Terminal(silent=job.rank() > 0)

    with folder.claimed():
        saved, damaged = resume.newest(folder.path / CHECKPOINTS)
        with job.together():
            if saved:
                resume.check_same_run(saved, description)
                state.restore(saved)
        task.statistics = resume.statistics_of(saved) if saved else task.compute_statistics()
        statistics = resume.stored_statistics(task.statistics)
        record = {**description, "schedule": vars(schedule), "statistics": statistics, "outline": task.outline()}
        folder.begin(config, state.step, damaged)

        facts = [*task.describe(), ("model", f"{config.model.name}, {parameters:,} parameters")]
        if choice:
            facts.append(("mesh", choice))
        terminal.rows(facts)
        first, waiting = state.step, train(config, mesh, task, state, folder, record)

        folder.write(WEIGHTS, lambda file: torch.save(plain_weights(folder, model), file))
        folder.write_json(STATISTICS, statistics)
        state.adopt_averages()
        with torch.no_grad():
            results = task.evaluate(for_inference(model, config, task, quiet=True))
        folder.write_json(SUMMARY, {"parameters": parameters, **results.summary, "waiting_share": waiting})
        folder.plot(state.step, results.summary)
        folder.write(PICTURE, lambda file: file.write(page.png(results.sections[0])))
        folder.write(REPORT, lambda file: file.write(page.page(config, facts, results, folder.losses())))
    terminal.rows(results.rows)
    for section in results.sections:
        if section.printed:
            terminal.table(section.table)
    files = {"weights": WEIGHTS, "picture": PICTURE, "report": REPORT}
    if config.train.profile and state.step > first:
        files["traces"] = PROFILE
    terminal.rows([(label, str(folder.path / name)) for label, name in files.items()])


def train(
    config: Config, mesh: DeviceMesh, task: Task[AnyBatch], state: TrainState, folder: RunFolder, record: Record
) -> float:
    """Take the steps that are left. Return the share of the time for which ranks, on average, waited for messages."""
    first, last = state.step, min(state.schedule.steps, config.train.steps or state.schedule.steps)
    start, terminal = time.monotonic(), Terminal(silent=job.rank() > 0)
    terminal.announce(folder.path, first, last, state.schedule.steps)
    if first >= last:
        return 0.0

    saver = Saver(folder.path / CHECKPOINTS, config.train.keep_checkpoints, record, [folder.path / METRICS])
    file, stopwatch = folder.path / PROFILE / f"rank{job.rank()}.json", Stopwatch()
    tracing = profiler(file, last - first) if config.train.profile else contextlib.nullcontext()
    with terminal.progress(first, last) as show, transport.using(stopwatch), tracing as trace:

        def log(loss: float) -> None:
            folder.log(state.step, loss)
            show(state.step, loss)
            stopwatch.settle()
            if trace:
                trace.step()

        fit(config, mesh, state, task, last, saver, log)
        own = stopwatch.share()
    waiting = job.total(np.array([own])).item() / job.size()
    share = f", {waiting:.0%} of it waiting for messages" if job.size() > 1 else ""
    terminal.rows([("trained", f"{last - first:,} steps in {duration(time.monotonic() - start)}{share}")])
    return waiting


def plain_weights(folder: RunFolder, model: nn.Module) -> State:
    """Read the weights back from the disk, so that no device holds them whole, and name them as their class does."""
    prefix = "module." if isinstance(model, FieldToField) else ""
    return {name.removeprefix(prefix): value for name, value in load_run(folder.path).weights.items()}
