"""All that a step changes: the model, its optimizer, the average of its weights and the random state."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import UserError
from .checkpoint.store import Checkpoint, State, is_plain
from .config.schema import Config
from .schedule import Schedule

Batch = TypeVar("Batch")
# Both passes on a micro-batch that has this share of the batch, and after the last one the clipping.
Passes = Callable[[Batch, float, bool], tuple[Tensor, Tensor | None]]


def accumulate(passes: Passes[Batch], sizes: Sequence[int], batch_of: Callable[[int], Batch]) -> dict[str, Tensor]:
    """Run micro-batches of these sizes. Return the loss, and the gradient's norm before clipping."""
    losses, norm = [], None
    for count, size in enumerate(sizes, 1):
        loss, norm = passes(batch_of(size), size / sum(sizes), count == len(sizes))
        losses.append(loss)
    assert norm is not None
    return {"loss": sum(losses[1:], losses[0]), "norm": norm}


def build_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.Optimizer:
    weights = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    biases = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups = [{"params": weights, "weight_decay": weight_decay}, {"params": biases, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=not any(map(torch.is_complex, model.parameters())))


def weights_of(model: nn.Module) -> State:
    """Return the `state_dict`, without the notes that some classes add to it, such as their own arguments."""
    weights = model.state_dict()
    for name in [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        if not name.endswith("_extra_state"):
            del weights[name]
        elif not is_plain(weights[name]):
            raise UserError(
                f"the model's {name} holds more than plain values, so a checkpoint of it could not be read without "
                "running code. Let get_extra_state return only tensors, numbers, text, lists and dicts."
            )
    return weights


class TrainState:
    def __init__(self, config: Config, model: nn.Module, schedule: Schedule, device_type: str) -> None:
        """`model` is parallelized already."""
        self.model, self.schedule, self.device_type = model, schedule, device_type
        self.optimizer = build_optimizer(model, config.optimizer.weight_decay)
        self.step = 0
        self._clip, self._decay = config.optimizer.clip or torch.inf, config.train.ema or 0.0
        self._is_bf16 = config.train.precision == "bf16"
        self._parameters = dict(model.named_parameters())
        self._averages = {p: p.detach().clone() for p in model.parameters() if self._decay and p.requires_grad}
        self._names = dict(model.named_parameters(remove_duplicate=False))  # a tied parameter has several

    def passes(self, criterion: Callable[[nn.Module, Batch], Tensor]) -> Passes[Batch]:
        """Return the part of a step that can be captured. It holds nothing that the update changes."""
        model, device_type, is_bf16, clip = self.model, self.device_type, self._is_bf16, self._clip
        parameters = tuple(self._parameters.values())

        def passes(batch: Batch, share: float, is_last: bool) -> tuple[Tensor, Tensor | None]:
            with torch.autocast(device_type, torch.bfloat16, enabled=is_bf16):
                loss = criterion(model, batch)
            loss = loss if share == 1 else loss * share
            loss.backward()
            return loss.detach(), nn.utils.clip_grad_norm_(parameters, clip, foreach=True) if is_last else None

        return passes

    @torch.no_grad()
    def update(self) -> None:
        self.step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.learning_rate(self.step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for parameter, average in self._averages.items():
            # The weights of the steps so far add up to one, so the random start has no share.
            average.lerp_(parameter, (1 - self._decay) / (1 - self._decay**self.step))

    @torch.no_grad()
    def adopt_averages(self) -> None:
        """Put the averages in place of the parameters, which ends the training."""
        for parameter, average in self._averages.items():
            parameter.copy_(average)

    def learned(self) -> set[str]:
        """Name the parameters in `state_dict`. Unlike a buffer, such as a mask, none of them may be infinite."""
        return {f"model.{name}" for name, parameter in self._parameters.items() if parameter.requires_grad}

    def state_dict(self) -> State:
        state: State = {f"model.{name}": value for name, value in weights_of(self.model).items()}
        state |= {f"ema.{name}": self._averages[p] for name, p in self._names.items() if p in self._averages}
        for name, parameter in self._parameters.items():
            state |= {f"optimizer.{name}.{key}": v for key, v in self.optimizer.state.get(parameter, {}).items()}
        return state | {f"random.{kind}": generator.get_rng_state() for kind, generator in self._generators().items()}

    def _generators(self) -> dict[str, ModuleType]:
        return {"cpu": torch} | ({} if self.device_type == "cpu" else {self.device_type: torch.get_device_module()})

    def restore(self, saved: Checkpoint) -> None:
        for name, parameter in self._parameters.items():
            if f"optimizer.{name}.step" in saved.entries:  # only those that have had a gradient
                device = parameter.device if self.optimizer.defaults["fused"] else "cpu"
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
        state = self.state_dict()
        # The run may have moved to another kind of device.
        if other := sorted(key for key in state.keys() ^ saved.entries.keys() if not key.startswith("random.")):
            raise UserError(
                f"the checkpoint {saved.path} does not fit the model: only one of them has {other[0]}. "
                "Has the model's code changed?"
            )
        state = {key: value for key, value in state.items() if key in saved.entries}
        saved.read_into(state)
        weights = weights_of(self.model)  # which also tells `load_state_dict` the modules' versions
        weights.update({name: state[f"model.{name}"] for name in weights})
        self.model.load_state_dict(weights)
        for kind, generator in self._generators().items():
            if f"random.{kind}" in state:
                generator.set_rng_state(state[f"random.{kind}"])
        self.step = saved.step
