"""Builds the model that the configuration names: one of ours, or any class, by hydra's `_target_`."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from domain_parallel.models import MODELS

from .._torch.private import pytree
from ..comm.mesh import is_playing
from ..data.grid.examples import Examples
from ..errors import UserError
from ..instantiation import built
from ..runtime.launcher import host_memory
from ..tools.text import size_text
from .config.schema import Config

NOISE_LEVEL = ""  # the name of the first condition of a diffusion model
Conditions = Sequence[tuple[str, int]]  # the name of each, and its number of columns


class FieldToField(nn.Module):
    """Calls another's model as the trainer calls ours, and checks what comes back.

    A condition goes to the argument of its name, or else to the next free one. Those in `unfed` get zeros.
    """

    def __init__(self, module: nn.Module, out_channels: int, channels_last: bool, conditions: Conditions = ()) -> None:
        super().__init__()
        self.module, self.out_channels, self.channels_last = module, out_channels, channels_last
        parameters = list(inspect.signature(module.forward).parameters.values())[1:]
        required = {
            p.name: p.default is p.empty for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        free, start = [name for name in required if name not in dict(conditions)], 0
        self.columns: dict[str, int | slice] = {}
        for name, width in conditions:
            if name not in required and name != NOISE_LEVEL and not free:
                raise UserError(
                    f"the model's forward has no argument for the condition {name}. Move it to data.inputs."
                )
            if name in required or (free and (name != NOISE_LEVEL or required[free[0]])):
                self.columns[name if name in required else free.pop(0)] = (
                    start if width == 1 else slice(start, start + width)
                )
            start += width
        self.unfed = [name for name in free if required[name]]

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        scalars = {name: torch.zeros(len(x), device=x.device) for name in self.unfed}
        scalars |= {name: condition[:, columns] for name, columns in self.columns.items() if condition is not None}
        y = self.module(x.movedim(1, -1), **scalars).movedim(-1, 1) if self.channels_last else self.module(x, **scalars)
        expected = (len(x), self.out_channels, *x.shape[2:])
        if not isinstance(y, Tensor) or y.shape != expected:
            found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise UserError(f"the model returned {found}, but the targets have shape {expected}. Change model.*.")
        return y


def takes_condition(model: nn.Module) -> bool:
    return "condition" in inspect.signature(inspect.unwrap(model).forward).parameters


def build_model(config: Config, examples: Examples, **facts: Any) -> nn.Module:
    """Build a grid's model. It is told those facts of the examples, or of `facts`, that it has an argument for."""
    conditions = [
        (field.name, field.size("c")) for field in examples.inputs[len(examples.inputs) - examples.conditions :]
    ]
    given = examples.in_channels - examples.condition_channels
    if config.task.name == "diffusion":  # it is also given the noisy targets, and their noise level
        given, conditions = given + examples.out_channels + 1, [(NOISE_LEVEL, 1), *conditions]
    sizes = {"in_channels": given, "out_channels": examples.out_channels, "dims": len(examples.grid)}
    sample: dict[str, Any] = sizes | {"grid": list(examples.grid), "periodic": list(examples.periodic)} | facts
    return model_for(config, sample, conditions)


def model_for(config: Config, sample: dict[str, Any], conditions: Conditions = ()) -> nn.Module:
    options = config.model.as_dict()
    name = options.pop("name")
    torch.manual_seed(config.seed)
    if "_target_" in options:
        with _within_memory():
            return by_target(options, sample, conditions)
    accepted = inspect.signature(MODELS[name]).parameters
    if config.data.conditions and "conditions" not in accepted:
        raise UserError(f"model={name} takes no conditions. Name them in data.inputs, or use model=dit or model=unet.")
    sample = {**sample, "conditions": sum(width for _, width in conditions)}
    try:
        with _within_memory():
            return MODELS[name](**{key: value for key, value in sample.items() if key in accepted}, **options)
    except ValueError as error:
        raise UserError(f"{error}. Change the model.* keys.") from error


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    """Refuse weights that this machine cannot hold, before they are filled and the system ends the process."""
    # On CPUs, the gradients and Adam's two moments come on top.
    room, taken = host_memory() // (1 if torch.accelerator.is_available() else 4), 0
    is_real = not is_playing() and torch.get_default_device().type != "meta"
    remedy = "Lower the model.* sizes, or set train.shard_parameters=true."

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal taken
        if type(parameter) is nn.Parameter and is_real:
            taken += parameter.nbytes
            if taken > room:
                raise UserError(
                    f"the model's weights take more than {size_text(room)}, too much for this machine. {remedy}"
                )

    with nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, MemoryError) or "allocate" in str(error) or "overflow" in str(error):
                raise UserError(f"the model's weights do not fit into this machine's memory. {remedy}") from error
            raise


def by_target(options: dict[str, Any], sample: dict[str, Any], conditions: Conditions) -> nn.Module:
    """Build the class `_target_`. Facts of the data fill arguments of their names, and values like `sample.grid`."""
    facts = {f"sample.{key}": value for key, value in sample.items()}
    channels_last = options.pop("channels_last", False)
    module = built("model", pytree.tree_map(lambda value: facts.get(value, value), options), offered=sample)
    if not isinstance(module, nn.Module):
        raise UserError(f"model._target_={options['_target_']} gave a {type(module).__name__}, not a torch.nn.Module.")
    return FieldToField(module, sample["out_channels"], channels_last, conditions)
