"""The loss on the validation split during training, the best step by that, and stopping early."""

import math

import torch
from torch import nn

from .._torch import private
from .capturing import captured
from .checkpoint.store import Record
from .config.schema import Config
from .state import TrainState, own_random_numbers
from .tasks.base import AnyBatch, Task


class Validation:
    def __init__(self, config: Config, task: Task[AnyBatch], state: TrainState, stored: Record | None) -> None:
        """`stored` is the `record` of the checkpoint that the run goes on from."""
        self.task, self.state, self.seed, self.patience = task, state, config.seed, config.train.patience
        self.every = config.train.validate_every or math.ceil(len(task) / config.train.batch_size)
        self.record = stored or {"best_step": None, "best_loss": None, "misses": 0}
        self._model = captured(state.model, config, task, state.model, quiet=True)

    @property
    def is_due(self) -> bool:
        """A stop by `train.steps` adds none, so that a run which goes on has the validations of an unbroken one."""
        return self.state.step % self.every == 0 or self.state.step == self.state.schedule.steps

    @property
    def is_exhausted(self) -> bool:
        return self.patience is not None and self.record["misses"] >= self.patience

    def run(self) -> float:
        """Take the training loss of the averaged weights, with the same random numbers each time."""
        task, state, total, criterion = self.task, self.state, 0.0, self.task.criterion()
        assert task.valid
        with torch.no_grad(), state.averaged(), state.in_eval_mode(), own_random_numbers(self.seed, state.device_type):
            for indices, batch in task.in_batches(task.valid, range(len(task.valid))):
                total += criterion(self._model, task.for_criterion(batch)).item() * len(indices)
            _reshard(state.model)
        loss, best = total / len(task.valid), self.record["best_loss"]
        if loss < (math.inf if best is None else best):
            self.record = {"best_step": state.step, "best_loss": loss, "misses": 0}
        else:
            self.record = {**self.record, "misses": self.record["misses"] + 1}
        return loss


def _reshard(model: nn.Module) -> None:
    """FSDP2 keeps the outermost weights whole for a backward pass, which does not come."""
    for module in filter(private.is_fsdp, model.modules()):
        module.reshard()  # type: ignore[operator]
