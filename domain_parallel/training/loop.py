"""The steps of a run. The loop knows neither what a batch holds nor what the loss is."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from .. import ShardTensor, reduce_together
from ..comm.mesh import mesh_info
from ..devices import table_on
from ..errors import UserError
from ..runtime import job, signals
from .checkpoint.saver import Saver
from .state import TrainState

Batch = TypeVar("Batch")


def micro_batches(indices: list[int], count: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(indices, min(count, len(indices)))]


def backward(
    config: DictConfig,
    mesh: DeviceMesh,
    loss_of: Callable[[nn.Module, Batch], Tensor],
    model: nn.Module,
    batch: Batch,
    share: float,
) -> Tensor:
    with torch.autocast(mesh.device_type, torch.bfloat16, enabled=config.train.precision == "bf16"):
        loss = loss_of(model, batch)
    loss = loss if share == 1 else loss * share
    loss.backward()
    return loss.detach()


def fit(
    config: DictConfig,
    mesh: DeviceMesh,
    learner: TrainState,
    batches: Iterable[list[int]],
    read: Callable[[Iterator[list[int]]], Generator[Batch, None, None]],
    loss_of: Callable[[nn.Module, Batch], Tensor],
    saver: Saver,
    log: Callable[[dict[str, float]], None],
) -> None:
    """Takes a step for each of `batches`, and saves the last one.

    `read` turns lists of examples' indices into batches, and `loss_of` gives the mean over a batch's examples.
    Neither `read` nor `log` may communicate, other than by `job.together`. Random draws belong in `loss_of`, because
    `read` runs ahead of the state that is saved.
    """
    steps, ahead = itertools.tee(micro_batches(indices, config.train.accumulate) for indices in batches)
    stream, problem = read(itertools.chain.from_iterable(ahead)), job.Problem()
    learn = functools.partial(backward, config, mesh, loss_of, learner.model)

    with signals.postponed() as request, saver, contextlib.closing(stream):
        parts, fetched = next(steps, None), list(itertools.islice(stream, 1))
        while parts:
            size = sum(map(len, parts))
            losses = [learn(fetched.pop() if fetched else next(stream), len(part) / size) for part in parts]
            norm = learner.clip()
            # The next batch is read now, so that a failure to read it needs no message of its own.
            with problem.held():
                saver.check()
                parts, fetched = next(steps, None), list(itertools.islice(stream, 1))
            metrics, stop = agree({"loss": sum(losses[1:], losses[0]), "norm": norm}, problem, request, mesh)
            if not math.isfinite(metrics["loss"] + metrics["norm"]):
                raise UserError(
                    f"the loss or its gradient is not finite at step {learner.step + 1}. Try a lower optimizer.lr."
                )
            learner.update()
            with problem.held():
                log({"step": learner.step, "loss": metrics["loss"]})
            if stop or not parts or learner.step % config.train.checkpoint_every == 0:
                problem.settle()  # no checkpoint may be ahead of the log
                saver.save(learner.step, learner.state(), learner.learned())
            if stop:
                saver.wait()
                note = f"stopped after step {learner.step}, which is saved. To resume, give run.dir={config.run.dir}"
                raise job.Stopped(stop, note)
        saver.wait()


def tell(
    metrics: dict[str, Tensor], has_problem: bool, signal: int, mesh: DeviceMesh
) -> tuple[ShardTensor, dict[str, Tensor]]:
    """A step's one message. Gives the numbers of ranks with a problem and with each signal, and the metrics."""
    flags = has_problem, *(signal == number for number in signals.STOPS)
    own = table_on(mesh_info(mesh).device, flags, torch.int32)
    return reduce_together((ShardTensor.from_local(own, mesh, [Partial()] * mesh.ndim, "chunk", own.shape), metrics))


def agree(
    metrics: dict[str, Tensor], problem: job.Problem, request: signals.Request, mesh: DeviceMesh
) -> tuple[dict[str, float], int]:
    """Completes a step's metrics, raises any rank's problem, and gives any rank's signal, or 0."""
    counts, metrics = tell(metrics, problem.error is not None, request.number, mesh)
    numbers = [v.full_tensor() if isinstance(v, ShardTensor | DTensor) else v for v in (counts, *metrics.values())]
    problems, *others = torch.cat([value.double().view(-1) for value in numbers]).tolist()  # the one wait for a GPU
    stops, values = others[: len(signals.STOPS)], others[len(signals.STOPS) :]
    if problems:
        problem.raise_everywhere()
    stop = next((number for number, count in zip(signals.STOPS, stops) if count), 0)
    return dict(zip(metrics, values, strict=True)), stop
