"""PhysicsNeMo's own ShardTensor, which its readers and samplers make. An op that also has one of ours is ours.

Left alone, each class takes the other for a plain tensor, and the ranks end in different collectives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from physicsnemo.domain_parallel.shard_tensor import ShardTensor as TheirTensor

from ..autograd import functions
from ..comm.mesh import MeshInfo, mesh_info
from ..layout.cut import Layout
from ..tensor import foreign
from ..tensor.base import ShardTensorBase
from ..tensor.from_local import layout_of_pieces
from ..tensor.placements import ParsedPlacements, placements_of


def _layout_of(tensor: Any) -> tuple[Layout, MeshInfo, float]:
    """Its layout and mesh, and the factor that turns a pending mean into a pending sum."""
    spec, mesh = tensor._spec, mesh_info(tensor.device_mesh)
    request = ParsedPlacements(mesh, spec.placements, len(spec.shape))
    # Where two mesh axes split one dim, their lists of shapes do not tell the whole cut.
    is_stated = spec._sharding_shapes is not None and all(len(axes) == 1 for axes in request.shards.values())
    shapes: Any = spec._sharding_shapes if is_stated else "infer" if request.shards else {}
    return layout_of_pieces(mesh, tensor._local_tensor, spec.placements, shapes, spec.shape), mesh, request.scale


def _adopt(tensor: Any) -> Any:
    layout, mesh, scale = _layout_of(tensor)
    piece = functions.to_plain(tensor.to_local())  # it may come from a deferred factory
    return functions.from_local(piece if scale == 1 else piece * scale, layout, mesh)


def _for_gradient_of(tensor: torch.Tensor) -> foreign.Convert:
    layout, mesh, _ = _layout_of(tensor)
    layout = layout.complete

    def convert(grad: torch.Tensor) -> Any:
        ours = functions.redistributed(grad, layout, mesh)
        return TheirTensor.from_local(ours.to_local(), mesh.device_mesh, placements_of(layout), ours.sharding_shapes())

    return convert


def _yield_to_ours(protocol: str) -> None:
    """Torch asks the class of the first operand first, and the next one only if that declines."""
    theirs = vars(TheirTensor)[protocol].__func__

    def declining(cls: type, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented if ShardTensorBase._public in types else theirs(cls, func, types, args, kwargs)

    setattr(TheirTensor, protocol, classmethod(declining))


_yield_to_ours("__torch_function__")
_yield_to_ours("__torch_dispatch__")
foreign.KINDS[TheirTensor] = foreign.Kind(_adopt, _for_gradient_of, "physicsnemo.domain_parallel.")
