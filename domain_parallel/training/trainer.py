"""One rank's part in a training run."""

import itertools
import math
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import init_mesh, parallelize
from ..comm import job
from ..data.batches import Batch, read_batch
from ..data.examples import Examples
from ..data.loading import load_examples
from ..data.slabs import Slabs
from ..data.statistics import Statistics, compute_statistics
from . import resume
from .checkpoint import State
from .config import domain_shape, ranks_wanted
from .evaluation import evaluate
from .folder import CHECKPOINTS, METRICS, PICTURE, STATISTICS, SUMMARY, WEIGHTS, RunFolder
from .learner import Learner
from .loop import fit
from .loss import sobolev_norm
from .model import FieldToField, build_model
from .picture import draw
from .recompute import recompute_blocks
from .saver import Saver
from .schedule import Schedule, batches
from .terminal import Terminal
from .trained import load_run


def run(config: DictConfig) -> None:
    """Trains from the start, or from the newest checkpoint in `run.dir`, and then scores the model."""
    job.set_timeout(config.run.timeout)
    mesh = build_mesh(config)
    folder = RunFolder(config)
    with job.together():
        train, test = load_examples(config.data, config.task)
        if len(domain_shape(config)) > len(train.grid):
            raise job.UserError(
                f"mesh.domain={config.mesh.domain} cuts {len(domain_shape(config))} axes, but the grid of "
                f"{train.inputs[0]} has {len(train.grid)}. Use mesh.domain={math.prod(domain_shape(config))}."
            )
        model = build_model(config, train).to(mesh.device_type)
        if config.train.activation_checkpointing:
            recompute_blocks(model)
    description = resume.describe(config, train)
    check_same_data(train, test)
    check_same_keys(description["config"])
    parameters = sum(parameter.numel() for parameter in model.parameters())
    schedule = Schedule(config.optimizer.lr, config.train.epochs * math.ceil(len(train) / config.train.batch_size))
    model = parallelize(model, mesh, shard_parameters=config.train.shard_parameters)
    learner = Learner(config, model, schedule, mesh.device_type)
    slabs, terminal = Slabs(mesh), Terminal(silent=job.rank() > 0)

    with folder.claimed():
        saved, damaged = resume.newest(folder.path / CHECKPOINTS)
        with job.together():
            if saved:
                resume.check_same_run(saved, description)
                learner.restore(saved)
        statistics = resume.statistics_of(saved) if saved else compute_statistics(train, slabs)
        record = {**description, "schedule": vars(schedule), "statistics": resume.stored_statistics(statistics)}
        folder.begin(config, learner.step, damaged)

        terminal.introduce(config, train, test, slabs, parameters, statistics.missing)
        start, first = time.monotonic(), learner.step
        train_to_the_end(config, learner, train, slabs, statistics, folder, record, terminal)
        seconds = time.monotonic() - start

        folder.write(WEIGHTS, lambda file: torch.save(plain_weights(folder, model), file))
        folder.write_json(STATISTICS, record["statistics"])
        learner.adopt_averages()
        examples_at_once = math.ceil(config.train.batch_size / config.train.accumulate)
        scores, preview = evaluate(model, test, slabs, statistics, examples_at_once)
        summary = {"parameters": parameters, "test_relative_l2": scores.relative_l2, "test_rmse": scores.rmse}
        folder.write_json(SUMMARY, summary)
        folder.write(PICTURE, lambda file: file.write(draw(preview, test, slabs.cuts(test.grid))))
    terminal.conclude(scores, test, learner.step - first, seconds, folder.path / PICTURE)


def train_to_the_end(
    config: DictConfig,
    learner: Learner,
    examples: Examples,
    slabs: Slabs,
    statistics: Statistics,
    folder: RunFolder,
    record: dict[str, Any],
    terminal: Terminal,
) -> None:
    first, last = learner.step, min(learner.schedule.steps, config.train.steps or learner.schedule.steps)
    terminal.announce(folder.path, first, last, learner.schedule.steps)
    if first >= last:
        return

    def read(parts: Iterator[list[int]]) -> Generator[Batch, None, None]:
        return (read_batch(examples, indices, slabs, statistics) for indices in parts)

    def loss_of(model: nn.Module, batch: Batch) -> Tensor:
        return sobolev_norm((model(batch.input) - batch.target) * batch.known, config.train.gradient_weight)

    saver = Saver(folder.path / CHECKPOINTS, config.train.keep_checkpoints, record, [folder.path / METRICS])
    remaining = itertools.islice(batches(len(examples), config.train.batch_size, config.seed, first), last - first)
    with terminal.progress(first, last) as show:

        def log(metrics: dict[str, float]) -> None:
            folder.log(metrics)
            show(learner.step, metrics["loss"])

        fit(config, slabs.mesh, learner, remaining, read, loss_of, saver, log)


def plain_weights(folder: RunFolder, model: nn.Module) -> State:
    """Read back from the disk, so that no device holds them whole, and named as the user's own class names them."""
    prefix = "module." if isinstance(model, FieldToField) else ""
    return {name.removeprefix(prefix): value for name, value in load_run(folder.path).weights.items()}


def build_mesh(config: DictConfig) -> DeviceMesh:
    if config.mesh.domain is None:
        config.mesh.domain = max(1, job.size() // config.mesh.data)
    if ranks_wanted(config) != job.size():
        raise job.UserError(
            f"mesh.data={config.mesh.data} and mesh.domain={config.mesh.domain} make {ranks_wanted(config)} rank(s), "
            f"but the job has {job.size()}. Change the mesh, or the number of processes that torchrun starts."
        )
    return init_mesh(domain=domain_shape(config), data=config.mesh.data)


def check_same_data(train: Examples, test: Examples) -> None:
    """On several nodes, one path may name different files."""
    seen = job.collect(", ".join(dict.fromkeys(map(str, [*train.inputs, *train.targets, *test.inputs]))))
    for rank, fields in enumerate(seen):
        if fields != seen[0]:
            raise job.UserError(
                f"the ranks' pieces do not fit together: rank 0 reads {seen[0]}, but rank {rank} reads {fields}. "
                "Give every node the same files and keys."
            )


def check_same_keys(keys: dict[str, Any]) -> None:
    """Each node has a command line of its own. Only paths may differ."""
    seen = job.collect(keys)
    for rank, own in enumerate(seen):
        for key, first, other in resume.differences(seen[0], own, free=("data.*path", "run.dir")):
            raise job.UserError(
                f"{key} is {first} on rank 0, but {other} on rank {rank}. Give all nodes the same keys."
            )
