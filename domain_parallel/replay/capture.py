"""`capture`: record a rank's step once, and replay it without dispatch, autograd or modules."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from .. import errors
from .._torch import private
from .._torch.private import pytree
from ..callsite import call_site
from ..comm import transport
from ..dispatch import saved_specs
from ..tensor.base import ShardTensorBase, wrap
from ..tensor.spec import Spec
from ..tensor.storage import ShardStorage
from ..tensor.view_plan import View
from .codegen import generate
from .python_state import IMMUTABLE, Executed, Snapshot, Unreplayable, as_key
from .recorder import Recorder
from .script import Script, memory_of

Tensor = torch.Tensor
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_RECORDINGS = 16  # of one function. After so many in a row that are never replayed, it takes a pause.
PAUSE = 1000  # calls
MOST_KINDS = 256  # of calls, by which it remembers what it has seen
ATTEMPTS = 2  # for one kind of call, since a first recording may meet code or a cache that is new


def _root(tensor: ShardTensorBase) -> ShardStorage:
    return tensor._value.root or tensor._value


def _piece(tensor: Tensor) -> Tensor:
    """All that this rank holds of a tensor and its aliases."""
    return _root(tensor).piece if isinstance(tensor, ShardTensorBase) else tensor


def _signature(tensor: Tensor | None) -> Hashable:
    """All about a tensor that decides what runs, but for its values."""
    if tensor is None:
        return None
    if not isinstance(tensor, ShardTensorBase):
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Unreplayable("it uses a tensor subclass or a sparse tensor, as sharded parameters are")
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
        return geometry, tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, tensor.is_inference()
    value, root = tensor._value, _root(tensor)
    if root.spec.layout.partial or not value.is_plain_piece:
        raise Unreplayable("it uses a pending sum, a tensor that is not computed yet, or a view that has moved data")
    return value.spec.form, root.spec, root.keeps_layout, tensor.requires_grad, _signature(root.piece)


def _modes() -> Hashable:
    """The settings outside the function that decide what it runs."""
    autocasts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    stream = torch.cuda.is_initialized() and torch.cuda.current_stream().stream_id  # which orders the use of buffers
    return (
        *autocasts,
        attention,
        grad_modes,
        stream,
        torch.get_default_dtype(),
        errors.is_strict(),
        saved_specs.state.ranks,
    )


class _Made(NamedTuple):
    """A tensor that a replay gives: which of the script's results it is, and how that is a ShardTensor's piece."""

    at: int
    spec: Spec | None = None
    keeps_layout: bool = False
    views: Sequence[View] = ()

    def build(self, pieces: Sequence[Tensor], roots: dict[int, ShardStorage]) -> Tensor:
        if self.spec is None:
            return pieces[self.at]
        root = roots.setdefault(self.at, ShardStorage(self.spec, pieces[self.at]))
        root.keeps_layout = self.keeps_layout
        return wrap(functools.reduce(ShardStorage.viewed, self.views, root))


def _results(script: Script, inputs: Collection[int], values: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """The script's results, and `values` with a `_Made` for each tensor. `inputs` has the ids of their memory."""
    pieces: dict[int, Tensor] = {}  # by id

    def made(value: Any) -> Any:
        if not isinstance(value, Tensor):
            if not isinstance(value, IMMUTABLE):
                raise Unreplayable(f"it returns a {type(value).__name__}, which is no tensor, number or text")
            return value
        if value.requires_grad:
            raise Unreplayable("it returns a tensor that needs a gradient. Call backward() inside, and detach it")
        if isinstance(value, ShardTensorBase) and not value._value.fresh().is_plain_piece:
            raise Unreplayable("it returns a tensor that is not computed yet, or that is a copy of moved data")
        if not script.knows(piece := _piece(value)) or id(memory_of(piece)) in inputs:
            raise Unreplayable("it returns a tensor that it has not made, or a view of one")
        pieces[id(piece)] = piece
        at = list(pieces).index(id(piece))
        if not isinstance(value, ShardTensorBase):
            return _Made(at)
        return _Made(at, _root(value).spec, _root(value).keeps_layout, value._value.views)

    described = list(map(made, values))
    return list(pieces.values()), described


class _Recording:
    """One kind of call. It is run once, to `record` it, and then serves the calls that it `fits`."""

    def __init__(self, key: Hashable, state: Snapshot, given: Sequence[Tensor]) -> None:
        self.key, self.state, self._outer = key, state, self._describe(state.tensors)
        if torch.is_grad_enabled() and not all(tensor.is_leaf for tensor in (*state.tensors, *given)):
            raise Unreplayable("it uses a tensor whose gradient would go on into a graph outside it")
        self._trained = [tensor for tensor in state.tensors if tensor.requires_grad and tensor.is_leaf]
        self._lasting = {id(memory): memory for memory in map(memory_of, map(_piece, state.tensors))}
        self._inputs_like = self._describe_inputs(self._inputs(given))

    @staticmethod
    def _describe(tensors: Sequence[Tensor]) -> list[object]:
        return [(_signature(t), _piece(t).data_ptr(), private.gradient_hooks(t)) for t in tensors]

    def _leaves(self, given: Sequence[Tensor]) -> list[Tensor]:
        return [*self._trained, *(tensor for tensor in given if tensor.requires_grad and tensor.is_leaf)]

    def _inputs(self, given: Sequence[Tensor]) -> list[Tensor | None]:
        """The tensors that may be others in each call: the arguments, and the gradients that are there already."""
        return [*given, *(leaf.grad for leaf in self._leaves(given))]

    def _describe_inputs(self, inputs: Sequence[Tensor | None]) -> object:
        """Their signatures, and which of them share memory, with each other or with a tensor that lasts."""
        signatures, first = tuple(map(_signature, inputs)), dict[int, int]()
        memories = [id(memory_of(_piece(tensor))) for tensor in inputs if tensor is not None]
        return signatures, [key if key in self._lasting else first.setdefault(key, len(first)) for key in memories]

    def change(self, given: Sequence[Tensor]) -> str | None:
        """What keeps it from serving a call of its key, in words."""
        if self._describe_inputs(self._inputs(given)) != self._inputs_like:
            return "an index" if self._assumptions else "which gradients there are"
        if not all(holds() for holds in self._assumptions):
            return "an index"
        return self.state.change() or (
            "a tensor's memory" if self._describe(self.state.tensors) != self._outer else None
        )

    def record(self, call: Callable[[], Any], given: Sequence[Tensor], executed: Executed) -> tuple[Any, str | None]:
        """Make the call. Gives its result, and why it cannot be replayed, if it cannot."""
        with private.no_torch_function():
            script, inputs, before = Script(), self._inputs(given), self._describe(given)
            present = [tensor for tensor in inputs if tensor is not None]
            for tensor in present:
                script.take(_piece(tensor))
            watched = [*self.state.tensors, *present]
            counts, memories = list(map(_write_counts, watched)), {id(memory_of(_piece(t))) for t in present}
        recorder = Recorder(script, {*self._lasting, *memories}, self.state.generators)
        with recorder, transport.using(recorder), executed.watching(recorder.refuse), recorder.guarding_conversions():
            result = call()
        with private.no_torch_function():
            recorder.follow_generators()
            if problem := recorder.problem or ("it leaves a message in flight" if recorder.in_flight else None):
                return result, problem
            self._written = [at for at, tensor in enumerate(watched) if _write_counts(tensor) != counts[at]]
            self._ranks, (values, self._tree) = saved_specs.state.ranks, pytree.tree_flatten(result)
            pairs = zip(self._leaves(given), inputs[len(given) :], strict=False)
            grads = {at: leaf.grad for at, (leaf, old) in enumerate(pairs) if leaf.grad is not old}
            try:
                if changed := self.state.change():
                    raise Unreplayable(f"it changes {changed}, which a replay would not do")
                if self._describe([*self.state.tensors, *given]) != [*self._outer, *before]:
                    raise Unreplayable("it changes the cut, the shape or the memory of a tensor from outside")
                if any(map(script.writes, recorder.indices.values())):
                    raise Unreplayable("what it sends depends on an index that it writes")
                pieces, self._made = _results(script, memories, [*values, *grads.values()])
            except Unreplayable as reason:
                return result, str(reason)
            self._lasting |= recorder.indices  # an argument that has served as an index must be the same again
            self._assumptions, self._inputs_like = recorder.assumptions, self._describe_inputs(inputs)
            # Results that are aliases must count each other's writes, as views do.
            has_aliases = len({id(memory_of(piece)) for piece in pieces}) < len(pieces)
            self._tracking = contextlib.nullcontext if has_aliases else private.untracked_views
            self._new_grads, self._run = list(grads), generate(script, pieces)
        return result, None

    def replay(self, given: Sequence[Tensor]) -> Any:
        present = [tensor for tensor in self._inputs(given) if tensor is not None]
        with torch.no_grad(), private.below_autograd():
            with self._tracking():
                pieces, roots = self._run(*map(_piece, present)), dict[int, ShardStorage]()
            values = [made.build(pieces, roots) if type(made) is _Made else made for made in self._made]
        count, leaves, watched = self._tree.num_leaves, self._leaves(given), [*self.state.tensors, *present]
        for at, grad in zip(self._new_grads, values[count:], strict=True):
            leaves[at].grad = grad
        written = [watched[at] for at in self._written]
        torch.autograd.graph.increment_version(written)
        for tensor in written:
            if isinstance(tensor, ShardTensorBase):
                _root(tensor).count_write()
        saved_specs.state.ranks = self._ranks
        return self._tree.unflatten(values[:count])


def _write_counts(tensor: Tensor) -> tuple[int, int]:
    return private.write_count(tensor), _root(tensor).version if isinstance(tensor, ShardTensorBase) else 0


class Captured:
    """A function with its recordings. `warn` hears once why it runs eagerly, if it does."""

    def __init__(self, function: Callable[..., Any], warn: Callable[[str], None]) -> None:
        self.__wrapped__, self.warn, self.executed = function, warn, Executed()
        self.recordings: list[_Recording] = []  # the last used first
        self.failures: dict[Hashable, int] = {}  # for each kind of call that has been seen
        self.unused, self.has_warned = 0, False  # recordings since the last replay
        self._busy = threading.Lock()  # a recording's buffers serve one call at a time

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _may_replay() or not self._busy.acquire(blocking=False):
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._call(args, kwargs)
        finally:
            self._busy.release()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = functools.partial(self.__wrapped__, *args, **kwargs)
        leaves, tree = pytree.tree_flatten((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        try:
            with private.no_torch_function():
                key = tree, _modes(), *(_signature(x) if isinstance(x, Tensor) else as_key(x) for x in leaves)
                changes = []
                for recording in (recording for recording in self.recordings if recording.key == key):
                    changes.append(recording.change(given))
                    if changes[-1] is None:
                        return self._replay(recording, given)
                fresh = self._prepare(key, leaves, given)
        except Unreplayable as reason:
            fresh = None
            self._warn(str(reason))
        if fresh is None:
            return call()
        known, is_warm = self.executed.scopes.keys() | set(), key in self.failures
        result, problem = fresh.record(call, given, self.executed)
        after, tree_after = pytree.tree_flatten((args, kwargs))
        if tree_after != tree or not all(map(operator.is_, after, leaves)):
            problem = problem or "it changes a list or a dict among its arguments"
        self.failures[key] = self.failures.get(key, 0) + bool(problem)
        if self.failures[key] == ATTEMPTS:
            self._warn(str(problem))
        elif is_warm and not problem and known >= self.executed.scopes.keys():  # else its state was not all watched
            self.recordings = [fresh, *self.recordings[: MOST_RECORDINGS - 1]]
            self.failures[key], self.unused = 0, self.unused + 1
            if self.unused == MOST_RECORDINGS:
                self._warn(f"{changes[0] if changes else 'an argument'} changes before any recording is used")
        return result

    def _replay(self, recording: _Recording, given: Sequence[Tensor]) -> Any:
        self.recordings.remove(recording)
        self.recordings.insert(0, recording)
        self.unused = 0
        return recording.replay(given)

    def _prepare(self, key: Hashable, leaves: Sequence[Any], given: Sequence[Tensor]) -> _Recording | None:
        """None if the call is to run eagerly. The first of a kind does, since it may do what is done only once."""
        if self.unused >= MOST_RECORDINGS:  # what changes may settle, as after a warm-up
            self.unused = self.unused + 1 if self.unused < MOST_RECORDINGS + PAUSE else 0
            return None
        if len(self.failures) > MOST_KINDS:
            self.failures.clear()
            if not self.recordings:
                raise Unreplayable("no two calls have the same shapes and the same numbers as arguments")
        if key not in self.failures and self.executed.scopes:
            self.failures[key] = 0
            return None
        if self.failures.get(key, 0) >= ATTEMPTS:
            return None
        try:
            roots = [self.__wrapped__, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))]
            return _Recording(key, Snapshot(roots, self.executed), given)
        except Unreplayable:
            self.failures[key] = ATTEMPTS
            raise

    def _warn(self, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            self.warn(reason)


def _may_replay() -> bool:
    """Not within a compiler, a backward pass, a transform, another recording or a tool that watches each op."""
    if torch.compiler.is_compiling() or private.has_dispatch_mode() or private.inside_functorch():
        return False
    return private.graph_task() < 0 and not transport.current.watches_ops


def capture(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function replay its kernels and messages, from its third call of a kind on, instead of running its Python.

    Results, gradients, buffers and random draws are those of the function itself. It is recorded anew when the shapes,
    the other arguments, or the variables and attributes that it reads have changed. What cannot be replayed, such as
    reading a value, runs eagerly, with one warning.
    """

    def warn(reason: str) -> None:
        name, where = getattr(function, "__qualname__", type(function).__name__), call_site()
        warnings.warn_explicit(f"capture runs {name} eagerly, because {reason}.", UserWarning, where.file, where.line)

    captured = Captured(function, warn)

    @functools.wraps(function, updated=())
    def replaying(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return captured(*args, **kwargs)

    return replaying
