"""PhysicsNeMo's ways to register a handler, with its calling conventions, on top of our own tables."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from .._torch import private
from ..autograd.torch_function import NAMED_OVERRIDES, OVERRIDES
from ..tensor.base import ShardTensorBase, mesh_of_op

Handler = Callable[..., Any]


def _promoted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Such handlers call `to_local` on every operand, since they get a plain one as a replicated DTensor."""
    ours = [leaf for leaf in private.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, ShardTensorBase)]
    mesh = mesh_of_op(ours).device_mesh

    def promoted(arg: Any) -> Any:
        is_plain = type(arg) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and (arg.ndim or (arg.requires_grad and torch.is_grad_enabled())):
            return DTensor.from_local(arg, mesh, [Replicate()] * mesh.ndim)
        return arg

    return tuple(map(promoted, args)), {name: promoted(arg) for name, arg in kwargs.items()}


def _in_their_convention(handler: Handler, usual: dict[Any, Handler]) -> Handler:
    """A function of `func` and its arguments. Where `handler` calls `func` on ShardTensors, that does the `usual`."""
    is_running = False

    def run(func: Handler, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return usual.get(func, func)(*args, **kwargs)
        is_running = True
        try:
            with private.with_torch_function():
                return handler(func, (ShardTensorBase._public,), *_promoted(args, kwargs))
        finally:
            is_running = False

    return run


def _require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def register_function_handler(func: Handler, handler: Handler) -> None:
    """Call `handler(func, types, args, kwargs)` in place of `func` where it is given a ShardTensor, above autograd."""
    _require_callable("func", func)
    _require_callable("handler", handler)
    func = private.op_of(func) or func
    OVERRIDES[func] = functools.partial(_in_their_convention(handler, {func: OVERRIDES.get(func, func)}), func)


def register_named_function_handler(func_name: str, handler: Handler) -> None:
    """Like `register_function_handler`, for the op whose `str` is `func_name`, such as "library.op.default"."""
    if not isinstance(func_name, str):
        raise TypeError(f"func_name must be a string such as 'library.op.default', not {type(func_name).__name__}")
    _require_callable("handler", handler)
    NAMED_OVERRIDES[func_name] = _in_their_convention(handler, OVERRIDES)
