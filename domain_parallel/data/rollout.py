"""Feeds a forecast its own predictions."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .. import shard_alike
from ..devices import table_on
from .batches import Batch
from .statistics import Statistics


def roll_out(
    predict: Callable[[Tensor], Tensor], batch: Batch, history: int, statistics: Statistics
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield each step's batch, and the prediction of its `target`, cut as that is.

    Gradients flow through all steps. Every step's target is the change since the last observed frame, so in the data's
    units a prediction is `statistics.target.restore(prediction) + step.slab.offset`.
    """
    state = batch.input
    output = total = shard_alike(batch.target, predict(state))[1]
    yield batch, total
    if batch.present is None:
        return

    def per_channel(values: np.ndarray) -> Tensor:
        return table_on(state.device, tuple(values.tolist()), state.dtype).reshape(-1, *[1] * (state.dim() - 2))

    width, given, wanted = batch.target.shape[1], statistics.input, statistics.target
    past = history * width
    # The latest frame gains the new change. Each earlier change moves down a place, and takes that place's scale.
    mean, std = (
        np.concatenate([new, old[2 * width : past], new])[:past]
        for old, new in ((given.mean, wanted.mean), (given.std, wanted.std))
    )
    mean[width:] -= given.mean[width:past]
    scale, shift = per_channel(std / given.std[:past]), per_channel(mean / given.std[:past])
    drift = per_channel(wanted.mean / wanted.std)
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
