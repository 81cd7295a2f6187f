"""The anomaly correlation, and the error of the climatology that it is taken against. Ranks exchange only sums."""

from collections.abc import Sequence

import numpy as np

from ...data.climatology import climatology_of
from ...data.grid.examples import Block, Examples
from ...data.slabs import Slabs
from ...runtime import job
from ..config.schema import Config


class Anomalies:
    """As in WeatherBench 2, each example has a correlation over the grid, without centring, and these are averaged."""

    def __init__(self, config: Config, test: Examples, slabs: Slabs, leads: int) -> None:
        self.slabs, self.prefix = slabs, "persistence" if test.history else "baseline"
        with job.together():
            self.climatology = climatology_of(config.predict.climatology, test, config.data, slabs.region(test.grid))
        self.correlations, self.counts = np.zeros((2, 2, leads, test.out_channels))  # of the model and of the baseline
        self.squares, self.weight = np.zeros((2, leads, test.out_channels))

    def add(
        self,
        times: Sequence[int],
        lead: int,
        block: Block,
        prediction: np.ndarray,
        baseline: np.ndarray,
        area: np.ndarray | None,
    ) -> None:
        """Add this rank's slab of a batch whose targets are the frames `times`. All ranks call this."""
        rows, sums = self.slabs.rows(len(times)), np.zeros((6, len(times), prediction.shape[1]))
        with job.together():
            usual = np.reshape([self.climatology(time) for time in times[rows]], prediction.shape)
        truth = block.target + block.offset - usual
        known = ~np.isnan(truth)
        with np.errstate(all="ignore"):
            model, other = prediction - usual, baseline - usual
            pairs = (known, known), (truth, truth), (model, truth), (other, truth), (model, model), (other, other)
            for total, (one, another) in zip(sums, pairs):
                total[rows] = np.sum(
                    one * another * (1 if area is None else area), tuple(range(2, truth.ndim)), where=known
                )
            sums = job.total(sums)
            is_defined = sums[1] * sums[4:] != 0
            self.correlations[:, lead] += np.sum(sums[2:4] / np.sqrt(sums[1] * sums[4:]), 1, where=is_defined)
        self.counts[:, lead] += is_defined.sum(1)
        self.weight[lead] += sums[0].sum(0)
        self.squares[lead] += sums[1].sum(0)

    def scores(self) -> dict[str, np.ndarray]:
        with np.errstate(invalid="ignore"):
            model, baseline = self.correlations / self.counts
            return {
                "acc": model,
                f"{self.prefix}_acc": baseline,
                "climatology_rmse": np.sqrt(self.squares / self.weight),
            }
