"""Which rows of a batch and which region of the grid each rank holds."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from .. import ShardTensor
from ..layout.balance import balanced_sizes
from .io.arrays import Region
from .prefetch import Uploader


def bounds(size: int, pieces: int) -> list[int]:
    """A cut into pieces that differ by at most one, the longer ones first."""
    return [piece * (size // pieces) + min(piece, size % pieces) for piece in range(pieces + 1)]


@functools.lru_cache(maxsize=256)
def _balanced(size: int, speeds: tuple[float, ...], align: int) -> list[int]:
    return [0, *itertools.accumulate(balanced_sizes(size, speeds, align))]


class Slabs:
    """The mesh axis `data` cuts the batch, and the other axes cut the first axes of the grid, in order."""

    def __init__(self, mesh: DeviceMesh, align: int = 1, speeds: Sequence[float] | None = None) -> None:
        """The grid is cut at multiples of `align`, and in proportion to the `speeds` of the ranks."""
        self.mesh, self._align, self.uploader = mesh, align, Uploader(mesh.device_type)
        table = np.ones(mesh.shape) if speeds is None else np.reshape(list(speeds), mesh.shape)
        self._speeds = [tuple(np.moveaxis(table, axis, 0).reshape(n, -1).mean(1)) for axis, n in enumerate(mesh.shape)]
        names = mesh.mesh_dim_names or ()
        domain = [name for name in names if name != "data"]
        self._dims = [0 if name == "data" else 2 + domain.index(name) for name in names]

    def _cut(self, dim: int, size: int) -> list[int]:
        speeds = self._speeds[self._dims.index(dim)] if dim in self._dims else (1.0,)
        is_even = dim == 0 or (self._align == 1 and len(set(speeds)) == 1)
        return bounds(size, len(speeds)) if is_even else _balanced(size, speeds, self._align)

    def _own(self, dim: int, size: int) -> slice:
        coordinate = self.mesh.get_local_rank(self._dims.index(dim)) if dim in self._dims else 0
        return slice(*self._cut(dim, size)[coordinate : coordinate + 2])

    def cuts(self, grid: Sequence[int]) -> list[list[int]]:
        """The bounds of all ranks' pieces along each grid axis."""
        return [self._cut(dim, size) for dim, size in enumerate(grid, 2)]

    def rows(self, batch: int) -> slice:
        return self._own(0, batch)

    def region(self, grid: Sequence[int]) -> Region:
        return tuple(self._own(dim, size) for dim, size in enumerate(grid, 2))

    def join(self, slab: np.ndarray, batch: int, grid: Sequence[int]) -> ShardTensor:
        """The float32 tensor (batch, channel, *grid) of which `slab` is this rank's piece. Nothing is sent."""
        return self.wrap(self.uploader.start(slab)(), (batch, slab.shape[1], *grid))

    def local_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(range(size)[self._own(dim, size)]) for dim, size in enumerate(shape))

    def wrap(self, local: torch.Tensor, shape: Sequence[int]) -> ShardTensor:
        own = tuple(local.shape)
        pieces = {
            axis: [(*own[:dim], n, *own[dim + 1 :]) for n in np.diff(self._cut(dim, shape[dim])).tolist()]
            for axis, dim in enumerate(self._dims)
        }
        return ShardTensor.from_local(local, self.mesh, [Shard(dim) for dim in self._dims], pieces, global_shape=shape)
