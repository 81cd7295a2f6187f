"""The mean and spread of every channel, summed up from the ranks' slabs."""

from dataclasses import dataclass

import numpy as np

from ..comm import job
from .examples import Examples
from .slabs import Slabs

MOST_EXAMPLES = 1024  # of a larger training set, this many, evenly spaced, stand for all


@dataclass(frozen=True)
class Scaler:
    """Maps (example, channel, *grid) to zero mean and unit variance in each channel, and back."""

    mean: np.ndarray
    std: np.ndarray

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return ((values.swapaxes(1, -1) - self.mean) / self.std).swapaxes(1, -1)

    def restore(self, values: np.ndarray) -> np.ndarray:
        return (values.swapaxes(1, -1) * self.std + self.mean).swapaxes(1, -1)


@dataclass(frozen=True)
class Statistics:
    input: Scaler
    target: Scaler
    missing: float  # the share of values that are missing


def compute_statistics(examples: Examples, slabs: Slabs) -> Statistics:
    chosen = np.linspace(0, len(examples) - 1, min(len(examples), MOST_EXAMPLES)).round().astype(int).tolist()
    region = slabs.region(examples.grid)
    # Merging means and squared deviations, unlike sums of squares, loses nothing to a large offset.
    count, mean, squares = np.zeros((3, examples.in_channels + examples.out_channels))
    with job.together():
        for index in chosen[slabs.rows(len(chosen))]:
            block = examples.read([index], region)
            values = np.concatenate([block.input[0], block.target[0]]).reshape(len(count), -1)
            added = np.isfinite(values).sum(axis=1)
            own_mean = np.nansum(values, axis=1) / np.maximum(added, 1)
            shift, share = own_mean - mean, added / np.maximum(count + added, 1)
            squares += np.nansum((values - own_mean[:, None]) ** 2, axis=1) + shift**2 * count * share
            mean += shift * share
            count += added

    total, weighted = job.total(np.stack([count, count * mean]))
    if not total.all():
        fields = [*examples.inputs] * max(examples.history, 1) + [*examples.targets]
        field = [field for field in fields for _ in range(field.size("c"))][total.argmin()]
        raise job.UserError(
            f"a channel of {field} in {field.path} has only missing values in the training split. "
            "Choose other fields with data.inputs and data.targets."
        )
    overall = weighted / total
    std = np.sqrt(job.total(squares + count * (mean - overall) ** 2) / total)
    # The spread of a constant channel is rounding noise, which must not be blown up to unit variance.
    std = np.where(std > 1e-12 * np.abs(overall), std, np.maximum(np.abs(overall), 1))
    inputs = examples.in_channels
    return Statistics(
        input=Scaler(overall[:inputs], std[:inputs]),
        target=Scaler(overall[inputs:], std[inputs:]),
        missing=float(1 - total.mean() / (len(chosen) * np.prod(examples.grid))),
    )
