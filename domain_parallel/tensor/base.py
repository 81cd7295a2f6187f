"""The tensor that autograd sees: global metadata around a `ShardStorage`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from ..comm.mesh import MeshInfo, mesh_info
from ..errors import LayoutError
from ..layout.cut import Layout
from .placements import chunk_layout
from .spec import Spec, TensorMeta, dense_spec, piece_dtype, spec_of
from .storage import ShardStorage


class ShardTensorBase(torch.Tensor):
    """The part of `ShardTensor` that the layers beneath its public methods need."""

    _value: ShardStorage
    _reshapes = 0  # how often its base has changed its shape or strides in place; of a view, when that was taken
    _has_reshaped_view = False
    _public: ClassVar[type[ShardTensorBase]]  # what results are instances of


def wrap(value: ShardStorage) -> ShardTensorBase:
    """A new tensor object for a storage."""
    shape, strides, offset, dtype, device, conj, neg = value.spec.form
    tensor: Any = private.make_wrapper(
        ShardTensorBase._public, shape, strides, offset, None, dtype, torch.strided, device
    )
    private.forbid_pointer(tensor)
    if conj or neg:
        private.set_lazy_bits(tensor, conj, neg)
    tensor._value = value
    return tensor


def wrap_piece(
    piece: torch.Tensor,
    layout: Layout,
    mesh: MeshInfo,
    form: TensorMeta | None = None,
    dtype: torch.dtype | None = None,
) -> ShardTensorBase:
    """A new tensor that owns `piece`. Without a `form` it is contiguous, of `dtype` or else of the piece's."""
    spec = spec_of(form, layout, mesh) if form else dense_spec(layout, dtype or piece.dtype, piece.device, mesh)
    if layout.partial:
        piece = piece.to(spec.piece_dtype)
    return wrap(ShardStorage(spec, piece if spec.held else piece.new_empty(spec.local_shape)))


def other_mesh(mesh: MeshInfo, operand: Spec) -> LayoutError:
    return LayoutError(
        f"operands lie on different meshes: {mesh}, and {operand.mesh} ({operand.layout}). "
        "Move one with .redistribute(mesh, placements) or shard_alike."
    )


def value_of(tensor: torch.Tensor, mesh: MeshInfo) -> ShardStorage:
    """Any kind of tensor as an up-to-date value."""
    if isinstance(tensor, ShardTensorBase):
        value = tensor._value.fresh()
    elif isinstance(tensor, DTensor):
        value = value_of_dtensor(tensor)
    else:
        return ShardStorage.plain(tensor, mesh)
    if value.spec.mesh is mesh:
        return value
    if value.spec.layout.splits:
        raise other_mesh(mesh, value.spec)
    value.spec.mesh.require_member("using a tensor on another mesh")
    return ShardStorage.plain(value.read(value.spec.layout.complete), mesh)


def spec(tensor: torch.Tensor) -> Spec:
    assert isinstance(tensor, ShardTensorBase)
    return tensor._value.fresh().spec


def mesh_of_op(tensors: Sequence[torch.Tensor]) -> MeshInfo:
    """The mesh of an op: that of its first split operand, or else the largest."""
    replica = None
    for tensor in tensors:
        if isinstance(tensor, ShardTensorBase):
            found = tensor._value.spec
            if found.layout.splits:
                return found.mesh
            if replica is None or len(found.mesh.ranks) > len(replica.ranks):
                replica = found.mesh
    assert replica is not None
    return replica


def value_of_dtensor(dtensor: DTensor) -> ShardStorage:
    """The one place where a DTensor gets per-rank shapes: those of `torch.chunk`, whatever it was made from."""
    mesh, piece = mesh_info(dtensor.device_mesh), private.local_of(dtensor).detach()
    layout, scale = chunk_layout(mesh, dtensor.placements, tuple(dtensor.shape))
    expected = layout.local_shape(mesh.me)
    if piece.shape != expected:
        if piece.numel() or 0 not in expected:
            raise LayoutError(
                f"a DTensor of {layout} must hold a piece of shape {expected} at mesh coordinate {mesh.me}, "
                f"but holds {tuple(piece.shape)}. DTensors are cut like torch.chunk; "
                "wrap other cuts with ShardTensor.from_local."
            )
        piece = piece.reshape(expected)
    piece = piece.resolve_conj().resolve_neg()
    form = TensorMeta(layout.shape, dtensor.stride(), 0, piece.dtype, piece.device)
    piece = piece.to(piece_dtype(piece.dtype, layout))
    value = ShardStorage(spec_of(form, layout, mesh), piece if scale == 1 else piece * scale)
    value.escaped = value.keeps_layout = True
    return value
