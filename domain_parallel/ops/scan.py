"""Scans and sorting: ops that walk along one dim."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .._torch import private
from ..autograd.torch_function import override
from ..comm.collectives import all_gather, are_few, peers_along
from ..comm.mesh import MeshInfo
from ..comm.reductions import Fold, exclusive_scan
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Split
from ..layout.recut import to_intervals
from ..tensor.base import ShardTensorBase, spec, wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten, labels, piece_of, wrapped
from .reduce import along_dim

Tensor = torch.Tensor
SCANS: dict[private.OpPacket, Fold] = {
    aten.cumsum: torch.add,
    aten.cumprod: torch.mul,
    aten.logcumsumexp: torch.logaddexp,
}


def _before(mesh: MeshInfo, total: Tensor, split: Split, combine: Fold, backwards: bool) -> Tensor | None:
    """The fold of the totals of the pieces before this rank's. None if there are none, or if this one is empty."""
    peers = peers_along(mesh, split.axes)
    order = [part for part, size in enumerate(split.sizes) if size][:: -1 if backwards else 1]
    totals = all_gather(mesh, total, split.axes) if are_few(mesh, split.axes) else None
    if (me := peers.index(mesh.me)) not in order:
        return None
    if totals is None:
        return exclusive_scan(mesh, total, [peers[part] for part in order], combine)
    earlier = [totals[part] for part in order[: order.index(me)]]
    return functools.reduce(combine, earlier) if earlier else None


def _scanned(packet: private.OpPacket, x: Tensor, dim: int, dtype: torch.dtype, backwards: bool = False) -> Tensor:
    """Scan along a split dim. Each rank scans its piece, and then takes in the totals of the ranks before it."""
    mesh, layout = spec(x).mesh, to_intervals(spec(x).layout.complete, [dim])
    piece = piece_of(x, layout, mesh).to(dtype).to(accumulating(dtype))
    piece = packet(piece.flip(dim), dim).flip(dim) if backwards else packet(piece, dim)
    for split in layout.splits_on(dim):
        if layout.with_splits(s for s in layout.splits if s != split).holds(mesh.me):
            ends = piece.narrow(dim, 0 if backwards else -1, 1) if piece.numel() else piece.sum(dim, keepdim=True)
            if (earlier := _before(mesh, ends, split, SCANS[packet], backwards)) is not None:
                piece = SCANS[packet](earlier, piece)
    return wrap_piece(piece.to(dtype), layout, mesh)


@rule(*SCANS)
def scan(call: Call, x: Spec, dim: int, **dtype: torch.dtype) -> OpPlan:
    def steps(x: Tensor, *_: object, **__: object) -> Tensor:
        return _scanned(call.op.overloadpacket, x, dim % x.ndim, call.result.dtype)

    return along_dim(call, dim, steps)


class _Cumsum(torch.autograd.Function):
    """A cumsum whose derivative runs from the other end. Torch's flips the gradient twice, which sends all of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, backwards: bool) -> Tensor:
        ctx.dim, ctx.backwards = dim, backwards
        if not isinstance(x, ShardTensorBase):
            return x.flip(dim).cumsum(dim).flip(dim) if backwards else x.cumsum(dim)
        with private.below_autograd():
            return _scanned(aten.cumsum, x, dim, x.dtype, backwards)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:  # type: ignore[override]
        return tangent.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim) if ctx.backwards else tangent.cumsum(ctx.dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        if private.inside_functorch():  # `vmap` round `autograd.grad`, where no such Function may run
            return (
                grad.cumsum(ctx.dim) if ctx.backwards else grad.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim),
                None,
                None,
            )
        return _Cumsum.apply(grad, ctx.dim, not ctx.backwards), None, None


@override(torch.cumsum, Tensor.cumsum)
def cumsum(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dim = args[0] if args else kwargs.get("dim")
    simple = len(args) + len(kwargs) == 1 and isinstance(dim, int) and -input.ndim <= dim < input.ndim
    if simple and input.requires_grad and not torch.is_autocast_enabled(input.device.type):
        assert dim is not None
        if input._value.peek().layout.spreads(dim % input.ndim):  # type: ignore[attr-defined]
            return _Cumsum.apply(input, dim % input.ndim, False)
    return torch.cumsum(input, *args, **kwargs)


@rule(aten.cummax.default, aten.cummin.default, aten.mode.default)
def along_whole_dim(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan:
    """Plan an op that needs all of one dim, whose cut therefore moves to another."""
    names = labels(x.ndim, wrapped(private.bind(call.op, call.args, kwargs)["dim"], x.ndim))
    result = names if len(call.result.shape) == x.ndim else tuple(name for name in names if name is not None)
    return einsum_rule(call, [names], [result] * 2)
