"""The tensors that a module holds, as parameters, buffers or plain attributes, and a call that leaves them alone."""

from __future__ import annotations

import contextlib
import copy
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

REGISTERED = "_parameters", "_buffers"
_BOOKKEEPING = vars(nn.Module()).keys() - REGISTERED  # children and hooks


def _held(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def tensors_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each tensor once, with its name and the module that holds it. Lists and dicts are looked into."""
    seen = set()
    for prefix, owner in module.named_modules():
        held = _held(owner)
        for name, value in (held.pop("_parameters") | held.pop("_buffers") | held).items():
            for path, leaf in private.pytree.tree_flatten_with_path(value)[0]:
                if isinstance(leaf, Tensor) and id(leaf) not in seen:
                    seen.add(id(leaf))
                    yield f"{prefix}.{name}{private.pytree.keystr(path)}".removeprefix("."), owner, leaf


def replace(module: nn.Module, new: Mapping[Tensor, Tensor]) -> None:
    """Put other tensors in the places of some, wherever the module and its children hold them."""
    for owner in module.modules():
        for name, value in _held(owner).items():
            if any(isinstance(leaf, Tensor) and leaf in new for leaf in private.pytree.tree_leaves(value)):
                vars(owner)[name] = private.pytree.tree_map_only(Tensor, lambda old: new.get(old, old), value)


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
            return copy.deepcopy(old)
        if isinstance(old, DTensor):
            return old
        new = stand_ins[old] if old in stand_ins else old.detach().clone()
        if isinstance(old, nn.Parameter):
            return nn.Parameter(new, old.requires_grad)
        return new.requires_grad_().clone() if old.requires_grad else new  # no leaf, which could not be written

    def copied(old: Any) -> Any:
        if not isinstance(old, Tensor | torch.Generator | np.random.Generator):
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

    Afterwards its attributes and the random generators are as before.
    """
    copied = _copier(stand_ins)

    def argument(leaf: Any) -> Any:
        memo = {id(tensor): copied(tensor) for tensor in tensors_in(leaf)}
        return copy.deepcopy(leaf, memo) if memo else copied(leaf)

    saved = {owner: dict(vars(owner)) for owner in module.modules()}
    is_sharded = any(map(private.is_fsdp, saved))  # FSDP2 itself exchanges parameters during a call
    try:
        for owner in saved:
            held = {name: value for name, value in _held(owner).items() if name != "_parameters" or not is_sharded}
            vars(owner).update(private.pytree.tree_map(copied, held))
        with _same_draws_again(device):
            yield private.pytree.tree_map(argument, arguments)
    finally:
        for owner, attributes in saved.items():
            vars(owner).clear()
            vars(owner).update(attributes)
