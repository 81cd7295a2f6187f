"""The drawings of the report. Each fills a figure of matplotlib's, which only the rank that draws imports."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...data.grid.fields import Field
from ...data.io.arrays import Region
from ...runtime import job
from ..tasks.spectra import Spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_POINTS = 256  # along an axis
MOST_LABELLED = 32  # pieces

Style = dict[str, Any]  # keywords of matplotlib's


class Plane(NamedTuple):
    """Where the shown points of a grid lie."""

    positions: Sequence[np.ndarray]  # up, then across: along each axis, or for each point
    labels: Sequence[str]
    is_image: bool  # whether the first row is on top


def shown_points(grid: Sequence[int]) -> list[np.ndarray]:
    """Return the indices that the picture shows along each axis. Of a 3-D grid it shows the middle of the last axis."""
    points = [np.arange(0, n, math.ceil(n / MOST_POINTS ** (2 / len(grid[:2])))) for n in grid[:2]]
    return points + [np.array([n // 2]) for n in grid[2:]]


def thumbnails(slabs: np.ndarray | None, region: Region, grid: Sequence[int], count: int = 3) -> np.ndarray:
    """Put together the shown points of the ranks' `slabs`, (count, *region). A rank without a part passes None."""
    points = shown_points(grid)
    canvas = np.zeros((count, *map(len, points)))
    if slabs is not None:
        own = [(part.start <= shown) & (shown < part.stop) for shown, part in zip(points, region)]
        local = [shown[mask] - part.start for shown, mask, part in zip(points, own, region)]
        canvas[:, *np.ix_(*own)] = slabs[:, *np.ix_(*local)]
    return job.total(canvas).reshape(canvas.shape[:3])


def panels(preview: np.ndarray, same_field: bool) -> list[tuple[np.ndarray, Style]]:
    """Return input, truth, prediction and error with their colours. With `same_field`, the input shares the scale."""
    given, truth, prediction = preview
    prediction, alike = (
        np.where(np.isnan(truth) | np.isinf(prediction), np.nan, prediction),
        preview[:2] if same_field else truth,
    )
    known, largest = alike[~np.isnan(alike)], np.nanmax(np.abs(prediction - truth), initial=0) or 1
    shared = {"vmin": known.min(), "vmax": known.max()} if known.size else {}
    signed = {"cmap": "RdBu_r", "vmin": -largest, "vmax": largest}
    return [(given, shared if same_field else {}), (truth, shared), (prediction, shared), (prediction - truth, signed)]


def draw_fields(
    rows: Mapping[str, np.ndarray], plane: Plane, name: str, given: str | None, ensemble: bool, figure: "Figure"
) -> None:
    """Draw input, truth, prediction and error for each time. `given` names the input, if it is another field."""
    aspect = 0.7
    if len(plane.positions) == 2:
        height, width = (np.ptp(own) or 1 for own in plane.positions)
        aspect = float(np.clip(height / width, 0.4, 1.3))
    figure.set_size_inches(14, len(rows) * (2.9 * aspect + 1.7))
    titles = f"input: {given}" if given else "input", "truth", "sample" if ensemble else "prediction", "error"
    for part, (when, preview) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows.items()):
        part.suptitle(", ".join(filter(None, [name, when])))
        for axes, title, (values, style) in zip(part.subplots(1, 4), titles, panels(preview, not given)):
            axes.set(title=title, xlabel=plane.labels[-1])
            if len(plane.positions) == 1:
                axes.plot(plane.positions[0], values)
                continue
            up, across = plane.positions
            if values.ndim == 1:
                image = axes.scatter(
                    across, up, c=values, s=np.clip(20_000 / len(values), 1, 60), linewidths=0, **style
                )
            else:
                across = np.unwrap(across, period=360) if across.ndim == 2 else across
                image = axes.pcolormesh(across, up, values, shading="nearest", **style)
            axes.set(facecolor="0.85", ylabel=plane.labels[0] * (title == titles[0]))  # grey shows missing values
            axes.yaxis.set_inverted(plane.is_image)
            part.colorbar(image, ax=axes, orientation="horizontal", pad=0.02).ax.locator_params(nbins=4)


def _panels(figure: "Figure", count: int) -> Sequence["Axes"]:
    columns = min(count, 4 if count > 6 or count == 4 else 3)
    figure.set_size_inches(max(9, 3.3 * columns), 3 * math.ceil(count / columns))
    return [figure.add_subplot(math.ceil(count / columns), columns, number + 1) for number in range(count)]


def draw_curves(x: np.ndarray, curves: Mapping[str, Mapping[str, np.ndarray]], label: str, figure: "Figure") -> None:
    """Draw each channel's scores. One named after another, such as "RMSE of persistence", is dashed in its colour."""
    lines = {}
    for axes, (title, own) in zip(_panels(figure, len(curves)), curves.items()):
        scores = list(dict.fromkeys(name.split()[0] for name in own))
        for name, values in own.items():
            style = ":." if "mean" in name else "--." if " " in name else "-o"
            (lines[name],) = axes.plot(x, values, style, color=f"C{scores.index(name.split()[0])}", markersize=4)
        axes.update_datalim([(x[0], 0)])  # so that the margin above is a share of the whole height
        axes.autoscale_view()
        axes.set(xlabel=label, title=title, ylim=(0, None))
        axes.locator_params("x", integer=True)
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)


def draw_ranks(shares: Mapping[str, np.ndarray], figure: "Figure") -> None:
    for axes, (title, own) in zip(_panels(figure, len(shares)), shares.items()):
        axes.bar(range(len(own)), own)
        axes.axhline(1 / len(own), color="black", linestyle="--", linewidth=1)
        axes.set(xlabel="members below the truth", ylabel="share", title=title)
        axes.locator_params("x", integer=True)


def draw_losses(by_step: Mapping[int, float], valid: Mapping[int, float], figure: "Figure") -> None:
    axes, (steps, losses), window = figure.subplots(), np.array(list(by_step.items())).T, len(by_step) // 50
    axes.plot(steps, losses, ".-" if len(losses) < 50 else "-", alpha=0.3 if window > 1 else 1, label="each step")
    if window > 1:
        blocks = [values[: len(losses) // window * window].reshape(-1, window).mean(1) for values in (steps, losses)]
        axes.plot(*blocks, color="C0", label=f"mean of {window} steps")
    if valid:
        axes.plot(list(valid), list(valid.values()), "-o", color="C1", markersize=4, label="validation")
        axes.plot(best := min(valid, key=valid.__getitem__), valid[best], "*", color="C3", markersize=12, label="best")
    if valid or window > 1:
        axes.legend(loc="upper right", frameon=False)
    axes.set(xlabel="step", ylabel="loss", yscale="log" if losses.max() > 10 * losses.min() > 0 else "linear")
    axes.locator_params("x", integer=True)


def draw_spectra(spectra: Sequence[Spectrum], field: Field, figure: "Figure") -> None:
    figure.set_size_inches(9, 3.4)
    for axes, spectrum in zip(figure.subplots(1, len(spectra), squeeze=False, sharey=True)[0], spectra):
        for name, power in zip(("truth", "prediction", "error"), spectrum.power):
            axes.plot(spectrum.wavenumbers, power, label=name)
        axes.set_xscale("log", base=2)
        axes.set_xlabel(f"waves along {field.dims[field.where('x')[spectrum.axis]]}")
    if any((spectrum.power > 0).any() for spectrum in spectra):
        axes.set_yscale("log", nonpositive="mask")
    units = field.array.units
    squared = f"{units}²" if units.isalpha() else f"({units})²"
    figure.axes[0].set_ylabel(f"variance [{squared}]" if units else "variance")
    axes.legend(loc="upper right", frameon=False)


def draw_regions(regions: Sequence[Region], names: Sequence[str], grid: Sequence[int], figure: "Figure") -> None:
    """Draw the ranks' pieces along the first two axes of the grid."""
    holders: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for rank, region in enumerate(regions):
        if all(part.stop > part.start for part in region):
            spans = [(part.start, part.stop) for part in region[:2]]
            holders.setdefault(tuple([(0, 1), *spans][-2:]), []).append(rank)
    axes, names = figure.subplots(), [f"{name} (index)" for name in names]
    for i, (((top, bottom), (left, right)), ranks) in enumerate(holders.items()):
        axes.fill_between([left, right], top, bottom, facecolor=f"C{i}", alpha=0.35, edgecolor="black")
        if len(holders) <= MOST_LABELLED:
            numbers = [*map(str, ranks[:4]), "..."] if len(ranks) > 4 else map(str, ranks)
            text = ("ranks " if len(ranks) > 1 else "rank ") + ", ".join(numbers)
            axes.text((left + right) / 2, (top + bottom) / 2, text, ha="center", va="center")
    if len(grid) == 1:
        figure.set_size_inches(6, 1.2)
        axes.set(xlabel=names[0], xlim=(0, grid[0]), ylim=(0, 1), yticks=[])
    else:
        figure.set_size_inches(5.5, 2.6)
        axes.set(xlabel=names[1], ylabel=names[0], xlim=(0, grid[1]), ylim=(grid[0], 0))
        axes.locator_params(integer=True)
