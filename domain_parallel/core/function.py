"""The door above autograd, where plain tensors and DTensors that meet a ShardTensor are prepared for it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import compat
from ..comm.grid import grid_of
from . import history
from .backward import EXPOSED, TAKES_DTENSORS, plain_operand
from .boundary import conformed, from_dtensor, gradient_placements, on_grid, to_dtensor, to_plain
from .call import Args, Kwargs
from .carrier import Carrier
from .gather import INTO_PLAIN, is_gather, report

Handler = Callable[..., Any]

# Functions that must be caught before torch decomposes them. Their operands are prepared already.
OVERRIDES: dict[Any, Handler] = {}

_tensor: Any = torch.Tensor
_AS_THEY_ARE = {torch.autograd.backward, torch.autograd.grad, _tensor.backward, _tensor.grad.__set__}
# These take only metadata from their second operand, and may return the first.
_AS_THEY_ARE |= {_tensor.to, _tensor.type_as, _tensor.view_as, _tensor.reshape_as, _tensor.expand_as}
_WRITES_FIRST = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift)__")


def override(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        OVERRIDES.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _map(convert: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return _mapped(convert, args), dict(zip(kwargs, _mapped(convert, tuple(kwargs.values())))) if kwargs else kwargs


def _mapped(convert: Callable[[Any], Any], args: Any) -> Any:
    return type(args)(
        [
            convert(arg)
            if isinstance(arg, torch.Tensor)
            else _mapped(convert, arg)
            if type(arg) in (list, tuple)
            else arg
            for arg in args
        ]
    )


def _has_others(args: Any) -> bool:
    """Whether any argument is a tensor of another kind."""
    for arg in args:
        kind = type(arg)
        if kind is int or kind is Carrier._public:
            continue
        if isinstance(arg, torch.Tensor) or ((kind is list or kind is tuple) and _has_others(arg)):
            return True
    return False


def _prepared(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Carrier):
        return tensor
    if isinstance(tensor, DTensor):
        node: Any = tensor.grad_fn
        if node is not None and not torch.is_grad_enabled():  # in a custom Function, whose backward returns our kind
            node.metadata[TAKES_DTENSORS] = grid_of(tensor.device_mesh), gradient_placements(tensor)
        return from_dtensor(tensor)
    return plain_operand(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor


def _for_writing_into(target: torch.Tensor, func: Any, tensor: torch.Tensor) -> torch.Tensor:
    """What is written into a plain tensor or a DTensor takes that kind first, so that its gradient finds back."""
    if not isinstance(tensor, Carrier):
        return tensor
    spec = tensor._value.peek()
    if isinstance(target, DTensor):
        same_cut = spec.shape == target.shape and not any(placement.is_partial() for placement in target.placements)
        if same_cut:
            return to_dtensor(tensor, grid_of(target.device_mesh), target.placements)
        return tensor.to_dtensor()  # type: ignore[attr-defined]
    if is_gather(spec):
        report(func.__name__, spec, INTO_PLAIN)
    return to_plain(tensor)


@functools.lru_cache(maxsize=1024)
def _writes_first(func: Any) -> bool:
    return bool(_WRITES_FIRST.fullmatch(getattr(func, "__name__", "")))


def call(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if history.in_derivative():
        with history.user_code():
            return call(func, args, kwargs)
    with compat.no_subclass_torch_function():
        if (_has_others(args) or (kwargs and _has_others(kwargs.values()))) and func not in _AS_THEY_ARE:
            first = args[0] if args else None
            if isinstance(first, torch.Tensor) and not isinstance(first, Carrier) and _writes_first(func):
                args, kwargs = _map(functools.partial(_for_writing_into, first, func), args, kwargs)
                return func(*args, **kwargs)
            if isinstance(out := kwargs.get("out"), DTensor):
                result = call(func, args, {name: arg for name, arg in kwargs.items() if name != "out"})
                return out.copy_(_for_writing_into(out, func, result))
            args, kwargs = _map(_prepared, args, kwargs)
        return OVERRIDES.get(func, func)(*args, **kwargs)


@override(_tensor.grad_fn.__get__)
def _grad_fn(tensor: Carrier) -> Any:
    """Whoever holds a node can hook it, and a hook can return a DTensor."""
    node: Any = tensor.grad_fn
    if node is not None:
        node.metadata[EXPOSED] = True
    return node


@override(_tensor.register_hook)
def _register_hook(tensor: Carrier, hook: Callable[[torch.Tensor], Any]) -> Any:
    @functools.wraps(hook)
    def adopting(grad: torch.Tensor) -> Any:
        result = hook(grad)
        return from_dtensor(result) if isinstance(result, DTensor) else result

    return tensor.register_hook(adopting)


@override(torch.tensor_split, _tensor.tensor_split)
def _tensor_split(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch reads a tensor of indices straight from memory."""
    args, kwargs = _map(to_plain, args, kwargs)
    return torch.tensor_split(tensor, *args, **kwargs)


@override(_tensor.grad.__set__)
def _set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    fits = isinstance(grad, torch.Tensor) and grad.shape == tensor.shape
    tensor.grad = conformed(grad, tensor) if fits and grad is not None else grad


@override(_tensor.data.__set__)
def _set_data(tensor: Carrier, data: torch.Tensor) -> None:
    data = on_grid(data.detach(), tensor._value.spec.grid)
    tensor.data = data
    tensor._value = data._value
