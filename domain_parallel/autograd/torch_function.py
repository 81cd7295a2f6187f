"""`__torch_function__`: above autograd, prepares the plain tensors and DTensors that meet a ShardTensor."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from ..comm.mesh import mesh_info, several_meshes
from ..dispatch import saved_specs
from ..dispatch.fallback import INTO_PLAIN, is_gather, report
from ..dispatch.registry import Args, Kwargs
from ..errors import LayoutError, needs_memory
from ..tensor import foreign
from ..tensor.base import ShardTensorBase, mesh_of_op
from ..tensor.placements import lifted
from .engine import EXPOSED, TAKES_DTENSORS, TAKES_FOREIGN
from .functions import (
    adopted,
    conformed,
    from_dtensor,
    gradient_placements,
    on_mesh,
    redistributed,
    to_dtensor,
    to_plain,
)
from .grad_reducer import plain_operand

Handler = private.Function

# Functions that must be caught before torch decomposes them. Their operands are prepared already.
OVERRIDES: dict[private.Function, Handler] = {}
NAMED_OVERRIDES: dict[str, Handler] = {}  # by the name of an op that may not exist yet; these take the op first

_tensor: Any = torch.Tensor
_AS_THEY_ARE = {torch.autograd.backward, torch.autograd.grad, _tensor.backward, _tensor.grad.__set__}
# These take only metadata from their second operand, and may return the first.
_AS_THEY_ARE |= {_tensor.to, _tensor.type_as, _tensor.view_as, _tensor.reshape_as, _tensor.expand_as}
_LIST_OP = re.compile(r"_(amp_)?foreach_|_fused_(adamw?|adagrad|sgd)_")
_WRITES_FIRST = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift)__")


def override(*functions: private.Function) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        OVERRIDES.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _map(convert: Callable[[torch.Tensor], torch.Tensor], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return _mapped(convert, args), dict(zip(kwargs, _mapped(convert, tuple(kwargs.values())))) if kwargs else kwargs


def _mapped(convert: Callable[[torch.Tensor], torch.Tensor], args: Any) -> Any:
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


def _has_others(args: Iterable[Any]) -> bool:
    """Whether any argument is a tensor of another kind."""
    for arg in args:
        kind = type(arg)
        if kind is ShardTensorBase._public or kind is int or kind is float:
            continue
        if isinstance(arg, torch.Tensor) or ((kind is list or kind is tuple) and _has_others(arg)):
            return True
    return False


def _prepared(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, ShardTensorBase):
        return tensor
    if isinstance(tensor, DTensor):
        node = private.node_of(tensor)
        if node is not None and not torch.is_grad_enabled():  # in a custom Function, whose backward returns our kind
            node.metadata[TAKES_DTENSORS] = mesh_info(tensor.device_mesh), gradient_placements(tensor)
        return from_dtensor(tensor)
    is_tracked = tensor.requires_grad and torch.is_grad_enabled() and tensor.layout == torch.strided
    return plain_operand(tensor) if is_tracked else tensor


def _for_writing_into(target: torch.Tensor, func: private.Function, tensor: torch.Tensor) -> torch.Tensor:
    """What is written into a plain tensor or a DTensor takes that kind first, so that its gradient finds back."""
    if not isinstance(tensor, ShardTensorBase):
        return tensor
    spec = tensor._value.peek()
    if isinstance(target, DTensor):
        same_cut = spec.shape == target.shape and not any(placement.is_partial() for placement in target.placements)
        if same_cut:
            return to_dtensor(tensor, mesh_info(target.device_mesh), target.placements)
        return tensor.to_dtensor()  # type: ignore[attr-defined]
    if is_gather(spec):
        report(func.__name__, spec, INTO_PLAIN)
    return to_plain(tensor)


@functools.lru_cache(maxsize=1024)
def _writes_first(func: private.Function) -> bool:
    return bool(_WRITES_FIRST.fullmatch(getattr(func, "__name__", "")))


@functools.lru_cache(maxsize=1024)
def is_list_op(func: private.Function) -> bool:
    """Whether each element of its lists is a call of its own. Takes torch's functions and ops alike."""
    return bool(_LIST_OP.match(getattr(func, "__name__", "")))


def _tensors(args: Iterable[Any]) -> Iterator[torch.Tensor]:
    for arg in args:
        if isinstance(arg, torch.Tensor):
            yield arg
        elif type(arg) in (list, tuple):
            yield from _tensors(arg)


def _call_on_lists(func: private.Function, args: Args, kwargs: Kwargs) -> Any:
    """Each element's result is of that element's kind. Only autograd needs them prepared, one by one."""
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in _tensors((*args, *kwargs.values())))):
        return func(*args, **kwargs)
    count = len(next(arg for arg in (*args, *kwargs.values()) if type(arg) in (list, tuple)))
    results: list[torch.Tensor] = []
    for at in range(count):
        element = [arg[at : at + 1] if type(arg) in (list, tuple) else arg for arg in (*args, *kwargs.values())]
        first, *_ = tensors = list(_tensors(element))
        if any(isinstance(tensor, ShardTensorBase) for tensor in tensors):
            into_other = _writes_first(func) and not isinstance(first, ShardTensorBase)
            element = _mapped(functools.partial(_for_writing_into, first, func) if into_other else _prepared, element)
        results += func(*element[: len(args)], **dict(zip(kwargs, element[len(args) :]))) or ()
    return tuple(results)


def _call_adopting(func: private.Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a function with ours in the places of another package's split tensors. They share their memory."""
    tensors, twins = list(_tensors((*args, *kwargs.values()))), {}
    written = list(filter(foreign.kind_of, _tensors([args[0] if _writes_first(func) else kwargs.get("out")])))
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    for tensor in tensors:
        if (kind := foreign.kind_of(tensor)) and id(tensor) not in twins:
            twins[id(tensor)] = kind.adopt(tensor)
            if not torch.is_grad_enabled() and (node := private.node_of(tensor)):  # as for a DTensor in `_prepared`
                node.metadata[TAKES_FOREIGN] = kind.for_gradient_of(tensor)
    for tensor in written:
        if (layout := twins[id(tensor)]._layout).partial or is_tracked:
            raise LayoutError(
                f"{func.__name__} cannot write into a {type(tensor).__module__}.{type(tensor).__name__} ({layout}) "
                "that is pending or needs a gradient. Use the form that returns a new tensor, such as `x = x + y`."
            )
    result = call(func, *_map(lambda tensor: twins.get(id(tensor), tensor), args, kwargs))
    return next((tensor for tensor in written if twins[id(tensor)] is result), result)


def _on_one_mesh(func: private.Function, args: Args, kwargs: Kwargs, given: tuple[Args, Kwargs]) -> tuple[Args, Kwargs]:
    """Bring to the op's mesh the operands that no rank would have to gather for it, such as a loss."""
    tensors = list(_tensors((*args, *kwargs.values())))
    ours = [tensor for tensor in tensors if isinstance(tensor, ShardTensorBase) and not tensor._value.spec.loose]
    if len({tensor._value.spec.mesh for tensor in ours}) < 2 or func in _AS_THEY_ARE or is_list_op(func):
        return args, kwargs
    pairs = zip(tensors, _tensors((*given[0], *given[1].values())), strict=True)
    dtensors = {id(tensor): before for tensor, before in pairs if isinstance(before, DTensor)}
    mesh = mesh_of_op(ours[:1] if _writes_first(func) else [t for t in ours if id(t) not in dtensors] or ours)

    def brought(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardTensorBase) or tensor._value.spec.loose or tensor._value.spec.mesh is mesh:
            return tensor
        if id(tensor) in dtensors and (layout := lifted(dtensors[id(tensor)], mesh)):
            return redistributed(tensor, layout, mesh)
        return tensor if tensor._value.peek().layout.is_spread else on_mesh(tensor, mesh)

    return _map(brought, args, kwargs)


def _under_transform(func: private.Function, handler: Handler, args: Args, kwargs: Kwargs) -> Any:
    """A handler would take the wrappers of `torch.func` for plain tensors, so those are left to torch's own ops."""
    if any(map(private.is_transformed, _tensors((*args, *kwargs.values())))):
        return func(*args, **kwargs)
    with private.outside_functorch():
        return handler(*args, **kwargs)


def call(func: private.Function, args: Args, kwargs: Kwargs) -> Any:
    """Run one of torch's functions on arguments among which is a ShardTensor."""
    if private.graph_task() >= 0 and saved_specs.in_derivative():
        with saved_specs.user_code():
            return call(func, args, kwargs)
    with private.no_subclass_torch_function():
        given = args, kwargs
        if (_has_others(args) or (kwargs and _has_others(kwargs.values()))) and func not in _AS_THEY_ARE:
            first = args[0] if args else None
            if foreign.KINDS and any(map(foreign.kind_of, _tensors((*args, *kwargs.values())))):
                return _call_adopting(func, args, kwargs)
            if is_list_op(func):
                return _call_on_lists(func, args, kwargs)
            if isinstance(first, torch.Tensor) and not isinstance(first, ShardTensorBase) and _writes_first(func):
                args, kwargs = _map(functools.partial(_for_writing_into, first, func), args, kwargs)
                return func(*args, **kwargs)
            if isinstance(out := kwargs.get("out"), DTensor):
                result = call(func, args, {name: arg for name, arg in kwargs.items() if name != "out"})
                return out.copy_(_for_writing_into(out, func, result))
            args, kwargs = _map(_prepared, args, kwargs)
        if several_meshes() and (len(args) > 1 or kwargs or (args and type(args[0]) in (list, tuple))):
            args, kwargs = _on_one_mesh(func, args, kwargs, given)
        try:
            if NAMED_OVERRIDES and (named := NAMED_OVERRIDES.get(str(func))):
                return named(func, *args, **kwargs)
            handler = OVERRIDES.get(func, func)
            if handler is not func and private.inside_functorch():
                return _under_transform(func, handler, args, kwargs)
            return handler(*args, **kwargs)
        except RuntimeError as error:
            is_pointer = private.is_pointer_error(error)
            if not (is_pointer or private.is_replay_on_detached_base(error)):
                raise
            layouts = "; ".join(str(t._value.peek().layout) for t in _tensors(args) if isinstance(t, ShardTensorBase))
            if is_pointer:
                raise needs_memory(func if private.op_of(func) else func.__name__, layouts) from error
            raise LayoutError(
                f"{func.__name__} cannot follow the gradient of a view ({layouts}) whose base has been detached in "
                "place and then written. Use `x = x.detach()` instead of `x.detach_()`, or detach the view too."
            ) from None


@override(_tensor.grad_fn.__get__)
def _grad_fn(tensor: ShardTensorBase) -> private.Node | None:
    """Mark the node as seen by user code, whose hooks may return a DTensor."""
    node = private.node_of(tensor)
    if node is not None:
        node.metadata[EXPOSED] = True
    return node


@override(_tensor.register_hook)
def _register_hook(tensor: ShardTensorBase, hook: Callable[[torch.Tensor], Any]) -> Any:
    @functools.wraps(hook)
    def adopting(grad: torch.Tensor) -> Any:
        return adopted(hook(grad))

    return tensor.register_hook(adopting)


@override(torch.tensor_split, _tensor.tensor_split)
def _tensor_split(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Make a tensor of indices plain: torch reads it straight from memory."""
    args, kwargs = _map(to_plain, args, kwargs)
    return torch.tensor_split(tensor, *args, **kwargs)


def _of_weight(attribute: str, tensor: ShardTensorBase) -> torch.Tensor | None:
    """Replicas draw alike for a parameter's `.data` and `.grad`, as for the parameter, or their weights would part."""
    found = getattr(tensor, attribute)
    if isinstance(found, ShardTensorBase) and isinstance(tensor, torch.nn.Parameter):
        (found._value.root or found._value).is_weight = True
    return found


override(_tensor.grad.__get__)(functools.partial(_of_weight, "grad"))
override(_tensor.data.__get__)(functools.partial(_of_weight, "data"))


@override(_tensor.grad.__set__)
def _set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    fits = isinstance(grad, torch.Tensor) and grad.shape == tensor.shape
    tensor.grad = conformed(grad, tensor) if fits and grad is not None else grad


@override(_tensor.data.__set__)
def _set_data(tensor: ShardTensorBase, data: torch.Tensor) -> None:
    data = on_mesh(data.detach(), tensor._value.spec.mesh)
    tensor.data = data
    tensor._value = data._value
