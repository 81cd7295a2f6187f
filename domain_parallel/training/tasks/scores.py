"""Scores predictions on a grid or at points, in the data's own units. Ranks exchange only sums."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...data.grid.examples import Block, with_channels
from ...data.grid.variables import lead_times
from ...data.points.samples import Dataset
from ...data.statistics import Statistics
from ...errors import UserError
from ...runtime import job
from ..report.pictures import draw_curves
from .base import Results, Section, Summary

# Weighted sums over the known values. `error` and `baseline` are of squares; an ensemble's `error` is that of its mean.
SUMS = ("weight", "error", "baseline", "baseline_absolute", "crps", "variance")


def crps(members: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the fair estimate (Ferro 2014), which favours no larger ensemble. For one member, its absolute error."""
    count, score = len(members), np.abs(members - truth).mean(0)
    if count > 1:
        score -= np.tensordot(2 * np.arange(count) - count + 1, np.sort(members, 0), 1) / (count * (count - 1))
    return score


class Scorer:
    """Sums up the errors of `count` of the examples in `test`, by lead time and channel."""

    def __init__(
        self, test: Dataset, statistics: Statistics, count: int, leads: int = 1, members: int | None = None
    ) -> None:
        self.test, self.first, self.statistics, self.members = test, test.example(0), statistics, members
        self.sums = np.zeros((len(SUMS), leads, self.first.out_channels))
        self.norms = np.zeros((2, count))  # the squares of each example's error and truth, one step ahead

    def add(
        self, numbers: Sequence[int], lead: int, block: Block, members: np.ndarray, area: np.ndarray | None = None
    ) -> None:
        """Add this rank's slab of each member's prediction for the examples with these numbers, below `count`."""
        truth = block.target + block.offset
        known, mean = ~np.isnan(truth), self.statistics.target.restore(np.zeros_like(truth))
        baseline = block.offset if isinstance(block.offset, np.ndarray) else mean

        def summed(values: np.ndarray) -> np.ndarray:
            return np.sum(values if area is None else values * area, tuple(range(2, truth.ndim)), where=known)

        with np.errstate(all="ignore"):  # a long rollout may diverge
            error = summed(np.square(members.mean(0) - truth))
            sums = [summed(known), error, summed(np.square(baseline - truth)), summed(np.abs(baseline - truth))]
            sums += [summed(crps(members, truth)), summed(members.var(0, ddof=min(len(members) - 1, 1)))]
            self.sums[:, lead] += np.sum(sums, 1)
        if not lead:
            self.norms[:, numbers] = error.sum(1), summed(np.square(truth)).sum(1)

    def results(self) -> Results:
        """Add up the ranks' sums, and return the scores with their sections of the report. All ranks call this."""
        self.sums, (error, norm) = job.total(self.sums), job.total(self.norms)
        if not self.sums[0, 0].any():
            raise UserError(f"the test split of {self.test.path} has only missing values.")
        if not np.isfinite(error).all():
            raise UserError("the predictions for the test split are not finite. Check its values, and optimizer.lr.")
        relative = float(np.sqrt(error[norm > 0] / norm[norm > 0]).mean()) if norm.any() else None
        units = {field.array.units for field in self.first.targets}
        unit = units.pop() if len(units) == 1 else ""
        baseline = "the coarse field" if self.first.refines else "the training mean"
        baseline, prefix = ("persistence", "persistence") if self.first.history else (baseline, "baseline")
        names = ["test_rmse", f"{prefix}_rmse", "test_crps", f"{prefix}_crps", "test_spread"]
        curves = {"RMSE": self._mean("error") ** 0.5, f"RMSE of {baseline}": self._mean("baseline") ** 0.5}
        if self.members:
            curves |= {"CRPS": self._mean("crps"), f"CRPS of {baseline}": self._mean("baseline_absolute")}
            curves |= {"spread": self._mean("variance") ** 0.5}
        summary: Summary = {"test_relative_l2": relative}
        summary |= {name: float(values[0]) for name, values in zip(names, curves.values())}

        shown = [f"{values[0]:.4g} {unit}".rstrip() for values in curves.values()]
        rows = [("test RMSE", f"{shown[0]} ({baseline}: {shown[1]})")]
        if self.members:
            scored = f"of {self.members} member(s) for {len(norm):,} of {len(self.test):,} test examples"
            rows += [("test CRPS", f"{shown[2]} ({baseline}: {shown[3]})"), ("spread", f"{shown[4]}, {scored}")]
        rows.append(("relative L2", "undefined: the truth is zero" if relative is None else f"{relative:.4g}"))
        if not self.first.history:
            return Results(summary, rows, [self._by_field(baseline)])
        for name, values in zip(names, curves.values()):
            summary[f"{name}_by_lead"] = [value if math.isfinite(value) else None for value in values.tolist()]
        return Results(summary, rows, [self._by_field(baseline), self._by_lead(curves, unit)])

    def _mean(self, name: str, channels: slice = slice(None)) -> np.ndarray:
        """Return the weighted mean of one of `SUMS` for each lead time."""
        with np.errstate(invalid="ignore"):
            return self.sums[SUMS.index(name), :, channels].sum(1) / self.sums[0, :, channels].sum(1)

    def _by_field(self, baseline: str) -> Section:
        last = "CRPS" if self.members else "mean absolute error"
        table = [["field", "units", "RMSE", f"RMSE of {baseline}", last]]
        for field, channels in with_channels(self.first.targets):
            error, reference, absolute = (self._mean(name, channels)[0] for name in ("error", "baseline", "crps"))
            table.append([field.name, field.array.units, *map("{:.4g}".format, [error**0.5, reference**0.5, absolute])])
        notes = {
            f"Over {self.norms.shape[1]:,} test examples": True,
            "one step ahead": self.first.history,
            "weighted by area": self.first.area is not None,
            "with the RMSE of the ensemble's mean": self.members,
        }
        return Section("Errors", ", ".join(note for note, holds in notes.items() if holds) + ".", table=table)

    def _by_lead(self, curves: dict[str, np.ndarray], unit: str) -> Section:
        times = lead_times(self.first.ahead(self.sums.shape[1]))
        leads, label = times.values, f"lead time [{times.units}]" if times.units else "lead time"
        if times.units.startswith("second") and not (leads % 3600).any():
            leads, label = leads // 3600, "lead time [hours]"
        table = [[label, *curves]]
        table += [[f"{lead:g}", *map("{:.4g}".format, values)] for lead, *values in zip(leads, *curves.values())]
        caption = "The model is fed its own predictions. Each lead time covers the test examples that reach so far."
        return Section(
            "Error by lead time", caption, partial(draw_curves, leads, curves, label, unit), table, len(leads) > 1
        )
