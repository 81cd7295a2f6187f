"""Matrix products. Splitting the contracted dim leaves a pending sum, unless that would be nearly the domain's size."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from .._torch import private
from ..devices import has_wide_products
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import SMALL, einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Shape
from ..layout.propagation import Labels, Propagator, is_pending_at_full_size
from ..layout.recut import to_intervals, vacate
from ..tensor.base import spec
from ..tensor.spec import Spec, TensorMeta
from .common import aten, broadcast, labels, relaid

PRODUCTS = {
    aten.mm: "ik,kj->ij",
    aten.bmm: "bik,bkj->bij",
    aten.mv: "ik,k->i",
    aten.dot: "k,k->",
    aten.vdot: "k,k->",
}
WITH_BIAS = {aten.addmm: aten.mm, aten.baddbmm: aten.bmm, aten.addmv: aten.mv}

# A change of basis that keeps at least this share of a field is split. With fewer coefficients, every rank gets them.
# Where each entry of the batch has a matrix of its own, the cut also divides those, so that pays sooner.
KEPT, KEPT_WITH_TABLES = 1 / 4, 1 / 16


def _labels(packet: Any) -> list[Labels]:
    return [tuple("bijk".index(letter) for letter in term) for term in PRODUCTS[packet].replace("->", ",").split(",")]


def _uncontracted(a: Layout) -> Layout:
    """The left operand with the cuts of its last dim on the others, if they have room."""
    recut = vacate(a, [len(a.shape) - 1])
    return recut if a.spreads(len(a.shape) - 1) and recut.split_axes == a.split_axes else a


def _in_blocks(product: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Where each rank needs all of `b`, as in `q @ k.mT`, its pieces visit the ranks one at a time."""
    a = relaid(a, _uncontracted(spec(a).layout.complete))  # or else all terms would be pending
    dim = next(dim for dim in (b.ndim - 1, b.ndim - 2) if spec(b).layout.spreads(dim))
    b = relaid(b, to_intervals(spec(b).layout.complete, [dim]))
    (split,) = spec(b).layout.splits_on(dim)
    terms: list[torch.Tensor] = []
    for start, stop in itertools.pairwise(sorted(set(split.bounds))):
        block = b.narrow(dim, start, stop - start)
        layout = spec(block).layout
        block = relaid(block, layout.with_splits(s for s in layout.splits if s.dim != dim))
        if dim == b.ndim - 1:
            terms.append(product(a, block))
        else:
            term = product(a.narrow(-1, start, stop - start), block)
            terms = [terms[0] + term] if terms else [term]
    return torch.cat(terms, -1) if len(terms) > 1 else terms[0]


def _is_wanted_whole(shape: Shape) -> bool:
    """Whether a product is the gradient of a tensor that is not cut, such as a weight. It may come transposed."""
    if not saved_specs.in_derivative() or (node := private.current_node()) is None:
        return False
    fitting = [x for x in saved_specs.operands_of(node) if sorted(x.shape) == sorted(shape)]
    return not fitting or not all(x.layout.is_spread for x in fitting)


def _for_change_of_basis(field: Spec, basis: Spec, contracted: int, result: TensorMeta) -> Layout | None:
    """Another cut for a field whose cut dim a matrix contracts, as a Legendre, cosine or POD basis does.

    The coefficients would otherwise be pending, and then whole on every rank. None if they are few.
    """
    layout, count = field.layout.complete, math.prod(result.shape)
    has_tables = basis.ndim == 3 and basis.shape[0] > 1 and bool(basis.form.strides[0])
    if field.layout.partial or not layout.spreads(contracted) or any(s.dim != 0 for s in basis.layout.splits):
        return None
    if basis.layout.splits:
        taken = set(basis.layout.split_axes)
        rest = layout.with_splits(s for s in layout.splits if s.dim != contracted and taken.isdisjoint(s.axes))
        recut = rest.refined_by(basis.layout.splits if has_tables else ())
    elif basis.deferred and not has_tables:  # each rank computes only its own columns of it, if the cut stays
        return None
    elif count >= max(SMALL, layout.numel * (KEPT_WITH_TABLES if has_tables else KEPT)):
        recut = vacate(layout, [contracted], preferred=[0] if has_tables else [])
    else:
        return None
    return recut if recut.split_axes == layout.split_axes else None


def _changing_basis(call: Call, a: Spec, b: Spec, pending: OpPlan) -> OpPlan | None:
    if left := _for_change_of_basis(a, b, a.ndim - 1, call.result):
        moved = decomposed(call, lambda a, *others: call.op(relaid(a, left), *others))
    elif right := _for_change_of_basis(b, a, max(b.ndim - 2, 0), call.result):
        moved = decomposed(call, lambda a, b, *others: call.op(a, relaid(b, right), *others))
    else:
        return None
    shape = call.result.shape
    return lambda args, kwargs, values: (pending if _is_wanted_whole(shape) else moved)(args, kwargs, values)


@rule(aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.bmm.dtype, aten.mv, aten.dot, aten.vdot)
def product(call: Call, a: Spec, b: Spec, *dtype: torch.dtype) -> OpPlan:
    *inputs, output = _labels(call.op.overloadpacket)
    in_blocks = b.ndim > 1 and a.layout.is_spread and any(map(b.layout.spreads, (b.ndim - 1, b.ndim - 2)))
    otherwise = (lambda a, b, *_: _in_blocks(lambda x, y: call.op(x, y, *dtype), a, b)) if in_blocks else None
    wide = None
    if call.op in (aten.mm.default, aten.bmm.default) and has_wide_products(a.form.device, a.dtype):
        wide = functools.partial(call.op.overloadpacket.dtype, out_dtype=torch.float32)
    plan = einsum_rule(call, inputs, [output], linear=[(0,), (1,)], wide_kernel=wide, otherwise=otherwise)
    if not (in_blocks and a.layout.spreads(a.ndim - 1) and b.layout.spreads(b.ndim - 2)):
        return _changing_basis(call, a, b, plan) or plan
    # Both are cut along the dim that is contracted. Where the shares would be too large, `a` takes another cut.
    operands, recut = [a.layout.complete, b.layout.complete], _uncontracted(a.layout.complete)
    (out,) = Propagator(operands, inputs, [call.result.shape], [output], "sum").solve(call.hints, True).outputs
    if not is_pending_at_full_size(out, operands) or recut == operands[0]:
        return plan
    split = decomposed(call, lambda a, *others: call.op(relaid(a, recut), *others))
    return lambda args, kwargs, values: (plan if _is_wanted_whole(out.shape) else split)(args, kwargs, values)


@rule(aten.addmm.default, aten.addmm.dtype, aten.baddbmm.default, aten.baddbmm.dtype, aten.addmv)
def product_with_bias(call: Call, bias: Spec, a: Spec, b: Spec, *dtype: torch.dtype, **scales: Any) -> OpPlan:
    plain = WITH_BIAS[call.op.overloadpacket]
    *inputs, output = _labels(plain)

    def steps(bias: torch.Tensor, *operands: Any, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
        result = plain(*operands) if alpha == 1 else plain(*operands) * alpha
        return result if beta == 0 else torch.add(result, bias, alpha=beta)

    names = [broadcast(bias.shape, call.result.shape, output), *inputs]
    return einsum_rule(call, names, [output], reduction=None, otherwise=steps)


@rule(aten._scaled_mm.default)
def scaled_product(call: Call, a: Spec, b: Spec, scale_a: Spec, scale_b: Spec, *others: Any) -> OpPlan | None:
    """A float8 product, with a scale for each operand, or for each row of `a` and column of `b`.

    The kernel wants the other two dims in multiples of 16, so only the rows may be split for it.
    """
    if scale_a.layout.numel > 1 and (scale_a.shape, scale_b.shape) != ((a.shape[0], 1), (1, b.shape[1])):
        return None

    def kernel(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor, *args: Any) -> torch.Tensor:
        return call.op(a.contiguous(), b.T.contiguous().T, scale.contiguous(), *args)

    def steps(a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *_: Any) -> torch.Tensor:
        result = (a.float() * scale_a) @ (b.float() * scale_b)
        return result if bias is None else result + bias

    inputs: list[Labels] = [(None,) * operand.ndim for operand in call.specs]
    inputs[0], inputs[2] = (0, None), (0, None) if scale_a.layout.numel > 1 else inputs[2]
    return einsum_rule(
        call, inputs, [(0, None)], kernel=kernel, otherwise=steps if call.result.dtype.itemsize > 1 else None
    )


@rule(aten._euclidean_dist, aten._cdist_forward)
def distances(call: Call, a: Spec, b: Spec, *options: Any) -> OpPlan:
    shape = call.result.shape
    *_, i, j = names = labels(len(shape))
    inputs = [(*broadcast(x.shape[:-2], shape[:-2]), row, None) for x, row in ((a, i), (b, j))]
    return einsum_rule(call, inputs, [names])


@rule(aten._cdist_backward)
def distances_backward(call: Call, grad: Spec, a: Spec, b: Spec, p: float, result: Spec) -> OpPlan:
    *batch, i, j = names = labels(grad.ndim)
    inputs = [(*broadcast(x.shape[:-2], grad.shape[:-2]), row, None) for x, row in ((a, i), (b, j))]

    def kernel(grad: Any, a: Any, b: Any, p: float, result: Any) -> torch.Tensor:
        return call.op(grad.contiguous(), a.contiguous(), b.contiguous(), p, result.contiguous())

    return einsum_rule(call, [names, *inputs, names], [(*batch, i, None)], kernel=kernel)
