"""What the keys say of single channels: their weights in the loss, their bounds, and which are conditions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...data.grid.examples import Examples, channels, labels
from ...data.grid.fields import Field
from ...data.io.arrays import listed
from ...data.rollout import by_channel
from ...data.statistics import Statistics
from ...errors import UserError

T = TypeVar("T")
Predictor = Callable[[Tensor], Tensor]  # from a normalised input to its normalised target


def for_channels(key: str, values: Mapping[str, T], fields: Sequence[Field], default: T) -> list[T]:
    """Give each channel the value for its label, such as z500, or else for its field."""
    known = dict.fromkeys([*(field.name for field in fields), *labels(fields)])
    for name in (name for name in values if name not in known):
        raise UserError(f"{key} names '{name}', but the outputs are: {', '.join(listed(list(known)))}.")
    return [values.get(label, values.get(field.name, default)) for field in fields for label in field.labels]


def bounds_of(bounds: Mapping[str, tuple[float | None, float | None]], examples: Examples) -> np.ndarray:
    """Return the lower and the upper limit of each output, in the data's units."""
    pairs = for_channels("data.bounds", bounds, examples.targets, (None, None))
    return np.array([[-math.inf if low is None else low, math.inf if high is None else high] for low, high in pairs]).T


class Wiring(NamedTuple):
    """What lies between a batch and the model. Plain numbers, so that a step can be captured."""

    conditions: int  # the last channels of the input
    limits: tuple[tuple[float, ...], ...]  # the lower and the upper ones of the normalised output, if it has any
    slopes: tuple[float, ...]  # by which those move with the first inputs, since the output is a change of these

    @classmethod
    def of(
        cls, bounds: Mapping[str, tuple[float | None, float | None]], examples: Examples, statistics: Statistics
    ) -> "Wiring":
        if not bounds:
            return cls(examples.condition_channels, (), ())
        state, wanted = statistics.input.of(slice(channels(examples.state))), statistics.target
        base = np.pad(state.mean, (0, len(wanted.mean) - len(state.mean)))
        limits = (bounds_of(bounds, examples) - base - wanted.mean) / wanted.std
        slopes = state.std / wanted.std[: len(state.std)]
        return cls(examples.condition_channels, tuple(map(tuple, limits.tolist())), tuple(slopes.tolist()))

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the input, and any conditions as (example, condition). Each is the same at all points."""
        if not self.conditions:
            return (x,)
        return x[:, : -self.conditions], x[:, -self.conditions :].amax(tuple(range(2, x.dim())))

    def bounded(self, output: Tensor, x: Tensor) -> Tensor:
        """Clamp the output for the input `x`. The gradient passes as it is, so a value past a limit can return."""
        if not self.limits:
            return output
        moved = free = output.detach().to(x.dtype)
        if width := len(self.slopes):
            base = x[:, :width].detach() * by_channel(self.slopes, x)
            moved = free + (base if width == free.shape[1] else torch.cat([base, torch.zeros_like(free[:, width:])], 1))
        low, high = (by_channel(limit, x) for limit in self.limits)
        return output + (torch.minimum(torch.maximum(moved, low), high) - moved)

    def around(self, model: nn.Module) -> Predictor:
        return lambda x: self.bounded(model(*self.split(x)), x)
