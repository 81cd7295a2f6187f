"""The optimizer and the scheduler: ours, or those that `_target_` names. Either is saved with the run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._torch.private import pytree
from ..errors import UserError
from ..instantiation import arguments_of, built
from .checkpoint.store import Checkpoint, State
from .config.schema import Config, OptimizerConfig, validates
from .model import FieldToField
from .schedule import Schedule

TOTALS = ("total_steps", "T_max", "num_training_steps")  # what schedulers call the steps of a run


def build_optimizer(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], keys: OptimizerConfig
) -> torch.optim.Optimizer:
    weights = [parameter for parameter in parameters.values() if parameter.dim() > 1]
    biases = [parameter for parameter in parameters.values() if parameter.dim() <= 1]
    groups: list[dict[str, Any]] = [
        {"params": weights, "weight_decay": keys.weight_decay},
        {"params": biases, "weight_decay": 0.0},
    ]
    if not keys.own:
        is_real = not any(map(torch.is_complex, parameters.values()))
        return torch.optim.AdamW(groups, keys.lr, betas=(0.9, 0.95), fused=is_real)
    accepted = arguments_of("optimizer", keys.own["_target_"])
    offered = {"lr": keys.lr}
    given: Any = list(parameters.values()) if keys.weight_decay is None else [g for g in groups if g["params"]]
    if takes_model := next(iter(accepted), None) == "model":
        given = model.module if isinstance(model, FieldToField) else model
        offered |= {} if keys.weight_decay is None else {"weight_decay": keys.weight_decay}
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values())
    optimizer = built("optimizer", (offered if takes_any else {}) | keys.own, given, offered=offered)
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise UserError(f"{keys.own['_target_']} must give a torch.optim.Optimizer whose step needs no closure.")
    if takes_model and (of_loss := [own for name, own in parameters.items() if name.startswith("loss:")]):
        optimizer.add_param_group({"params": of_loss})
    return optimizer


def optimizer_state(optimizer: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]) -> State:
    states = ((name, optimizer.state.get(parameter, {})) for name, parameter in parameters.items())
    return {f"optimizer.{name}.{key}": value for name, own in states for key, value in own.items()}


def make_room(optimizer: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter], saved: Checkpoint) -> None:
    """Give the optimizer a state for a checkpoint to be read into. What has a parameter's shape also has its cut."""
    on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for path, entry in saved.entries.items():
        name, _, key = path.removeprefix("optimizer.").rpartition(".")
        if not path.startswith("optimizer.") or (parameter := parameters.get(name)) is None:
            continue
        if not isinstance(entry, dcp.TensorStorageMetadata):
            value = None
        elif key != "step" and entry.size == parameter.shape:
            value = torch.zeros_like(parameter, dtype=entry.properties.dtype)
        elif key != "step" and len(entry.size) == parameter.dim():  # such as Adafactor's means of rows
            value = parameter.new_zeros(entry.size, dtype=entry.properties.dtype)
        else:
            device = parameter.device if entry.size or on_device else "cpu"
            value = torch.zeros(entry.size, dtype=entry.properties.dtype, device=device)
        optimizer.state[parameter][key] = value


class Rates:
    """Sets the learning rates: by our schedule before each step, or by the user's scheduler after it."""

    def __init__(self, config: Config, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.optimizer, self.schedule, keys = optimizer, schedule, config.schedule.own
        self._shares = [group["lr"] / schedule.peak for group in optimizer.param_groups]
        self.scheduler = keys and built("schedule", keys, optimizer, offered=dict.fromkeys(TOTALS, schedule.steps))
        if keys and not all(hasattr(self.scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise UserError(f"{keys['_target_']} must give a scheduler, with step, state_dict and load_state_dict.")
        if isinstance(self.scheduler, ReduceLROnPlateau) and not validates(config):
            raise UserError("ReduceLROnPlateau follows the validation loss. Set train.validate_every.")

    def before(self, step: int) -> float:
        """Return the first group's rate for this step."""
        for group, share in zip(self.optimizer.param_groups, () if self.scheduler else self._shares):
            group["lr"] = self.schedule.learning_rate(step) * share
        return float(self.optimizer.param_groups[0]["lr"])

    def after(self, valid_loss: float | None = None) -> None:
        """Hear of a step, or of a validation."""
        if self.scheduler and isinstance(self.scheduler, ReduceLROnPlateau) == (valid_loss is not None):
            self.scheduler.step(*(() if valid_loss is None else (valid_loss,)))

    def state_dict(self) -> State:
        groups = [
            {key: value for key, value in group.items() if key != "params"} for group in self.optimizer.param_groups
        ]
        state = self.scheduler.state_dict() if self.scheduler else {}
        state = {"groups": groups, "scheduler": {key: value for key, value in state.items() if not callable(value)}}
        return pytree.tree_map_only(np.generic, np.generic.item, state)  # as a rate that `np.cos` has computed

    def load_state_dict(self, state: State) -> None:
        for group, stored in zip(self.optimizer.param_groups, state["groups"]):
            group.update(stored)
        if self.scheduler:
            self.scheduler.load_state_dict({**self.scheduler.state_dict(), **state["scheduler"]})
