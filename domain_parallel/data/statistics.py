"""The mean and spread of every channel, summed up from the ranks' slabs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..runtime import job
from .grid.examples import Examples, labels
from .points.samples import Clouds, Dataset
from .slabs import Slabs

MOST_EXAMPLES = 1024  # of a larger training set, this many, evenly spaced, stand for all
PARTS_OF_A_SLAB, SMALLEST_PART = 12, 1 << 13  # in values. A part takes a few copies in float64.


@dataclass(frozen=True)
class Scaler:
    """Maps (example, channel, *grid) to zero mean and unit variance in each channel, and back."""

    mean: np.ndarray
    std: np.ndarray

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return ((values.swapaxes(1, -1) - self.mean) / self.std).swapaxes(1, -1)

    def of(self, channels: slice) -> "Scaler":
        return Scaler(self.mean[channels], self.std[channels])

    def restore(self, values: np.ndarray) -> np.ndarray:
        return (values.swapaxes(1, -1) * self.std + self.mean).swapaxes(1, -1)


@dataclass(frozen=True)
class Statistics:
    input: Scaler
    target: Scaler
    missing: float  # the share of values that are missing

    @classmethod
    def neutral(cls, examples: Examples) -> "Statistics":
        given, wanted = (Scaler(np.zeros(n), np.ones(n)) for n in (examples.in_channels, examples.out_channels))
        return cls(given, wanted, 0)


class Moments(NamedTuple):
    """For each channel of the input, and then of the target, over its known values."""

    known: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def part_size(values: int) -> float:
    """Return how many values to read at once, of a slab of so many."""
    return max(values / PARTS_OF_A_SLAB, SMALLEST_PART)


def moments(values: np.ndarray, area: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Return the number, weight, mean and squared deviations of the known values in each channel."""
    known, within = ~np.isnan(values), tuple(range(1, values.ndim))

    def summed(terms: np.ndarray) -> np.ndarray:
        return np.sum(terms if area is None else terms * area, within, where=known)

    weight = summed(known)
    mean = summed(values) / np.where(weight > 0, weight, 1)
    deviations = values - np.expand_dims(mean, within)
    return known.sum(within), weight, mean, summed(np.square(deviations, out=deviations))


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def measure(examples: Dataset, slabs: Slabs, most: int) -> Moments:
    """Measure each channel of at most so many examples. Only for points are the extremes those of all ranks."""
    chosen, first = evenly_spaced(len(examples), most), examples.example(0)
    width = first.in_channels + first.out_channels
    # Merging means and squared deviations, unlike sums of squares, loses nothing to a large offset.
    known, weight, mean, squares = np.zeros((4, width))
    lowest, highest = np.full(width, np.inf), np.full(width, -np.inf)
    with job.together():
        for index in chosen[slabs.rows(len(chosen))]:
            region = slabs.region(examples.example(index).grid)
            examples.example(index).check_size(region)
            area, points = first.weights(region), math.prod(part.stop - part.start for part in region)
            for part in examples.parts(index, region, part_size(width * points), steps=1):
                own = np.arange(part.channels.start, part.channels.stop) + first.in_channels * (part.side == "target")
                count, added, own_mean, own_squares = moments(part.values, None if area is None else area[part.rows])
                shift, share = own_mean - mean[own], added / np.where(added > 0, weight[own] + added, 1)
                squares[own] += own_squares + shift**2 * weight[own] * share
                mean[own] += shift * share
                weight[own] += added
                known[own] += count
                if isinstance(examples, Clouds) and points:
                    flat = part.values.reshape(len(own), -1)
                    lowest[own], highest[own] = np.fmin(lowest[own], flat.min(1)), np.fmax(highest[own], flat.max(1))
                del part  # before the next one is read

    known, total, weighted = job.total(np.stack([known, weight, weight * mean]))
    overall = weighted / np.where(total > 0, total, 1)
    std = np.sqrt(job.total(squares + weight * (mean - overall) ** 2) / np.where(total > 0, total, 1))
    if isinstance(examples, Clouds):
        ends = np.array(job.collect((lowest, highest)))
        lowest, highest = ends[:, 0].min(0), ends[:, 1].max(0)
    return Moments(known, total, overall, std, lowest, highest)


def compute_statistics(examples: Dataset, slabs: Slabs) -> Statistics:
    """Measure each channel. Positions are only shifted and scaled, alike along all axes, to fit the unit cube."""
    first, (known, total, mean, std, lowest, highest) = examples.example(0), measure(examples, slabs, MOST_EXAMPLES)
    inputs, dims = first.in_channels, examples.schema.dims if isinstance(examples, Clouds) else 0
    if not total.all():
        raise UserError(
            f"{[*first.input_labels, *labels(first.targets)][total.argmin()]} in {examples.path} "
            "has only missing values in the training split. Choose other fields with data.inputs and data.targets."
        )
    # The spread of a constant channel is rounding noise, which must not be blown up to unit variance.
    std, positions = (
        np.where(std > 1e-12 * np.abs(mean), std, np.maximum(np.abs(mean), 1)),
        slice(inputs - dims, inputs),
    )
    if dims:
        std[positions] = (highest - lowest)[positions].max() or 1
        mean[positions] = (lowest[positions] + highest[positions] - std[positions]) / 2
    points = sum(math.prod(examples.example(index).grid) for index in evenly_spaced(len(examples), MOST_EXAMPLES))
    missing = 1 - np.delete(known, positions).mean() / points
    return Statistics(Scaler(mean[:inputs], std[:inputs]), Scaler(mean[inputs:], std[inputs:]), float(missing))
