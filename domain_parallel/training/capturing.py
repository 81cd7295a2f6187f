"""The key `train.capture`."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn
from torch.distributed.tensor import DTensor

from ..replay.capture import Captured
from ..runtime import job
from .config.schema import Config
from .tasks.base import AnyBatch, Task

Function = TypeVar("Function", bound=Callable[..., Any])


def captured(
    function: Function, config: Config, task: Task[AnyBatch], model: nn.Module, quiet: bool = False
) -> Function:
    """Capture a function that calls `model`, unless the run is known not to gain by it."""
    is_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    if not config.train.capture or is_sharded or not task.repeats(model):
        return function

    def warn(reason: str) -> None:
        if job.rank() == 0 and not quiet:
            text = f"the model runs without capture, because {reason}. train.capture=false does not try it."
            print(f"warning: {text}", file=sys.stderr, flush=True)

    return cast(Function, Captured(function, warn))


def for_inference(model: nn.Module, config: Config, task: Task[AnyBatch], quiet: bool = False) -> nn.Module:
    """Turn training off, and capture the model's calls: those of scoring, of rollouts and of the diffusion sampler."""
    return captured(model.eval(), config, task, model, quiet)
