"""The door that every aten op on a ShardTensor comes through, below autograd."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from ..comm.mesh import MeshInfo
from ..errors import LayoutError
from ..tensor.base import ShardTensorBase, mesh_of_op, value_of, wrap
from ..tensor.storage import ShardStorage
from . import saved_specs
from .fallback import fallback
from .mixed_devices import indexes_from_host, require_one_device
from .registry import FAMILIES, RULES, UNPLANNED, Args, Call, Kwargs, OpPlan, substitute

MAX_PLANS = 8192

_PLAIN = (torch.Tensor, torch.nn.Parameter)

_plans: dict[Any, OpPlan] = {}
_generations: dict[MeshInfo, int] = {}  # of the habits that the plans were made under
_ops: dict[int, private.Op] = {}  # keys hold an op's id, which is quicker to hash, so the op must stay alive


def _describe(args: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """The part of a cache key that stands for all but the tensors, which are collected."""
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append(arg)
        elif kind is list or kind is tuple:
            key.append(_describe(arg, tensors))
        elif kind is float:  # a learning rate differs in every step, but the plan does not
            key.append(float if arg and math.isfinite(arg) else repr(arg))
        elif kind is ShardTensorBase._public or isinstance(arg, torch.Tensor):
            tensors.append(arg)
            key.append(...)
        elif kind is torch.ScriptObject:  # a process group, say: a new object in every call
            key.append(kind)
        else:
            key.append((kind, arg))
    return tuple(key)


def _values(op: private.Op, tensors: list[Any]) -> tuple[list[ShardStorage], MeshInfo]:
    """The operands on the op's mesh."""
    mesh = mesh_of_op(
        tensors[:1] if isinstance(tensors[0], ShardTensorBase) and "self" in private.written_arguments(op) else tensors
    )
    try:
        return [value_of(tensor, mesh) for tensor in tensors], mesh
    except LayoutError as error:
        raise LayoutError(f"{op}: {error}") from None


def dispatch(op: private.Op, args: Args, kwargs: Kwargs) -> Any:
    """Every op pays for each line here, so the usual case, operands of one mesh, calls as little as it can."""
    with private.no_torch_function():
        if op in UNPLANNED:
            return UNPLANNED[op](op, args, kwargs)
        tensors: list[Any] = []
        key = [id(op), _describe(args, tensors), _describe(kwargs.items(), tensors) if kwargs else None]
        values: list[ShardStorage] = []
        mesh: Any = None
        tracked = False
        for tensor in tensors:
            if type(tensor) is ShardTensorBase._public:
                value = tensor._value if tensor._value.root is None else tensor._value.fresh()
                mesh = mesh or value.spec.mesh
            elif mesh and type(tensor) in _PLAIN:
                value = ShardStorage.plain(tensor, mesh)
            else:
                break
            if value.spec.mesh is not mesh:
                break
            values.append(value)
            key.append(value.spec)
            tracked = tracked or tensor.requires_grad
        if len(values) < len(tensors):
            values, mesh = _values(op, tensors)
            key[3:] = isinstance(tensors[0], ShardTensorBase), *(value.spec for value in values)
            tracked = any(tensor.requires_grad for tensor in tensors)
            if DTensor in map(type, tensors):
                adopted = (wrap(v) if isinstance(t, DTensor) else t for t, v in zip(tensors, values, strict=True))
                args, kwargs = substitute(args, kwargs, adopted)
        if tracked := tracked and torch.is_grad_enabled():
            saved_specs.record(values)
        if in_derivative := saved_specs.in_derivative():
            saved_specs.check_unchanged(op, values)
        runner = _plans.get(found := (*key, mesh.habits.generation, in_derivative, torch.get_default_dtype()))
        if runner is None:
            if (
                len(_plans) >= MAX_PLANS
                or _generations.setdefault(mesh, mesh.habits.generation) != mesh.habits.generation
            ):
                forget_plans()
            with private.outside_tracing():
                runner = _plan(Call(op, args, kwargs, [value.spec for value in values], mesh), args)
            if not op.is_view and (op.namespace != "aten" or any(value.spec.dtype.is_complex for value in values)):
                runner = private.with_lazy_bits(runner)
            _plans[found], _ops[id(op)] = runner, op
        result = runner(args, kwargs, values)
        if tracked and isinstance(result, ShardTensorBase) and not result._value.spec.form.shape:
            saved_specs.note_scalar(result._value)
        return result


def forget_plans() -> None:
    _plans.clear()
    _generations.clear()


def _with_indices_on_device(op: private.Op, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
    table, indices, *others = args
    return op(table, [index if index is None else index.to(table.device) for index in indices], *others, **kwargs)


def _plan(call: Call, args: Args) -> OpPlan:
    op = call.op
    if call.kwargs.get("device") == torch.device("meta"):  # torch's own formulas ask for shapes in this way
        return lambda args, kwargs, values: call.result.meta()
    if private.is_composite(op) and op not in RULES:  # these arrive whole from rules and under inference_mode
        kernel = private.composite_kernel(op)
        return lambda args, kwargs, values: kernel(*args, **kwargs)
    rule = RULES.get(op) or next((rule for test, rule in FAMILIES if test(op)), None)
    writes_plain = "self" in private.written_arguments(op) and not isinstance(args[0], ShardTensorBase)
    if rule is None or writes_plain:
        return fallback(call)
    if len(args) > 1 and indexes_from_host(op, call.specs, call.args[1]):
        return functools.partial(_with_indices_on_device, op)
    require_one_device(op, call.specs)
    try:
        return rule(call, *call.args, **call.kwargs) or fallback(call)
    except RuntimeError as error:
        # Some meta kernels are missing, or refuse empty tensors that real kernels take: let the real one decide.
        if op.is_view or not (isinstance(error, NotImplementedError) or 0 in call.specs[0].shape):
            raise
        return fallback(call)
