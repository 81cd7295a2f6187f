"""A ShardTensor's layout as code that was written for PhysicsNeMo or DTensor reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement


class TensorMeta(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class ShardTensorSpec:
    """What `tensor._spec` gives: a description at that moment, which holds no memory and cannot be changed."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    tensor_meta: TensorMeta
    local_shape: torch.Size
    _shapes: tuple[tuple[int, tuple[torch.Size, ...]], ...]
    _offsets: tuple[int, ...]

    def sharding_shapes(self, mesh_dim: int | None = None) -> Any:
        """For each split mesh axis, or for one: the shapes of the pieces along it, through this rank."""
        shapes = dict(self._shapes)
        return shapes if mesh_dim is None else shapes.get(mesh_dim, (self.local_shape,) * self.mesh.size(mesh_dim))

    def offsets(self, mesh_dim: int | None = None) -> Any:
        return self._offsets if mesh_dim is None else self._offsets[mesh_dim]

    @property
    def device_mesh(self) -> DeviceMesh:
        return self.mesh

    @property
    def shape(self) -> torch.Size:
        return self.tensor_meta.shape

    @property
    def stride(self) -> tuple[int, ...]:
        return self.tensor_meta.stride

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def _local_shape(self) -> torch.Size:
        return self.local_shape

    @property
    def _sharding_shapes(self) -> dict[int, tuple[torch.Size, ...]]:
        return dict(self._shapes)
