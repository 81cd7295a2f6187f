"""The door that every aten op on a ShardTensor comes through, below autograd."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import compat
from ..errors import LayoutError
from . import history
from .call import FAMILIES, RULES, UNPLANNED, Args, Call, Kwargs, Runner, substitute
from .carrier import Carrier, grid_in, value_of, wrap
from .gather import gathered

MAX_PLANS = 8192

_plans: dict[Any, Runner] = {}


def _describe(args: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """The part of a cache key that stands for all but the tensors, which are collected."""
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(arg)
        elif isinstance(arg, torch.Tensor):
            tensors.append(arg)
            key.append(...)
        elif kind is list or kind is tuple:
            key.append(_describe(arg, tensors))
        elif kind is float:  # a learning rate differs in every step, but the plan does not
            key.append(float if arg and math.isfinite(arg) else repr(arg))
        elif kind is torch.ScriptObject:  # a process group, say: a new object in every call
            key.append(kind)
        else:
            key.append((kind, arg))
    return tuple(key)


def dispatch(op: compat.Op, args: Args, kwargs: Kwargs) -> Any:
    with compat.no_torch_function():
        if op in UNPLANNED:
            return UNPLANNED[op](op, args, kwargs)
        tensors: list[torch.Tensor] = []
        scalars = _describe(args, tensors), _describe(kwargs.items(), tensors) if kwargs else None
        first: Any = tensors[0]
        sharded_first = isinstance(first, Carrier)
        if len(tensors) == 1:  # most ops, and all views
            values = [first._value.fresh()]
            specs = [values[0].spec]
            grid, tracked = specs[0].grid, first.requires_grad
        else:
            grid = grid_in(tensors[:1] if sharded_first and "self" in compat.written_arguments(op) else tensors)
            try:
                values = [value_of(tensor, grid) for tensor in tensors]
            except LayoutError as error:
                raise LayoutError(f"{op}: {error}") from None
            specs, tracked = [value.spec for value in values], True in [tensor.requires_grad for tensor in tensors]
            if DTensor in map(type, tensors):
                adopted = (wrap(v) if isinstance(t, DTensor) else t for t, v in zip(tensors, values, strict=True))
                args, kwargs = substitute(args, kwargs, adopted)
        if tracked := tracked and torch.is_grad_enabled():
            history.record(values)
        if in_derivative := history.in_derivative():
            history.check_unchanged(op, values)
        context = in_derivative, torch.get_default_dtype()
        key = (op, scalars, *specs, sharded_first, grid.habits.generation, *context)
        runner = _plans.get(key)
        if runner is None:
            if len(_plans) >= MAX_PLANS:
                _plans.clear()
            runner = _plan(Call(op, args, kwargs, specs, grid), args)
            if not op.is_view and (op.namespace != "aten" or any(spec.dtype.is_complex for spec in specs)):
                runner = compat.with_lazy_bits(runner)
            _plans[key] = runner
        result = runner(args, kwargs, values)
        if tracked and isinstance(result, Carrier) and not result._value.spec.form.shape:
            history.note_scalar(result._value)
        return result


def forget_plans() -> None:
    _plans.clear()


def _plan(call: Call, args: Args) -> Runner:
    op = call.op
    if call.kwargs.get("device") == torch.device("meta"):  # torch's own formulas ask for shapes in this way
        return lambda args, kwargs, values: call.result.meta()
    if compat.is_composite(op) and op not in RULES:  # these arrive whole from rules and under inference_mode
        kernel = compat.composite_kernel(op)
        return lambda args, kwargs, values: kernel(*args, **kwargs)
    rule = RULES.get(op) or next((rule for test, rule in FAMILIES if test(op)), None)
    writes_plain = "self" in compat.written_arguments(op) and not isinstance(args[0], Carrier)
    if rule is None or writes_plain:
        return gathered(call)
    try:
        return rule(call, *call.args, **call.kwargs) or gathered(call)
    except RuntimeError as error:
        # Some meta kernels are missing, or refuse empty tensors that real kernels take: let the real one decide.
        if op.is_view or not (isinstance(error, NotImplementedError) or 0 in call.specs[0].shape):
            raise
        return gathered(call)
