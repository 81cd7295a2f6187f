"""The drawings of the report. Each fills a figure of matplotlib's, which only the rank that draws imports."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.grid.examples import Examples
from ...data.grid.fields import Field
from ...data.io.arrays import Region
from ...runtime import job
from ..tasks.spectra import Spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection
    from matplotlib.figure import Figure

MOST_POINTS = 256  # along an axis
MOST_LABELLED = 32  # pieces

Style = dict[str, Any]  # keywords of matplotlib's


def shown_points(grid: Sequence[int]) -> list[np.ndarray]:
    """Return the indices that the picture shows along each axis. Of a 3-D grid it shows the middle of the last axis."""
    points = [np.arange(0, n, math.ceil(n / MOST_POINTS)) for n in grid[:2]]
    return points + [np.array([n // 2]) for n in grid[2:]]


def thumbnails(slabs: np.ndarray | None, region: Region, grid: Sequence[int]) -> np.ndarray:
    """Put together the shown points of the ranks' `slabs`, (3, *region); a rank without a part in them passes None."""
    points = shown_points(grid)
    canvas = np.zeros((3, *map(len, points)))
    if slabs is not None:
        own = [(part.start <= shown) & (shown < part.stop) for shown, part in zip(points, region)]
        local = [shown[mask] - part.start for shown, mask, part in zip(points, own, region)]
        canvas[:, *np.ix_(*own)] = slabs[:, *np.ix_(*local)]
    return job.total(canvas).reshape(canvas.shape[:3])


def panels(preview: np.ndarray, same_field: bool) -> list[tuple[np.ndarray, Style]]:
    """Return input, truth, prediction and error with their colours. With `same_field`, the input shares the scale."""
    given, truth, prediction = preview
    prediction, alike = np.where(np.isnan(truth), np.nan, prediction), preview[:2] if same_field else truth
    known, largest = alike[~np.isnan(alike)], np.nanmax(np.abs(prediction - truth), initial=0) or 1
    shared = {"vmin": known.min(), "vmax": known.max()} if known.size else {}
    signed = {"cmap": "RdBu_r", "vmin": -largest, "vmax": largest}
    return [(given, shared if same_field else {}), (truth, shared), (prediction, shared), (prediction - truth, signed)]


def draw_fields(
    preview: np.ndarray, examples: Examples, cuts: Sequence[Sequence[int]], ensemble: bool, figure: "Figure"
) -> None:
    """Draw input, truth, prediction and error, with the cuts between the ranks."""
    grid, fields = examples.grid, [examples.inputs[0], *[examples.targets[0]] * 3]
    shown = panels(preview, bool(examples.history or examples.refines))
    grid = examples.grid
    aspect = 0.7 if len(grid) == 1 else float(np.clip(grid[0] / grid[1], 0.3, 1.5))

    figure.set_size_inches(14, 3.1 * aspect + 1.5)
    titles = "input", "truth", "sample" if ensemble else "prediction", "error"
    for axes, title, field, (values, style) in zip(figure.subplots(1, 4), titles, fields, shown):
        axes.set_title(f"{title}: {field.name}" + (f" [{field.array.units}]" if field.array.units else ""))
        if len(grid) == 1:
            axes.plot(shown_points(grid)[0], values)
        else:
            extent = -0.5, grid[1] - 0.5, grid[0] - 0.5, -0.5
            image = axes.imshow(values, extent=extent, aspect="auto", interpolation="nearest", **style)
            axes.set_facecolor("0.85")  # shows through where values are missing
            figure.colorbar(image, orientation="horizontal", pad=0.02).ax.locator_params(nbins=5)
            if field.array.south_first:
                axes.invert_yaxis()
        draw_cuts(axes, cuts)
    notes = ["first test example", f"grid {' x '.join(map(str, grid))}"]
    if any(field.size("c") > 1 for field in fields):
        notes.append("first channel")
    notes += [f"slice {n // 2} of the last axis" for n in grid[2:]]
    if any(len(bounds) > 2 for bounds in cuts[:2]):
        notes.append("dashed: cuts between ranks")
    figure.suptitle(", ".join(notes), fontsize="medium")


def draw_cuts(axes: "Axes", cuts: Sequence[Sequence[int]]) -> None:
    for line, bounds in zip([axes.axvline] if len(cuts) == 1 else [axes.axhline, axes.axvline], cuts):
        for bound in set(bounds) - {0, bounds[-1]}:
            # Black on white shows on every colour.
            line(bound - 0.5, color="black", gapcolor="white", linestyle="--", linewidth=1)


def scatter(
    figure: "Figure", place: tuple[int, ...], positions: np.ndarray, values: np.ndarray, style: Style, title: str = ""
) -> "PathCollection":
    """Draw points in as many dims as they spread in: a flat mesh has three coordinates too."""
    spread = [own for own in positions if own.size and np.ptp(own)] or [positions[0]]
    axes = figure.add_subplot(*place, projection="3d" if len(spread) == 3 else None)
    axes.set(title=title, facecolor="0.85" if title and len(spread) < 3 else "white")  # a small error is nearly white
    size = float(np.clip(20_000 / max(len(values), 1), 1, 80))
    if len(spread) == 1:
        return axes.scatter(spread[0], values, c=values, s=min(size, 12), linewidths=0, **style)
    marks: Style = {"s": size / 2, "depthshade": False} if len(spread) == 3 else {"s": size}
    dots, extents = (
        axes.scatter(*spread, **{"c": values, "linewidths": 0, **marks, **style}),
        [np.ptp(own) for own in spread],
    )
    axes.set_aspect("equal" if max(extents) < 10 * min(extents) else "auto")
    axes.locator_params(nbins=4)
    return dots


def draw_points(
    positions: np.ndarray, preview: np.ndarray, given: str | None, target: str, title: str, figure: "Figure"
) -> None:
    """Draw the input if there is one, and truth, prediction and error."""
    names = [f"input: {given}", *(f"{name}: {target}" for name in ("truth", "prediction", "error"))]
    shown = list(zip(names, panels(preview, False)))[0 if given else 1 :]
    figure.set_size_inches(3.5 * len(shown), 4.8)
    for number, (name, (values, style)) in enumerate(shown, 1):
        dots = scatter(figure, (1, len(shown), number), positions, values, style, name)
        figure.colorbar(dots, orientation="horizontal", pad=0.08).ax.locator_params(nbins=5)
    figure.suptitle(title, fontsize="medium")


def draw_partition(positions: np.ndarray, owners: np.ndarray, figure: "Figure") -> None:
    figure.set_size_inches(5.5, 4.2)
    dots = scatter(figure, (1, 1, 1), positions, owners % 10, {"cmap": "tab10", "vmin": -0.5, "vmax": 9.5})
    if len(ranks := np.unique(owners)) > 0 and ranks.max() < 10:
        handles, _ = dots.legend_elements(num=None)  # type: ignore[arg-type]
        figure.legend(handles, [f"rank {rank:.0f}" for rank in ranks], loc="outside upper center", ncols=5)


def draw_curves(x: np.ndarray, curves: Mapping[str, np.ndarray], label: str, unit: str, figure: "Figure") -> None:
    """Draw scores. One named after another, such as "RMSE of persistence", is dashed in that one's colour."""
    axes, scores = figure.subplots(), list(dict.fromkeys(name.split()[0] for name in curves))
    for name, values in curves.items():
        axes.plot(x, values, "--." if " " in name else "-o", color=f"C{scores.index(name.split()[0])}", label=name)
    axes.set(xlabel=label, ylabel=f"error [{unit}]" if unit else "error", ylim=(0, None))
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside right upper", frameon=False)


def draw_losses(by_step: Mapping[int, float], figure: "Figure") -> None:
    axes, (steps, losses), window = figure.subplots(), np.array(list(by_step.items())).T, len(by_step) // 50
    axes.plot(steps, losses, ".-" if len(losses) < 50 else "-", alpha=0.3 if window > 1 else 1, label="each step")
    if window > 1:
        blocks = [values[: len(losses) // window * window].reshape(-1, window).mean(1) for values in (steps, losses)]
        axes.plot(*blocks, color="C0", label=f"mean of {window} steps")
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
        figure.set_size_inches(9, 1.2)
        axes.set(xlabel=names[0], xlim=(0, grid[0]), ylim=(0, 1), yticks=[])
    else:
        axes.set(xlabel=names[1], ylabel=names[0], xlim=(0, grid[1]), ylim=(grid[0], 0))
        axes.locator_params(integer=True)
