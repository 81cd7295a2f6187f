"""Scores predictions on a grid or at points, in the data's own units. Ranks exchange only sums."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...data.grid.examples import Block, channels, labels
from ...data.grid.variables import lead_times
from ...data.io.arrays import AxisValues
from ...data.points.samples import Dataset
from ...data.statistics import Statistics
from ...errors import UserError
from ...runtime import job
from ..report.pictures import draw_curves, draw_ranks
from .base import Results, Row, Section, Summary

# Weighted sums over the known values. `error` and `baseline` are of squares; an ensemble's `error` is that of its mean.
SUMS = ("weight", "error", "baseline", "baseline_absolute", "crps", "variance", "bias", "baseline_bias")
MOST_SHOWN = 12  # channels, in the terminal and as curves

Scores = Mapping[str, np.ndarray]  # each as (lead time, channel)
View = tuple[str, Scores, int]  # a name to show, and the channel of these scores that it stands for


def crps(members: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the fair estimate (Ferro 2014), which favours no larger ensemble. For one member, its absolute error."""
    count, score = len(members), np.abs(members - truth).mean(0)
    if count > 1:
        score -= np.tensordot(2 * np.arange(count) - count + 1, np.sort(members, 0), 1) / (count * (count - 1))
    return score


def rank_shares(members: np.ndarray, truth: np.ndarray) -> list[np.ndarray]:
    """For each rank that the truth could have among the members, say where it has. Ties are shared out."""
    below, ties = (members < truth).sum(0), (members == truth).sum(0)
    return [((below <= rank) & (rank <= below + ties)) / (ties + 1) for rank in range(len(members) + 1)]


class Scorer:
    """Sums up the errors of `count` of the examples in `test`, by lead time and channel."""

    def __init__(
        self, test: Dataset, statistics: Statistics, count: int, leads: int = 1, members: int | None = None
    ) -> None:
        self.test, self.first, self.statistics, self.members = test, test.example(0), statistics, members
        self.sums = np.zeros((len(SUMS) + (members + 1 if members else 0), leads, self.first.out_channels))
        self.norms = np.zeros((2, count))  # the squares of each example's error and truth, one step ahead
        self.labels = labels(self.first.targets)
        self.units = [field.array.units for field in self.first.targets for _ in field.labels]
        name = "the coarse field" if self.first.refines else "the training mean"
        self.baseline_name, self.prefix = ("persistence", "persistence") if self.first.history else (name, "baseline")

    def baseline(self, block: Block) -> np.ndarray:
        """Return what the model has to beat: the state as it was given, and for other channels their mean."""
        values, width = self.statistics.target.restore(np.zeros_like(block.target)), channels(self.first.state)
        if isinstance(block.offset, np.ndarray):
            values[:, :width] = block.offset[:, :width]
        return values

    def add(
        self, numbers: Sequence[int], lead: int, block: Block, members: np.ndarray, area: np.ndarray | None = None
    ) -> None:
        """Add this rank's slab of each member's prediction for the examples with these numbers, below `count`."""
        truth = block.target + block.offset
        known, missed = ~np.isnan(truth), self.baseline(block) - truth

        def summed(values: np.ndarray) -> np.ndarray:
            return np.sum(values if area is None else values * area, tuple(range(2, truth.ndim)), where=known)

        with np.errstate(all="ignore"):  # a long rollout may diverge
            error = summed(np.square(members.mean(0) - truth))
            sums = [summed(known), error, summed(np.square(missed)), summed(np.abs(missed))]
            sums += [summed(crps(members, truth)), summed(members.var(0, ddof=min(len(members) - 1, 1)))]
            sums += [summed(members.mean(0) - truth), summed(missed)]
            sums += map(summed, rank_shares(members, truth) if self.members else ())
            self.sums[:, lead] += np.sum(sums, 1)
        if not lead:
            self.norms[:, numbers] = error.sum(1), summed(np.square(truth)).sum(1)

    def results(self, further: Mapping[str, np.ndarray], shown: Sequence[int] | None = None) -> Results:
        """Add up the ranks' sums, and return the scores with their sections of the report. All ranks call this.

        `further` has scores from elsewhere, and `shown` the channels that the user wants to see.
        """
        self.sums, (error, norm) = job.total(self.sums), job.total(self.norms)
        if not self.sums[0, 0].any():
            raise UserError(f"the test split of {self.test.path} has only missing values.")
        if not np.isfinite(error).all():
            raise UserError("the predictions for the test split are not finite. Check its values, and optimizer.lr.")
        relative = float(np.sqrt(error[norm > 0] / norm[norm > 0]).mean()) if norm.any() else None
        scores, pooled = self._scores(self.sums) | dict(further), self._scores(self.sums.sum(2, keepdims=True))
        # One field of one unit may be summed up over its channels, but not over its levels.
        is_alike = len(self.first.targets) == 1 and (len(self.labels) == 1 or not self.first.targets[0].array.units)
        shown = range(min(len(self.labels), MOST_SHOWN)) if shown is None else shown
        views = [("", pooled, 0)] if is_alike else [(self.labels[channel], scores, channel) for channel in shown]
        if is_alike and len(self.labels) == 1:
            views = [("", scores, 0)]

        rows = [row for name in ("rmse", "crps", "spread", "acc") for row in self._rows(name, views)]
        if not is_alike and len(shown) < len(self.labels):
            rows.append(("", f"and {len(self.labels) - len(shown):,} more channels in the report"))
        if self.members:
            rows.append(
                ("ensemble", f"{self.members} member(s), for {len(norm):,} of {len(self.test):,} test examples")
            )
        if is_alike:
            rows.append(("relative L2", "undefined: the truth is zero" if relative is None else f"{relative:.4g}"))
        leads = self._leads()
        sections = [self._by_channel(scores), *([self._by_lead(views, leads)] if self.first.history else [])]
        if self.members and self.members > 1:
            counts = {name or self.labels[0]: own["rank_histogram"][0, channel] for name, own, channel in views}
            caption = "The truth's place among the members, one step ahead. Flat is calibrated, and a U is too narrow."
            sections.append(Section("Rank histograms", caption, partial(draw_ranks, counts)))
        return Results(self._summary(relative, pooled, scores), rows, sections, scores, leads)

    def _scores(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """Return the scores that follow from sums by lead time and channel."""
        with np.errstate(invalid="ignore"):
            means, prefix = dict(zip(SUMS, sums / sums[0])), self.prefix
            scores = {"rmse": means["error"] ** 0.5, f"{prefix}_rmse": means["baseline"] ** 0.5}
            scores |= {"bias": means["bias"], f"{prefix}_bias": means["baseline_bias"]}
            if not self.members:
                return scores | {"mae": means["crps"], f"{prefix}_mae": means["baseline_absolute"]}
            scores |= {
                "crps": means["crps"],
                f"{prefix}_crps": means["baseline_absolute"],
                "spread": means["variance"] ** 0.5,
            }
            return scores | {"rank_histogram": np.moveaxis(sums[len(SUMS) :] / sums[0], 0, -1)}

    def _summary(self, relative: float | None, pooled: Scores, scores: Scores) -> Summary:
        def plain(values: np.ndarray) -> list[float | None]:
            return [value if math.isfinite(value) else None for value in values.tolist()]

        summary: Summary = {"test_relative_l2": relative}
        for name in (
            name for name in ("rmse", f"{self.prefix}_rmse", "crps", f"{self.prefix}_crps", "spread") if name in pooled
        ):
            key = name if name.startswith(self.prefix) else f"test_{name}"
            summary[key] = float(pooled[name][0, 0])
            if self.first.history:
                summary[f"{key}_by_lead"] = plain(pooled[name][:, 0])
            if len(self.labels) > 1:
                summary |= {f"{key}/{label}": value for label, value in zip(self.labels, plain(scores[name][0]))}
        return summary

    def _baseline_of(self, channel: int) -> str:
        return self.baseline_name if channel < channels(self.first.state) else "the training mean"

    def _rows(self, name: str, views: Sequence[View]) -> list[Row]:
        rows: list[Row] = []
        for label, scores, channel in (view for view in views if name in view[1]):
            unit = f" {self.units[channel]}".rstrip() if name != "acc" else ""
            text = f"{label} {scores[name][0, channel]:.4g}{unit}".lstrip()
            if (other := scores.get(f"{self.prefix}_{name}")) is not None:
                text += f" ({self._baseline_of(channel)}: {other[0, channel]:.4g}{unit})"
            rows.append(("" if rows else "spread" if name == "spread" else f"test {name.upper()}", text))
        return rows

    def _by_channel(self, scores: Scores) -> Section:
        names = {"rmse": "RMSE", f"{self.prefix}_rmse": f"RMSE of {self.baseline_name}", "bias": "bias"}
        names |= {"mae": "mean absolute error", "crps": "CRPS", "spread": "spread", "acc": "ACC"}
        names = {name: title for name, title in names.items() if name in scores}
        table = [["field", "units", *names.values()]]
        table += [
            [*row, *(f"{scores[name][0, i]:.4g}" for name in names)]
            for i, row in enumerate(zip(self.labels, self.units))
        ]
        notes = {
            f"Over {self.norms.shape[1]:,} test examples": True,
            "one step ahead": self.first.history,
            "weighted by area": self.test.is_weighted,
            "with the RMSE of the ensemble's mean": self.members,
            "with the training mean as the baseline of diagnostics": self.first.diagnostics,
        }
        return Section("Errors", ", ".join(note for note, holds in notes.items() if holds) + ".", table=table)

    def _leads(self) -> AxisValues:
        if not self.first.history:
            return AxisValues(np.zeros(1, int), {"long_name": "frames ahead"})
        times = lead_times(replace(self.first, steps=self.sums.shape[1]))
        per_hour = next((count for unit, count in (("sec", 3600), ("min", 60)) if times.units.startswith(unit)), 0)
        if per_hour and not (times.values % per_hour).any():
            return AxisValues(times.values // per_hour, {**times.attrs, "units": "hours"})
        return times

    def _by_lead(self, views: Sequence[View], leads: AxisValues) -> Section:
        label, panels = f"lead time [{leads.units}]" if leads.units else "lead time", {}
        for name, scores, channel in views:
            other, unit = self._baseline_of(channel), self.units[channel]
            titles = {"rmse": "RMSE", f"{self.prefix}_rmse": f"RMSE of {other}", "crps": "CRPS"}
            titles |= {f"{self.prefix}_crps": f"CRPS of {other}", "spread": "spread"}
            curves = {title: scores[key][:, channel] for key, title in titles.items() if key in scores}
            panels[f"{name or self.first.targets[0].name} [{unit}]".removesuffix(" []")] = curves
        columns = curves if len(views) == 1 else {f"RMSE of {name}": own["RMSE"] for name, own in panels.items()}
        table = [[label, *columns]]
        table += [
            [f"{lead:g}", *map("{:.4g}".format, values)] for lead, *values in zip(leads.values, *columns.values())
        ]
        caption = "The model is fed its own predictions. Each lead time covers the test examples that reach so far."
        draw = partial(draw_curves, leads.values, panels, label)
        return Section("Error by lead time", caption, draw, table, len(leads.values) > 1 and len(columns) <= 6)
