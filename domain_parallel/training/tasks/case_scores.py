"""Scores and forces for each case at points, as a table and as a part of the report."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...data.grid.examples import Block, with_channels
from ...data.io.arrays import Region
from ...data.io.dates import continued, text_of
from ...data.points.samples import Cloud
from ...runtime import job
from ..report.point_pictures import draw_forces
from .base import CaseTable, Row, Section, Summary
from .forces import Forces

MOST_LISTED = 200  # cases in the report
NOISE = 1e-3  # of the error: a true force below that is zero but for rounding, as the lift of a symmetric body is
SIDES = ("true", "predicted")


class CaseScores:
    """Collects a row for each of `cases`: an example with a step ahead. All ranks make one of the same cases."""

    def __init__(self, cases: Sequence[tuple[Cloud, int]], forces: Forces | None, dims: int) -> None:
        self.cases, self.forces, self.dims, first = cases, forces, dims, cases[0][0].examples
        self.fields = {field.name: own for field, own in with_channels(first.targets) if first.labelled}
        self.is_labelled, self.is_series = first.labelled, bool(first.history)
        self._errors = np.zeros((len(cases), len(self.fields), 3))
        self._forces = np.zeros((len(cases), forces.width if forces else 0))

    def add(self, number: int, region: Region, block: Block, values: np.ndarray, area: np.ndarray | None) -> None:
        """Add this rank's rows of one case, in the data's units."""
        truth = block.target + block.offset
        with np.errstate(all="ignore"):
            for sums, own in zip(self._errors[number], self.fields.values()):
                known = ~np.isnan(truth[:, own])
                terms = known, np.square(values[:, own] - truth[:, own]), np.square(truth[:, own])
                sums[:] = [np.sum(term * (1 if area is None else area), where=known) for term in terms]
            if self.forces:
                positions, fields = block.input[0, -self.dims :], np.concatenate([truth, values])
                self._forces[number] = self.forces.sums(self.cases[number][0], region, positions, fields)

    def table(self) -> CaseTable:
        """Add up the ranks' sums, and return a column for each score. All ranks call this."""
        table: CaseTable = {"case": [cloud.name for cloud, _ in self.cases]}
        if self.is_series:
            table["time"] = [_time_of(cloud, step) for cloud, step in self.cases]
            table["steps_ahead"] = [step + 1 for _, step in self.cases]
        errors, sums = job.total(self._errors), job.total(self._forces)
        with np.errstate(all="ignore"):
            for name, (weight, error, truth) in zip(self.fields, errors.transpose(1, 2, 0)):
                table[f"rmse/{name}"] = np.sqrt(error / weight).tolist()
                table[f"relative_l2/{name}"] = np.sqrt(error / truth).tolist()
            with job.together():
                found = [self.forces.finished(*case, own) for case, own in zip(self.cases, sums)] if self.forces else []
        for name, sides in zip(self.forces.directions if self.forces else (), np.transpose(found)):
            table |= {
                f"{side}_{name}": own.tolist() for side, own in zip(SIDES, sides) if self.is_labelled or side != "true"
            }
        return table

    def results(self, table: CaseTable) -> tuple[Summary, list[Row], list[Section]]:
        """Sum up how near the forces are, and list the cases, the worst first."""
        summary: Summary = {}
        rows, pairs = [], {}
        for name in self.forces.directions if self.forces else ():
            true, predicted = (np.array(table[f"{side}_{name}"], np.float64) for side in SIDES)
            if not (known := np.isfinite(true)).any():
                rows.append((name, "unknown: the true fields have missing values"))
                continue
            pairs[name] = true[known], predicted[known]
            scores = _agreement(*pairs[name])
            summary |= {f"test_{name}_{key}": value for key, value in scores.items()}
            rows.append((name, _agreement_text(scores)))
        caption = "Integrated over each test case's surface, from the true and from the predicted fields."
        sections = [Section("Forces", caption, partial(draw_forces, pairs))] if pairs else []
        worst = np.argsort(-np.nan_to_num(np.array(table[f"relative_l2/{next(iter(self.fields))}"])), kind="stable")
        caption = "The largest relative error comes first."
        if len(worst) > MOST_LISTED:
            caption += f" These are {MOST_LISTED} of {len(worst):,}."
        return summary, rows, [*sections, Section("Cases", caption, table=as_text(table, worst[:MOST_LISTED].tolist()))]


def as_text(table: CaseTable, rows: Sequence[int]) -> list[list[str]]:
    cells = ([own[row] for own in table.values()] for row in rows)
    return [list(table), *([f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in cells)]


def _time_of(cloud: Cloud, step: int) -> str | float:
    """Give the time that a step predicts, or else the number of that frame."""
    time, frame = cloud.examples.targets[0].time, cloud.frame + step
    if time is None or (values := continued(time, np.array([frame]))) is None:
        return frame
    return text_of(time, values.item()) if time.is_dated else values.item()


def _agreement(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """A relative error means nothing for a force that passes through zero, nor does R² for one that never varies."""
    errors = np.abs(predicted - true)
    scores = {"mae": float(errors.mean())}
    if np.abs(true).max() < NOISE * errors.mean():
        return scores
    if (true > 0).all() or (true < 0).all():
        relative = errors / np.abs(true)
        scores |= {"relative_error": float(relative.mean()), "worst_relative_error": float(relative.max())}
    if true.std() > 1e-6 * np.abs(true).mean():
        scores["r2"] = float(1 - np.square(errors).mean() / true.var())
    return {key: value for key, value in scores.items() if math.isfinite(value)}


def _agreement_text(scores: dict[str, float]) -> str:
    text = f"mean absolute error {scores.get('mae', math.nan):.3g}"
    if "relative_error" in scores:
        text += f"; {scores['relative_error']:.1%} on average and {scores['worst_relative_error']:.1%} at worst"
    return text + (f"; R² {scores['r2']:.4g}" if "r2" in scores else "")
