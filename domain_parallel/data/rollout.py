"""Feeds a forecast its own predictions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import shard_alike
from ..devices import table_on
from .batches import Batch
from .statistics import Statistics


class Feedback(NamedTuple):
    """How a normalised prediction enters the next input, for each channel. Plain numbers, so a step can be captured."""

    history: int
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    drift: tuple[float, ...]

    @classmethod
    def of(cls, history: int, statistics: Statistics) -> "Feedback":
        if not history:
            return cls(0, (), (), ())
        given, wanted = statistics.input, statistics.target
        width, past = len(wanted.mean), history * len(wanted.mean)
        # The latest frame gains the new change. Each earlier change moves down a place, and takes that place's scale.
        mean, std = (
            np.concatenate([new, old[2 * width : past], new])[:past]
            for old, new in ((given.mean, wanted.mean), (given.std, wanted.std))
        )
        mean[width:] -= given.mean[width:past]
        tables = std / given.std[:past], mean / given.std[:past], wanted.mean / wanted.std
        return cls(history, *(tuple(table.tolist()) for table in tables))


def roll_out(
    predict: Callable[[Tensor], Tensor], batch: Batch, history: int, statistics: Statistics
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield each step's batch, and the prediction of its `target`, cut as that is.

    Gradients flow through all steps. Every step's target is the change since the last observed frame, so in the data's
    units a prediction is `statistics.target.restore(prediction) + step.slab.offset`.
    """
    return feed_back(predict, batch, Feedback.of(history if batch.later else 0, statistics))


def feed_back(predict: Callable[[Tensor], Tensor], batch: Batch, feedback: Feedback) -> Iterator[tuple[Batch, Tensor]]:
    """`roll_out`, with tensors alone."""
    state = batch.input
    output = total = shard_alike(batch.target, predict(state))[1]
    yield batch, total
    if batch.present is None:
        return

    history, tables = feedback.history, (feedback.scale, feedback.shift, feedback.drift)
    width, past = batch.target.shape[1], history * batch.target.shape[1]
    scale, shift, drift = (
        table_on(state.device, table, state.dtype).reshape(-1, *[1] * (state.dim() - 2)) for table in tables
    )
    # Where the latest frame is missing, as on land, the model goes on seeing what it was trained to see there.
    present = torch.cat([batch.present] * history, 1)

    for step in batch.later:
        moved = [output, state[:, 2 * width : past], output] if history > 2 else [output] * history
        frames = (torch.cat(moved, 1) * scale + shift) * present
        parts = [state[:, :width] + frames[:, :width], frames[:, width:], step.input[:, past:]]
        state = shard_alike(batch.input, torch.cat([part for part in parts if part.shape[1]], 1))[1]
        output = shard_alike(batch.target, predict(state))[1]
        total = total + (output + drift)
        yield step, total
