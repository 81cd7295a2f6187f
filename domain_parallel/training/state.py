"""All that a step changes: the model, its optimizer, the average of its weights and the random state."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import UserError
from .checkpoint.store import Checkpoint, State, is_plain
from .config.schema import Config
from .optimizers import Rates, build_optimizer, make_room, optimizer_state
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


@contextlib.contextmanager
def own_random_numbers(seed: int, device_type: str) -> Iterator[None]:
    """Seed the generators for a while, and then let the training's draws go on as they would have."""
    with torch.random.fork_rng([] if device_type == "cpu" else [torch.accelerator.current_device_index()]):
        torch.manual_seed(seed)
        yield


class TrainState:
    def __init__(
        self,
        config: Config,
        model: nn.Module,
        schedule: Schedule,
        device_type: str,
        parts: Mapping[str, Any] | None = None,
    ) -> None:
        """`model` is parallelized already. `parts` are the user's objects, which may have state. A `loss` may learn."""
        self.model, self.schedule, self.device_type = model, schedule, device_type
        self._parts = {name: part for name, part in (parts or {}).items() if hasattr(part, "state_dict")}
        for name in (name for name, part in self._parts.items() if not hasattr(part, "load_state_dict")):
            raise UserError(f"{name} has a state_dict but no load_state_dict, so the run could not be resumed. Add it.")
        self._parameters = dict(model.named_parameters())
        if isinstance(loss := self._parts.get("loss"), nn.Module):
            self._parameters |= {f"loss:{name}": parameter for name, parameter in loss.named_parameters()}
        self.optimizer = build_optimizer(model, self._parameters, config.optimizer)
        self.rates, self.step = Rates(config, self.optimizer, schedule), 0
        if config.optimizer.own or config.schedule.own:
            self._parts["rates"] = self.rates
        self._clip, self._decay = config.optimizer.clip or torch.inf, config.train.ema or 0.0
        self._is_bf16 = config.train.precision == "bf16"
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
    def update(self) -> float:
        """Take the optimizer's step, and return its learning rate."""
        self.step += 1
        rate = self.rates.before(self.step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for parameter in self._parameters.values():  # the user's optimizer may leave some out, which are clipped too
            parameter.grad = None
        self.rates.after()
        for parameter, average in self._averages.items():
            # The weights of the steps so far add up to one, so the random start has no share.
            average.lerp_(parameter, (1 - self._decay) / (1 - self._decay**self.step))
        return rate

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap the parameters with their averages for a while. The caller has turned gradients off."""

        def swap() -> None:
            for parameter, average in self._averages.items():
                kept = parameter.clone()
                parameter.copy_(average)
                average.copy_(kept)

        swap()
        yield
        swap()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Put the model and the loss into eval mode for a while, and undo what the loss notes meanwhile."""
        loss = self._parts.get("loss")
        roots = [own for own in (self.model, loss) if isinstance(own, nn.Module)]
        modes = {module: module.training for root in roots for module in root.modules()}
        noted = None if loss is None else copy.deepcopy(loss.state_dict())
        for root in roots:
            root.eval()
        yield
        for module, mode in modes.items():
            module.training = mode
        if loss is not None:
            loss.load_state_dict(noted)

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
        state |= optimizer_state(self.optimizer, self._parameters)
        state |= {name: dict(part.state_dict()) for name, part in self._parts.items()}
        for name in (name for name, value in state.items() if not isinstance(value, Tensor) and not is_plain(value)):
            raise UserError(
                f"the state of {name} holds more than tensors, numbers, text, lists and dicts, so a checkpoint of it "
                "could not be read without running code."
            )
        return state | {f"random.{kind}": generator.get_rng_state() for kind, generator in self._generators().items()}

    def _generators(self) -> dict[str, ModuleType]:
        return {"cpu": torch} | ({} if self.device_type == "cpu" else {self.device_type: torch.get_device_module()})

    def restore(self, saved: Checkpoint) -> None:
        make_room(self.optimizer, self._parameters, saved)
        state = self.state_dict()
        # The run may have moved to another kind of device, or have other callbacks.
        if other := sorted(
            key for key in state.keys() ^ saved.entries.keys() if not key.startswith(("random.", "callback."))
        ):
            raise UserError(
                f"the checkpoint {saved.path} does not fit the model: only one of them has {other[0]}. "
                "Has the model's code changed?"
            )
        state = {key: value for key, value in state.items() if key in saved.entries}
        saved.read_into(state)
        weights = weights_of(self.model)  # which also tells `load_state_dict` the modules' versions
        weights.update({name: state[f"model.{name}"] for name in weights})
        self.model.load_state_dict(weights)
        for name, parameter in self._parameters.items():  # values that are no tensors have been replaced, not filled
            for key in (own := self.optimizer.state.get(parameter, {})):
                own[key] = state[f"optimizer.{name}.{key}"]
        for name in self._parts.keys() & state.keys():
            self._parts[name].load_state_dict(state[name])
        for kind, generator in self._generators().items():
            if f"random.{kind}" in state:
                generator.set_rng_state(state[f"random.{kind}"])
        self.step = saved.step

    def load_weights(self, saved: Checkpoint) -> None:
        """Take only the weights of a checkpoint, averaged if it has them so."""
        weights = weights_of(self.model)
        stored = {key.removeprefix("model."): entry for key, entry in saved.entries.items() if key.startswith("model.")}
        for name in {**weights, **stored}:
            if (
                name not in weights
                or name not in stored
                or getattr(stored[name], "size", None) != getattr(weights[name], "shape", None)
            ):
                keys = " ".join(f"model.{key}={value}" for key, value in saved.record["config"]["model"].items())
                raise UserError(
                    f"the weights in {saved.path} do not fit this model, as {name} shows. They are of: {keys}"
                )
        sources = {name: f"{'ema' if f'ema.{name}' in saved.entries else 'model'}.{name}" for name in weights}
        saved.read_into(state := {sources[name]: value for name, value in weights.items()})
        weights.update({name: state[key] for name, key in sources.items()})
        self.model.load_state_dict(weights)
