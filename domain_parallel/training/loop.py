"""The steps of a run. The loop knows neither what a batch holds nor what the loss is."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from .. import ShardTensor, reduce_together
from ..comm.mesh import mesh_info
from ..devices import table_on
from ..errors import UserError
from ..runtime import job, signals
from .checkpoint.saver import Saver
from .config.schema import Config
from .state import TrainState

Batch = TypeVar("Batch")
Agreed = TypeVar("Agreed")


def micro_batches(indices: list[int], count: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(indices, min(count, len(indices)))]


def train_step(
    config: Config,
    mesh: DeviceMesh,
    learner: TrainState,
    loss_of: Callable[[nn.Module, Batch], Tensor],
    parts: list[list[int]],
    batch_for: Callable[[list[int]], Batch],
    exchange: Callable[[dict[str, Tensor]], Agreed],
) -> Agreed:
    """Run both passes on each of the micro-batches `parts`, and update the weights.

    In between, `exchange` gets this rank's metrics, and may raise. Its result is returned.
    """
    losses = []
    for part in parts:
        batch = batch_for(part)
        with torch.autocast(mesh.device_type, torch.bfloat16, enabled=config.train.precision == "bf16"):
            loss = loss_of(learner.model, batch)
        if len(parts) > 1:
            loss = loss * (len(part) / sum(map(len, parts)))
        loss.backward()
        losses.append(loss.detach())
        del batch, loss  # before the next batch is read
    agreed = exchange({"loss": sum(losses[1:], losses[0]), "norm": learner.clip()})
    learner.update()
    return agreed


def fit(
    config: Config,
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
    stream, failure = read(itertools.chain.from_iterable(ahead)), job.HeldError()

    def batch_for(part: list[int]) -> Batch:
        return fetched.pop() if fetched else next(stream)

    def exchange(own: dict[str, Tensor]) -> tuple[float, int]:
        # The next batch is read now, so that a failure to read it needs no message of its own.
        with failure.held():
            saver.check()
            fetched.extend(itertools.islice(stream, 1))
        metrics, stop = agree(own, failure, request, mesh)
        if not math.isfinite(metrics["loss"] + metrics["norm"]):
            raise UserError(
                f"the loss or its gradient is not finite at step {learner.step + 1}. Try a lower optimizer.lr."
            )
        return metrics["loss"], stop

    with signals.postponed() as request, saver, contextlib.closing(stream):
        fetched = list(itertools.islice(stream, 1))
        for parts in steps:
            loss, stop = train_step(config, mesh, learner, loss_of, parts, batch_for, exchange)
            with failure.held():
                log({"step": learner.step, "loss": loss})
            if stop or not fetched or learner.step % config.train.checkpoint_every == 0:
                failure.settle()  # no checkpoint may be ahead of the log
                saver.save(learner.step, learner.state(), learner.learned())
            if stop:
                saver.wait()
                note = f"stopped after step {learner.step}, which is saved. To resume, give run.dir={config.run.dir}"
                raise signals.Stopped(stop, note)
        saver.wait()


def tell(
    metrics: dict[str, Tensor], has_failed: bool, signal: int, mesh: DeviceMesh
) -> tuple[ShardTensor, dict[str, Tensor]]:
    """Send a step's one message. It gives the numbers of ranks with a failure and with each signal, and the metrics."""
    flags = has_failed, *(signal == number for number in signals.STOPS)
    own = table_on(mesh_info(mesh).device, flags, torch.int32)
    return reduce_together((ShardTensor.from_local(own, mesh, [Partial()] * mesh.ndim, "chunk", own.shape), metrics))


def agree(
    metrics: dict[str, Tensor], failure: job.HeldError, request: signals.StopRequest, mesh: DeviceMesh
) -> tuple[dict[str, float], int]:
    """Completes a step's metrics, raises any rank's failure, and gives any rank's signal, or 0."""
    counts, metrics = tell(metrics, failure.error is not None, request.number, mesh)
    numbers = [v.full_tensor() if isinstance(v, ShardTensor | DTensor) else v for v in (counts, *metrics.values())]
    failures, *others = torch.cat([value.double().view(-1) for value in numbers]).tolist()  # the one wait for a GPU
    stops, values = others[: len(signals.STOPS)], others[len(signals.STOPS) :]
    if failures:
        failure.raise_everywhere()
    stop = next((number for number, count in zip(signals.STOPS, stops) if count), 0)
    return dict(zip(metrics, values, strict=True)), stop
