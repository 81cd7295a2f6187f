"""One rank's part in a training run."""

import json
import math
import time

import torch
from omegaconf import DictConfig
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import init_mesh, parallelize
from ..comm import job
from ..data.batches import read_batch
from ..data.examples import Examples
from ..data.loading import load_examples
from ..data.slabs import Slabs
from ..data.statistics import Statistics, compute_statistics
from . import checkpoint
from .config import domain_shape, ranks_wanted
from .evaluation import evaluate
from .folder import PICTURE, SUMMARY, RunFolder
from .loss import sobolev_norm
from .model import build_model
from .picture import draw
from .schedule import Schedule, batches
from .terminal import Terminal


def run(config: DictConfig) -> None:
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
    check_same_data(train, test)
    model = parallelize(model, mesh)
    slabs = Slabs(mesh)
    statistics = compute_statistics(train, slabs)
    parameters = sum(parameter.numel() for parameter in model.parameters())

    folder.create(config)
    terminal = Terminal(silent=job.rank() > 0)
    terminal.introduce(config, train, test, slabs, parameters, statistics.missing)
    start = time.monotonic()
    steps = fit(config, model, train, slabs, statistics, folder, terminal)
    seconds = time.monotonic() - start

    scores, preview = evaluate(model, test, slabs, statistics, config.train.batch_size)
    summary = {"parameters": parameters, "test_relative_l2": scores.relative_l2, "test_rmse": scores.rmse}
    folder.write(SUMMARY, lambda: json.dumps(summary, indent=2).encode() + b"\n")
    folder.write(PICTURE, lambda: draw(preview, test, slabs.cuts(test.grid)))
    terminal.conclude(scores, test, steps, seconds, folder.path / PICTURE)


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


def build_optimizer(model: nn.Module, config: DictConfig) -> torch.optim.Optimizer:
    weights = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    biases = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups = [{"params": weights, "weight_decay": config.weight_decay}, {"params": biases, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=not any(map(torch.is_complex, model.parameters())))


def fit(
    config: DictConfig,
    model: nn.Module,
    examples: Examples,
    slabs: Slabs,
    statistics: Statistics,
    folder: RunFolder,
    terminal: Terminal,
) -> int:
    """Trains, and returns the number of steps taken."""
    optimizer = build_optimizer(model, config.optimizer)
    per_epoch = math.ceil(len(examples) / config.train.batch_size)
    schedule = Schedule(config.optimizer.lr, config.train.epochs * per_epoch)
    last = min(schedule.steps, config.train.steps or schedule.steps)
    with terminal.progress(last) as show:
        for step, indices in zip(range(1, last + 1), batches(len(examples), config.train.batch_size, config.seed)):
            optimizer.zero_grad()
            batch = read_batch(examples, indices, slabs, statistics)
            loss = sobolev_norm((model(batch.input) - batch.target) * batch.known, config.train.gradient_weight)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip, foreach=True)
            value = loss.item()
            if not math.isfinite(value + norm.item()):
                raise job.UserError(f"the loss or its gradient is not finite at step {step}. Try a lower optimizer.lr.")
            for group in optimizer.param_groups:
                group["lr"] = schedule.learning_rate(step)
            optimizer.step()

            folder.log({"step": step, "loss": value})
            show(step, value)
            if step % config.train.checkpoint_every == 0 or step == last:
                folder.save(step, checkpoint.state_of(step, model, optimizer, schedule, statistics))
    return last
