"""From a script to one straight-line Python function, which frees each tensor after its last use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch import private
from ..tensor.spec import TensorMeta
from .script import Handle, Line, Memory, Ref, Script, mapped, variables, view_of

Tensor = torch.Tensor


def _needed(lines: Sequence[Line], results: Sequence[Any], is_hoisted: Callable[[Any], bool]) -> list[Line]:
    """The lines that a replay must run."""
    used, kept = {*variables(results)}, []
    for line in reversed(lines):
        if not line.is_pure or any(made in used and not is_hoisted(made) for made in variables([line.result])):
            used.update(variables([line.args, *line.kwargs.values()]))
            kept.append(line)
    return kept[::-1]


def _retyped(base: Tensor, form: TensorMeta) -> Tensor:
    return view_of(base.untyped_storage(), form)


class _Source:
    """The function's text so far. All in it is names and integers of our own making."""

    def __init__(self, is_hoisted: Callable[[Any], bool]) -> None:
        self.is_hoisted, self.scope = is_hoisted, dict[str, Any](__name__=__name__)
        self.statements: list[tuple[str, list[str]]] = []  # each with the variables that it reads or sets
        self._names: dict[Ref | Handle, str] = {}
        self._bases: dict[Memory, Ref] = {}  # the tensor that the other views of each memory are taken from
        self._hoisted: dict[Memory, torch.UntypedStorage] = {}
        self._numbers = itertools.count()

    def constant(self, value: object) -> str:
        self.scope[name := f"c{next(self._numbers)}"] = value
        return name

    def target(self, value: Any, used: list[str]) -> str:
        """The code that a result is assigned to. Its variables are added to `used`."""
        if type(value) is tuple:
            return "(" + "".join(f"{self.target(item, used)}, " for item in value) + ")"
        if value is None or (isinstance(value, Ref) and self.is_hoisted(value.memory)):
            return "_"
        if isinstance(value, Ref):
            self._bases.setdefault(value.memory, value)
        self._names.setdefault(value, name := f"v{next(self._numbers)}")
        used.append(name)
        return name

    def expression(self, value: Any, used: list[str]) -> str:
        """The code for an operand. Its variables are added to `used`, and statements for its views at once."""
        if type(value) is tuple:
            return "(" + "".join(f"{self.expression(item, used)}, " for item in value) + ")"
        if not isinstance(value, Ref | Handle):
            return repr(value) if value is None or type(value) in (bool, int) else self.constant(value)
        if isinstance(value, Ref) and value not in self._names:
            self._add_view(value)
        if self._names[value] not in self.scope:
            used.append(self._names[value])
        return self._names[value]

    def _add_view(self, ref: Ref) -> None:
        memory, form = ref
        assert form
        if memory.storage is not None and self.is_hoisted(memory):
            if memory not in self._hoisted:
                self._hoisted[memory] = memory.storage.clone()
            self._names[ref] = self.constant(view_of(self._hoisted[memory], form))
            return
        used, base = list[str](), self._bases[memory]
        assert base.form
        if (form.dtype, form.conj, form.neg) == (base.form.dtype, base.form.conj, base.form.neg):
            text = f"{self.expression(base, used)}.as_strided({form.shape}, {form.strides}, {form.offset})"
        else:
            text = f"{self.constant(_retyped)}({self.expression(base, used)}, {self.constant(form)})"
        self.statements.append((f"{self.target(ref, used)} = {text}", used))

    def add(self, line: Line) -> None:
        used: list[str] = []
        given = [self.expression(arg, used) for arg in line.args]
        given += [f"{key}={self.expression(arg, used)}" for key, arg in line.kwargs.items()]
        text, count = f"{self.constant(_callable(line))}({', '.join(given)})", len(used)
        target = self.target(line.result, used)
        if len(used) > count and "_" in target:
            used.append("_")  # it may hold a result that nothing needs
        self.statements.append((f"{target} = {text}" if len(used) > count else text, used))

    def function(self, parameters: Sequence[str], results: tuple[Any, ...]) -> Callable[..., tuple[Tensor, ...]]:
        ending = f"return {self.expression(results, returned := list[str]())}"
        last_use = {name: at for at, (_, used) in enumerate(self.statements) for name in used}
        last_use |= dict.fromkeys(returned, -1)
        body = []
        for at, (text, used) in enumerate(self.statements):
            dead = [name for name in dict.fromkeys(used) if last_use[name] == at or name == "_"]
            body += [text, f"del {', '.join(dead)}"] if dead else [text]
        source = "\n    ".join([f"def replay({', '.join(parameters)}):", *body, ending])
        exec(compile(source, "<captured step>", "exec"), self.scope)
        return self.scope.pop("replay")


def _kind(value: Any) -> object:
    """All about an operand by which a binding chooses among its overloads."""
    form = value.form if isinstance(value, Ref) else value
    return (form.dtype, not form.shape) if isinstance(form, TensorMeta | Tensor) else type(value)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, Ref | Tensor):
        return value
    form = value.form if isinstance(value, Ref) else value
    return torch.empty(1, device="meta") if form is None else torch.empty(form.shape, dtype=form.dtype, device="meta")


_quickest: dict[object, Callable[..., Any]] = {}  # by op and kinds of operands


def _callable(line: Line) -> Callable[..., Any]:
    op, args, kwargs, *_ = line
    if not isinstance(op, private.Op):
        return op
    if (key := (op, *kwargs, mapped(_kind, (args, *kwargs.values())))) not in _quickest:
        options = {name: mapped(_stand_in, value) for name, value in kwargs.items()}
        _quickest[key] = private.quickest_call(op, mapped(_stand_in, args), options)
    return _quickest[key]


def generate(script: Script, results: Sequence[Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """The function from the script's parameters to these tensors.

    Small constants and buffers are hoisted out of it, with all their views, unless the caller gets them.
    """
    returned = tuple(map(script.operand, results))
    escaping = {*variables(returned)}

    def is_hoisted(made: Memory | Handle) -> bool:
        return isinstance(made, Memory) and made.may_last and made not in escaping

    with torch.inference_mode(False):
        source = _Source(is_hoisted)
        parameters = [source.target(parameter, []) for parameter in script.parameters]
        for line in _needed(script.lines, returned, is_hoisted):
            source.add(line)
        return source.function(parameters, returned)
