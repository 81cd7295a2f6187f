"""A rank's plain kernels and rounds of messages, as one straight-line Python function.

Tensors are known by their memory and their form, so a chain of views is one call at most, and a view of memory that
outlives the step, such as a transposed weight, is none.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..tensor.spec import TensorMeta

Tensor = torch.Tensor


class Name(str):
    """A variable of the function, which is deleted after its last use."""


class Line(NamedTuple):
    text: str
    names: list[Name]  # those that it reads or sets


@dataclass
class _Memory:
    """A storage that the function is given or makes, and the variables that hold views of it."""

    watcher: object  # forgets it when it is freed, since another may then get its id
    views: dict[TensorMeta | None, Name] = field(default_factory=dict)  # the first is the one that the others come from


def memory_of(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _form(tensor: Tensor) -> TensorMeta | None:
    return TensorMeta.of(tensor) if tensor.layout == torch.strided else None


def _viewed(base: Tensor, form: TensorMeta) -> Tensor:
    """Any view of the memory of `base`, also in another dtype."""
    view = base.new_empty(0, dtype=form.dtype).set_(base.untyped_storage(), form.offset, form.shape, form.strides)
    private.set_lazy_bits(view, form.conj, form.neg)
    return view


class Script:
    """The lines so far. Memory that it was neither given nor has made is taken to last, and is bound as a constant."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.constants: dict[str, Any] = {}
        self._parameters: list[Name] = []
        self._memories: dict[int, _Memory] = {}
        self._lasting: dict[tuple[int, TensorMeta | None], str] = {}
        self._numbers = itertools.count()

    def new_name(self) -> Name:
        return Name(f"v{next(self._numbers)}")

    def constant(self, value: object) -> str:
        self.constants[name := f"c{next(self._numbers)}"] = value
        return name

    def knows(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is given or made anew in each call."""
        return id(memory_of(tensor)) in self._memories

    def made(self, tensor: Tensor) -> Name:
        """The variable for a tensor that a line is about to set."""
        key, memories = id(memory := memory_of(tensor)), self._memories
        if key not in memories:
            memories[key] = _Memory(weakref.ref(memory, lambda _: memories.pop(key, None)))
        memories[key].views.setdefault(_form(tensor), name := self.new_name())
        return name

    def take(self, tensor: Tensor) -> None:
        """Add a parameter."""
        self._parameters.append(self.made(tensor))

    def _tensor(self, tensor: Tensor) -> str:
        key, form = id(memory_of(tensor)), _form(tensor)
        if key not in self._memories:
            if (key, form) not in self._lasting:  # the alias keeps the memory alive, and with it its id
                with torch.inference_mode(False):
                    self._lasting[key, form] = self.constant(tensor if form is None else _viewed(tensor, form))
            return self._lasting[key, form]
        views = self._memories[key].views
        if form not in views:
            (known, base), *_ = views.items()
            assert known and form
            views[form] = name = self.new_name()
            if (form.dtype, form.conj, form.neg) == (known.dtype, known.conj, known.neg):
                text = f"{base}.as_strided({form.shape}, {form.strides}, {form.offset})"
            else:
                text = f"{self.constant(_viewed)}({base}, {self.constant(form)})"
            self.lines.append(Line(f"{name} = {text}", [name, base]))
        return views[form]

    def expression(self, value: Any, names: list[Name]) -> str:
        """The code for an argument. The variables in it are added to `names`."""
        if isinstance(value, Tensor):
            value = self._tensor(value)
            if not isinstance(value, Name):
                return value
        if isinstance(value, Name):
            names.append(value)
            return value
        if type(value) in (list, tuple):
            return "(" + "".join(f"{self.expression(item, names)}, " for item in value) + ")"
        return repr(value) if value is None or type(value) in (bool, int) else self.constant(value)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Line:
        """A line that calls the function. Lines for the views among its arguments are added at once."""
        names: list[Name] = []
        given = [self.expression(arg, names) for arg in args]
        given += [f"{key}={self.expression(arg, names)}" for key, arg in kwargs.items()]
        return Line(f"{self.constant(function)}({', '.join(given)})", names)

    def add(self, line: Line, result: Any = None, at: int | None = None) -> None:
        """Add a line whose `result` has this structure. Its names, and its tensors in new memory, become variables."""
        names: list[Name] = []

        def target(value: Any) -> str:
            if isinstance(value, list | tuple):
                return "(" + "".join(f"{target(item)}, " for item in value) + ")"
            if isinstance(value, Tensor) and (id(memory_of(value)), _form(value)) not in self._lasting:
                memory = self._memories.get(id(memory_of(value)))
                value = None if memory and _form(value) in memory.views else self.made(value)
            if isinstance(value, Name):
                names.append(value)
            return value if isinstance(value, Name) else "_"

        targets = target(result)
        text = f"{targets} = {line.text}" if names else line.text
        self.lines.insert(len(self.lines) if at is None else at, Line(text, [*line.names, *names]))

    def finish(self, results: Sequence[Tensor]) -> Callable[..., tuple[Tensor, ...]]:
        """The function from the parameters to these tensors."""
        returned: list[Name] = []
        ending = f"return {self.expression(list(results), returned)}"
        last_use = {name: at for at, line in enumerate(self.lines) for name in line.names if name not in returned}
        body = []
        for at, line in enumerate(self.lines):
            dead = [name for name in dict.fromkeys(line.names) if last_use.get(name) == at]
            body += [line.text, f"del {', '.join(dead)}"] if dead else [line.text]
        source = "\n    ".join([f"def replay({', '.join(self._parameters)}):", *body, ending])
        scope = {"__name__": __name__, **self.constants}
        exec(compile(source, "<captured step>", "exec"), scope)  # all in it is names and integers of our own making
        return scope["replay"]
