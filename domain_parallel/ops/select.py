"""Ops that pick or place elements by an index along one dim.

Where no operand is cut along that dim, one kernel runs on the pieces. Otherwise rows travel: see `rows`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._torch import private
from ..autograd.factories import constant
from ..autograd.torch_function import override
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Shape
from ..layout.indexing import Access
from ..tensor.spec import Spec, TensorMeta
from .common import aten, is_split, labels, positions, require, sharded
from .gather_scatter import REDUCTIONS, Rows

Tensor = torch.Tensor

INDEX_TYPES = (torch.int32, torch.int64)


def _with_bounds(call: Call, runner: OpPlan, at: int, size: int, wraps: bool = False) -> OpPlan:
    """A kernel would raise only on the rank that holds a bad index, and leave the others waiting."""

    def run(args: Any, kwargs: Any, values: Any) -> Any:
        error = IndexError(f"{call.op}: an index is out of bounds for size {size}")
        require((args[at] >= -size * wraps) & (args[at] < size), call.mesh, error)
        return runner(args, kwargs, values)

    return run


def untouched(call: Call) -> OpPlan:
    """An op whose index or table is empty: it has no row to read or to write."""
    form = call.result
    if 0 in call.specs[0].shape and not any(0 in operand.shape for operand in call.specs[1:]) and 0 not in form.shape:
        raise IndexError(f"{call.op}: cannot index a dimension of size 0")
    if private.written_arguments(call.op):
        return direct(lambda x, *args, **kwargs: x)
    if 0 in form.shape:
        return direct(lambda *args, **kwargs: constant(form, 0, call.mesh.whole(form.shape), call.mesh))
    return decomposed(call, lambda x, *args, **kwargs: sharded(x, call.mesh).clone())


def writing(call: Call, function: Callable[..., Tensor]) -> OpPlan:
    """`function` takes the op's arguments by name, and whether it writes in place."""
    in_place = bool(private.written_arguments(call.op))

    def run(*args: Any, **kwargs: Any) -> Tensor:
        return function(private.bind(call.op, args, kwargs), in_place)

    return direct(run) if in_place else decomposed(call, run)


def _reduction(call: Call, index: Spec) -> tuple[str | None, bool]:
    """How the op combines, and whether with the table's own values. Raises what only a real kernel would."""
    given, (x, *_, source) = private.bind(call.op, call.args, call.kwargs), call.specs
    name = "sum" if "add" in call.op.name() else given.get("reduce")
    if index.dtype not in INDEX_TYPES and 0 not in index.shape:
        raise RuntimeError(f"{call.op}: expected an index of int32 or int64, but got {index.dtype}")
    if ("src" in given or "source" in given) and source.dtype != x.dtype:
        raise RuntimeError(f"{call.op}: self ({x.dtype}) and source ({source.dtype}) must have the same scalar type")
    if name not in (None, "sum", "mean", "max", "min", *REDUCTIONS):
        raise RuntimeError(f"{call.op}: reduce must be sum, prod, mean, amax or amin, but is {name!r}")
    return name, given.get("include_self", True)


@rule(aten.gather.default, aten.scatter, aten.scatter_add, aten.scatter_reduce)
@rule(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_)
def by_element(call: Call, x: Spec, dim: int, index: Spec, *args: Any, **kwargs: Any) -> OpPlan | None:
    if is_split(call) and (0 in index.shape or 0 in x.shape):
        return untouched(call)
    if not x.ndim or any(operand.ndim != x.ndim or 0 in operand.shape for operand in call.specs):
        return None
    (reduction, include_self), form = _reduction(call, index), call.result
    dim %= x.ndim
    whole = [d for d in range(x.ndim) if d == dim or len({operand.shape[d] for operand in call.specs}) > 1]
    if not any(operand.layout.splits_on(d) for operand in call.specs for d in whole):
        names = labels(x.ndim, whole)
        return _with_bounds(call, einsum_rule(call, [names] * len(call.specs), [names]), 2, x.shape[dim])

    # An index that is expanded over a dim names whole rows.
    repeats = [size == 1 or not stride for size, stride in zip(index.shape, index.form.strides)]
    features = [d for d in range(x.ndim) if d != dim and repeats[d] and index.shape[d] == x.shape[d]]
    addressed = tuple(d for d in range(x.ndim) if d not in features)
    access = Access(addressed, addressed, index.shape, tuple((d, d) for d in addressed if d != dim))

    def rows(index: Tensor) -> Rows:
        for d in reversed(features):
            index = index.select(d, 0)
        return Rows(call, access, [index])

    def scatter(given: dict[str, Any], in_place: bool) -> Tensor:
        source = given.get("src", given.get("value"))
        if isinstance(source, Tensor) and source.shape != index.shape:
            source = source[tuple(map(slice, index.shape))]
        return rows(given["index"]).write(given["self"], source, in_place, reduction, include_self)

    if call.op is aten.gather.default:
        return decomposed(call, lambda x, _, index, **options: rows(index).read(x), [form])
    return writing(call, scatter)


@override(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **options: Any) -> Tensor:
    """Torch expands the indices and then copies them, after which they name elements instead of rows."""
    if dim is None or options or input.ndim != indices.ndim or indices.dtype != torch.int64 or not input.ndim:
        return torch.take_along_dim(input, indices, dim, **options)
    size, dim = input.shape[dim], dim % input.ndim
    shape = torch.broadcast_shapes(*(_resized(tuple(t.shape), dim, 1) for t in (input, indices)))
    indices = (indices + size * (indices < 0)).expand(_resized(shape, dim, indices.shape[dim]))
    return input.expand(_resized(shape, dim, size)).gather(dim, indices)


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _along(x: Spec, dim: int, index: Spec) -> Access:
    return Access((dim,), (dim,), _resized(x.shape, dim, index.layout.numel))


@rule(aten.index_select.default)
def index_select(call: Call, x: Spec, dim: int, index: Spec) -> OpPlan | None:
    if not x.ndim or index.ndim > 1 or index.dtype not in INDEX_TYPES:
        return None
    if 0 in call.result.shape or 0 in x.shape:
        return untouched(call) if is_split(call) else None
    dim %= x.ndim
    if x.layout.splits_on(dim) or index.layout.splits:
        return decomposed(call, lambda table, _, rows: Rows(call, _along(x, dim, index), [rows]).read(table))
    runner = einsum_rule(call, [labels(x.ndim, [dim]), (dim,) * index.ndim], [labels(x.ndim)])
    return _with_bounds(call, runner, 2, x.shape[dim])


@rule(aten.index_add.default, aten.index_copy.default, aten.index_reduce.default)
@rule(aten.index_add_.default, aten.index_copy_.default, aten.index_reduce_.default)
@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor)
def by_row(call: Call, x: Spec, dim: int, index: Spec, *args: Any, **kwargs: Any) -> OpPlan | None:
    fills = "fill" in call.op.name()
    if not x.ndim or index.ndim > 1 or not -x.ndim <= dim < x.ndim:
        return None
    (reduction, include_self), dim = _reduction(call, index), dim % x.ndim
    access, source = _along(x, dim, index), None if fills else call.specs[2]
    if source and source.shape != access.shape:
        if x.ndim == 1 and not source.ndim:
            return None
        raise RuntimeError(f"{call.op}: for this self and index, source needs shape {access.shape}, not {source.shape}")
    if 0 in access.shape or 0 in x.shape:
        if 0 not in access.shape:
            raise IndexError(f"{call.op}: cannot index a dimension of size 0")
        return untouched(call) if is_split(call) else None
    if not (x.layout.splits_on(dim) or index.layout.splits or (source and source.layout.splits_on(dim))):
        names = labels(x.ndim, [dim])
        inputs = [names, (None,) * index.ndim, names if source else ()][: len(call.specs)]
        return _with_bounds(call, einsum_rule(call, inputs, [names]), 2, x.shape[dim], fills)

    def write(given: dict[str, Any], in_place: bool) -> Tensor:
        rows, source = Rows(call, access, [given["index"]], fills), given["value" if fills else "source"]
        return rows.write(given["self"], source, in_place, reduction, include_self, given.get("alpha", 1))

    return writing(call, write)


@rule(aten.take.default)
def take(call: Call, x: Spec, index: Spec) -> OpPlan | None:
    return decomposed(call, lambda x, index: aten.index(x.reshape(-1), [index])) if is_split(call) else None


@rule(aten.put.default, aten.put_.default)
def put(call: Call, x: Spec, index: Spec, source: Spec, accumulate: bool = False) -> OpPlan | None:
    def write(given: dict[str, Any], in_place: bool) -> Tensor:
        table, index, source = (given[name].reshape(-1) for name in ("self", "index", "source"))
        result = aten.index_put(table, [index], source, accumulate).view(x.shape)
        return given["self"].copy_(result) if in_place else result

    return writing(call, write) if is_split(call) and index.layout.numel == source.layout.numel else None


@rule(aten.bincount.default)
def bincount(call: Call, index: Spec, weights: Spec | None = None, minlength: int = 0) -> OpPlan | None:
    if not is_split(call):
        return None
    fits = index.ndim == 1 and (weights is None or weights.shape == index.shape) and minlength >= 0
    if not fits or index.dtype.is_floating_point or index.dtype.is_complex or index.dtype == torch.bool:
        raise RuntimeError("bincount needs a 1-d tensor of integers, weights of its length, and minlength >= 0")
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64

    def count(index: Tensor, weights: Tensor | None = None, *_: int) -> Tensor:
        call.mesh.require_member("bincount")
        lowest, highest = map(int, index.aminmax())
        if lowest < 0:
            raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
        form = TensorMeta.contiguous((max(highest + 1, minlength),), dtype, index.device)
        rows = Rows(call, Access((0,), (0,), tuple(index.shape)), [index])
        zeros = constant(form, 0, call.mesh.whole(form.shape), call.mesh)
        return rows.write(zeros, 1 if weights is None else weights.to(dtype), False, "sum")

    return direct(count)


def _lookup(index: Spec, width: int) -> Access:
    return Access((0,), tuple(range(index.ndim)), (*index.shape, width))


@rule(aten.embedding)
def embedding(call: Call, table: Spec, index: Spec, *options: Any) -> OpPlan | None:
    if 0 in call.result.shape or 0 in table.shape:
        return untouched(call) if is_split(call) else None
    if table.layout.splits_on(0):
        return decomposed(call, lambda x, rows, *_: Rows(call, _lookup(index, table.shape[1]), [rows]).read(x))
    runner = einsum_rule(call, [(None, index.ndim), labels(index.ndim)], [labels(index.ndim + 1)])
    return _with_bounds(call, runner, 1, table.shape[0])


@rule(aten.embedding_dense_backward)
def embedding_backward(call: Call, grad: Spec, index: Spec, length: int, padding: int, by_count: bool) -> OpPlan | None:
    """The gradient of a table whose rows are split is split alike. That of a replicated one is a pending sum."""
    form, access = call.result, _lookup(index, grad.shape[-1])
    pending = einsum_rule(call, [labels(grad.ndim), labels(index.ndim)], [(None, index.ndim)])

    def summed(grad: Tensor, index: Tensor, *_: Any) -> Tensor:
        layout = saved_specs.forward_layout(form.shape, call.mesh) or call.mesh.whole(form.shape)
        zeros = constant(form, 0, layout, call.mesh)
        if 0 in access.shape:
            return zeros
        total = Rows(call, access, [index]).write(zeros, grad, False, "mean" if by_count else "sum", not by_count)
        return total.masked_fill(positions(total, 0) == padding, 0) if padding >= 0 else total

    def run(args: Any, kwargs: Any, values: Any) -> Any:
        layout = saved_specs.forward_layout(form.shape, call.mesh)
        split = (layout is not None and layout.splits_on(0)) or (by_count and is_split(call))
        return (decomposed(call, summed) if split else pending)(args, kwargs, values)

    return run


@rule(aten.tril, aten.triu)
def triangle(call: Call, x: Spec, diagonal: int = 0) -> OpPlan:
    def steps(x: Tensor, *_: Any) -> Tensor:
        columns, edge = positions(x, x.ndim - 1), positions(x, x.ndim - 2) + diagonal
        return x.masked_fill(columns > edge if call.op.overloadpacket is aten.tril else columns < edge, 0)

    names = labels(x.ndim, [x.ndim - 2, x.ndim - 1])
    return einsum_rule(call, [names], [names], otherwise=steps)
