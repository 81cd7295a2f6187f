"""Power spectra of fields that are cut. Each rank adds its own points to the coefficients of a few lines."""

import math
from typing import NamedTuple

import numpy as np

from ...data.grid.examples import Examples
from ...data.slabs import Slabs
from ...runtime import job

MOST_WAVENUMBERS, MOST_LINES = 96, 256


class Spectrum(NamedTuple):
    axis: int
    wavenumbers: np.ndarray  # in waves across the domain
    power: np.ndarray  # for the truth, the prediction and the error: the variance in each wavenumber


def spectra(fields: np.ndarray, size: int, slabs: Slabs, examples: Examples) -> list[Spectrum]:
    """Compute along each axis of four points or more, from this rank's (truth and prediction, example, *region)."""
    grid, rows, within = examples.grid, slabs.rows(size), tuple(range(2, fields.ndim))
    known, totals = ~np.isnan(fields[:1]), np.zeros((3, size))
    totals[:, rows] = np.concatenate([fields.sum(within, where=known), known.sum(within)])
    totals = job.total(totals)[:, rows]
    means = np.expand_dims(totals[:2] / np.maximum(totals[2], 1), within)
    anomalies, region, found = np.where(known, fields - means, 0), slabs.region(grid), []

    for axis, n in enumerate(grid):
        if n < 4:
            continue
        others = [other for other in range(len(grid)) if other != axis]
        lines = [
            np.arange(0, grid[other], math.ceil(grid[other] / MOST_LINES ** (1 / len(others)))) for other in others
        ]
        own = [(region[other].start <= at) & (at < region[other].stop) for other, at in zip(others, lines)]
        local = [at[mask] - region[other].start for other, at, mask in zip(others, lines, own)]
        values = np.moveaxis(anomalies, 2 + axis, -1)[:, :, *np.ix_(*local)]
        angles = 2 * np.pi * np.arange(region[axis].start, region[axis].stop) / n
        if not examples.periodic[axis]:  # Hann's window, or the jump between the ends would be all that shows
            values = values * (1 - np.cos(angles)) * math.sqrt(2 / 3)
        spacing = np.geomspace if n // 2 > MOST_WAVENUMBERS else np.linspace
        wavenumbers = np.unique(spacing(1, n // 2, MOST_WAVENUMBERS).round())
        parts = np.zeros((2, size, *map(len, lines), len(wavenumbers), 2))
        parts[:, rows][:, :, *np.ix_(*own)] = np.stack(
            [values @ np.stack([np.cos(k * angles), np.sin(k * angles)], 1) for k in wavenumbers], -2
        )
        truth, prediction = job.total(parts) / n
        squares = np.square([truth, prediction, prediction - truth]).sum(-1).reshape(3, -1, len(wavenumbers))
        found.append(Spectrum(axis, wavenumbers, squares.mean(1) * np.where(2 * wavenumbers == n, 1, 2)))
    return found
