"""Ops that are a line of other ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.types import Number

from .._torch import private
from ..autograd.factories import constant
from ..autograd.torch_function import override
from ..dispatch import saved_specs
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import RULES, Call, OpPlan, family, rule
from ..tensor.base import ShardTensorBase, mesh_of_op, spec, wrap_piece
from ..tensor.spec import Spec, TensorMeta
from .common import accumulating, aten, is_split, positions, sharded, whole_of
from .index import flat_nonzero

Tensor = torch.Tensor


def _added(bias: Tensor, product: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return product * alpha if beta == 0 else bias * beta + product * alpha


def _rotated(x: Tensor, turns: int = 1, dims: tuple[int, int] = (0, 1)) -> Tensor:
    flipped = x.flip([[], [dims[1]], list(dims), [dims[0]]][turns % 4])
    return flipped.transpose(*dims) if turns % 2 else flipped


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(v, dim=[d for d in range(v.ndim) if d != dim], keepdim=True)
    return v * (g / norm), norm


def _copy_of(view: private.Op) -> Callable[..., object]:
    return lambda *args, **kwargs: private.pytree.tree_map(torch.clone, view(*args, **kwargs))


def _scatter_into(view: private.Op) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *where: object) -> Tensor:
        mesh = mesh_of_op([x, source])
        if not isinstance(x, ShardTensorBase) or spec(x).loose:  # a copy of it would be plain, and take no cut
            x = wrap_piece(whole_of(x, mesh), mesh.whole(x.shape), mesh)
        result = x.clone()
        view(result, *where).copy_(source)
        return result

    return scatter


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = x.shape[-1] + abs(offset)
    columns = aten.constant_pad_nd(x, (offset, 0) if offset > 0 else (0, -offset)).unsqueeze(-2)
    return columns.expand(*x.shape[:-1], size, size).triu(offset).tril(offset).movedim((-2, -1), (dim1, dim2))


def _renorm(x: Tensor, p: float, dim: int, most: float) -> Tensor:
    others = [d for d in range(x.ndim) if d != dim % x.ndim]
    norm = torch.linalg.vector_norm(x, p, others, keepdim=True, dtype=accumulating(x.dtype))
    return x * torch.where(norm > most, most / (norm + 1e-7), 1)


def _nonzero(x: Tensor) -> Tensor:
    found, strides = flat_nonzero(x != 0), TensorMeta.contiguous(x.shape, x.dtype, x.device).strides
    return torch.stack([found // stride % max(size, 1) for size, stride in zip(x.shape, strides, strict=True)], 1)


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return aten.index(x, [mask])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(sharded(x, mesh_of_op([x, mask, source])), mask)
    if (count := int(mask.sum())) > source.numel():
        raise RuntimeError("Number of elements of source < number of ones in mask")
    return aten.index_put(x, [mask], source.reshape(-1)[:count])


def _norm(x: Tensor, p: float | None = 2, dims: Any = None, keepdim: bool = False, **dtype: Any) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dims or None, keepdim, **dtype)


def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    found = _nonzero(x)[:size]
    result = found.new_full((size, x.ndim), fill_value)
    result[: len(found)] = found
    return result


_COPIED = (
    *(aten.alias.default, aten.diagonal.default, aten.expand.default, aten.permute.default, aten.t.default),
    *(aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
    *(aten.transpose.int, aten.unfold.default),
)

FORMULAS: dict[private.Op, Callable[..., object]] = {
    **{private.copying_form(view): _copy_of(view) for view in _COPIED},
    aten.view_copy.default: lambda x, shape: x.reshape(shape).clone(),
    aten.narrow_copy.default: _copy_of(aten.narrow.default),
    aten.slice_scatter.default: _scatter_into(aten.slice.Tensor),
    aten.select_scatter.default: _scatter_into(aten.select.int),
    aten.diagonal_scatter.default: _scatter_into(aten.diagonal.default),
    aten.diag_embed.default: _diag_embed,
    aten.renorm.default: _renorm,
    aten.rsub.Tensor: lambda x, other, alpha=1: torch.sub(other, x, alpha=alpha),
    aten.masked_scatter.default: _masked_scatter,
    aten.nonzero_static.default: _nonzero_static,
    **dict.fromkeys((aten.norm.Scalar, aten.norm.ScalarOpt_dim), _norm),
    **dict.fromkeys((aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype), _norm),
    aten.dist.default: lambda a, b, p=2: torch.linalg.vector_norm(a - b, p),
    aten.trace.default: lambda x: x.tril().triu().sum(),
    aten.addr.default: lambda bias, a, b, **scales: _added(bias, a[:, None] * b, **scales),
    aten.addbmm.default: lambda bias, a, b, **scales: _added(bias, a.bmm(b).sum(0), **scales),
    aten.rot90.default: _rotated,
    aten.channel_shuffle.default: lambda x, groups: x.unflatten(1, (groups, -1)).transpose(1, 2).clone().flatten(1, 2),
    aten._weight_norm_interface.default: _weight_norm,
    aten._masked_scale.default: lambda x, mask, scale: x * mask * scale,
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.normal.Tensor_float: lambda mean, std=1, **options: torch.empty_like(mean).normal_(0, std, **options) + mean,
    aten.normal.float_Tensor: lambda mean, std, **options: torch.empty_like(std).normal_(**options) * std + mean,
    aten.normal.Tensor_Tensor: lambda mean, std, **options: (
        torch.empty_like(mean + std).normal_(**options) * std + mean
    ),
}
WITHOUT_FORM: dict[private.Op, Callable[..., object]] = {
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten.allclose.default: lambda a, b, *tolerances: bool(torch.isclose(a, b, *tolerances).all()),
}


@rule(*FORMULAS, *WITHOUT_FORM)
def derived(call: Call, *args: object, **kwargs: object) -> OpPlan | None:
    if (
        call.op in (aten.nonzero.default, aten.nonzero_static.default, aten.masked_scatter.default)
        and not call.specs[0].ndim
    ):
        return None
    if call.op is aten._weight_norm_interface.default and call.specs[0].ndim == 1:  # each element has its own norm
        return None
    if not is_split(call) and (torch.Tag.nondeterministic_seeded not in call.op.tags or call.specs[0].loose):
        return None
    return decomposed(call, FORMULAS[call.op]) if call.op in FORMULAS else direct(WITHOUT_FORM[call.op])


@family(lambda op: private.out_of_place_form(op) in RULES and torch.Tag.pointwise not in op.tags)
def in_place(call: Call, x: Spec, *args: object, **kwargs: object) -> OpPlan | None:
    """An op that writes its first operand, and whose twin without an underscore has a rule."""
    twin = private.out_of_place_form(call.op)
    assert twin is not None

    def run(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if (result := twin(x, *args, **kwargs)).shape != x.shape:
            raise RuntimeError(f"{call.op} cannot write a result of shape {tuple(result.shape)} into {tuple(x.shape)}")
        return x.copy_(result)

    return direct(run) if is_split(call) else None


@rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(call: Call, grad: Spec, mask: Spec, shape: Any) -> OpPlan | None:
    def run(grad: Tensor, mask: Tensor, _: Any) -> Tensor:
        layout = saved_specs.forward_layout(tuple(shape), call.mesh) or call.mesh.whole(shape)
        zeros, selected = constant(call.result, 0, layout, call.mesh), _masked_select(grad, mask)
        zeros.view(-1)[: len(selected)] = selected
        return zeros

    return direct(run) if is_split(call) else None


@override(torch.trace, Tensor.trace)
def trace(input: Tensor) -> Tensor:
    """Torch's derivative starts from plain zeros of the whole matrix."""
    is_square = input.ndim == 2 and input.shape[0] == input.shape[1]
    if is_square and input.requires_grad and not torch.is_autocast_enabled(input.device.type):
        return input.diagonal().sum()
    return torch.trace(input)


@override(torch.pdist)
def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.ndim != 2 or not input.numel():
        return torch.pdist(input, p)
    distances = torch.cdist(input, input, p, "donot_use_mm_for_euclid_dist")
    return distances[positions(distances, 0) < positions(distances, 1)]
