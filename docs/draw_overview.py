"""Draws the README's picture, overview.png: a grid and a surface, each cut into a piece for each rank."""

from itertools import pairwise, product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

import domain_parallel as dp

ROWS, COLUMNS, GAP = (0, 110, 270), (0, 150, 370, 540), 9
LABEL = {"ha": "center", "va": "center", "bbox": {"boxstyle": "round", "color": "white"}, "zorder": 10}


def eddies() -> np.ndarray:
    """Bands that a random flow without divergence has stirred."""
    draw, (y, x) = np.random.default_rng(3), np.mgrid[: ROWS[-1], : COLUMNS[-1]] / 90
    waves, phases = draw.normal(0, 2.2, (12, 2)), draw.uniform(0, 2 * np.pi, 12)
    for _ in range(100):
        for (k, m), phase in zip(waves, phases):
            push = 0.006 * np.sin(k * x + m * y + phase) / np.hypot(k, m)
            x, y = x + m * push, y - k * push
    return np.tanh(y - 1.5) + 0.25 * np.sin(6 * y)


def wing() -> np.ndarray:
    """The quads of a swept and tapered wing, as (quad, corner, coordinate)."""
    angle, span = np.meshgrid(np.linspace(0, 2 * np.pi, 61), np.linspace(0, 1, 51))
    chord, along = 1.2 - 0.6 * span, (1 + np.cos(angle)) / 2
    height = chord * 0.13 * np.sin(angle) * (1 - 0.8 * along)
    points = np.stack([chord * along + 0.8 * span, 2.2 * span, height], -1)
    return np.stack([points[:-1, :-1], points[:-1, 1:], points[1:, 1:], points[1:, :-1]], 2).reshape(-1, 4, 3)


def main() -> None:
    figure = Figure(figsize=(10, 3))
    grid, field = figure.add_axes((0.01, 0.02, 0.49, 0.85)), eddies()
    pieces = product(enumerate(pairwise(ROWS)), enumerate(pairwise(COLUMNS)))
    for rank, ((row, (top, bottom)), (column, (left, right))) in enumerate(pieces):
        box = np.array([left, right, bottom, top]) + GAP * np.array([column, column, row, row])
        grid.imshow(field[top:bottom, left:right], extent=box, cmap="RdYlBu_r", vmin=-1.2, vmax=1.2)
        grid.text(box[:2].mean(), box[2:].mean(), f"rank {rank}", **LABEL)
    grid.set(xlim=(0, COLUMNS[-1] + 2 * GAP), ylim=(ROWS[-1] + GAP, 0))

    surface, quads = figure.add_axes((0.52, 0.1, 0.46, 0.85), projection="3d", elev=30, azim=-35), wing()
    pieces = np.array_split(quads[dp.partition(torch.from_numpy(quads.mean(1)[:, [1, 0]])).order], 4)
    colours = [f"C{rank}" for rank, own in enumerate(pieces) for _ in own]
    surface.add_collection3d(
        Poly3DCollection(np.concatenate(pieces), facecolors=colours, edgecolors="0.9", linewidths=0.15, clip_on=False)
    )
    for rank, own in enumerate(pieces):
        surface.text(*np.median(own, (0, 1))[:2], 0.08, f"rank {rank}", **LABEL)
    surface.set(xlim=(0, 1.5), ylim=(0, 2.2), zlim=(-0.15, 0.15))
    surface.set_box_aspect((1.5, 2.2, 0.3), zoom=1.7)
    for axes, middle, title in (
        (grid, 0.25, "A grid in pieces of any sizes"),
        (surface, 0.75, "A surface mesh in compact regions"),
    ):
        axes.set_axis_off()
        figure.text(middle, 0.91, title, ha="center", size="large")
    figure.savefig(Path(__file__).with_name("overview.png"), dpi=110)


if __name__ == "__main__":
    main()
