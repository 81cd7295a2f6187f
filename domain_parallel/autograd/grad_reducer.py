"""Parameter gradients, summed over ranks in a few large messages while the backward pass goes on."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import private
from ..comm.collectives import Pending, start_all_reduce
from ..comm.mesh import MeshInfo
from ..dispatch import saved_specs
from ..layout.cut import Axes
from ..tensor.base import ShardTensorBase, value_of, wrap_piece

BUCKET_BYTES = 4 << 20

bucketed = WeakIdKeyDictionary()  # the parameters that `parallelize` has seen
averaged_later = WeakIdKeyDictionary()  # by parameter: the mesh over which FSDP2 will average its gradient
replicated_over = WeakIdKeyDictionary()  # by parameter on a GPU: the mesh whose ranks must keep equal copies of it


def as_mean_of_ranks(grad: torch.Tensor, mesh: MeshInfo) -> torch.Tensor:
    """The gradient as a pending mean over the mesh axes along which each rank has computed it for itself.

    A GPU's kernels add by atomics, and are chosen by timing, so those ranks' results differ in their last bits.
    An optimizer amplifies that, and their copies of the parameter would drift apart.
    """
    with private.below_autograd():
        value = value_of(grad, mesh)
        layout = value.spec.layout
        free = [axis for axis, size in enumerate(mesh.shape) if size > 1 and axis not in layout.used_axes]
        if not free or layout.reduction != "sum":
            return grad
        share = value.read(layout) / math.prod(mesh.shape[axis] for axis in free)
        return wrap_piece(share, layout.with_partial((*layout.partial, *free)), mesh)


def share_to_average(parameter: torch.Tensor, grad: torch.Tensor) -> torch.Tensor | None:
    """This rank's share of a pending sum, scaled so that the mean that FSDP2 takes anyway completes it."""
    if (mesh := averaged_later.get(parameter)) is None or not isinstance(grad, ShardTensorBase):
        return None
    with private.below_autograd():
        value = grad._value.fresh()
        layout, of = value.spec.layout, value.spec.mesh
        is_within = private.root_of(of.device_mesh) == private.root_of(mesh.device_mesh) and {*of.ranks.values()} <= {
            *mesh.ranks.values()
        }
        if layout.splits or layout.reduction != "sum" or not is_within:
            return None
        return value.read(layout) * math.prod(layout.mesh[axis] for axis in layout.partial)


class _Kind(NamedTuple):
    mesh: MeshInfo
    axes: Axes
    dtype: torch.dtype
    device: torch.device


class Buckets:
    """Contributions wait here, outside `.grad`, where gradient accumulation would count them twice."""

    def __init__(self) -> None:
        self._open: dict[_Kind, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._bytes: dict[_Kind, int] = {}
        self._sent: list[tuple[list[torch.Tensor], Pending]] = []

    def accept(self, parameter: torch.Tensor, grad: torch.Tensor) -> bool:
        if not isinstance(grad, ShardTensorBase) or parameter not in bucketed or private.has_gradient_hooks(parameter):
            return False
        if not parameter.requires_grad:  # frozen since the forward pass
            return True
        with private.below_autograd():
            value = grad._value.fresh()
            layout = value.spec.layout
            if layout.splits or not layout.partial or layout.reduction != "sum" or value.spec.mesh.outside:
                return False
            if not saved_specs.Pass.ranks <= value.spec.mesh.reach:  # others wait for it
                return False
            kind, piece = _Kind(value.spec.mesh, layout.partial, value.spec.dtype, grad.device), value.read(layout)
            self._open.setdefault(kind, []).append((parameter, piece))
            self._bytes[kind] = self._bytes.get(kind, 0) + piece.nbytes
            if self._bytes[kind] >= BUCKET_BYTES:
                self._send(kind)
        return True

    def _send(self, kind: _Kind) -> None:
        sums: dict[torch.Tensor, torch.Tensor] = {}
        for parameter, piece in self._open.pop(kind):
            sums[parameter] = sums[parameter] + piece if parameter in sums else piece
        del self._bytes[kind]
        flat = torch.cat([piece.reshape(-1) for piece in sums.values()])
        self._sent.append((list(sums), start_all_reduce(kind.mesh, flat, kind.axes)))

    def finish(self) -> None:
        with private.below_autograd():
            for kind in list(self._open):
                self._send(kind)
        with torch.no_grad():
            while self._sent:
                parameters, pending = self._sent.pop(0)
                _accumulate(parameters, pending())


def _accumulate(parameters: list[torch.Tensor], flat: torch.Tensor) -> None:
    """Add a bucket to the parameters' gradients, in a kernel for all that have one and a kernel for the others."""
    grads = [grad.view(p.shape) for p, grad in zip(parameters, flat.split([p.numel() for p in parameters]))]
    old = [(p.grad, grad) for p, grad in zip(parameters, grads) if p.grad is not None]
    new = [(p, grad) for p, grad in zip(parameters, grads) if p.grad is None]
    if old:
        torch.ops.aten._foreach_add_.List(*map(list, zip(*old)))
    for parameter, _ in new:
        parameter.grad = torch.empty_like(parameter)
    if new:
        torch.ops.aten._foreach_copy_.default([p.grad for p, _ in new], [grad for _, grad in new])
