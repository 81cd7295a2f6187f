"""The training losses, of an error (example, channel, *grid) whose points have weights: zero for a missing value."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import reduce_together
from ...data.grid.examples import Examples, channels, labels
from ...data.rollout import by_channel
from ...data.statistics import Statistics
from ...errors import UserError
from ...instantiation import bound, built, imported
from ..config.schema import Config
from .channels import for_channels

LossFunction = Callable[..., Tensor]  # of a prediction, its target and their weights, and perhaps a `batch`
Table = tuple[float, ...]  # a number for each channel


class Scale(NamedTuple):
    """The statistics of the inputs or of the targets, shaped to fit them."""

    mean: Tensor
    std: Tensor

    def restore(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean


class Scales(NamedTuple):
    input: Scale
    target: Scale


class LossBatch(NamedTuple):
    """What a loss gets if it has an argument `batch`."""

    input: Tensor  # what the model was given for this step, normalised
    statistics: Scales
    inputs: tuple[str, ...]  # the names of the channels
    outputs: tuple[str, ...]
    step: int  # of a rollout, from 0
    start: Tensor  # the first channels of the first step's input, if the targets are changes of those

    def restore(self, values: Tensor) -> Tensor:
        """Turn a prediction or a target into whole values in the data's units."""
        values, width = self.statistics.target.restore(values), self.start.shape[1]
        if not width:
            return values
        start = self.start * self.statistics.input.std[:width] + self.statistics.input.mean[:width]
        return (
            values + start if width == values.shape[1] else torch.cat([values[:, :width] + start, values[:, width:]], 1)
        )


class Loss(NamedTuple):
    """A loss function with its channels' weights, and with what it may ask for. It holds no array."""

    function: LossFunction
    weights: Table
    scales: tuple[Table, ...]  # means and deviations of the inputs and of the targets, if the function takes `batch`
    names: tuple[tuple[str, ...], tuple[str, ...]]
    width: int  # of the state

    @classmethod
    def of(cls, function: LossFunction, config: Config, examples: Examples, statistics: Statistics) -> "Loss":
        weights = for_channels("loss.weights", config.loss.weights, examples.targets, 1)
        if not any(weights):
            raise UserError("loss.weights must leave some channel a weight above 0.")
        tables = [own for side in (statistics.input, statistics.target) for own in (side.mean, side.std)]
        takes_batch = "batch" in inspect.signature(getattr(function, "forward", function)).parameters
        return cls(
            function,
            tuple(weights) if config.loss.weights else (),
            tuple(tuple(table.tolist()) for table in tables) if takes_batch else (),
            (tuple(examples.input_labels), tuple(labels(examples.targets))),
            channels(examples.state),
        )

    def __call__(
        self, prediction: Tensor, target: Tensor, weight: Tensor, given: Sequence[Tensor], step: int = 0
    ) -> Tensor:
        """`given` has the input of the first step and of this one."""
        weight = weight * by_channel(self.weights, weight) if self.weights else weight
        if self.scales:
            tables = [by_channel(table, target) for table in self.scales]
            scales = Scales(Scale(*tables[:2]), Scale(*tables[2:]))
            batch = LossBatch(given[-1], scales, *self.names, step, given[0][:, : self.width])
            value = self.function(prediction, target, weight, batch=batch)
        else:
            value = self.function(prediction, target, weight)
        if not isinstance(value, Tensor) or value.dim():
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UserError(f"the loss must return a tensor of one number, but gave {found}. Take a mean.")
        return value


def loss_function(config: Config, default: str, gradient_weight: float, periodic: Sequence[bool]) -> LossFunction:
    """Build what the `loss` keys name. A class is called with its keys once, and a function in every step."""
    if keys := config.loss.own:
        is_class = inspect.isclass(imported("loss", keys["_target_"]))
        function = built("loss", keys) if is_class else bound("loss", keys)
        if isinstance(function, functools.partial):  # hydra's subclass does work in each call that cannot be captured
            function = functools.partial(function.func, *function.args, **function.keywords)
        try:
            signature = inspect.signature(getattr(function, "forward", function))
            signature.bind(0, 0, 0, **dict.fromkeys({"batch"} & signature.parameters.keys()))
            _check_weight(list(signature.parameters.values()))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{keys['_target_']} cannot be called as loss(prediction, target, weight): {error}."
            ) from error
        return function
    sobolev = functools.partial(_sobolev, gradient_weight, tuple(periodic))
    named: dict[str, LossFunction] = {"sobolev": sobolev, "mse": mse, "l1": l1, "relative_l2": relative_l2}
    return named[config.loss.name or default]


def _check_weight(arguments: Sequence[inspect.Parameter]) -> None:
    """Refuse a third argument that is plainly meant for something else, as in `loss(prediction, target, p=2)`."""
    if len(arguments) > 2 and (third := arguments[2]).name != "weight" and third.kind is not third.VAR_POSITIONAL:
        has_default = third.default is not None and third.default is not third.empty
        if has_default or any(own.name == "weight" for own in arguments[3:]):
            raise TypeError(f"its third argument is `{third.name}`")


def mse(prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return mean_square(prediction - target, weight)


def l1(prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return _over_weight(((prediction - target).abs() * weight).sum(_within(target)), weight).mean()


def relative_l2(prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return the mean over a batch of the norm of each example's error, over that of its target."""
    squares = ((prediction - target).square() * weight).sum(_within(target))
    return (_over_weight(squares, target.square() * weight) + 1e-12).sqrt().mean()


def _sobolev(
    gradient_weight: float, periodic: Sequence[bool], prediction: Tensor, target: Tensor, weight: Tensor
) -> Tensor:
    return sobolev_norm(prediction - target, gradient_weight, weight, periodic)


def mean_square(error: Tensor, weight: Tensor) -> Tensor:
    """Return the mean over a batch of each example's weighted mean square."""
    return _over_weight((error.square() * weight).sum(_within(error)), weight).mean()


def sobolev_norm(error: Tensor, gradient_weight: float, weight: Tensor, periodic: Sequence[bool]) -> Tensor:
    """Return the mean over a batch of each example's weighted root mean square.

    With `gradient_weight`, the squares of the differences between neighbouring points count as well, which holds a
    model to the small scales. The root keeps a few hard examples from outweighing all others.
    """
    squares = (error.square() * weight).sum(_within(error))
    for dim, (n, wraps) in enumerate(zip(error.shape[2:], periodic, strict=True), 2):
        if gradient_weight and n > 1:
            difference = torch.sub(*_neighbours(error, dim, wraps))
            lesser = torch.minimum(*_neighbours(weight, dim, wraps))
            squares = squares + gradient_weight * (difference.square() * lesser).sum(_within(error))
    # The constant keeps the root's slope finite for an example without any error.
    return (_over_weight(squares, weight) + 1e-12).sqrt().mean()


def _within(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, x.dim()))


def _neighbours(x: Tensor, dim: int, wraps: bool) -> tuple[Tensor, Tensor]:
    n = x.shape[dim]
    return (x.roll(-1, dim), x) if wraps else (x.narrow(dim, 1, n - 1), x.narrow(dim, 0, n - 1))


def _over_weight(sums: Tensor, weight: Tensor) -> Tensor:
    sums, total = reduce_together((sums, weight.sum(_within(weight))))
    return sums / total.clamp(min=1e-6)  # an example may have no value at all
