"""The mean and spread of every channel, summed up from the ranks' slabs."""

import math
from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from ..runtime import job
from .grid.examples import Block, Examples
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
        """Normalised, in float32, with zero for missing values. A channel at a time spares a float64 copy of all."""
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
    """For each channel of one example, of its known values: their number, weight, mean and squared deviations."""

    def of(channel: np.ndarray) -> tuple[float, ...]:
        known = ~np.isnan(channel)
        values, weights = channel[known], None if area is None else area[known]
        if not values.size:
            return 0, 0, 0, 0
        mean, weight = np.average(values, weights=weights), values.size if weights is None else weights.sum()
        values -= mean
        return values.size, weight, mean, weight * np.average(np.square(values, out=values), weights=weights)

    return np.array([of(channel) for channel in (*block.input[0], *block.target[0])]).T


def compute_statistics(examples: Examples, slabs: Slabs) -> Statistics:
    chosen = np.linspace(0, len(examples) - 1, min(len(examples), MOST_EXAMPLES)).round().astype(int).tolist()
    region = slabs.region(examples.grid)
    area = examples.weights(region)
    # Merging means and squared deviations, unlike sums of squares, loses nothing to a large offset.
    known, weight, mean, squares = np.zeros((4, examples.in_channels + examples.out_channels))
    with job.together():
        for index in chosen[slabs.rows(len(chosen))]:
            count, added, own_mean, own_squares = moments(examples.read([index], region), area)
            shift, share = own_mean - mean, added / np.where(added > 0, weight + added, 1)
            squares += own_squares + shift**2 * weight * share
            mean += shift * share
            weight += added
            known += count

    known, total, weighted = job.total(np.stack([known, weight, weight * mean]))
    if not total.all():
        fields = [*examples.targets] * examples.history + [*examples.given, *examples.targets]
        field = [field for field in fields for _ in range(field.size("c"))][total.argmin()]
        raise UserError(
            f"a channel of {field} in {field.path} has only missing values in the training split. "
            "Choose other fields with data.inputs and data.targets."
        )
    overall = weighted / total
    std = np.sqrt(job.total(squares + weight * (mean - overall) ** 2) / total)
    # The spread of a constant channel is rounding noise, which must not be blown up to unit variance.
    std = np.where(std > 1e-12 * np.abs(overall), std, np.maximum(np.abs(overall), 1))
    inputs = examples.in_channels
    return Statistics(
        input=Scaler(overall[:inputs], std[:inputs]),
        target=Scaler(overall[inputs:], std[inputs:]),
        missing=float(1 - known.mean() / (len(chosen) * math.prod(examples.grid))),
    )
