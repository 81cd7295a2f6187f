"""Samples that form no global batch lie on `mesh["domain"]`. Their gradients are averaged over the data axis."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..comm.collectives import start_all_reduce
from ..comm.mesh import MeshInfo
from ..tensor.base import ShardTensorBase

replicas_of = WeakIdKeyDictionary()  # by parameter, as the latest forward pass found them
_numbers = itertools.count()


def _piece(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, ShardTensorBase) else tensor  # type: ignore[attr-defined]


class Replicas:
    def __init__(self, mesh: MeshInfo, parameters: Sequence[torch.Tensor]) -> None:
        assert mesh.data_axis is not None
        self.number = next(_numbers)  # an order that all replicas agree on, whatever their graphs
        self.mesh, self.axis, self.parameters = mesh, mesh.data_axis, [weakref.ref(p) for p in parameters]

    @torch.no_grad()
    def average(self) -> None:
        """At the end, since replicas may use different parameters. What earlier passes left is equal on all already."""
        mesh, axes = self.mesh, (self.axis,)
        parameters = [p for p in (ref() for ref in self.parameters) if p is not None and p.requires_grad]
        used = torch.tensor([parameter.grad is not None for parameter in parameters], device="cpu")
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for parameter, anywhere in zip(parameters, start_all_reduce(mesh, used, axes, "max")().tolist(), strict=True):
            if anywhere:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                by_dtype.setdefault(parameter.dtype, []).append(_piece(parameter.grad))
        for grads in by_dtype.values():
            flat = torch.cat([grad.reshape(-1) for grad in grads]).div_(mesh.shape[self.axis])
            means = start_all_reduce(mesh, flat, axes)().split([grad.numel() for grad in grads])
            torch.ops.aten._foreach_copy_.default(grads, [mean.view(grad.shape) for grad, mean in zip(grads, means)])
