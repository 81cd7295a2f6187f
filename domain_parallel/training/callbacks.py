"""The user's objects that hear of a run: the key `callbacks`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import UserError
from ..instantiation import built
from .config.schema import Config
from .state import own_random_numbers

EVENTS = ("on_start", "on_step", "on_validation", "on_end")


@dataclass
class Run:
    """What a callback is given, on every rank."""

    config: Config
    folder: Path
    rank: int
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int  # the steps that have been taken


class Callbacks:
    def __init__(self, config: Config, device_type: str) -> None:
        self.device_type = device_type
        self.by_name: dict[str, Any] = {}
        for keys in config.callbacks:
            name, callback = keys["_target_"], built("callbacks", keys)
            if not any(hasattr(callback, event) for event in EVENTS):
                raise UserError(f"the callback {name} has none of the methods {', '.join(EVENTS)}.")
            self.by_name[f"{name}#{len(self.by_name)}" if name in self.by_name else name] = callback

    def parts(self) -> dict[str, Any]:
        return {f"callback.{name}": own for name, own in self.by_name.items()}

    def tell(self, event: str, run: Run, *facts: dict[str, Any]) -> None:
        """Call each one's method. What it draws, perhaps on one rank alone, does not shift the training's draws."""
        for number, callback in enumerate(self.by_name.values()):
            if hasattr(callback, event):
                seed = np.random.default_rng([run.config.seed, run.step, EVENTS.index(event), number]).integers(1 << 62)
                with own_random_numbers(int(seed), self.device_type):
                    getattr(callback, event)(run, *map(dict, facts))
