"""New tensors in the image of another."""

from __future__ import annotations

from typing import Any

import torch

from ..autograd.factories import constant
from ..dispatch import saved_specs
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Shape
from ..tensor.spec import Spec
from .common import aten

FILLS = {"empty": 0, "zeros": 0, "ones": 1}


def _inherited(x: Spec, shape: Shape) -> Layout:
    """The cuts of the dims that keep their place and extent."""
    if shape == x.shape:
        return x.layout.complete
    splits = x.layout.splits if len(shape) == x.ndim else ()
    return x.mesh.whole(shape).with_splits(s for s in splits if s.dim is not None and shape[s.dim] == x.shape[s.dim])


@rule(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like)
@rule(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)
def create(call: Call, x: Spec, *args: Any, **options: Any) -> OpPlan:
    form, name = call.result, call.op.overloadpacket.__name__
    fill = next((fill for word, fill in FILLS.items() if word in name), None)
    layout = _inherited(x, form.shape)

    def run(like: Any, *args: Any, **options: Any) -> torch.Tensor:
        cut = (saved_specs.forward_layout(form.shape, x.mesh) if layout.has_free_axis else None) or layout
        result = constant(form, args[-1] if fill is None else fill, cut, x.mesh, x.loose and not cut.splits)
        if form.shape == x.shape and cut is layout and not (x.deferred or x.loose):
            result._value.materialize()  # it is laid out like `x`, replicated axes included
        if like._value.holds_weight:  # replicas draw alike for it
            (result._value.root or result._value).is_weight = True
        return result

    return direct(run)


@rule(aten._new_zeros_with_same_feature_meta.default)
def tangent_zeros(call: Call, tangent: Spec, primal: Spec, *, self_num_batch_dims: int = 0) -> OpPlan:
    """Forward mode's zeros with the strides of a primal, behind the dims that `vmap` has given the tangent."""
    form, batch = call.result._replace(offset=primal.form.offset), self_num_batch_dims
    splits = [split.on(split.dim + batch) for split in primal.layout.splits if split.dim is not None]
    alike = form.shape == tangent.shape
    splits += [split for split in tangent.layout.splits if split.dim is not None and (alike or split.dim < batch)]
    layout, loose = call.mesh.whole(form.shape).refined_by(splits), tangent.loose and primal.loose
    return direct(lambda *_, **__: constant(form, 0, layout, call.mesh, loose))


@rule(aten.slice_backward, aten.select_backward, aten.diagonal_backward)
def embed(call: Call, grad: Spec, shape: Any, *where: Any) -> OpPlan:
    """Zeros, cut like the forward operand, with the gradient in the place that the view showed."""
    form, view = call.result, getattr(aten, call.op.overloadpacket.__name__.removesuffix("_backward"))

    def run(grad: torch.Tensor, *_: Any) -> torch.Tensor:
        cut = saved_specs.forward_layout(form.shape, call.mesh)
        zeros = constant(form, 0, cut or call.mesh.whole(form.shape), call.mesh, call.specs[0].loose and not cut)
        view(zeros, *where).copy_(grad)
        return zeros

    return direct(run)
