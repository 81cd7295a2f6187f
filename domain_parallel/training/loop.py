"""The steps of a run. The loop knows neither what a batch holds nor what the loss is."""

import contextlib
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from .. import ShardTensor, reduce_together
from ..comm.mesh import mesh_info
from ..devices import table_on
from ..errors import UserError
from ..runtime import job, signals
from .capturing import captured
from .checkpoint.saver import Saver
from .config.schema import Config
from .schedule import batches
from .state import TrainState, accumulate
from .tasks.base import AnyBatch, Task
from .validation import Validation

Log = Callable[[dict[str, float]], None]


def micro_batches(indices: list[int], count: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(indices, min(count, len(indices)))]


def fit(
    config: Config,
    mesh: DeviceMesh,
    state: TrainState,
    task: Task[AnyBatch],
    last: int,
    saver: Saver,
    log: Log,
    validation: Validation | None = None,
    tell_callbacks: Log = lambda metrics: None,
) -> None:
    """Take the steps up to `last`, and save that one. Unlike `tell_callbacks`, `log` may send only by `together`."""
    remaining = itertools.islice(
        batches(len(task), config.train.batch_size, config.seed, state.step), last - state.step
    )
    steps, ahead = itertools.tee(micro_batches(indices, config.train.accumulate) for indices in remaining)
    stream, failure = task.read(itertools.chain.from_iterable(ahead)), job.HeldError()
    passes = captured(state.passes(task.criterion()), config, task, state.model)

    def next_batch(size: int) -> AnyBatch:
        return task.for_criterion(fetched.pop() if fetched else next(stream))

    with signals.postponed() as request, saver, contextlib.closing(stream):
        fetched = list(itertools.islice(stream, 1))
        for parts in steps:
            own = accumulate(passes, list(map(len, parts)), next_batch)
            with failure.held():  # the next batch is read now, so that a failure to read it needs no message of its own
                saver.check()
                fetched.extend(itertools.islice(stream, 1))
            metrics, stop = agree(own, failure, request, mesh)
            if not math.isfinite(metrics["loss"] + metrics["norm"]):
                raise UserError(
                    f"the loss or its gradient is not finite at step {state.step + 1}. Try a lower optimizer.lr."
                )
            metrics = {"loss": metrics["loss"], "lr": state.update(), "grad_norm": metrics["norm"]}
            if validation and validation.is_due:
                metrics["valid_loss"] = validation.run()
                state.rates.after(metrics["valid_loss"])
            with failure.held():
                log(metrics)
            tell_callbacks(metrics)
            is_best = validation and validation.record["best_step"] == state.step
            is_last = state.step == last or (validation and validation.is_exhausted)
            if stop or is_best or is_last or state.step % config.train.checkpoint_every == 0:
                with failure.held():
                    tensors = state.state_dict()
                failure.settle()  # no checkpoint may be ahead of the log
                saver.save(state.step, tensors, state.learned(), validation.record if validation else None)
                del tensors
            if is_last and not stop:
                break
            if stop:
                saver.wait()
                note = f"stopped after step {state.step}, which is saved. To resume, give run.dir={config.run.dir}"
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
    """Complete a step's metrics, raise any rank's failure, and give any rank's signal, or 0."""
    counts, metrics = tell(metrics, failure.error is not None, request.number, mesh)
    numbers = [v.full_tensor() if isinstance(v, ShardTensor | DTensor) else v for v in (counts, *metrics.values())]
    failures, *others = torch.cat([value.double().view(-1) for value in numbers]).tolist()  # the one wait for a GPU
    stops, values = others[: len(signals.STOPS)], others[len(signals.STOPS) :]
    if failures:
        failure.raise_everywhere()
    stop = next((number for number, count in zip(signals.STOPS, stops) if count), 0)
    return dict(zip(metrics, values, strict=True)), stop
