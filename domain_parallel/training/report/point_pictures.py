"""The report's drawings of point clouds, surfaces and forces."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.io.arrays import Triangles
from .pictures import Style, panels

if TYPE_CHECKING:
    from matplotlib.collections import Collection
    from matplotlib.figure import Figure

MOST_TRIANGLES = 40_000
VIEW = {"elev": 25, "azim": -125}  # from ahead and above, since a flow mostly runs along x


class Places:
    """Where values are drawn: at `positions` (dims, points), or on the surface that those lie on."""

    def __init__(self, positions: np.ndarray, triangles: Callable[[int], Triangles | None] | None = None) -> None:
        self.positions, self._triangles = positions, triangles
        # A flat mesh has three coordinates too.
        self.axes = [axis for axis, own in enumerate(positions) if own.size and np.ptp(own)] or [0]

    @functools.cached_property
    def surface(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The corners of each triangle, and the positions whose values colour it."""
        from scipy.spatial import KDTree  # only the one rank that draws pays for the import

        if not (found := self._triangles(MOST_TRIANGLES) if self._triangles else None) or not len(found[1]):
            return None
        vertices, faces = found[0][:, : len(self.positions)], found[1]
        self.axes = [axis for axis, own in enumerate(vertices.T) if np.ptp(own)]
        tree, corners = KDTree(self.positions.T), vertices[faces]
        distances, nearest = tree.query(vertices)
        is_at_corners = distances.max() <= 1e-6 * np.ptp(vertices)
        return corners[..., self.axes], nearest[faces] if is_at_corners else tree.query(corners.mean(1))[1][:, None]

    def draw(
        self, figure: "Figure", place: tuple[int, ...], values: np.ndarray, style: Style, title: str = ""
    ) -> "Collection":
        """Draw in as many dims as the positions spread in."""
        surface, spread = self.surface, self.positions[self.axes]
        is_solid, size = len(spread) == 3, float(np.clip(20_000 / max(len(values), 1), 1, 80))
        axes: Any = figure.add_subplot(*place, **({"projection": "3d", **VIEW} if is_solid else {}))
        axes.set(title=title, facecolor="0.85" if title and not is_solid else "white")  # a small error is nearly white
        if len(spread) == 1:
            return axes.scatter(spread[0], values, c=values, s=min(size, 12), linewidths=0, **style)
        if surface:
            at_corners = values[surface[1]]  # the numbers of ranks have no mean
            drawn = _polygons(
                axes, surface[0], at_corners.mean(1) if values.dtype.kind == "f" else at_corners[:, 0], style
            )
            spread = surface[0].reshape(-1, len(spread)).T
        else:
            marks: Style = {"s": size / 2, "depthshade": False} if is_solid else {"s": size}
            drawn = axes.scatter(*spread, **{"c": values, "linewidths": 0, **marks, **style})
        extents = np.ptp(spread, axis=1)
        axes.set_aspect("equal" if extents.max() < 10 * extents.min() else "auto")
        axes.locator_params(nbins=3 if is_solid else 4)
        return drawn


def _polygons(axes: Any, corners: Any, values: np.ndarray, style: Style) -> "Collection":
    from matplotlib.collections import PolyCollection
    from mpl_toolkits.mplot3d.art3d import Poly3DCollection

    is_solid = corners.shape[-1] == 3
    drawn = (Poly3DCollection if is_solid else PolyCollection)(corners, linewidths=0, antialiaseds=False)
    drawn.set(array=values, cmap=style.get("cmap"), clim=(style.get("vmin"), style.get("vmax")))
    (axes.add_collection3d if is_solid else axes.add_collection)(drawn)
    axes.set(**{f"{name}lim": (own.min(), own.max()) for name, own in zip("xyz", corners.T)})
    return drawn


def draw_points(
    places: Places, preview: np.ndarray, given: str | None, target: str, title: str, figure: "Figure"
) -> None:
    """Draw the input if there is one, and truth, prediction and error."""
    names = [f"input: {given}", *(f"{name}: {target}" for name in ("truth", "prediction", "error"))]
    shown = list(zip(names, panels(preview, given == target)))[0 if given else 1 :]
    figure.set_size_inches(3.5 * len(shown), 4.8)
    for number, (name, (values, style)) in enumerate(shown, 1):
        drawn = places.draw(figure, (1, len(shown), number), values, style, name)
        figure.colorbar(drawn, ax=figure.axes[-1], orientation="horizontal", pad=0.08).ax.locator_params(nbins=5)
    figure.suptitle(title, fontsize="medium")


def draw_partition(places: Places, owners: np.ndarray, figure: "Figure") -> None:
    from matplotlib.patches import Patch

    figure.set_size_inches(5.5, 4.2)
    places.draw(figure, (1, 1, 1), owners % 10, {"cmap": "tab10", "vmin": -0.5, "vmax": 9.5})
    if len(ranks := np.unique(owners)) > 0 and ranks.max() < 10:
        handles = [Patch(color=f"C{rank}", label=f"rank {rank}") for rank in ranks]
        figure.legend(handles=handles, loc="outside upper center", ncols=5)


def draw_forces(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], figure: "Figure") -> None:
    """Draw each force's predicted values against its true ones."""
    figure.set_size_inches(min(4.2 * len(pairs), 14), 4)
    for axes, (name, (true, predicted)) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs.items()):
        axes.axline((true.mean(), true.mean()), slope=1, color="0.5", linewidth=1, zorder=0)
        axes.scatter(true, predicted, s=18)
        axes.set(xlabel=f"true {name}", ylabel=f"predicted {name}")
        axes.set_aspect("equal", "datalim")
