"""Watches one real call, and writes its kernels and messages into a script."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from .._torch import private
from ..callsite import call_site
from ..comm import transport
from ..tensor.base import ShardTensorBase
from ..tensor.spec import TensorMeta
from .script import Handle, Script, memory_of

Tensor = torch.Tensor
aten = torch.ops.aten

_PLAIN = (Tensor, torch.nn.Parameter)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _reads_values(op: private.Op, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return op is aten._linalg_check_errors.default or not _READS_VALUES.isdisjoint(op.tags)


def _start(blank: transport.Round, sends: Any, receives: Any) -> transport.Work:
    return transport.Work(transport.Round(blank.kind, sends, receives, *blank[3:]))


def _random_states() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _set_random_states(states: Sequence[Tensor]) -> None:
    for set_state, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), states, strict=False):
        set_state(state)


class Recorder(private.RecordingMode, transport.CommHook):
    """Lets ops on ShardTensors pass, and notes those on their pieces. A `problem` ends that, but not the call."""

    def __init__(self, script: Script, outer: Collection[int], generators: Sequence[torch.Generator]) -> None:
        """`outer` has the ids of the memory of the tensors from outside that are watched, as the `generators` are."""
        super().__init__()
        self.script, self.outer = script, outer
        self.generators = [*generators, torch.default_generator]
        self.problem: str | None = None
        self.in_flight = 0
        self.indices: dict[int, object] = {}  # the memory of those whose values are assumed, by its id
        self.assumptions: list[Callable[[], bool]] = []
        self._grad_mode = False  # that the script has come to
        self._states = [(0, _random_states())]  # those that the generators had before some lines

    def refuse(self, reason: str) -> None:
        if self.problem is None:
            where = call_site()
            self.problem = f"{reason}, at {where.place}: {where.source}"

    def assume(self, indices: Sequence[Tensor], holds: Callable[[], bool], effect: Callable[[], None]) -> None:
        memories = [] if self.problem else list(map(memory_of, indices))
        if not all(id(memory) in self.outer for memory in memories):
            self.refuse("what it sends depends on an index that it computes. Compute the index outside")
        self.indices |= {id(memory): memory for memory in memories}
        self.assumptions.append(holds)
        self.repeat(effect)

    def repeat(self, effect: Callable[[], None]) -> None:
        self.script.add(self.script.call(effect))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, ShardTensorBase) for kind in types):
            return NotImplemented
        if self.problem or func.namespace == "profiler":
            return func(*args, **kwargs)
        with private.no_torch_function():
            # Below autograd a composite op comes whole, though it may copy like `reshape`, or read a value.
            if private.is_composite(func) and not private.has_own_kernel(func):
                with self:
                    return private.composite_kernel(func)(*args, **kwargs)
            return self._record(func, args, kwargs)

    def _record(self, op: private.Op, args: Any, kwargs: Any) -> Any:
        script = self.script
        leaves = private.pytree.tree_leaves((args, kwargs))
        self._check(op, args, tensors := [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        for generator in (leaf for leaf in leaves if isinstance(leaf, torch.Generator)):
            known = map(private.identity_of, (*self.generators, *torch.cuda.default_generators))
            if private.identity_of(generator) not in known:
                self.refuse("it draws from a generator that no variable or attribute leads to")
        if op is aten.lift_fresh.default:  # `torch.tensor` has filled it unseen
            script.add_literal(args[0])
        is_meta = kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in tensors)
        if (
            self.problem
            or op.is_view
            or torch.Tag.inplace_view in op.tags
            or op is aten._unsafe_view.default
            or is_meta
        ):
            return op(*args, **kwargs)
        if draws := torch.Tag.nondeterministic_seeded in op.tags:
            self.follow_generators()
        forms = [TensorMeta.of(tensor) for tensor in tensors if tensor.layout == torch.strided]
        if self._grad_mode != torch.is_grad_enabled():  # some kernels keep more for a backward pass
            self._grad_mode = not self._grad_mode
            script.add(script.call(torch.set_grad_enabled, self._grad_mode))
        line = script.call(op, *args, **kwargs)
        try:
            result = op(*args, **kwargs)
        except Exception:
            self.refuse("an op fails, and might not for other values")
            raise
        if forms != [TensorMeta.of(tensor) for tensor in tensors if tensor.layout == torch.strided]:
            self.refuse("it resizes a tensor")
        script.add_op(line, result)
        if draws:
            self._states.append((len(script.lines), _random_states()))
        return result

    def _check(self, op: private.Op, args: Any, tensors: Sequence[Tensor]) -> None:
        if "c10d" in op.namespace or any(type(tensor) not in _PLAIN for tensor in tensors):
            self.refuse("it uses torch.distributed or a tensor subclass, as DDP and sharded parameters do")
        elif any(tensor.is_sparse or tensor.is_nested or tensor.is_quantized for tensor in tensors):
            self.refuse("it uses a sparse, nested or quantised tensor")
        elif _reads_values(op, args):
            self.refuse("it reads a value, or has a shape that depends on one")
        elif op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
            self.refuse("it resizes a tensor")
        for tensor in () if self.problem else tensors:
            if tensor.requires_grad and not self.script.knows(tensor) and id(memory_of(tensor)) not in self.outer:
                self.refuse("it uses a tensor that needs a gradient, and that no variable or attribute leads to")

    def follow_generators(self) -> None:
        """If the generators were put back to an earlier state, as checkpointing does, make the script do the same."""
        now = _random_states()
        if all(map(torch.equal, now, self._states[-1][1])):
            return
        if (at := next((at for at, states in self._states if all(map(torch.equal, now, states))), None)) is None:
            return self.refuse("it sets the state of a generator")
        script = self.script
        script.add(script.call(_random_states), saved := Handle(), at)
        script.add(script.call(_set_random_states, saved))
        self._states = [(line + (line > at), states) for line, states in self._states] + [(len(script.lines), now)]

    def start(self, round: transport.Round) -> tuple[Handle, Any]:
        work = Handle()
        self.in_flight += 1
        with private.outside_tracing():
            if not self.problem:
                blank = round._replace(sends=(), receives=(), site=call_site())
                self.script.add(line := self.script.call(_start, blank, [*round.sends], [*round.receives]), work)
                self.script.note_written(line.args[-1])
            return work, self.inner.start(round)

    def wait(self, round: transport.Round, handle: tuple[Handle, Any]) -> None:
        self.script.add(self.script.call(transport.Work.wait, handle[0]))
        self.in_flight -= 1
        with private.outside_tracing():
            self.inner.wait(round, handle[1])

    @contextlib.contextmanager
    def guarding_conversions(self) -> Iterator[None]:
        """`torch.tensor([x, y])` reads its elements by these methods, with dispatch switched off."""

        def guarded(convert: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
            def method(tensor: Tensor) -> Any:
                if private.recording() is self:
                    self.refuse("it reads a value")
                return convert(tensor)

            return method

        with contextlib.ExitStack() as stack:
            for name in ("__float__", "__int__", "__index__", "__complex__", "__bool__"):
                setattr(Tensor, name, guarded(getattr(Tensor, name)))
                stack.callback(delattr, Tensor, name)
            yield
