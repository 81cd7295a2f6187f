"""What a call reads of Python's state, so that a replay can tell whether any of that has changed.

A profiler notes the code that runs. From its globals and from the function, all that the names in this code could
reach is then noted: variables, attributes and the contents of containers.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import gc
import itertools
import numbers
import operator
import pathlib
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import nn

from .._torch import private
from ..api import auto_split
from ..autograd import agreement
from ..callsite import is_ours

IMMUTABLE = (numbers.Number, np.generic, str, bytes, range, slice, types.NoneType, types.EllipsisType, enum.Enum)
IMMUTABLE += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)  # type: ignore[assignment]
MOST_OBJECTS = 200_000

# These have no state that a replay would miss.
_INERT = (
    np.ufunc,
    np.dtype,
    re.Pattern,
    pathlib.PurePath,
    types.CodeType,
    types.GenericAlias,
    torch.library.CustomOpDef,
)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType)
_DESCRIPTORS += (type(vars(dis.Positions)["lineno"]),)  # type: ignore[assignment]  # that of a named tuple's field
_PURE_MODULES = {"builtins", "math", "cmath", "_operator", "_functools", "itertools", "collections", "_collections"}
_PURE_MODULES |= {"_abc", "_bisect", "_heapq", "_weakref", "re", "_sre", "_thread", "_warnings", "_contextvars", "sys"}
_READS_VALUES = {"tolist", "numpy", "_to_dlpack", "_to_dlpack_versioned"}
_UNSEEN = {"print", "open", "input", "data_ptr", "manual_seed", "seed", "set_state", "tensor_split"}
_UNSEEN_MODULES = {"torch.serialization", "torch.nn.utils.rnn"}  # like `tensor_split`, these read memory directly
_SETS_FLAG = re.compile("_set_.*(tf32|precision|deterministic|mkldnn_enabled|cudnn_enabled|cudnn_benchmark).*")
_COMMON = {*sys.stdlib_module_names, "numpy", "namedtuple"} - {"__main__"}
_MISSING = object()
# No replay repeats these: the comparison of the ranks, and the cutting of weights with its line in the log.
_ASIDE = {*agreement.ENTRIES, auto_split.AutoSplit._first_call.__code__}


class Unreplayable(Exception):
    """Its text completes "runs eagerly, because ..."."""


def _is_library(module: str | None) -> bool:
    """Whether its globals and classes can be taken not to change."""
    package = (module or "").partition(".")[0]
    return package in ("torch", "einops", "opt_einsum", "contextlib", "inspect", "builtins") or is_ours(module or "")


class Executed:
    """The code that calls have run, but for this library's."""

    def __init__(self) -> None:
        self.scopes: dict[types.CodeType, dict[str, Any]] = {}  # the globals of each

    @contextlib.contextmanager
    def watching(self, refuse: Callable[[str], None]) -> Iterator[None]:
        """Note the code that runs in the block, and `refuse` compiled functions whose work no recording would see."""

        aside = 0  # the depth in imports, and in `_ASIDE`

        def profile(frame: types.FrameType, event: str, function: Any) -> None:
            nonlocal aside
            code = frame.f_code
            if event in ("call", "return") and (code.co_name == "_find_and_load" or code in _ASIDE):
                aside += 1 if event == "call" else -1
            if aside or event not in ("call", "c_call") or not private.has_dispatch_mode():  # a plan or a kernel
                return
            module = frame.f_globals.get("__name__") or ""
            is_users = not _is_library(module) and not _serves_library(frame)
            if event == "call" and module in _UNSEEN_MODULES:
                refuse(f"it calls {module}, whose work cannot be recorded")
            elif event == "call" and (is_users or module.startswith("torch.")):
                self.scopes[frame.f_code] = frame.f_globals
            elif event == "c_call" and function.__name__ in _READS_VALUES and _owner(function).startswith("torch"):
                refuse("it reads a value")
            elif event == "c_call" and _SETS_FLAG.fullmatch(function.__name__) and not is_ours(module):
                refuse("it sets a flag of a backend")
            elif event == "c_call" and (is_users or function.__name__ == "manual_seed"):
                owner = _owner(function)
                if not (owner in _PURE_MODULES or owner.startswith("torch")) or function.__name__ in _UNSEEN:
                    refuse(f"it calls {function.__qualname__}, whose work cannot be recorded")

        before, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # or its callbacks, and the finalizers of others' objects, would pass for a part of the call
        sys.setprofile(profile)
        try:
            yield
        finally:
            getattr(before, "enable", functools.partial(sys.setprofile, before))()  # cProfile's is no function
            if collects:
                gc.enable()


def _serves_library(frame: types.FrameType | None) -> bool:
    """Whether the frame is Python's or NumPy's own, and torch or this library has called it."""
    while frame and (frame.f_globals.get("__name__") or "").partition(".")[0] in _COMMON:
        frame = frame.f_back
    return frame is None or _is_library(frame.f_globals.get("__name__"))


def _owner(function: Any) -> str:
    """The module that defines a compiled function or method."""
    if function.__module__ or function.__self__ is None:
        return function.__module__ or "torch"
    kind = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
    return next((base for base in kind.__mro__ if function.__name__ in vars(base)), kind).__module__


class Snapshot:
    """The state that the `executed` code could read from `roots` and from its globals."""

    def __init__(self, roots: Iterable[object], executed: Executed) -> None:
        self.tensors: list[torch.Tensor] = []
        self.generators: list[torch.Generator] = []  # draws are replayed, and so move them
        self._containers: list[Any] = []
        self._sized: list[Sized] = []  # those of which only the length counts
        self._mappings: list[Any] = []  # those of the containers that have values too
        self._getters: list[Callable[[str, object], object]] = []
        self._keys: list[str] = []
        strings = (value for code in executed.scopes for value in code.co_consts if isinstance(value, str))
        self._names = {*strings, *(name for code in executed.scopes for name in code.co_names)}
        users = {code: scope for code, scope in executed.scopes.items() if not _is_library(scope.get("__name__"))}
        self._is_reflective = any({"getattr", "vars", "__dict__"} & {*code.co_names} for code in users)
        self._roots = list(roots)  # kept, so that their ids stay theirs
        self._queue, seen = list(self._roots), set()
        for code, scope in users.items():
            self._watch(scope.get, [name for name in code.co_names if name in scope])
            imported = (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
            self._queue += map(sys.modules.get, imported)
        self._queue += [hooks for name, hooks in vars(nn.modules.module).items() if name.startswith("_global_")]
        for found in self._queue:
            if id(found) not in seen and not isinstance(found, IMMUTABLE):
                seen.add(id(found))
                self._visit(found)
            if len(self._queue) > MOST_OBJECTS:
                raise Unreplayable(f"its variables lead to more than {MOST_OBJECTS:,} objects, any of which may change")
        del self._queue
        self._sizes, self._values = self._read()

    def _watch(self, getter: Callable[[str, object], object], names: Iterable[str]) -> None:
        for name in names:
            self._getters.append(getter)
            self._keys.append(name)
            self._queue.append(getter(name, _MISSING))

    def _watch_named(self, attributes: Any) -> None:
        self._sized.append(attributes)  # a new attribute may hide that of a class
        self._watch(attributes.get, [name for name in attributes if name in self._names and name[:2] != "__"])

    def _visit(self, found: Any) -> None:
        kind = type(found)
        if isinstance(found, torch.Tensor):
            self.tensors.append(found)
            self._queue += private.gradient_hooks(found)
            self._watch(vars(found).get, [name for name in vars(found) if name in self._names and name[0] != "_"])
        elif isinstance(found, torch.Generator):
            self.generators.append(found)
        elif isinstance(found, types.FunctionType):
            cells = [cell for cell in found.__closure__ or () if _is_filled(cell)]
            for cell in () if _is_library(found.__module__) and not hasattr(found, "__wrapped__") else cells:
                self._watch(functools.partial(getattr, cell), ["cell_contents"])
            self._queue += [found.__defaults__, found.__kwdefaults__, getattr(found, "__wrapped__", None)]
            self._watch_named(vars(found))
        elif isinstance(found, types.MethodType):
            self._queue += [found.__self__, found.__func__]
        elif isinstance(found, functools.partial):
            self._queue += [found.func, found.args, found.keywords]
        elif isinstance(found, property | staticmethod | classmethod):
            self._queue.append(found.fget if isinstance(found, property) else found.__func__)
        elif isinstance(found, types.ModuleType):
            if not _is_library(found.__name__):
                self._watch_named(vars(found))
        elif isinstance(found, type):
            for base in (base for base in found.__mro__ if not _is_library(base.__module__)):
                self._watch_named(vars(base))
        elif hasattr(found, "__self__") and callable(found):  # a compiled function or method
            is_function = isinstance(found.__self__, types.ModuleType) or _is_pybind_record(type(found.__self__))
            self._queue += [] if is_function else [found.__self__]
        elif not (isinstance(found, _INERT + _DESCRIPTORS) or found is _MISSING or _is_our_object(kind)):
            self._visit_instance(found)

    def _visit_instance(self, found: Any) -> None:
        kind = type(found)
        is_container = isinstance(found, dict | list | tuple | set | frozenset | deque)
        if is_container:
            self._queue += [*found, *found.values()] if isinstance(found, dict) else found
            self._containers += [] if isinstance(found, tuple | frozenset) else [found]
            self._mappings += [found] if isinstance(found, dict) else []
        members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        self._watch(functools.partial(getattr, found), [n for n, m in members if type(m) is types.MemberDescriptorType])
        if (attributes := getattr(found, "__dict__", None)) is not None:
            if isinstance(found, nn.Module) or self._is_reflective:
                self._queue.append(attributes)
            else:
                self._watch_named(attributes)
        self._queue.append(kind)
        is_opaque = not (is_container or hasattr(kind, "__slots__") or attributes is not None or callable(found))
        if isinstance(found, Iterator) or (
            is_opaque and kind is not object and not kind.__module__.startswith("torch")
        ):
            raise Unreplayable(f"it may use a {kind.__module__}.{kind.__qualname__}, which can change unseen")

    def _read(self) -> tuple[list[int], list[object]]:
        contents = itertools.chain(self._containers, map(dict.values, self._mappings))
        entries = map(operator.call, self._getters, self._keys, itertools.repeat(_MISSING))
        return [*map(len, self._containers), *map(len, self._sized)], [
            *entries,
            *itertools.chain.from_iterable(contents),
        ]

    def change(self) -> str | None:
        """What differs by now, in words, if anything does."""
        try:
            sizes, values = self._read()
        except ValueError:  # of an empty cell
            return "a variable"
        if sizes != self._sizes:
            return "the length of a list or a dict, or the number of attributes"
        if all(map(operator.is_, values, self._values)):
            return None
        for at, (new, old) in enumerate(zip(values, self._values, strict=True)):
            if new is not old and not (isinstance(new, IMMUTABLE) and as_key(new) == as_key(old)):
                is_named = at < len(self._keys) and self._keys[at] != "cell_contents"
                return (
                    f"`{self._keys[at]}`"
                    if is_named
                    else f"a variable or an attribute that holds a value of type {type(new).__name__}"
                )
        return None


def as_key(value: object) -> object:
    """Equal for two immutable values only if no op could tell them apart, as it can 1 and 1.0, or 0.0 and -0.0."""
    return type(value), value if type(value) in (int, bool, str) else repr(value) if isinstance(
        value, IMMUTABLE
    ) else id(value)


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _is_pybind_record(kind: type) -> bool:
    """Whether it is what pybind11 binds a free function to."""
    return kind.__module__ == "pybind11_builtins" and "function_record" in kind.__name__


def _is_our_object(kind: type) -> bool:
    """Meshes, marks and the like, which do not change."""
    return is_ours(kind.__module__) or kind.__module__.startswith("torch.distributed")
