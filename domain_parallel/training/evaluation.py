"""Scores a model on the test examples, in the data's own units. Ranks exchange only sums."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ..comm import job
from ..data.batches import read_batch
from ..data.examples import Examples
from ..data.slabs import Slabs
from ..data.statistics import Statistics
from .picture import thumbnails


@dataclass(frozen=True)
class Scores:
    relative_l2: float | None  # the mean over examples; None if every truth is zero throughout
    rmse: float
    baseline_rmse: float  # of persistence for a forecast, and of the training mean for a regression


@torch.no_grad()
def evaluate(
    model: nn.Module, examples: Examples, slabs: Slabs, statistics: Statistics, batch_size: int
) -> tuple[Scores, np.ndarray]:
    """The scores, and thumbnails of the first example's input, truth and prediction."""
    model.eval()
    sums = np.zeros((4, len(examples)))
    for start in range(0, len(examples), batch_size):
        indices = range(len(examples))[start : start + batch_size]
        batch = read_batch(examples, indices, slabs, statistics)
        slab = batch.slab
        # A model may return another cut than it was given, such as one between its patches.
        output = batch.target
        output.copy_(model(batch.input))
        truth = slab.target + slab.offset
        prediction = statistics.target.restore(output.to_local().cpu().double().numpy()) + slab.offset
        baseline = slab.offset if examples.history else statistics.target.restore(np.zeros_like(truth))

        known, rows = ~np.isnan(truth), indices[slabs.rows(len(indices))]
        for out, values in zip(sums, (known, truth, prediction - truth, baseline - truth)):
            out[rows] = np.square(values, dtype=np.float64).sum(axis=tuple(range(1, truth.ndim)), where=known)
        if start == 0:
            first = np.stack([values[:1, 0] for values in (slab.input, truth, prediction)])
            preview = thumbnails(first[:, 0] if 0 in rows else None, slabs.region(examples.grid), examples.grid)

    count, norm, error, baseline_error = job.total(sums)
    if not count.any():
        raise job.UserError(f"the test split of {examples.targets[0].path} has only missing values.")
    if not np.isfinite(error).all():
        raise job.UserError("the predictions for the test split are not finite. Check its values, and optimizer.lr.")
    relative = np.sqrt(error[norm > 0] / norm[norm > 0])
    scores = Scores(
        relative_l2=float(relative.mean()) if len(relative) else None,
        rmse=math.sqrt(error.sum() / count.sum()),
        baseline_rmse=math.sqrt(baseline_error.sum() / count.sum()),
    )
    return scores, preview
