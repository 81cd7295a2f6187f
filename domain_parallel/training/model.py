"""Builds the model that the configuration names: one of ours, or any class, by hydra's `_target_`."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from torch import Tensor, nn

from domain_parallel.models import MODELS

from .._torch.private import pytree
from ..data.grid.examples import Examples
from ..errors import UserError
from .config.compose import literal
from .config.schema import Config


class FieldToField(nn.Module):
    """Calls another's model as the trainer calls ours, and checks what comes back."""

    def __init__(self, module: nn.Module, out_channels: int, channels_last: bool) -> None:
        super().__init__()
        self.module, self.out_channels, self.channels_last = module, out_channels, channels_last
        parameters = list(inspect.signature(module.forward).parameters.values())[1:]
        # Such as the noise level of a diffusion model, which is zero for a plain prediction.
        self.scalars = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        scalars = [torch.zeros(len(x), device=x.device)] * self.scalars
        if scalars and condition is not None:
            scalars[0] = condition[:, 0]
        y = self.module(x.movedim(1, -1), *scalars).movedim(-1, 1) if self.channels_last else self.module(x, *scalars)
        expected = (len(x), self.out_channels, *x.shape[2:])
        if not isinstance(y, Tensor) or y.shape != expected:
            found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise UserError(f"the model returned {found}, but the targets have shape {expected}. Change model.*.")
        return y


def takes_condition(model: nn.Module) -> bool:
    return "condition" in inspect.signature(inspect.unwrap(model).forward).parameters


def build_model(config: Config, examples: Examples, conditions: int = 0, **facts: Any) -> nn.Module:
    """Build a grid's model. It is told those facts of the examples, or of `facts`, that it has an argument for."""
    sizes = {"in_channels": examples.in_channels, "out_channels": examples.out_channels, "dims": len(examples.grid)}
    sample: dict[str, Any] = sizes | {"grid": list(examples.grid), "periodic": list(examples.periodic)} | facts
    return model_for(config, sample, conditions)


def model_for(config: Config, sample: dict[str, Any], conditions: int = 0) -> nn.Module:
    options = config.model.as_dict()
    name = options.pop("name")
    torch.manual_seed(config.seed)
    if "_target_" in options:
        return by_target(literal(options), sample)  # hydra would work out interpolations again
    accepted = inspect.signature(MODELS[name]).parameters
    sample = {key: value for key, value in {**sample, "conditions": conditions}.items() if key in accepted}
    try:
        return MODELS[name](**sample, **options)
    except ValueError as error:
        raise UserError(f"{error}. Change the model.* keys.") from error


def arguments_of(target: str) -> Mapping[str, inspect.Parameter]:
    """Import the class `_target_`, and give its arguments."""
    if os.getcwd() not in sys.path:  # as `python -m` has it
        sys.path.append(os.getcwd())
    try:
        return inspect.signature(get_object(target)).parameters
    except (ImportError, ValueError, TypeError) as error:
        hint = ' Install it with `pip install ".[physicsnemo]"`.' if target.startswith("physicsnemo.") else ""
        raise UserError(f"cannot import model._target_={target}: {error.__cause__ or error}.{hint}") from error


def by_target(options: dict[str, Any], sample: dict[str, Any]) -> nn.Module:
    """Build the class `_target_`. Facts of the data fill arguments of their names, and values like `sample.grid`."""
    facts = {f"sample.{key}": value for key, value in sample.items()}
    channels_last, target = options.pop("channels_last", False), options["_target_"]
    accepted = arguments_of(target)
    options = {**{key: value for key, value in sample.items() if key in accepted}, **options}
    try:
        module = instantiate(pytree.tree_map(lambda value: facts.get(value, value), options), _convert_="all")
    except InstantiationException as error:
        raise UserError(f"cannot build {target}: {error.__cause__ or error}. Change the model.* keys.") from error
    if not isinstance(module, nn.Module):
        raise UserError(f"model._target_={target} gave a {type(module).__name__}, not a torch.nn.Module.")
    return FieldToField(module, sample["out_channels"], channels_last)
