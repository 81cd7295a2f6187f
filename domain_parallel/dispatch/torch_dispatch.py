"""`__torch_dispatch__`: finds or makes the plan of an aten op on ShardTensors, and runs it below autograd."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from ..comm.mesh import MeshInfo
from ..errors import LayoutError
from ..layout.hints import NO_HINTS, Hints
from ..tensor import foreign
from ..tensor.base import ShardTensorBase, mesh_of_op, value_of, wrap
from ..tensor.spec import Spec, with_hints
from ..tensor.storage import ShardStorage
from . import lost_cuts, saved_specs
from .fallback import fallback
from .mixed_devices import indexes_from_host, require_one_device
from .registry import FAMILIES, RULES, UNPLANNED, Args, Call, Deferring, Kwargs, OpPlan, substitute

MAX_PLANS = 8192

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Entry(NamedTuple):
    op: private.Op  # keys hold its id, which is quicker to hash, so it must stay alive
    run: OpPlan
    specs: list[Spec]
    writes: bool
    hints: Hints  # what its results inherit; none for views and writes, whose results have them already


_plans: dict[object, _Entry] = {}


def _describe(args: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[Any, ...]:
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
        elif kind is ShardTensorBase._public:
            tensors.append(arg)
            key.append(...)
        elif isinstance(arg, torch.Tensor):
            tensors.append(arg)
            key.append(... if arg.layout is torch.strided else arg.layout)
        elif kind is torch.ScriptObject:  # a process group, say: a new object in every call
            key.append(kind)
        else:
            key.append((kind, arg))
    return tuple(key)


def _values(op: private.Op, tensors: list[torch.Tensor]) -> tuple[list[ShardStorage], MeshInfo]:
    """The operands on the op's mesh."""
    mesh = mesh_of_op(
        tensors[:1] if isinstance(tensors[0], ShardTensorBase) and "self" in private.written_arguments(op) else tensors
    )
    try:
        return [value_of(tensor, mesh) for tensor in tensors], mesh
    except LayoutError as error:
        raise LayoutError(f"{op}: {error}") from None


def dispatch(op: private.Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op. Each pays for every line here, so the usual case, operands of one mesh, calls as little as it can."""
    if saved_specs.state.last_op is not None:
        saved_specs.attach()
    if private.has_dispatch_mode() and private.is_making_graph():
        raise LayoutError(
            f"{op} on a ShardTensor cannot be traced by make_fx or torch.func.linearize: the graph would hold "
            "neither its messages nor its result. Use torch.func.jvp, dp.capture or torch.compile."
        )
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
            if foreign.KINDS and any(kinds := [foreign.kind_of(tensor) for tensor in tensors]):
                with torch.no_grad():
                    twins = [kind.adopt(t) if kind else t for kind, t in zip(kinds, tensors, strict=True)]
                return dispatch(op, *substitute(args, kwargs, iter(twins)))
            values, mesh = _values(op, tensors)
            key[3:] = isinstance(tensors[0], ShardTensorBase), *(value.spec for value in values)
            tracked = any(tensor.requires_grad for tensor in tensors)
            if DTensor in map(type, tensors):
                adopted = (wrap(v) if isinstance(t, DTensor) else t for t, v in zip(tensors, values, strict=True))
                args, kwargs = substitute(args, kwargs, adopted)
        if in_derivative := private.graph_task() >= 0 and saved_specs.in_derivative():
            saved_specs.check_unchanged(op, values)
        entry = _plans.get(found := (*key, in_derivative, torch.get_default_dtype()))
        if entry is None:
            if len(_plans) >= MAX_PLANS:
                _drop_oldest_plans()
            entry = _plans[found] = _entry(Call(op, args, kwargs, [value.spec for value in values], mesh), args)
        results = entry.run(args, kwargs, values)
        hints = entry.hints
        if hints is not NO_HINTS and (
            type(results) is not ShardTensorBase._public or results._value.spec.hints is not hints
        ):
            _inherit(results, hints, values)
        if tracked and torch.is_grad_enabled():
            saved_specs.record(results, entry.specs, values, entry.writes)
            for tensor, value in zip(tensors, values):
                if (value.root or value).reshaped:
                    _require_replayable(op, tensor, entry.writes and tensor is tensors[0])
        return results


def _inherit(results: Any, hints: Hints, operands: list[ShardStorage]) -> None:
    """Give the operands' hints to the results that are new tensors."""
    for result in results if type(results) in (list, tuple) else (results,):
        if type(result) is ShardTensorBase._public and (new := result._value).root is None and new not in operands:
            new.spec = with_hints(new.spec, hints)


def _require_replayable(op: private.Op, tensor: Any, is_written: bool) -> None:
    """Raise if autograd would take a view again after it, or its base, has changed its shape in place.

    For a tensor subclass it replays the original view ops, which then give other elements.
    """
    base: Any = private.base_of(tensor)
    is_rebased = is_written and base._has_reshaped_view and torch.Tag.inplace_view not in op.tags
    is_tracked = tensor.requires_grad and op is not torch.ops.aten.detach.default
    # A view that was made a leaf, after its own change of shape, is never taken again.
    is_stale = tensor._reshapes != base._reshapes and (base.requires_grad or base._reshapes)
    if is_tracked and (is_rebased or is_stale):
        raise _reshaped_in_place(f"{op} has no gradient for this tensor ({tensor._layout})")


def _reshaped_in_place(problem: str) -> LayoutError:
    return LayoutError(
        f"{problem}. A tensor in the same memory has been transposed or reshaped in place. "
        "Use the form without an underscore, such as `x = x.t()`."
    )


def _drop_oldest_plans() -> None:
    for key in list(itertools.islice(_plans, MAX_PLANS // 4)):
        del _plans[key]


def forget_plans() -> None:
    _plans.clear()


def _entry(call: Call, args: Args) -> _Entry:
    op, writes = call.op, bool(private.written_arguments(call.op))
    with private.outside_tracing():
        run = _plan(call, args)
    if not op.is_view and (op.namespace != "aten" or any(spec.dtype.is_complex for spec in call.specs)):
        run = private.with_lazy_bits(run)
    return _Entry(op, run, call.specs, writes, NO_HINTS if writes or op.is_view else call.hints)


def _with_indices_on_device(op: private.Op, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
    table, indices, *others = args
    return op(table, [index if index is None else index.to(table.device) for index in indices], *others, **kwargs)


def _with_lost_cuts(op: private.Op, plan: OpPlan, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
    if not any(lost_cuts.regained(value.spec) for value in values):
        return plan(args, kwargs, values)
    tensors = (leaf for leaf in private.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    return dispatch(op, *substitute(args, kwargs, map(lost_cuts.with_cut, tensors, values)))


def _plan(call: Call, args: Args) -> OpPlan:
    op = call.op
    if call.kwargs.get("device") == torch.device("meta"):  # torch's own formulas ask for shapes in this way
        return lambda args, kwargs, values: call.result.meta()
    if private.is_composite(op) and op not in RULES:  # these arrive whole from rules and under inference_mode
        kernel = private.composite_kernel(op)
        return lambda args, kwargs, values: kernel(*args, **kwargs)
    rule = RULES.get(op) or next((rule for test, rule in FAMILIES if test(op)), None)
    writes_plain = "self" in private.written_arguments(op) and not isinstance(args[0], ShardTensorBase)
    is_sparse = any(isinstance(arg, torch.Tensor) and arg.layout != torch.strided for arg in args)
    if rule is None or writes_plain or is_sparse:
        return fallback(call)
    if len(args) > 1 and indexes_from_host(op, call.specs, call.args[1]):
        return functools.partial(_with_indices_on_device, op)
    require_one_device(op, call.specs)
    try:
        plan = rule(call, *call.args, **call.kwargs) or fallback(call)
    except (RuntimeError, IndexError) as error:
        if op.is_view and getattr(args[0], "_reshapes", None) and args[0].requires_grad:  # autograd replays older views
            raise _reshaped_in_place(f"{op} fails on this tensor ({call.specs[0].layout}): {error}") from None
        # Some meta kernels are missing, or refuse empty tensors that real kernels take: let the real one decide.
        is_lacking = isinstance(error, NotImplementedError) or 0 in call.specs[0].shape
        if op.is_view or isinstance(error, IndexError) or not is_lacking:
            raise
        return fallback(call)
    # A product unflattens its result by `_unsafe_view`. Until then, the dims that the input's cut fits are merged.
    only_reshapes = op.is_view or op is torch.ops.aten._unsafe_view.default
    if only_reshapes or isinstance(plan, Deferring) or private.written_arguments(op) or saved_specs.in_derivative():
        return plan
    return functools.partial(_with_lost_cuts, op, plan) if lost_cuts.meet_no_cut(call.specs) else plan
