"""The picture of input, truth, prediction and error, with the cuts between the ranks drawn in."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..comm import job
from ..data.arrays import Region
from ..data.examples import Examples

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 256  # along an axis
TITLES = ("input", "truth", "prediction", "error")


def shown_points(grid: Sequence[int]) -> list[np.ndarray]:
    """The indices that the picture shows along each axis. Of a 3-D grid it shows the middle of the last axis."""
    points = [np.arange(0, n, math.ceil(n / MOST_POINTS)) for n in grid[:2]]
    return points + [np.array([n // 2]) for n in grid[2:]]


def thumbnails(slabs: np.ndarray | None, region: Region, grid: Sequence[int]) -> np.ndarray:
    """Puts together the shown points of the ranks' `slabs`, (3, *region); a rank without a part in them passes None."""
    points = shown_points(grid)
    canvas = np.zeros((3, *map(len, points)))
    if slabs is not None:
        own = [(part.start <= shown) & (shown < part.stop) for shown, part in zip(points, region)]
        local = [shown[mask] - part.start for shown, mask, part in zip(points, own, region)]
        canvas[:, *np.ix_(*own)] = slabs[:, *np.ix_(*local)]
    return job.total(canvas).reshape(canvas.shape[:3])


def draw(preview: np.ndarray, examples: Examples, cuts: Sequence[Sequence[int]]) -> bytes:
    """A PNG file's content."""
    from matplotlib import rc_context  # only the one rank that draws pays for the import
    from matplotlib.figure import Figure

    given, truth, prediction = preview
    prediction = np.where(np.isnan(truth), np.nan, prediction)
    panels = given, truth, prediction, prediction - truth
    fields = [examples.inputs[0], *[examples.targets[0]] * 3]
    alike = preview[:2] if examples.history else truth  # a forecast's input is the same field, so it shares the scale
    known = alike[~np.isnan(alike)]
    shared = (known.min(), known.max()) if known.size else (None, None)
    largest = np.nanmax(np.abs(panels[3]), initial=0) or 1
    limits = [shared if examples.history else (None, None), shared, shared, (-largest, largest)]
    grid = examples.grid
    aspect = 0.7 if len(grid) == 1 else float(np.clip(grid[0] / grid[1], 0.3, 1.5))

    with rc_context({"text.parse_math": False}):  # names and units are plain text
        figure = Figure(figsize=(14, 3.1 * aspect + 1.5), layout="constrained")
        for axes, title, values, field, limit in zip(figure.subplots(1, 4), TITLES, panels, fields, limits):
            axes.set_title(f"{title}: {field.name}" + (f" [{field.array.units}]" if field.array.units else ""))
            if len(grid) == 1:
                axes.plot(shown_points(grid)[0], values)
            else:
                image = axes.imshow(
                    values,
                    cmap="RdBu_r" if title == "error" else "viridis",
                    vmin=limit[0],
                    vmax=limit[1],
                    extent=(-0.5, grid[1] - 0.5, grid[0] - 0.5, -0.5),
                    aspect="auto",
                    interpolation="nearest",
                )
                axes.set_facecolor("0.85")  # shows through where values are missing
                figure.colorbar(image, orientation="horizontal", pad=0.02).ax.locator_params(nbins=5)
                if field.array.south_first:
                    axes.invert_yaxis()
            draw_cuts(axes, cuts)
        notes = ["first test example", f"grid {' x '.join(map(str, grid))}"]
        notes += ["first channel"] * any(field.size("c") > 1 for field in fields)
        notes += [f"slice {n // 2} of the last axis" for n in grid[2:]]
        notes += ["dashed: cuts between ranks"] * any(len(bounds) > 2 for bounds in cuts[:2])
        figure.suptitle(", ".join(notes), fontsize="medium")
        content = io.BytesIO()
        figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def draw_cuts(axes: "Axes", cuts: Sequence[Sequence[int]]) -> None:
    for line, bounds in zip([axes.axvline] if len(cuts) == 1 else [axes.axhline, axes.axvline], cuts):
        for bound in set(bounds) - {0, bounds[-1]}:
            # Black on white shows on every colour.
            line(bound - 0.5, color="black", gapcolor="white", linestyle="--", linewidth=1)
