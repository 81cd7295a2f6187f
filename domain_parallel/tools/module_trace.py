"""Every tensor that enters or leaves a module, and its gradient, for `check` to compare."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import private
from ..api.module_state import owners

Keywords = dict[str, Any]


class Event(NamedTuple):
    module: str
    call: int  # a module may be called several times
    kind: str  # "input", "output", "parameter" or "buffer"
    name: str


class ModuleTrace:
    """Records one call of a model. It hooks the model for good, so give it a copy."""

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Keywords) -> None:
        self.model, self.args, self.kwargs, self.running = model, args, kwargs, list[tuple[str, int]]()
        self.values: dict[Event, Tensor] = {}
        self.gradients: dict[Event, Tensor | None] = {}
        self.order: dict[Event, str] = {}  # as in the forward pass, each with the module in which its tensor was made
        self.users: dict[Event, str] = {}  # the module whose code takes it from there
        self._calls: Counter[str] = Counter()
        self._recording = True
        self._names = {module: name for name, module in owners(model)}
        for module in self._names:
            module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(self._leave)

    @property
    def innermost(self) -> str:
        return self.running[-1][0] if self.running else ""

    def _note(self, kind: str, tree: object) -> None:
        (name, call), caller = self.running[-1], self.running[-2][0] if len(self.running) > 1 else ""
        for at, tensor in enumerate(leaf for leaf in private.pytree.tree_leaves(tree) if isinstance(leaf, Tensor)):
            event = Event(name, call, kind, str(at))
            self.values[event] = tensor.detach().clone()
            self.order[event], self.users[event] = (caller, name) if kind == "input" else (name, caller)
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(self._note_gradient, event))

    def _note_gradient(self, event: Event, gradient: Tensor | None) -> None:
        if not self._recording and gradient is not None:  # a model may take derivatives of its own
            self.gradients[event] = gradient.detach().clone()

    def _enter(
        self, module: nn.Module, args: tuple[object, ...], kwargs: Keywords
    ) -> tuple[tuple[object, ...], Keywords]:
        name, aliases = self._names[module], dict[int, Tensor]()

        def alias(tensor: Tensor) -> Tensor:
            """Make a view, whose gradient is this module's contribution alone."""
            return aliases.setdefault(id(tensor), tensor.view_as(tensor)) if tensor.requires_grad else tensor

        # Only the outer containers are rebuilt, since a module may fill a list that it is given.
        args = tuple(alias(arg) if isinstance(arg, Tensor) else arg for arg in args)
        kwargs = {key: alias(arg) if isinstance(arg, Tensor) else arg for key, arg in kwargs.items()}
        if self._recording:
            self._calls[name] += 1
            self.running.append((name, self._calls[name]))
            self._place(module, recurse=False)
            self._note("input", [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)])
        return args, kwargs

    def _place(self, module: nn.Module, recurse: bool) -> None:
        """Give the parameters of `module` their place in the order, unless they have one."""
        name = self._names[module]
        for owner in module.modules() if recurse else [module]:
            for key, _ in owner.named_parameters(self._names[owner], recurse=False):
                self.order.setdefault(event := Event(self._names[owner], 1, "parameter", key), name)
                self.users.setdefault(event, name)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if self._recording:
            self._note("output", output)
            self.running.pop()

    def forward(self) -> list[Tensor]:
        output = self.model(*self.args, **self.kwargs)
        self._recording = False
        for key, buffer in self.model.named_buffers():
            event = Event(key.rpartition(".")[0], 1, "buffer", key)
            self.values[event], self.order[event] = buffer.detach().clone(), event.module
        earlier, self.order = self.order, {}
        self._place(self.model, recurse=True)  # those of modules that were never called come last in the backward pass
        self.order = {event: name for event, name in self.order.items() if event not in earlier} | earlier
        return [leaf for leaf in private.pytree.tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]

    def backward(self, outputs: list[Tensor]) -> None:
        generator = torch.Generator().manual_seed(0)
        terms = []
        for output in outputs:  # the weights vary, since a plain sum would hide gradients in the wrong place
            weights = torch.randn(output.shape, dtype=output.dtype, generator=generator).to(output.device)
            terms.append(torch.real(output * weights).sum())
        if terms:
            sum(terms[1:], terms[0]).backward()
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.gradients |= {event: parameters[event.name].grad for event in self.order if event.kind == "parameter"}
