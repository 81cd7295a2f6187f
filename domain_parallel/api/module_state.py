"""The tensors that a module holds, as parameters, buffers or plain attributes, and a call that leaves them alone."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch import private
from ..autograd.factories import tensors_in
from ..tensor.base import ShardTensorBase
from ..tensor.spec import TensorMeta, may_overlap

REGISTERED = "_parameters", "_buffers"
_BOOKKEEPING = vars(nn.Module()).keys() - REGISTERED  # children and hooks
_CHANGED_IN_PLACE = [name for name in _BOOKKEEPING if name.startswith(("_modules", "_forward"))]
_CONTAINERS = list, tuple, dict, collections.OrderedDict, collections.defaultdict, collections.deque
_STATEFUL = set, collections.Counter, np.ndarray, random.Random, np.random.RandomState, np.random.Generator


def _is_leaf(value: object) -> bool:
    """Pytree would also open a `torch.Size`, which comes back as a tuple, and classes whose parts have no names."""
    return type(value) not in _CONTAINERS and not (isinstance(value, tuple) and hasattr(value, "_fields"))


def owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The named modules, without those of TorchScript, which keep their tensors in C++ and take no hooks."""
    return ((name, inner) for name, inner in module.named_modules() if not isinstance(inner, torch.jit.ScriptModule))


def _held(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def tensors_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each tensor once, with its name and the module that holds it. Lists and dicts are looked into."""
    seen = set()
    for prefix, owner in owners(module):
        held = _held(owner)
        for name, value in (held.pop("_parameters") | held.pop("_buffers") | held).items():
            for path, leaf in private.pytree.tree_flatten_with_path(value, _is_leaf)[0]:
                if isinstance(leaf, Tensor) and id(leaf) not in seen:
                    seen.add(id(leaf))
                    yield f"{prefix}.{name}{private.pytree.keystr(path)}".removeprefix("."), owner, leaf


def aliased(module: nn.Module) -> set[Tensor]:
    """The plain tensors of a module that may have an element in common with another."""
    by_storage = collections.defaultdict(list)
    for _, _, tensor in tensors_of(module):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            by_storage[tensor.untyped_storage()].append((tensor, TensorMeta.of(tensor)))
    pairs = (pair for entries in by_storage.values() for pair in itertools.combinations(entries, 2))
    return {t for (a, form), (b, other) in pairs if form == other or may_overlap(form, other) for t in (a, b)}


def has_borrowed_parameters(module: nn.Module) -> bool:
    """Whether `functional_call` has put other tensors in the places of its parameters."""
    held = (parameter for _, owner in owners(module) for parameter in owner.parameters(recurse=False))
    return not all(isinstance(parameter, nn.Parameter) for parameter in held)


def replace(module: nn.Module, new: Mapping[Tensor, Tensor]) -> None:
    """Put other tensors in the places of some, wherever the module and its children hold them."""
    for _, owner in owners(module):
        for name, value in _held(owner).items():
            if any(isinstance(leaf, Tensor) and leaf in new for leaf in private.pytree.tree_leaves(value, _is_leaf)):
                vars(owner)[name] = private.pytree.tree_map_only(Tensor, lambda old: new.get(old, old), value, _is_leaf)


def hide_split_from_ddp(module: nn.Module) -> None:
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    private.hide_from_ddp(module, [name for name, tensor in named if isinstance(tensor, ShardTensorBase)])


@contextlib.contextmanager
def _same_draws_again(device: torch.device) -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _copier(stand_ins: Mapping[Tensor, Tensor]) -> Callable[[Any], Any]:
    copies: dict[int, Any] = {}

    def made(old: Any) -> Any:
        if not isinstance(old, Tensor):
            return copy.copy(old) if isinstance(old, set | dict | np.ndarray) else copy.deepcopy(old)
        if isinstance(old, DTensor):
            return old
        new = stand_ins[old] if old in stand_ins else old.detach().clone()
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        elif old.requires_grad:
            new = new.requires_grad_().clone()  # no leaf, which could not be written
        vars(new).update({name: value for name, value in vars(old).items() if not hasattr(new, name)})
        return new

    def copied(old: Any) -> Any:
        if not isinstance(old, Tensor | torch.Generator) and type(old) not in _STATEFUL:
            return old
        if id(old) not in copies:
            copies[id(old)] = made(old)
        return copies[id(old)]

    return copied


@contextlib.contextmanager
def untouched(
    module: nn.Module, arguments: Any, stand_ins: Mapping[Tensor, Tensor], device: torch.device
) -> Iterator[Any]:
    """Let the block call `module` on copies of its tensors, or `stand_ins`, and give it a copy of `arguments`.

    Afterwards its attributes, children and hooks and the random generators are as before.
    """
    copied = _copier(stand_ins)

    def argument(leaf: Any) -> Any:
        memo = {id(tensor): copied(tensor) for tensor in tensors_in(leaf)}
        if not memo or isinstance(leaf, Tensor):
            return copied(leaf)
        for part in getattr(leaf, "__dict__", {}).values():  # a lock or an open file cannot be copied
            if _is_leaf(part) and next(tensors_in(part), None) is None:
                memo[id(part)] = copied(part)
        return copy.deepcopy(leaf, memo)

    saved = {owner: dict(vars(owner)) for _, owner in owners(module)}
    tables = [(held[name], dict(held[name])) for held in saved.values() for name in _CHANGED_IN_PLACE]
    scripted = (inner for inner in module.modules() if inner not in saved)
    buffers = [(buffer, buffer.clone()) for inner in scripted for buffer in inner.buffers(recurse=False)]
    is_sharded = any(map(private.is_fsdp, saved))  # FSDP2 itself exchanges parameters during a call
    try:
        for owner in saved:
            held = {name: value for name, value in _held(owner).items() if name != "_parameters" or not is_sharded}
            vars(owner).update(private.pytree.tree_map(copied, held, is_leaf=_is_leaf))
        with _same_draws_again(device):
            yield private.pytree.tree_map(argument, arguments, is_leaf=lambda part: isinstance(part, torch.Size))
    finally:
        for owner, attributes in saved.items():
            vars(owner).clear()
            vars(owner).update(attributes)
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for buffer, values in buffers:
            buffer.detach().copy_(values)
