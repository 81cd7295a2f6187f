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


def by_channel(table: tuple[float, ...], like: Tensor) -> Tensor:
    """Make a number for each channel fit a tensor (example, channel, *grid)."""
    return table_on(like.device, table, like.dtype).reshape(-1, *[1] * (like.dim() - 2))


class Feedback(NamedTuple):
    """How a normalised prediction enters the next input, for each channel. Plain numbers, so a step can be captured."""

    history: int
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    drift: tuple[float, ...]

    @classmethod
    def of(cls, history: int, statistics: Statistics, width: int) -> "Feedback":
        """The first `width` channels of a prediction are fed back."""
        if not history:
            return cls(0, (), (), ())
        given, wanted, past = statistics.input, statistics.target.of(slice(width)), history * width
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
    width = 0 if batch.present is None else batch.present.shape[1]
    feedback = Feedback.of(history if width else 0, statistics, width)
    return ((step, prediction) for step, _, prediction in feed_back(predict, batch, feedback))


def feed_back(
    predict: Callable[[Tensor], Tensor], batch: Batch, feedback: Feedback
) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """`roll_out`, with tensors alone. Between the batch and the prediction comes what the model was given."""
    state = batch.input
    output = total = shard_alike(batch.target, predict(state))[1]
    yield batch, state, total
    if batch.present is None:
        return

    history, width = feedback.history, batch.present.shape[1]
    past, has_diagnostics = history * width, width < batch.target.shape[1]
    scale, shift, drift = (by_channel(table, state) for table in (feedback.scale, feedback.shift, feedback.drift))
    # Where the latest frame is missing, as on land, the model goes on seeing what it was trained to see there.
    present = torch.cat([batch.present] * history, 1)

    for step in batch.later:
        change = output[:, :width] if has_diagnostics else output
        moved = [change, state[:, 2 * width : past], change] if history > 2 else [change] * history
        frames = (torch.cat(moved, 1) * scale + shift) * present
        given = step.input[:, step.input.shape[1] - (state.shape[1] - past) :]
        parts = [state[:, :width] + frames[:, :width], frames[:, width:], given]
        state = shard_alike(batch.input, torch.cat([part for part in parts if part.shape[1]], 1))[1]
        output = shard_alike(batch.target, predict(state))[1]
        if has_diagnostics:
            total = torch.cat([total[:, :width] + (output[:, :width] + drift), output[:, width:]], 1)
        else:
            total = total + (output + drift)
        yield step, state, total
