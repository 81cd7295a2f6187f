"""The mean and spread of every channel, summed up from the ranks' slabs."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from ..runtime import job
from .grid.examples import Block, Examples
from .points.samples import Clouds, Dataset
from .slabs import Slabs

MOST_EXAMPLES = 1024  # of a larger training set, this many, evenly spaced, stand for all


@dataclass(frozen=True)
class Scaler:
    """Maps (example, channel, *grid) to zero mean and unit variance in each channel, and back."""

    mean: np.ndarray
    std: np.ndarray

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return ((values.swapaxes(1, -1) - self.mean) / self.std).swapaxes(1, -1)

    def for_model(self, values: np.ndarray) -> np.ndarray:
        """Normalise into float32, with zero for missing values. A channel at a time spares a float64 copy of all."""
        out = np.empty(values.shape, np.float32)
        for channel, (mean, std) in enumerate(zip(self.mean, self.std)):
            np.divide(values[:, channel] - mean, std, out=out[:, channel])
        out[np.isnan(out)] = 0
        return out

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


def moments(block: Block, area: np.ndarray | None) -> np.ndarray:
    """Return the number, weight, mean and squared deviations of the known values in each channel of one example."""

    def of(channel: np.ndarray) -> tuple[float, ...]:
        known = ~np.isnan(channel)
        values, weights = channel[known], None if area is None else area[known]
        if not values.size:
            return 0, 0, 0, 0
        mean, weight = np.average(values, weights=weights), values.size if weights is None else weights.sum()
        values -= mean
        return values.size, weight, mean, weight * np.average(np.square(values, out=values), weights=weights)

    return np.array([of(channel) for channel in (*block.input[0], *block.target[0])]).T


def evenly_spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def compute_statistics(examples: Dataset, slabs: Slabs) -> Statistics:
    """Measure each channel. Positions are only shifted and scaled, alike along all axes, to fit the unit cube."""
    chosen, first = evenly_spaced(len(examples), MOST_EXAMPLES), examples.example(0)
    inputs, dims = first.in_channels, examples.schema.dims if isinstance(examples, Clouds) else 0
    positions, corners = slice(inputs - dims, inputs), []
    # Merging means and squared deviations, unlike sums of squares, loses nothing to a large offset.
    known, weight, mean, squares = np.zeros((4, inputs + first.out_channels))
    with job.together():
        for index in chosen[slabs.rows(len(chosen))]:
            region = slabs.region(examples.example(index).grid)
            block = next(examples.read_steps([index], region))
            count, added, own_mean, own_squares = moments(block, first.weights(region))
            shift, share = own_mean - mean, added / np.where(added > 0, weight + added, 1)
            squares += own_squares + shift**2 * weight * share
            mean += shift * share
            weight += added
            known += count
            if block.input[0, positions].size:
                corners += [reduce(block.input[0, positions].reshape(dims, -1), 1) for reduce in (np.min, np.max)]
            del block  # before the next one is read

    known, total, weighted = job.total(np.stack([known, weight, weight * mean]))
    if not total.all():
        fields = [*first.targets] * first.history + [*first.given, *first.targets]
        field = [field for field in fields for _ in range(field.size("c"))][total.argmin()]
        raise UserError(
            f"a channel of {field.name if dims else field} in {examples.path} has only missing values in the training "
            "split. Choose other fields with data.inputs and data.targets."
        )
    overall = weighted / total
    std = np.sqrt(job.total(squares + weight * (mean - overall) ** 2) / total)
    # The spread of a constant channel is rounding noise, which must not be blown up to unit variance.
    std = np.where(std > 1e-12 * np.abs(overall), std, np.maximum(np.abs(overall), 1))
    if dims:
        box = np.array([corner for own in job.collect(corners) for corner in own])
        std[positions] = np.ptp(box, 0).max() or 1
        overall[positions] = (box.min(0) + box.max(0) - std[positions]) / 2
    missing = 1 - np.delete(known, positions).mean() / sum(math.prod(examples.example(i).grid) for i in chosen)
    return Statistics(Scaler(overall[:inputs], std[:inputs]), Scaler(overall[inputs:], std[inputs:]), float(missing))
