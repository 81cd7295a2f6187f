"""Records what constructors do under `torch.device("meta")`, so that `meta_init` can do it again with values.

A module on the meta device has lost its initialisation, and `reset_parameters` does not bring back what its parent's
constructor did to it, nor the order of the draws. The calls of torch's functions say both. They are noted by the
storages that they read and write, which makes views, `.data` and `nn.Parameter` need no case of their own.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import numbers
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import patches, private
from .._torch.private import pytree
from ..comm.environment import is_launched
from ..comm.mesh import any_meshes
from ..tensor.spec import TensorMeta

# A program that only looks at shapes pays for the recording too, so it is bounded.
MOST_STEPS, MOST_CONSTANT_BYTES = 200_000, 256 << 20

_IMMUTABLE = numbers.Number, np.generic, str, slice, range, types.NoneType, types.EllipsisType
_TORCHS = torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size
_IS_META, _DEVICE = (vars(Tensor.__base__)[name].__get__ for name in ("is_meta", "device"))

_serials = itertools.count()
_storages = WeakIdKeyDictionary()  # the `Storage` of each of torch's


class Irreproducible(Exception):
    """Its text completes "the constructor ..."."""


@dataclass(eq=False)
class Storage:
    """The memory that a tensor on the meta device would have."""

    nbytes: int
    recording: Recording


@dataclass(frozen=True)
class Placeholder:
    """Stands for a tensor on the meta device."""

    storage: Storage
    form: TensorMeta


@dataclass(eq=False)
class Step:
    """One call. Its arguments have placeholders for tensors on the meta device, and copies of others."""

    function: private.Function
    arguments: Any  # (args, kwargs)
    default_dtype: torch.dtype
    reads: list[Storage]
    writes: list[Storage]  # those that it makes included
    results: list[Placeholder | None]  # for each tensor that it returns, if that has a new storage


def placeholder_of(tensor: Tensor) -> Placeholder | None:
    storage = _storages.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
    return storage and Placeholder(storage, TensorMeta.of(tensor))


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def generator_state(seed: int | None = None) -> bytes:
    """The state of the CPU's generator, or the one that `seed` would give it."""
    with private.no_torch_function(), private.no_dispatch():
        generator = torch.default_generator if seed is None else torch.Generator().manual_seed(seed)
        return generator.get_state().numpy().tobytes()


def _callers() -> Iterator[types.FrameType]:
    """The frames round the present call of a torch function, from the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not globals() and frame.f_code.co_name != "__torch_function__":
            yield frame


def _in_constructor() -> bool:
    return any(f.f_code.co_name == "__init__" and isinstance(f.f_locals.get("self"), nn.Module) for f in _callers())


@dataclass
class BlockEnd:
    """The generator at the end of a block."""

    state: bytes = b""  # as it was, since calls on the meta device draw nothing
    replayed: Tensor | None = None  # as it would have been, once a replay has found that
    is_reseeded: bool = False  # before the next block


class Latest:
    end = BlockEnd()

    @staticmethod
    def seeded() -> None:
        Latest.end.is_reseeded = True


class Recording:
    """The calls of one `with` block, and of earlier blocks whose tensors it used. It never makes a call fail."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.steps: list[Step] = []
        self.generator = generator_state()  # which no call on the meta device moves
        self.start, self.ending = torch.get_rng_state(), BlockEnd()
        # The block whose draws this one's would have followed, if nothing came between them.
        self.follows = Latest.end if Latest.end.state == self.generator and not Latest.end.is_reseeded else None
        self.first_state: Tensor | None = None  # from which the steps were first replayed
        self._problem: str | None = None
        self._counters: list[Tensor] = []  # share the counts of writes with the tensors that were made or written
        self._writes: int | None = None  # their total, once the block has ended
        self._constant_bytes, self._is_busy = 0, False

    @property
    def problem(self) -> str | None:
        """What keeps the steps from giving the values that the block would have given on the CPU."""
        if self._writes is not None and self._writes != sum(map(private.write_count, self._counters)):
            return "has ended, and a tensor was written after the `with` block"
        return self._problem

    def call(self, run: private.Function, function: private.Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Note the call of `function`, which `run` makes."""
        if self._is_busy:  # in nested blocks, each context hears of it
            return run()
        tensors, counts, given = [], [], {}
        with self._noting():
            tensors = [t for t in tensors_in((args, kwargs)) if not nn.parameter.is_lazy(t)]
            counts = list(map(private.write_count, tensors))
            given = {id(t): placeholder_of(t) for t in tensors if t.is_meta}  # before the call reshapes them
        self._is_busy = True
        try:
            result = run()
        finally:
            self._is_busy = False
        with self._noting():
            if function in (_IS_META, _DEVICE):
                self._note_question(function, args[0])
            elif function is Tensor.__deepcopy__:
                self._note(Tensor.clone, (args[:1], {}), given, [], result)
            else:
                # Norms update their running statistics without counting that as a write.
                is_norm = getattr(function, "__name__", "").endswith(("batch_norm", "instance_norm"))
                written = [t for t, count in zip(tensors, counts) if is_norm or private.write_count(t) != count]
                self._note(function, (args, kwargs), given, written, result)
        return result

    def seeded(self, seed: int) -> None:
        with self._noting():
            self._check_generator()
            self.steps.append(Step(torch.default_generator.manual_seed, ((seed,), {}), torch.float32, [], [], []))
            self.generator = generator_state(seed)

    def refuse(self, reason: str) -> None:
        self._problem = self._problem or reason

    def end(self) -> None:
        self.ending.state, Latest.end = self.generator, self.ending
        with self._noting():
            self._check_generator()
            self._writes = sum(map(private.write_count, self._counters))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            with private.no_torch_function():
                yield
        except Exception as error:
            reason = str(error) if isinstance(error, Irreproducible) else f"makes a call that is not recorded ({error})"
            self.refuse(reason)

    def _check_generator(self) -> None:
        if generator_state() != self.generator:
            raise Irreproducible("draws random numbers on the CPU, or sets the generator's state")

    def _note_question(self, function: private.Function, tensor: Tensor) -> None:
        """Code that asks whether a tensor has values may skip its initialisation, as some of torch's own does."""
        frame = next(_callers())
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if not tensor.is_meta or (function == _DEVICE and "meta" not in code.co_consts):
            return
        if module == nn.init.__name__:
            arguments = {name: frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
            given = {id(tensor): placeholder_of(tensor)}
            self._note(frame.f_globals[code.co_name], ((), arguments), given, [tensor], None)
        elif not module.startswith("torch.") and _in_constructor():
            raise Irreproducible(f"asks whether a tensor is on the meta device, at {code.co_filename}:{frame.f_lineno}")

    def _note(
        self,
        function: private.Function,
        arguments: Any,
        given: dict[int, Placeholder | None],
        written: list[Tensor],
        result: Any,
    ) -> None:
        operands = {id(tensor.untyped_storage()) for tensor in tensors_in(arguments) if id(tensor) in given}
        returned = [t for t in tensors_in(result) if not nn.parameter.is_lazy(t)]
        made = {id(t): t for t in returned if t.is_meta and not {id(t.untyped_storage())} & operands}
        made = {key: tensor for key, tensor in made.items() if tensor.untyped_storage() not in _storages}
        if not (made or (written and given)):  # a view, a question, or a call on the CPU
            return
        for tensor in made.values():  # whatever follows, so that the refusal can name its reason
            if (storage := tensor.untyped_storage()) not in _storages:
                _storages[storage] = Storage(storage.nbytes(), self)
        reads = list(dict.fromkeys(placeholder.storage for placeholder in given.values() if placeholder))
        for recording in dict.fromkeys(storage.recording for storage in reads):
            self._absorb(recording)
        if self._problem:
            return
        if None in given.values():
            raise Irreproducible('uses a tensor that was put on the meta device outside `with torch.device("meta")`')
        self._check_generator()
        if not all(tensor.is_meta for tensor in written):
            raise Irreproducible("writes values from the meta device into a tensor on another")
        if torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"):
            raise Irreproducible("runs under inference mode or autocast")
        if len(self.steps) == MOST_STEPS:
            raise Irreproducible(f"makes more than {MOST_STEPS:,} calls")
        changed = [*written, *made.values()]
        self._counters += map(private.write_counter, changed)
        writes = list(dict.fromkeys(_storages[tensor.untyped_storage()] for tensor in changed))
        results = [placeholder_of(tensor) if id(tensor) in made else None for tensor in returned]
        kept = pytree.tree_map(lambda leaf: given.get(id(leaf)) or self._constant(leaf), arguments)
        self.steps.append(Step(function, kept, torch.get_default_dtype(), reads, writes, results))

    def _constant(self, leaf: Any) -> Any:
        """An argument as it is now, for a call on the CPU."""
        if isinstance(leaf, str | torch.device) and str(leaf) == "meta":
            return torch.device("cpu")
        if isinstance(leaf, (*_IMMUTABLE, *_TORCHS)):
            return leaf
        if not isinstance(leaf, Tensor | np.ndarray):
            raise Irreproducible(f"passes a {type(leaf).__name__} to one of torch's functions")
        self._constant_bytes += leaf.nbytes
        if self._constant_bytes > MOST_CONSTANT_BYTES:
            raise Irreproducible(f"takes more than {MOST_CONSTANT_BYTES >> 20} MB from tensors that have values")
        return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.copy(leaf)

    def _absorb(self, earlier: Recording) -> None:
        if earlier is self:
            return
        self._problem = earlier._problem = self._problem or earlier.problem
        if self._problem:
            return
        if earlier.serial < self.serial:
            self.serial, self.start, self.follows = earlier.serial, earlier.start, earlier.follows
        self.first_state = earlier.first_state
        self.steps[:0] = earlier.steps
        self._counters += earlier._counters
        for step in earlier.steps:
            for storage in step.writes:
                storage.recording = self


def _is_in_a_job() -> bool:
    """Whether this process may come to parallelize a model. Any other keeps torch's speed."""
    return any_meshes() or dist.is_initialized() or is_launched()


patches.record_on_meta(Recording, _is_in_a_job, Latest.seeded)
