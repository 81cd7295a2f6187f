"""A matrix product whose result lives on another mesh than its operands."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from .._torch import private
from ..autograd import functions
from ..comm.mesh import MeshInfo, mesh_info
from ..comm.redistribute import start_cross_mesh
from ..layout.cut import Layout
from ..layout.propagation import project
from ..layout.recut import to_intervals
from ..ops.common import accumulating, broadcast
from ..tensor.base import ShardTensorBase, spec, wrap_piece
from ..tensor.placements import requested
from .shard_tensor import ShardTensor

Tensor = torch.Tensor
CONTRACTED = (-1, -2)  # the dim of each operand


def _needed(block: Tensor, dim: int, result: Layout) -> Layout:
    """What each receiver needs of one operand's block, for its piece of the result."""
    ndim = len(result.shape)
    batch = broadcast(tuple(block.shape[:-2]), result.shape[:-2])
    return project(result, (*batch, *((ndim - 2, None) if dim == -1 else (None, ndim - 1))), tuple(block.shape))


def _turns(a: Tensor, b: Tensor) -> list[range]:
    """The stretches of the contracted dim that have one owner in both operands."""
    cuts = [split for x, dim in zip((a, b), CONTRACTED) for split in spec(x).layout.splits_on(x.ndim + dim)]
    bounds = {0, a.shape[-1], *(bound for split in cuts for bound in split.bounds)}
    return [range(*pair) for pair in itertools.pairwise(sorted(bounds))]


def _block(x: Tensor, dim: int, turn: range) -> Tensor:
    return x.narrow(dim, turn.start, len(turn))


def _arriving(a: Tensor, b: Tensor, result: Layout, mesh: MeshInfo) -> Iterator[list[Tensor]]:
    """This rank's pieces of each turn's two blocks."""

    def start(block: Tensor, dim: int) -> Any:
        held = spec(block)
        piece = block._value.read(held.layout.complete)  # type: ignore[attr-defined]
        return start_cross_mesh(held.mesh, piece, held.layout.complete, mesh, _needed(block, dim, result))

    turns = _turns(a, b)
    ahead = len(turns) > 3  # the next block travels during the product, unless a rank would then hold them all
    flights: deque[list[Any]] = deque()
    for turn in turns:
        flights.append([start(_block(x, dim, turn), dim) for x, dim in zip((a, b), CONTRACTED)])
        while len(flights) > (ahead and turn != turns[-1]):
            yield [arrive() for arrive in flights.popleft()]


class _Product(torch.autograd.Function):
    """Saves the operands as they lie, and sends the blocks again going back."""

    @staticmethod
    def forward(ctx: private.Context, a: Tensor, b: Tensor, layout: Layout, mesh: MeshInfo) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.layout, ctx.mesh = layout, mesh
        ctx.ranks = mesh.reach | spec(a).mesh.reach | spec(b).mesh.reach
        with private.below_autograd():
            total = torch.zeros(layout.local_shape(mesh.me), dtype=accumulating(a.dtype), device=mesh.device)
            for blocks in _arriving(a, b, layout, mesh):
                if total.numel():
                    total += torch.matmul(*blocks)
                blocks.clear()
            return wrap_piece(total.to(a.dtype), layout, mesh)

    @staticmethod
    def backward(ctx: private.Context, grad: Tensor) -> Any:  # type: ignore[override]
        grad, operands = functions.redistributed(grad, ctx.layout, ctx.mesh), ctx.saved_tensors
        grads = [torch.zeros_like(x) if needed else None for x, needed in zip(operands, ctx.needs_input_grad)]
        for turn, own in itertools.product(_turns(*operands), range(2)):
            if (total := grads[own]) is not None:
                other = _block(operands[1 - own], CONTRACTED[1 - own], turn)
                other = functions.redistributed(other, _needed(other, CONTRACTED[1 - own], ctx.layout), ctx.mesh).mH
                target = _block(total, CONTRACTED[own], turn)
                term = (other @ grad if own else grad @ other).sum_to_size(target.shape)
                target.copy_(functions.redistributed(term, spec(target).layout, spec(target).mesh))
        return *grads, None, None


def _operand(x: Tensor, dim: int, mesh: MeshInfo) -> Tensor:
    """A matrix, or a batch of them, with an ordinary cut of the contracted dim."""
    x = functions.adopted(x)
    if not isinstance(x, ShardTensorBase) or spec(x).loose:
        x = functions.on_mesh(functions.to_plain(x).to(mesh.device), mesh)
    if torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    x = x.unsqueeze(-3 - dim) if x.ndim == 1 else x
    return functions.redistributed(x, to_intervals(spec(x).layout.complete, [x.ndim + dim]), spec(x).mesh)


def matmul(a: Tensor, b: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> ShardTensor:
    """`a @ b` on `mesh`, under `placements`. Each operand may be plain or lie on any mesh. Differentiable.

    The owners of the contracted dim send their blocks in turn, and the ranks of `mesh` add up the products. So no rank
    holds all of `a`, a rank that only sends computes nothing, and a rank of neither mesh does nothing.
    """
    info = mesh_info(mesh)
    matrices = [(1, *a.shape) if a.ndim == 1 else tuple(a.shape), (*b.shape, 1) if b.ndim == 1 else tuple(b.shape)]
    if not (a.ndim and b.ndim and matrices[0][-1] == matrices[1][-2]):
        raise RuntimeError(f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    full = (*torch.broadcast_shapes(*(shape[:-2] for shape in matrices)), matrices[0][-2], matrices[1][-1])
    added = [len(full) + dim for x, dim in ((a, -2), (b, -1)) if x.ndim == 1]
    dims = [dim for dim in range(len(full)) if dim not in added]
    layout = requested(info, placements, shape := tuple(full[dim] for dim in dims))
    left, right = (_operand(x, dim, info) for x, dim in zip((a, b), CONTRACTED))
    if left.dtype != right.dtype:
        raise RuntimeError(f"matmul: the operands must have the same dtype, but have {a.dtype} and {b.dtype}")
    info.note_cuts(layout)
    splits = (split if split.dim is None else split.on(dims[split.dim]) for split in layout.splits)
    result = _Product.apply(left, right, info.whole(full).with_splits(splits), info)
    return functions.redistributed(result if full == shape else result.view(shape), layout, info)
