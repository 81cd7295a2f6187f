"""Parameter gradients, summed over ranks in a few large messages while the backward pass goes on."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from ..comm.collective import Pending, start_reduce
from ..comm.grid import Grid
from ..layout.cut import Axes
from . import history
from .carrier import Carrier

BUCKET_BYTES = 4 << 20

bucketed = WeakIdKeyDictionary()  # the parameters that `parallelize` has seen
averaged_later = WeakIdKeyDictionary()  # by parameter: the mesh over which FSDP2 will average its gradient


def share_to_average(parameter: torch.Tensor, grad: torch.Tensor) -> torch.Tensor | None:
    """This rank's share of a pending sum, scaled so that the mean that FSDP2 takes anyway completes it."""
    if (grid := averaged_later.get(parameter)) is None or not isinstance(grad, Carrier):
        return None
    with compat.below_autograd():
        value = grad._value.fresh()
        layout, of = value.spec.layout, value.spec.grid
        is_within = compat.root_of(of.mesh) == compat.root_of(grid.mesh) and {*of.ranks.values()} <= {
            *grid.ranks.values()
        }
        if layout.splits or layout.reduction != "sum" or not is_within:
            return None
        return value.read(layout) * math.prod(layout.mesh[axis] for axis in layout.partial)


class _Kind(NamedTuple):
    grid: Grid
    axes: Axes
    dtype: torch.dtype


class Buckets:
    """Contributions wait here, outside `.grad`, where gradient accumulation would count them twice."""

    def __init__(self) -> None:
        self._open: dict[_Kind, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._bytes: dict[_Kind, int] = {}
        self._sent: list[tuple[list[torch.Tensor], Pending]] = []

    def accept(self, parameter: torch.Tensor, grad: torch.Tensor) -> bool:
        if not isinstance(grad, Carrier) or parameter not in bucketed or compat.has_gradient_hooks(parameter):
            return False
        if not parameter.requires_grad:  # frozen since the forward pass
            return True
        with compat.below_autograd():
            value = grad._value.fresh()
            layout = value.spec.layout
            if layout.splits or not layout.partial or layout.reduction != "sum" or value.spec.grid.outside:
                return False
            if not history.Pass.ranks <= value.spec.grid.reach:  # others wait for it
                return False
            kind, piece = _Kind(value.spec.grid, layout.partial, value.spec.dtype), value.read(layout)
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
        self._sent.append((list(sums), start_reduce(kind.grid, flat, kind.axes)))

    def finish(self) -> None:
        with compat.below_autograd():
            for kind in list(self._open):
                self._send(kind)
        with torch.no_grad():
            while self._sent:
                parameters, pending = self._sent.pop(0)
                for parameter, grad in zip(parameters, pending().split([p.numel() for p in parameters]), strict=True):
                    if parameter.grad is None:
                        parameter.grad = torch.empty_like(parameter).copy_(grad.view(parameter.shape))
                    else:
                        parameter.grad += grad.view(parameter.shape)
