"""Scores predictions of the test examples, in the data's own units. Ranks exchange only sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...data.grid.examples import Block, Examples
from ...data.slabs import Slabs
from ...data.statistics import Statistics
from ...errors import UserError
from ...runtime import job
from ..report.pictures import thumbnails
from .spectra import Spectrum, spectra

# Weighted sums over the known values. `error` and `baseline` are of squares; an ensemble's `error` is that of its mean.
SUMS = ("weight", "error", "baseline", "baseline_absolute", "crps", "variance")


@dataclass(frozen=True)
class ScoreSums:
    examples: int
    relative_l2: float | None  # the mean over examples, one step ahead; None if every truth is zero throughout
    sums: dict[str, np.ndarray]  # each (lead, channel)
    preview: np.ndarray  # thumbnails of the first example's input, truth and prediction
    spectra: list[Spectrum]

    def mean(self, name: str, channels: slice = slice(None)) -> np.ndarray:
        """For each lead time."""
        with np.errstate(invalid="ignore"):
            return self.sums[name][:, channels].sum(1) / self.sums["weight"][:, channels].sum(1)


def by_reach(test: Examples, leads: int, most: int | None) -> list[tuple[Examples, Sequence[int]]]:
    """The test examples, or `most` evenly spaced ones, grouped by how many of `leads` steps the split holds."""
    reach = dict.fromkeys(test.starts, 1)
    ahead = {1: test}
    for steps in range(2, min(leads, len(test.times)) + 1 if test.history else 0):
        ahead[steps] = replace(test, steps=steps)
        reach |= dict.fromkeys(ahead[steps].starts, steps)
    groups: dict[int, list[int]] = {}
    positions = {steps: {time: i for i, time in enumerate(ahead[steps].starts)} for steps in set(reach.values())}
    for index in np.linspace(0, len(test) - 1, min(len(test), most or len(test))).round().astype(int).tolist():
        row, time = index // len(test.starts), test.place(index)[1]
        own = positions[reach[time]]
        groups.setdefault(reach[time], []).append(row * len(own) + own[time])
    return [(ahead[steps], indices) for steps, indices in groups.items()]


def crps(members: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The fair estimate (Ferro 2014), which does not favour larger ensembles. For one member, its absolute error."""
    count, score = len(members), np.abs(members - truth).mean(0)
    if count > 1:
        score -= np.tensordot(2 * np.arange(count) - count + 1, np.sort(members, 0), 1) / (count * (count - 1))
    return score


class Scorer:
    """All ranks call its methods alike."""

    def __init__(self, examples: Examples, slabs: Slabs, statistics: Statistics, leads: int) -> None:
        self.examples, self.slabs, self.statistics = examples, slabs, statistics
        self.region = slabs.region(examples.grid)
        self.sums = np.zeros((len(SUMS), leads, examples.out_channels))
        self.norms: list[np.ndarray] = []  # for each batch, the squares of its examples' errors and truths

    def add(self, size: int, lead: int, block: Block, members: np.ndarray) -> None:
        """`members` holds this rank's slab of each member's prediction for a batch of `size` examples."""
        truth, area, rows = block.target + block.offset, self.examples.weights(self.region), self.slabs.rows(size)
        known, mean = ~np.isnan(truth), self.statistics.target.restore(np.zeros_like(truth))
        baseline = block.offset if isinstance(block.offset, np.ndarray) else mean

        def summed(values: np.ndarray) -> np.ndarray:
            return np.sum(values if area is None else values * area, tuple(range(2, truth.ndim)), where=known)

        with np.errstate(all="ignore"):  # a long rollout may diverge
            error = summed(np.square(members.mean(0) - truth))
            sums = [summed(known), error, summed(np.square(baseline - truth)), summed(np.abs(baseline - truth))]
            sums += [summed(crps(members, truth)), summed(members.var(0, ddof=len(members) > 1))]
            self.sums[:, lead] += np.sum(sums, 1)
        if lead:
            return
        if not self.norms:
            shown = np.stack([block.input[:, 0], truth[:, 0], members[0, :, 0]])
            first = shown[:, 0] if 0 in range(size)[rows] else None
            self.preview = thumbnails(first, self.region, self.examples.grid)
            self.spectra = spectra(shown[1:], size, self.slabs, self.examples)
        self.norms.append(np.zeros((2, size)))
        self.norms[-1][:, rows] = error.sum(1), summed(np.square(truth)).sum(1)

    def scores(self) -> ScoreSums:
        sums, (error, norm) = dict(zip(SUMS, job.total(self.sums))), job.total(np.concatenate(self.norms, 1))
        if not sums["weight"][0].any():
            raise UserError(f"the test split of {self.examples.targets[0].path} has only missing values.")
        if not np.isfinite(error).all():
            raise UserError("the predictions for the test split are not finite. Check its values, and optimizer.lr.")
        relative = np.sqrt(error[norm > 0] / norm[norm > 0])
        return ScoreSums(len(norm), float(relative.mean()) if len(relative) else None, sums, self.preview, self.spectra)
