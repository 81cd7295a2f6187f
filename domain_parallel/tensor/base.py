"""The tensor that autograd sees: global metadata around a `Value`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from .._torch import private
from ..comm.mesh import Grid, grid_of
from ..errors import LayoutError
from ..layout.cut import Layout
from .placements import chunk_layout
from .spec import Form, Spec, dense_spec, spec_of
from .storage import Value


class Carrier(torch.Tensor):
    """The part of `ShardTensor` that the layers beneath its public methods need."""

    _value: Value
    _public: ClassVar[type[Carrier]]  # what results are instances of


def wrap(value: Value) -> Any:
    shape, strides, offset, dtype, device, conj, neg = value.spec.form
    tensor: Any = private.make_wrapper(Carrier._public, shape, strides, offset, None, dtype, torch.strided, device)
    if conj or neg:
        private.set_lazy_bits(tensor, conj, neg)
    tensor._value = value
    return tensor


def wrap_piece(piece: torch.Tensor, layout: Layout, grid: Grid, form: Form | None = None) -> Any:
    """A new tensor that owns `piece`."""
    spec = spec_of(form, layout, grid) if form else dense_spec(layout, piece.dtype, piece.device, grid)
    return wrap(Value(spec, piece if spec.held else piece.new_empty(spec.local_shape)))


def other_mesh(grid: Grid, operand: Spec) -> LayoutError:
    return LayoutError(
        f"operands lie on different meshes: {grid}, and {operand.grid} ({operand.layout}). "
        "Move one with .redistribute(mesh, placements) or shard_alike."
    )


def value_of(tensor: torch.Tensor, grid: Grid) -> Value:
    """Any kind of tensor as an up-to-date value."""
    if isinstance(tensor, Carrier):
        value = tensor._value.fresh()
    elif isinstance(tensor, DTensor):
        value = value_of_dtensor(tensor)
    else:
        return Value.plain(tensor, grid)
    if value.spec.grid is grid:
        return value
    if value.spec.layout.splits:
        raise other_mesh(grid, value.spec)
    value.spec.grid.require_member("using a tensor on another mesh")
    return Value.plain(value.read(value.spec.layout.complete), grid)


def spec(tensor: torch.Tensor) -> Spec:
    assert isinstance(tensor, Carrier)
    return tensor._value.fresh().spec


def grid_in(tensors: Sequence[torch.Tensor]) -> Grid:
    """The mesh of an op: that of its first split operand, or else the largest."""
    replica = None
    for tensor in tensors:
        if isinstance(tensor, Carrier):
            found = tensor._value.spec
            if found.layout.splits:
                return found.grid
            if replica is None or len(found.grid.ranks) > len(replica.ranks):
                replica = found.grid
    assert replica is not None
    return replica


def value_of_dtensor(dtensor: DTensor) -> Value:
    """The one place where a DTensor gets per-rank shapes: those of `torch.chunk`, whatever it was made from."""
    grid, piece = grid_of(dtensor.device_mesh), private.local_of(dtensor).detach()
    layout, scale = chunk_layout(grid, dtensor.placements, tuple(dtensor.shape))
    expected = layout.local_shape(grid.me)
    if piece.shape != expected:
        if piece.numel() or 0 not in expected:
            raise LayoutError(
                f"a DTensor of {layout} must hold a piece of shape {expected} at mesh coordinate {grid.me}, "
                f"but holds {tuple(piece.shape)}. DTensors are cut like torch.chunk; "
                "wrap other cuts with ShardTensor.from_local."
            )
        piece = piece.reshape(expected)
    piece = piece.resolve_conj().resolve_neg()
    form = Form(layout.shape, dtensor.stride(), 0, piece.dtype, piece.device)
    value = Value(spec_of(form, layout, grid), piece if scale == 1 else piece * scale)
    value.pinned = True
    return value
