"""Differentiable steps between plain tensors, DTensors and ShardTensors, and between layouts."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate

from .._torch import private
from ..comm.mesh import MeshInfo, mesh_info, several_meshes, this_rank
from ..comm.redistribute import start_cross_mesh
from ..comm.reductions import identity
from ..dispatch import saved_specs
from ..errors import LayoutError
from ..layout.cut import Layout
from ..tensor import foreign
from ..tensor.base import ShardTensorBase, other_mesh, spec, value_of, value_of_dtensor, wrap, wrap_piece
from ..tensor.placements import chunk_layout
from ..tensor.spec import TensorMeta, copy_form

AnyFunction = TypeVar("AnyFunction", bound=torch.autograd.Function)
Gradients = torch.Tensor | tuple[torch.Tensor | None, ...]


class _Step(torch.autograd.Function):
    """A Function of one tensor that `torch.func` lets pass, if the tensor is a constant to its transforms."""

    @classmethod
    def apply(cls, tensor: torch.Tensor, *options: object) -> Any:
        if private.is_batched_gradient(tensor):
            raise LayoutError(
                f"a tensor of shape {tuple(tensor.shape)} that vectorize=True has batched in forward mode cannot be "
                "cut or joined. Use the reverse-mode strategy, or torch.func.jacfwd and torch.func.hessian."
            )
        if not private.inside_functorch():
            return super().apply(tensor, *options)
        if private.is_transformed(tensor := private.untransformed(tensor)):
            raise LayoutError(
                f"a tensor of shape {tuple(tensor.shape)} that torch.func is transforming cannot be cut or joined. "
                "Call shard or from_local outside the transform, and pass it the ShardTensor."
            )
        with private.outside_functorch():
            return super().apply(tensor, *options)


def _passing_none(function: type[AnyFunction]) -> type[AnyFunction]:
    """Make a Function give no gradient where it gets none, as an op does. Autograd would give it zeros.

    Among several meshes it still gets those: a rank outside one has None where the others have a gradient.
    """
    forward, backward = function.forward, function.backward

    def passing_forward(ctx: private.Context, *args: object) -> torch.Tensor:
        ctx.set_materialize_grads(several_meshes())
        return forward(ctx, *args)

    def passing_backward(ctx: private.Context, grad: torch.Tensor | None) -> Gradients:
        return (None,) * len(ctx.needs_input_grad) if grad is None else backward(ctx, grad)

    function.forward, function.backward = staticmethod(passing_forward), staticmethod(passing_backward)  # type: ignore[method-assign, assignment]
    return function


@_passing_none
class _FromLocal(_Step):
    @staticmethod
    def forward(
        ctx: private.Context, piece: torch.Tensor, layout: Layout, mesh: MeshInfo, form: TensorMeta | None
    ) -> torch.Tensor:
        ctx.layout, ctx.mesh, ctx.shape, ctx.plain = layout.complete, mesh, piece.shape, form is not None
        ctx.options = layout, mesh, form
        piece = piece.detach().resolve_conj().resolve_neg()
        tensor = wrap_piece(piece if layout.numel else piece.reshape(layout.shape), layout, mesh, form)
        tensor._value.escaped = tensor._value.keeps_layout = True
        tensor._value.borrowed = ctx.needs_input_grad[0]
        return tensor

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor, *_: None) -> torch.Tensor:  # type: ignore[override]
        return from_local(to_plain(tangent).clone(), *ctx.options)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        if ctx.plain:
            return plain_gradient(grad), None, None, None
        piece = to_local(_Redistribute.apply(on_mesh(grad, ctx.mesh), ctx.layout))  # a copy: it may become a `.grad`
        return None if ctx.mesh.outside else piece.reshape(ctx.shape), None, None, None


def joins_pieces(node: private.Node) -> bool:
    """Whether the node made a ShardTensor of tensors that are each rank's own."""
    return isinstance(node, _FromLocal._backward_cls) and not node.plain  # type: ignore[attr-defined]


def _shared_piece(tensor: ShardTensorBase) -> torch.Tensor:
    with private.below_autograd():
        piece = tensor._value.expose()
    if piece.is_inference() and not torch.is_inference_mode_enabled():
        return piece.clone()
    return piece.view_as(piece)  # autograd refuses to write a view that a Function returns: it could not follow


class _ToLocal(_Step):
    @staticmethod
    def forward(ctx: private.Context, tensor: ShardTensorBase, grad_layout: Layout | None) -> torch.Tensor:
        piece = _shared_piece(tensor)
        ctx.layout, ctx.mesh = grad_layout or tensor._value.spec.layout.complete, tensor._value.spec.mesh
        ctx.held = tensor._value.spec.layout
        return piece

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor, _: None) -> torch.Tensor:  # type: ignore[override]
        return to_local(redistributed(tangent, ctx.held, ctx.mesh))

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        # The copy keeps the incoming gradient, which others may hold, apart from one that may become a `.grad`.
        return from_local(to_plain(grad).clone(), ctx.layout, ctx.mesh), None


@_passing_none
class _Unwrapped(_Step):
    """A loose tensor as the plain one that it stands for. Its values may differ between ranks, so nothing is sent."""

    @staticmethod
    def forward(ctx: private.Context, tensor: ShardTensorBase) -> torch.Tensor:
        ctx.mesh = tensor._value.spec.mesh
        return _shared_piece(tensor)

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return to_plain(tangent)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        return grad


@_passing_none
class _Redistribute(_Step):
    @staticmethod
    def forward(ctx: private.Context, tensor: ShardTensorBase, layout: Layout) -> torch.Tensor:
        with private.below_autograd():
            value = tensor._value.fresh()
            source, mesh = value.spec.layout, value.spec.mesh
            ctx.layout, ctx.mesh, ctx.target = source.complete, mesh, layout
            if (layout.partial, layout.reduction) == (source.partial, source.reduction):
                piece = value.copy(layout)
            else:
                piece = value.copy(layout.complete)
                if any(mesh.me[axis] for axis in layout.partial):
                    piece.fill_(identity(layout.reduction, piece.dtype))
            return wrap_piece(piece, layout, mesh, copy_form(value.spec.form))

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor, _: None) -> torch.Tensor:  # type: ignore[override]
        return _Redistribute.apply(on_mesh(tangent, ctx.mesh), ctx.target)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        return redistributed(grad, ctx.layout, ctx.mesh), None


class _CrossMesh(_Step):
    @staticmethod
    def forward(ctx: private.Context, tensor: ShardTensorBase, layout: Layout, mesh: MeshInfo) -> torch.Tensor:
        with private.below_autograd():
            value = tensor._value.fresh()
            source, form = value.spec.layout.complete, value.spec.form
            ctx.source, ctx.target, ctx.mesh = (source, value.spec.mesh), (layout, mesh), mesh
            ctx.ranks = mesh.reach | value.spec.mesh.reach
            held = value.read(source)
            piece = start_cross_mesh(value.spec.mesh, held, source, mesh, layout)()
            shared = piece.untyped_storage() is held.untyped_storage()
            return wrap_piece(piece.clone() if shared else piece, layout, mesh, copy_form(form))

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor, *_: None) -> torch.Tensor:  # type: ignore[override]
        return redistributed(tangent, *ctx.target)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        return redistributed(redistributed(grad, *ctx.target), *ctx.source), None, None


@_passing_none
class _FullTensor(_Step):
    @staticmethod
    def forward(
        ctx: private.Context, tensor: ShardTensorBase, grad_layout: Layout | None, ranks: frozenset[int] | None
    ) -> torch.Tensor:
        with private.below_autograd():
            value = tensor._value.fresh()
            ctx.layout, ctx.mesh = value.spec.layout.complete, value.spec.mesh
            ctx.grad_layout, ctx.loose = grad_layout or ctx.layout.whole, value.spec.loose
            ctx.readers = ranks
            if grad_layout is not None:  # each rank has a loss of its own, and some may have none
                ctx.set_materialize_grads(True)
            whole = value.copy(layout := ctx.layout.whole)
            return start_cross_mesh(ctx.mesh, whole, layout, ranks, layout)() if ranks else whole

    @staticmethod
    def jvp(ctx: private.Context, tangent: torch.Tensor, *_: None) -> torch.Tensor:  # type: ignore[override]
        return _FullTensor.apply(on_mesh(tangent, ctx.mesh), None, ctx.readers)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        if ctx.loose:
            return grad, None, None
        if type(grad) is torch.Tensor:
            grad = from_local(grad, ctx.grad_layout, ctx.mesh)
        return _Redistribute.apply(on_mesh(grad, ctx.mesh), ctx.layout), None, None


class _FromDTensor(_Step):
    @staticmethod
    def forward(ctx: private.Context, dtensor: DTensor) -> torch.Tensor:
        ctx.mesh, ctx.placements = mesh_info(dtensor.device_mesh), gradient_placements(dtensor)
        value = value_of_dtensor(dtensor)
        value.borrowed = ctx.needs_input_grad[0]
        return wrap(value)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        return to_dtensor(grad, ctx.mesh, ctx.placements)


class _ToDTensor(_Step):
    @staticmethod
    def forward(
        ctx: private.Context, tensor: ShardTensorBase, mesh: MeshInfo, placements: tuple[Placement, ...]
    ) -> DTensor:
        shape = tensor._value.spec.shape
        with private.below_autograd():
            value = value_of(tensor, mesh)
            piece = value.copy(chunk_layout(mesh, placements, shape)[0]).contiguous()
        ctx.layout, ctx.mesh = spec(tensor).layout.complete, spec(tensor).mesh
        strides = TensorMeta.contiguous(shape, piece.dtype, piece.device).strides
        return DTensor.from_local(piece, mesh.device_mesh, placements, shape=torch.Size(shape), stride=strides)

    @staticmethod
    def backward(ctx: private.Context, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        return redistributed(grad, ctx.layout, ctx.mesh), None, None


def from_local(piece: torch.Tensor, layout: Layout, mesh: MeshInfo, form: TensorMeta | None = None) -> Any:
    return _FromLocal.apply(piece, layout, mesh, form)


def to_local(tensor: ShardTensorBase, grad_layout: Layout | None = None) -> torch.Tensor:
    return _Unwrapped.apply(tensor) if tensor._value.peek().loose else _ToLocal.apply(tensor, grad_layout)


def from_dtensor(dtensor: DTensor) -> Any:
    return _FromDTensor.apply(dtensor)


def adopted(tensor: Any) -> Any:
    """A DTensor, or another package's split tensor, as a ShardTensor. Anything else stays as it is."""
    if isinstance(tensor, DTensor):
        return from_dtensor(tensor)
    return kind.adopt(tensor) if (kind := foreign.kind_of(tensor)) else tensor


def gradient_placements(dtensor: DTensor) -> tuple[Placement, ...]:
    return tuple(Replicate() if placement.is_partial() else placement for placement in dtensor.placements)


def on_mesh(tensor: torch.Tensor, mesh: MeshInfo) -> ShardTensorBase:
    """Any kind of tensor as a ShardTensor on this mesh."""
    tensor = adopted(tensor)
    if isinstance(tensor, ShardTensorBase):
        present = tensor._value.peek()
        if present.mesh is mesh:
            return tensor
        if present.layout.is_spread:
            raise other_mesh(mesh, present)
        if not present.loose:
            return _CrossMesh.apply(tensor, mesh.whole(present.shape), mesh)
        tensor = to_plain(tensor)
    return from_local(tensor, mesh.whole(tensor.shape), mesh, copy_form(TensorMeta.of(tensor)))


def redistributed(tensor: torch.Tensor, layout: Layout, mesh: MeshInfo) -> Any:
    """The same values under `layout`, from any mesh; the tensor itself if it has that already."""
    tensor = adopted(tensor)
    if isinstance(tensor, ShardTensorBase) and tensor._value.spec.mesh is not mesh and not tensor._value.peek().loose:
        tensor = _CrossMesh.apply(tensor, layout.complete, mesh)
    tensor = on_mesh(tensor, mesh)
    present = tensor._value.peek()
    return tensor if present.layout == layout and not present.deferred else _Redistribute.apply(tensor, layout)


def to_plain(tensor: torch.Tensor, grad_layout: Layout | None = None) -> torch.Tensor:
    """The whole tensor, in memory of its own unless it was plain or loose."""
    tensor = adopted(tensor)
    if not isinstance(tensor, ShardTensorBase):
        return tensor
    if tensor._value.peek().loose:
        return to_local(tensor)
    tensor._value.spec.mesh.require_member("reading a whole tensor")
    return _FullTensor.apply(tensor, grad_layout, None)


def to_ranks(tensor: ShardTensorBase, ranks: frozenset[int]) -> torch.Tensor | None:
    """The whole tensor, on its mesh and on `ranks`. Any other rank gets None."""
    present = tensor._value.peek()
    if present.loose or ranks <= present.mesh.reach:
        return None if present.mesh.outside else _FullTensor.apply(tensor, None, None)
    return (
        None
        if present.mesh.outside and this_rank() not in ranks
        else _FullTensor.apply(tensor, None, ranks | present.mesh.reach)
    )


def plain_gradient(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Complete the gradient of a plain tensor, for all ranks that take part in the backward pass."""
    if not isinstance(grad, ShardTensorBase):
        return grad if grad is None else to_plain(grad)
    return to_ranks(grad, saved_specs.state.ranks)


def to_dtensor(tensor: torch.Tensor, mesh: MeshInfo, placements: tuple[Placement, ...]) -> DTensor:
    if isinstance(tensor, ShardTensorBase) and tensor._value.spec.mesh is not mesh:
        tensor = redistributed(tensor, chunk_layout(mesh, placements, tuple(tensor.shape))[0], mesh)
    return _ToDTensor.apply(on_mesh(tensor, mesh), mesh, placements)


def _split_axes(tensor: torch.Tensor) -> set[int]:
    inner = private.innermost(tensor)
    return {*inner._value.peek().layout.split_axes} if isinstance(inner, ShardTensorBase) else set()


def conformed(grad: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor | None:
    """A gradient of the kind and the cut of the tensor that it belongs to."""
    grad, tensor = private.untransformed(grad), private.untransformed(tensor)
    if private.is_transformed(grad) or private.is_transformed(tensor):  # only torch's own ops may touch these
        return grad + torch.zeros_like(tensor) if _split_axes(tensor) - _split_axes(grad) else grad
    if isinstance(tensor, ShardTensorBase):
        present = tensor._value.peek()
        if type(grad) is torch.Tensor and not present.layout.splits:  # it may be expanded, or another's gradient too
            grad = grad.clone(memory_format=torch.contiguous_format)
        return redistributed(grad, present.layout.complete, present.mesh)
    if isinstance(tensor, DTensor):
        return (
            to_dtensor(grad, mesh_info(tensor.device_mesh), gradient_placements(tensor))
            if isinstance(grad, ShardTensorBase)
            else grad
        )
    if kind := foreign.kind_of(tensor):
        return kind.for_gradient_of(tensor)(grad) if isinstance(grad, ShardTensorBase) else grad
    return plain_gradient(grad)
