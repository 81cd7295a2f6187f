"""A rank's plain kernels and rounds of messages, as a list of calls.

Tensors are known by their memory and their form, so a chain of views is one call at most, and a view of memory that
outlives the step, such as a transposed weight, is none.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..tensor.spec import TensorMeta

Tensor = torch.Tensor

# Memory of at most so many bytes may be made once for all replays: tables, and the buffers of small messages.
MOST_HOISTED = 1 << 14


class Handle:
    """What a line gives and a later one takes, if it is no tensor."""


@dataclass(eq=False)
class Memory:
    """A storage that the script is given or makes."""

    watcher: object  # forgets it when it is freed, since another may then get its id
    is_constant: bool = False  # its values follow from no tensor outside, and no line has written it so far
    storage: torch.UntypedStorage | None = None  # of a small constant or buffer
    is_buffer: bool = False  # it is made without values
    is_written: bool = False

    @property
    def may_last(self) -> bool:
        return self.storage is not None and (self.is_buffer or self.is_constant)


class Ref(NamedTuple):
    """A tensor in such memory. Any other tensor in a line is an alias of memory that lasts."""

    memory: Memory
    form: TensorMeta | None  # None if it has no strides


class Line(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    is_pure: bool = False  # it does nothing but make its results


def memory_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _form(tensor: Tensor) -> TensorMeta | None:
    return TensorMeta.of(tensor) if tensor.layout == torch.strided else None


def view_of(storage: torch.UntypedStorage, form: TensorMeta) -> Tensor:
    view = torch.empty(0, dtype=form.dtype, device=form.device).set_(storage, form.offset, form.shape, form.strides)
    private.set_lazy_bits(view, form.conj, form.neg)
    return view


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to an argument or a result, or to each element of it. Lists become tuples."""
    return tuple(mapped(function, item) for item in value) if type(value) in (list, tuple) else function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _ignores_values(op: private.Op) -> bool:
    """Whether the op takes only the shape, the dtype and the device of its operand."""
    name = op.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


class Script:
    """The lines so far. Memory that it was neither given nor has made is taken to last."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.parameters: list[Ref] = []
        self._memories: dict[int, Memory] = {}
        self._lasting: dict[tuple[int, TensorMeta | None], Tensor] = {}
        self._written: set[int] = set()  # of the memory that lasts

    def knows(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is given or made anew in each call."""
        return id(memory_of(tensor)) in self._memories

    def take(self, tensor: Tensor) -> None:
        """Add a parameter."""
        self.parameters.append(self._made(tensor))

    def _made(self, tensor: Tensor) -> Ref:
        key, memories = id(memory := memory_of(tensor)), self._memories
        if key not in memories:
            memories[key] = Memory(weakref.ref(memory, lambda _: memories.pop(key, None)))
        return Ref(memories[key], _form(tensor))

    def operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        key, form = id(memory_of(value)), _form(value)
        if key in self._memories:
            return Ref(self._memories[key], form)
        if (key, form) not in self._lasting:  # the alias keeps the memory alive, and with it its id
            with torch.inference_mode(False):
                self._lasting[key, form] = value if form is None else view_of(value.untyped_storage(), form)
        return self._lasting[key, form]

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Line:
        """A line that calls the function, for `add` or `add_op`."""
        return Line(function, mapped(self.operand, args), {k: mapped(self.operand, v) for k, v in kwargs.items()})

    def add(self, line: Line, result: Handle | None = None, at: int | None = None) -> None:
        self.lines.insert(len(self.lines) if at is None else at, line._replace(result=result))

    def note_written(self, operands: Any) -> None:
        for operand in leaves(operands):
            if isinstance(operand, Ref):
                operand.memory.is_constant, operand.memory.is_written = False, True
            elif isinstance(operand, Tensor):
                self._written.add(id(memory_of(operand)))

    def writes(self, memory: object) -> bool:
        """Whether a line writes it, which torch does not count under inference mode or through `.data`."""
        return self._memories[id(memory)].is_written if id(memory) in self._memories else id(memory) in self._written

    def add_literal(self, tensor: Tensor) -> None:
        """Add a tensor that has been filled from Python's numbers."""
        line = self.call(Tensor.clone, tensor.clone())
        self._add_kernel(line._replace(is_pure=True), tensor, is_constant=True)

    def add_op(self, line: Line, result: Any) -> None:
        """Add a line whose function is an op, which has given this result."""
        op: Any = line.function
        named = {**dict(zip(private.argument_names(op), line.args, strict=False)), **line.kwargs}
        self.note_written(written := [named.get(name) for name in private.maybe_written_arguments(op)])
        is_pure = op.namespace == "aten" and not written and result is not None  # another op may do anything besides
        is_pure = is_pure and torch.Tag.nondeterministic_seeded not in op.tags
        is_pure = is_pure and not named.get("pin_memory")  # a device may read it later
        if is_pure and "empty" in op.overloadpacket.__name__.split("_") and (form := _form(result)):
            options = {"dtype": form.dtype, "device": form.device}  # which let an operand be freed sooner
            line = Line(torch.empty_strided, (form.shape, form.strides), options, is_pure=True)
            return self._add_kernel(line, result, is_buffer=True)
        operands = (x for x in leaves([*named.values()]) if isinstance(x, Ref | Tensor))
        is_constant = _ignores_values(op) or all(isinstance(x, Ref) and x.memory.is_constant for x in operands)
        self._add_kernel(line._replace(is_pure=is_pure), result, is_constant=is_pure and is_constant)

    def _add_kernel(self, line: Line, result: Any, is_constant: bool = False, is_buffer: bool = False) -> None:
        def target(value: Any) -> Ref | None:
            if not isinstance(value, Tensor) or (id(memory_of(value)), _form(value)) in self._lasting:
                return None
            is_new, ref = not self.knows(value), self._made(value)
            if is_new and ref.form and (is_constant or is_buffer) and private.has_memory(value):
                ref.memory.is_constant, ref.memory.is_buffer = is_constant, is_buffer
                ref.memory.storage = memory_of(value) if memory_of(value).nbytes() <= MOST_HOISTED else None
            return ref if is_new else None

        self.lines.append(line._replace(result=mapped(target, result)))


def variables(values: Sequence[Any]) -> Iterator[Memory | Handle]:
    """The memory and the handles that these operands or results refer to."""
    for value in leaves(values):
        if isinstance(value, Ref | Handle):
            yield value.memory if isinstance(value, Ref) else value
