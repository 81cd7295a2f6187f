"""Neighbourhood attention as an op of its own. A rank fetches the halo of keys and values that its queries reach.

The backward pass fetches it again, so only the operands are saved, and returns the halo's gradient to its holders.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...comm.mesh import MeshInfo
from ...dispatch.plans import decomposed
from ...dispatch.registry import Call, OpPlan, rule
from ...layout.cut import Layout
from ...layout.neighborhoods import Neighborhood
from ...layout.propagation import Propagator
from ...layout.recut import to_intervals
from ...layout.transfer import box_shape, plan_transfer
from ...layout.windows import frame_of, halo_box
from ...tensor.base import wrap_piece
from ...tensor.spec import Spec
from ..common import accumulating, is_split, labels, piece_of
from .halo_rows import HaloRows, no_halo
from .tiles import TiledAttention

Ints = Sequence[int]
Flags = Sequence[bool]


def _axes(shape: Ints, size: Ints, dilation: Ints, periodic: Flags) -> tuple[Neighborhood, ...]:
    return tuple(Neighborhood(*axis) for axis in zip(shape[1:-2], size, dilation, periodic, strict=True))


def _whole(q: Tensor, size: Ints, dilation: Ints, periodic: Flags, scale: float) -> TiledAttention:
    grid = tuple(q.shape[1:-2])
    return TiledAttention(_axes(q.shape, size, dilation, periodic), [range(n) for n in grid], no_halo(grid), scale)


@torch.library.custom_op("domain_parallel::neighborhood_attention", mutates_args=())
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    size: Sequence[int],
    dilation: Sequence[int],
    periodic: Sequence[bool],
    scale: float,
) -> tuple[Tensor, Tensor]:
    return _whole(q, size, dilation, periodic, scale).forward(q, k, v)


@torch.library.custom_op("domain_parallel::neighborhood_attention_backward", mutates_args=())
def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    size: Sequence[int],
    dilation: Sequence[int],
    periodic: Sequence[bool],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = _whole(q, size, dilation, periodic, scale).backward(grad, q, k, v, out, lse)
    return grad_q, grad_k, grad_v


@attend.register_fake
def _results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((*q.shape[:-1], 1), dtype=accumulating(q.dtype))


@attend_backward.register_fake
def _gradients(grad: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(grad.new_empty(grad.shape) for _ in range(3))


def _save(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # zeros for the log-sum-exp would be as large as the domain
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grads = [None] * 3 if grad is None else attend_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, *[None] * len(ctx.options)


def _refuse(*_: object) -> None:
    raise RuntimeError("neighborhood_attention has no second derivative, like torch's fused attention kernels.")


attend.register_autograd(_differentiate, setup_context=_save)
attend_backward.register_autograd(_refuse)


@functools.lru_cache(maxsize=64)
def _halo(mesh: MeshInfo, layout: Layout, axes: tuple[Neighborhood, ...]) -> HaloRows | None:
    """None for a rank without queries, which has no keys either."""
    wants = functools.partial(halo_box, layout, layout, {dim: axis.keys_for for dim, axis in enumerate(axes, 1)})
    if (block := wants(mesh.me)) is None:
        return None
    piece = layout.local_shape(mesh.me)
    return HaloRows(mesh, piece[1:-2], box_shape(block)[1:-2], plan_transfer(layout, wants, mesh.me))


class _SplitAttention:
    """Runs either pass of one call, on the cut that is cheapest to bring the operands to."""

    def __init__(self, call: Call, operands: Sequence[Spec], windows: Sequence[Any]) -> None:
        mesh, shape = call.mesh, operands[0].shape
        names = labels(len(shape), whole=[len(shape) - 1])
        problem = Propagator([spec.layout.complete for spec in operands], [names] * 3, [shape], [names], "sum")
        layout = to_intervals(problem.solve(call.hints, False).outputs[0], range(1, len(shape) - 2))
        self.mesh, self.layout, self.axes = mesh, layout, _axes(shape, *windows)
        self.rows = layout.with_splits(layout.splits, (*shape[:-1], 1))
        self.halo, self.frame = _halo(mesh, layout, self.axes), frame_of(layout.box(mesh.me), range(1, len(shape) - 2))

    def _read(self, *tensors: Tensor) -> list[Tensor]:
        return [piece_of(tensor, self.layout, self.mesh) for tensor in tensors]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        blocks = self._read(q, k, v)
        if self.halo:
            out, lse = TiledAttention(self.axes, self.frame, self.halo, options[-1]).forward(*blocks)
        else:
            out, lse = _results(blocks[0])
        return wrap_piece(out, self.layout, self.mesh), wrap_piece(lse, self.rows, self.mesh)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *args: Any) -> list[Tensor]:
        out, lse, *options = args
        blocks = *self._read(grad, q, k, v, out), piece_of(lse, self.rows, self.mesh)
        if self.halo:
            grads = TiledAttention(self.axes, self.frame, self.halo, options[-1]).backward(*blocks)
        else:
            grads = list(_gradients(blocks[0]))
        return [wrap_piece(piece, self.layout, self.mesh) for piece in grads]


@rule(torch.ops.domain_parallel.neighborhood_attention.default)
def attention(call: Call, *args: Any) -> OpPlan | None:
    return decomposed(call, _SplitAttention(call, args[:3], args[3:6]).forward) if is_split(call) else None


@rule(torch.ops.domain_parallel.neighborhood_attention_backward.default)
def attention_backward(call: Call, *args: Any) -> OpPlan | None:
    operands = args[1:4] if any(spec.layout.splits for spec in args[1:4]) else args[:3]
    return decomposed(call, _SplitAttention(call, operands, args[6:9]).backward) if is_split(call) else None
