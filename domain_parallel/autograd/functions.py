"""Differentiable steps between plain tensors, DTensors and ShardTensors, and between layouts."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate

from .._torch import private
from ..comm.collectives import identity
from ..comm.mesh import Grid, grid_of, this_rank
from ..comm.redistribute import start_crossing
from ..dispatch import saved_specs
from ..layout.cut import Layout
from ..tensor.base import Carrier, other_mesh, spec, value_of, value_of_dtensor, wrap, wrap_piece
from ..tensor.placements import chunk_layout
from ..tensor.spec import Form, copy_form


class _FromPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: torch.Tensor, layout: Layout, grid: Grid, form: Form | None) -> torch.Tensor:
        ctx.layout, ctx.grid, ctx.shape, ctx.plain = layout.complete, grid, piece.shape, form is not None
        piece = piece.detach().resolve_conj().resolve_neg()
        tensor = wrap_piece(piece if layout.numel else piece.reshape(layout.shape), layout, grid, form)
        tensor._value.pinned, tensor._value.borrowed = True, ctx.needs_input_grad[0]
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        if ctx.plain:
            return plain_gradient(grad), None, None, None
        piece = to_piece(_Moved.apply(on_grid(grad, ctx.grid), ctx.layout))  # a copy: it may become a `.grad`
        return None if ctx.grid.outside else piece.reshape(ctx.shape), None, None, None


def _shared_piece(tensor: Carrier) -> torch.Tensor:
    with private.below_autograd():
        piece = tensor._value.pin()
    if piece.is_inference() and not torch.is_inference_mode_enabled():
        return piece.clone()
    return piece.view_as(piece)  # autograd refuses to write a view that a Function returns: it could not follow


class _ToPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Carrier, grad_layout: Layout | None) -> torch.Tensor:
        piece = _shared_piece(tensor)
        ctx.layout, ctx.grid = grad_layout or tensor._value.spec.layout.complete, tensor._value.spec.grid
        return piece

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        # The copy keeps the incoming gradient, which others may hold, apart from one that may become a `.grad`.
        return from_piece(to_plain(grad).clone(), ctx.layout, ctx.grid), None


class _Unwrapped(torch.autograd.Function):
    """A loose tensor as the plain one that it stands for. Its values may differ between ranks, so nothing is sent."""

    @staticmethod
    def forward(ctx: Any, tensor: Carrier) -> torch.Tensor:
        ctx.grid = tensor._value.spec.grid
        return _shared_piece(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return grad


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Carrier, layout: Layout) -> torch.Tensor:
        with private.below_autograd():
            value = tensor._value.fresh()
            source, grid = value.spec.layout, value.spec.grid
            ctx.layout, ctx.grid = source.complete, grid
            if (layout.partial, layout.reduction) == (source.partial, source.reduction):
                piece = value.copy(layout)
            else:
                piece = value.copy(layout.complete)
                if any(grid.me[axis] for axis in layout.partial):
                    piece.fill_(identity(layout.reduction, piece.dtype))
            return wrap_piece(piece, layout, grid, copy_form(value.spec.form))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return moved(grad, ctx.layout, ctx.grid), None


class _Crossed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Carrier, layout: Layout, grid: Grid) -> torch.Tensor:
        with private.below_autograd():
            value = tensor._value.fresh()
            source, form = value.spec.layout.complete, value.spec.form
            ctx.source, ctx.target, ctx.grid = (source, value.spec.grid), (layout, grid), grid
            ctx.ranks = grid.reach | value.spec.grid.reach
            held = value.read(source)
            piece = start_crossing(value.spec.grid, held, source, grid, layout)()
            shared = piece.untyped_storage() is held.untyped_storage()
            return wrap_piece(piece.clone() if shared else piece, layout, grid, copy_form(form))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return moved(moved(grad, *ctx.target), *ctx.source), None, None


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Carrier, grad_layout: Layout | None, ranks: frozenset[int] | None) -> torch.Tensor:
        with private.below_autograd():
            value = tensor._value.fresh()
            ctx.layout, ctx.grid = value.spec.layout.complete, value.spec.grid
            ctx.grad_layout, ctx.loose = grad_layout or ctx.layout.whole, value.spec.loose
            whole = value.copy(layout := ctx.layout.whole)
            return start_crossing(ctx.grid, whole, layout, ranks, layout)() if ranks else whole

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        if ctx.loose:
            return grad, None, None
        if type(grad) is torch.Tensor:
            grad = from_piece(grad, ctx.grad_layout, ctx.grid)
        return _Moved.apply(on_grid(grad, ctx.grid), ctx.layout), None, None


class _FromDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtensor: DTensor) -> torch.Tensor:
        ctx.grid, ctx.placements = grid_of(dtensor.device_mesh), gradient_placements(dtensor)
        value = value_of_dtensor(dtensor)
        value.borrowed = ctx.needs_input_grad[0]
        return wrap(value)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return to_dtensor(grad, ctx.grid, ctx.placements)


class _ToDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Carrier, grid: Grid, placements: tuple[Placement, ...]) -> DTensor:
        shape = tensor._value.spec.shape
        with private.below_autograd():
            value = value_of(tensor, grid)
            piece = value.copy(chunk_layout(grid, placements, shape)[0]).contiguous()
        ctx.layout, ctx.grid = spec(tensor).layout.complete, spec(tensor).grid
        strides = Form.contiguous(shape, piece.dtype, piece.device).strides
        return DTensor.from_local(piece, grid.mesh, placements, shape=torch.Size(shape), stride=strides)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return moved(grad, ctx.layout, ctx.grid), None, None


def from_piece(piece: torch.Tensor, layout: Layout, grid: Grid, form: Form | None = None) -> Any:
    return _FromPiece.apply(piece, layout, grid, form)


def to_piece(tensor: Carrier, grad_layout: Layout | None = None) -> torch.Tensor:
    return _Unwrapped.apply(tensor) if tensor._value.peek().loose else _ToPiece.apply(tensor, grad_layout)


def from_dtensor(dtensor: DTensor) -> Any:
    return _FromDTensor.apply(dtensor)


def gradient_placements(dtensor: DTensor) -> tuple[Placement, ...]:
    return tuple(Replicate() if placement.is_partial() else placement for placement in dtensor.placements)


def on_grid(tensor: torch.Tensor, grid: Grid) -> Carrier:
    """Any kind of tensor as a ShardTensor on this mesh."""
    if isinstance(tensor, DTensor):
        tensor = from_dtensor(tensor)
    if isinstance(tensor, Carrier):
        present = tensor._value.peek()
        if present.grid is grid:
            return tensor
        if present.layout.is_spread:
            raise other_mesh(grid, present)
        if not present.loose:
            return _Crossed.apply(tensor, grid.whole(present.shape), grid)
        tensor = to_plain(tensor)
    return from_piece(tensor, grid.whole(tensor.shape), grid, copy_form(Form.of(tensor)))


def moved(tensor: torch.Tensor, layout: Layout, grid: Grid) -> Any:
    """The same values under `layout`, from any mesh; the tensor itself if it has that already."""
    if isinstance(tensor, DTensor):
        tensor = from_dtensor(tensor)
    if isinstance(tensor, Carrier) and tensor._value.spec.grid is not grid and not tensor._value.peek().loose:
        tensor = _Crossed.apply(tensor, layout.complete, grid)
    tensor = on_grid(tensor, grid)
    present = tensor._value.peek()
    return tensor if present.layout == layout and not present.deferred else _Moved.apply(tensor, layout)


def to_plain(tensor: torch.Tensor, grad_layout: Layout | None = None) -> torch.Tensor:
    """The whole tensor, in memory of its own unless it was plain or loose."""
    if isinstance(tensor, DTensor):
        tensor = from_dtensor(tensor)
    if not isinstance(tensor, Carrier):
        return tensor
    if tensor._value.peek().loose:
        return to_piece(tensor)
    tensor._value.spec.grid.require_member("reading a whole tensor")
    return _ToWhole.apply(tensor, grad_layout, None)


def to_ranks(tensor: Carrier, ranks: frozenset[int]) -> torch.Tensor | None:
    """The whole tensor, on its mesh and on `ranks`. Any other rank gets None."""
    present = tensor._value.peek()
    if present.loose or ranks <= present.grid.reach:
        return None if present.grid.outside else _ToWhole.apply(tensor, None, None)
    return (
        None
        if present.grid.outside and this_rank() not in ranks
        else _ToWhole.apply(tensor, None, ranks | present.grid.reach)
    )


def plain_gradient(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Complete the gradient of a plain tensor, for all ranks that take part in the backward pass."""
    if not isinstance(grad, Carrier):
        return grad if grad is None else to_plain(grad)
    return to_ranks(grad, saved_specs.Pass.ranks)


def to_dtensor(tensor: torch.Tensor, grid: Grid, placements: tuple[Placement, ...]) -> DTensor:
    if isinstance(tensor, Carrier) and tensor._value.spec.grid is not grid:
        tensor = moved(tensor, chunk_layout(grid, placements, tuple(tensor.shape))[0], grid)
    return _ToDTensor.apply(on_grid(tensor, grid), grid, placements)


def conformed(grad: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor | None:
    """A gradient of the kind and the cut of the tensor that it belongs to."""
    if isinstance(tensor, Carrier):
        present = tensor._value.peek()
        return moved(grad, present.layout.complete, present.grid)
    if isinstance(tensor, DTensor):
        return (
            to_dtensor(grad, grid_of(tensor.device_mesh), gradient_placements(tensor))
            if isinstance(grad, Carrier)
            else grad
        )
    return plain_gradient(grad)
