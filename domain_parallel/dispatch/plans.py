"""What a rule may answer, besides `einsum_rule`: a view, or a function of global tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch import private
from ..layout.views import Geometry
from ..tensor.base import ShardTensorBase, value_of, wrap, wrap_piece
from ..tensor.spec import TensorMeta, piece_dtype, spec_of
from ..tensor.storage import ShardStorage
from ..tensor.view_plan import View, viewed
from .fallback import report
from .registry import Args, Call, Kwargs, OpPlan


def alias(base: Any, value: ShardStorage) -> torch.Tensor:
    """The tensor for a view of `base`."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):  # a view shares the version counter of its base
            return wrap(value)
    view = wrap(value)
    if base._reshapes:
        view._reshapes = base._reshapes
    return view


def views(call: Call, geometries: Sequence[Geometry], kernel: Callable[..., torch.Tensor] | None = None) -> OpPlan:
    """The op's results are views of its first operand."""
    source = call.specs[0]
    taken = [View(g, source.form, form, kernel) for g, form in zip(geometries, call.results, strict=True) if form]
    steps = [viewed(view, source)[0] for view in taken]
    gathers = any(step.before.is_spread and not step.after.is_spread for step in steps)

    if call.returns_one and not gathers:
        (only,) = taken
        return lambda args, kwargs, values: alias(args[0], values[0].viewed(only))

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        if gathers:
            report(call.op, source)
        return call.pack([alias(args[0], values[0].viewed(view)) for view in taken])

    return run


def _reformed(result: torch.Tensor | None, form: TensorMeta | None, call: Call, operands: list[ShardStorage]) -> Any:
    """The result as a root of its own, with the strides and the dtype of `form`."""
    if result is None or form is None:
        return result
    if result.dtype != form.dtype:
        layout = result._value.fresh().spec.layout if isinstance(result, ShardTensorBase) else None
        if layout and result.dtype == piece_dtype(form.dtype, layout):  # a share stays wide
            result = wrap_piece(value_of(result, call.mesh).read(layout), layout, call.mesh, form)
        else:
            result = result.to(form.dtype)
    if not isinstance(result, ShardTensorBase):
        return result
    value = result._value.fresh()
    spec = value.spec
    assert spec.shape == form.shape, f"{call.op} gave {spec.shape}, not {form.shape}"
    if spec.form.conj or spec.form.neg:
        return wrap(ShardStorage(spec_of(form, spec.layout, spec.mesh, hints=spec.hints), value.read(spec.layout)))
    if spec.deferred:
        return wrap(
            ShardStorage(spec_of(form, spec.layout, spec.mesh, True, spec.loose, spec.hints), None, value.as_lazy())
        )
    piece = value.piece.contiguous() if form.is_contiguous else value.piece
    if spec.form == form and piece is value.piece and not (value.root or value.escaped or value in operands):
        return result
    return wrap(ShardStorage(spec_of(form, spec.layout, spec.mesh, False, spec.loose, spec.hints), piece))


def decomposed(call: Call, function: private.Function, forms: Sequence[TensorMeta | None] | None = None) -> OpPlan:
    """The op is `function`, which takes its arguments and returns new tensors.

    The results get the strides and dtypes that one device would give them.
    """
    forms = forms or call.results

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        results = function(*args, **kwargs)
        results = results if isinstance(results, list | tuple) else [results]
        return call.pack([_reformed(result, form, call, values) for result, form in zip(results, forms, strict=True)])

    return run


def direct(function: private.Function) -> OpPlan:
    """The op is `function`, which takes its arguments and whose result stands as it is."""
    return lambda args, kwargs, values: function(*args, **kwargs)
