"""Scores predictions at points, in the data's own units, and draws a sample. Ranks exchange sums and few points."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.grid.examples import Block
from ...data.points.samples import Clouds
from ...data.statistics import Statistics
from ...errors import UserError
from ...runtime import job
from .base import Results, Section
from .results import MOST_LISTED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_DRAWN = 20_000  # points


class PointScorer:
    def __init__(self, clouds: Clouds, statistics: Statistics) -> None:
        self.clouds, self.schema, self.statistics = clouds, clouds.schema, statistics
        self.sums = np.zeros((5, len(clouds), self.schema.out_channels))
        self.first: np.ndarray | None = None  # of the first sample: an input, truth, prediction, and the positions

    def add(self, index: int, block: Block, prediction: np.ndarray) -> None:
        """This rank's rows of one sample."""
        given, truth = block.input[0], block.target[0]
        error, baseline = prediction - truth, self.statistics.target.mean[:, None] - truth
        terms = np.ones_like(truth), truth**2, error**2, baseline**2, np.abs(error)
        self.sums[:, index] = [term.sum(1, where=~np.isnan(truth)) for term in terms]
        if index == 0:
            self.first = np.concatenate([given[:1], truth[:1], prediction[:1], given[self.schema.in_channels :]])

    def results(self, owners: np.ndarray, pieces: int, partitioned: bool) -> Results:
        """All ranks call this. `owners` has the piece of each of this rank's rows of the first sample."""
        count, norm, error, baseline, absolute = job.total(self.sums)
        if not count.any():
            raise UserError(f"the test split of {self.clouds.path} has only missing values.")
        if not np.isfinite(error).all():
            raise UserError("the predictions for the test split are not finite. Check its values, and optimizer.lr.")
        nonzero = norm.sum(1) > 0
        relative = float(np.sqrt(error[nonzero].sum(1) / norm[nonzero].sum(1)).mean()) if nonzero.any() else None
        rmse, baseline_rmse = (math.sqrt(squares.sum() / count.sum()) for squares in (error, baseline))
        rows = [
            ("test RMSE", f"{rmse:.4g} (the training mean: {baseline_rmse:.4g})"),
            ("relative L2", "undefined: the truth is zero" if relative is None else f"{relative:.4g}"),
        ]
        table = [["field", "RMSE", "RMSE of the training mean", "mean absolute error"]]
        for name, own in self.schema.target_channels().items():
            means = [sums[:, own].sum() / (count[:, own].sum() or math.nan) for sums in (error, baseline, absolute)]
            table.append([name, *map("{:.4g}".format, [means[0] ** 0.5, means[1] ** 0.5, means[2]])])
        points, decomposition = self._pictures(owners, pieces, partitioned)
        sections = [points, Section("Errors", f"Over {len(self.clouds):,} test samples.", table=table), decomposition]
        return Results(
            {"test_relative_l2": relative, "test_rmse": rmse, "baseline_rmse": baseline_rmse}, rows, sections
        )

    def _pictures(self, owners: np.ndarray, pieces: int, partitioned: bool) -> tuple[Section, Section]:
        cloud, own = self.clouds.samples[0], None
        if self.first is not None:
            # A stride would beat against the rows of a structured mesh.
            kept = np.random.default_rng(job.rank()).random(len(owners)) < MOST_DRAWN / cloud.points
            own = np.concatenate([owners[None, kept], self.first[:, kept]]), np.bincount(owners, minlength=pieces)
        shares = list(filter(None, job.collect(own)))
        drawn, counts = np.concatenate([values for values, _ in shares], 1), np.sum([n for _, n in shares], 0)
        (owners, given, truth, prediction), positions = drawn[:4], drawn[4:]
        target = next(iter(self.schema.targets))
        panels = {f"input: {name}": given for name in list(self.schema.inputs)[:1]}
        panels |= {f"truth: {target}": truth, f"prediction: {target}": prediction}
        panels |= {f"error: {target}": prediction - truth}
        shown = f"{len(truth):,} of its " * (len(truth) < cloud.points)
        title = f"test sample {cloud.name}, {shown}{cloud.points:,} points"
        title += ", first channel" * (max(self.schema.in_channels, self.schema.out_channels) > 1)
        caption = (
            "The first test sample is cut evenly along a space-filling curve, so that neighbours share a rank."
            if partitioned
            else "The first test sample is cut in the order of its file, since this model needs no neighbours."
        )
        table = [["rank of the domain", "points"], *([str(i), f"{n:,}"] for i, n in enumerate(counts[:MOST_LISTED]))]
        return (
            Section("Points", draw=partial(draw_values, positions, panels, title)),
            Section("Decomposition", caption, partial(draw_partition, positions, owners), table),
        )


def scatter(figure: "Figure", place: tuple[int, ...], positions: np.ndarray, values: np.ndarray, **colours: Any) -> Any:
    """In as many dims as the points spread in: a flat mesh has three coordinates too."""
    spread = [own for own in positions if own.size and np.ptp(own)] or [positions[0]]
    axes: Any = figure.add_subplot(*place, projection="3d" if len(spread) == 3 else None)
    size = float(np.clip(20_000 / max(len(values), 1), 1, 80))
    if len(spread) == 1:
        return axes.scatter(spread[0], values, c=values, s=min(size, 12), linewidths=0, **colours)
    shading = {"depthshade": False} if len(spread) == 3 else {}
    dots = axes.scatter(*spread, c=values, s=size / (1 + len(shading)), linewidths=0, **shading, **colours)
    extents = [np.ptp(own) for own in spread]
    axes.set_aspect("equal" if max(extents) < 10 * min(extents) else "auto")
    axes.locator_params(nbins=4)
    return dots


def draw_values(positions: np.ndarray, panels: dict[str, np.ndarray], title: str, figure: "Figure") -> None:
    figure.set_size_inches(3.5 * len(panels), 4.8)
    *_, truth, _, error = panels.values()
    known, largest = truth[~np.isnan(truth)], np.nanmax(np.abs(error), initial=0) or 1
    shared = {"vmin": known.min(), "vmax": known.max()} if known.size else {}
    styles: list[dict[str, Any]] = [{}, shared, shared, {"cmap": "RdBu_r", "vmin": -largest, "vmax": largest}]
    for number, ((name, values), style) in enumerate(zip(panels.items(), styles[-len(panels) :]), 1):
        dots = scatter(figure, (1, len(panels), number), positions, values, **style)
        dots.axes.set_title(name)
        dots.axes.set_facecolor("0.85" if dots.axes.name != "3d" else "white")  # a small error is nearly white
        figure.colorbar(dots, orientation="horizontal", pad=0.08).ax.locator_params(nbins=5)
    figure.suptitle(title, fontsize="medium")


def draw_partition(positions: np.ndarray, owners: np.ndarray, figure: "Figure") -> None:
    figure.set_size_inches(5.5, 4.2)
    dots = scatter(figure, (1, 1, 1), positions, owners % 10, cmap="tab10", vmin=-0.5, vmax=9.5)
    if len(ranks := np.unique(owners)) > 0 and ranks.max() < 10:
        names = [f"rank {rank:.0f}" for rank in ranks]
        figure.legend(dots.legend_elements(num=None)[0], names, loc="outside upper center", ncols=5)
