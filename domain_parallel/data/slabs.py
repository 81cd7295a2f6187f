"""Which rows of a batch and which region of the grid each rank holds."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from .. import ShardTensor
from ..layout.balance import balanced_sizes
from ..layout.cut import bounds_of, even_sizes
from .io.arrays import Region
from .prefetch import Uploader

_balanced_sizes = functools.lru_cache(maxsize=256)(balanced_sizes)


class Slabs:
    """The mesh axis `data` cuts the batch, and the other axes cut the first axes of the grid, in order.

    The grid is cut at multiples of `align`, and in proportion to the `speeds` of the ranks.
    """

    def __init__(self, mesh: DeviceMesh, align: int = 1, speeds: Sequence[float] | None = None) -> None:
        self.mesh, self._align, self._uploader = mesh, align, Uploader(mesh.device_type)
        table, names = np.ones(mesh.shape) if speeds is None else np.reshape(speeds, mesh.shape), mesh.mesh_dim_names
        domain = [name for name in names or () if name != "data"]
        self._dims = [0 if name == "data" else 2 + domain.index(name) for name in names or ()]
        self._speeds = {
            dim: tuple(np.moveaxis(table, axis, 0).reshape(mesh.shape[axis], -1).mean(1))
            for axis, dim in enumerate(self._dims)
        }
        self._places = {dim: mesh.get_local_rank(axis) for axis, dim in enumerate(self._dims)}

    def cut(self, dim: int, size: int) -> tuple[int, ...]:
        """Return the bounds of all ranks' pieces along a dim of (batch, channel, *grid)."""
        speeds = self._speeds.get(dim, (1.0,))
        is_even = dim == 0 or (self._align == 1 and len(set(speeds)) == 1)
        return bounds_of(even_sizes(size, len(speeds)) if is_even else _balanced_sizes(size, speeds, self._align))

    def cuts(self, grid: Sequence[int]) -> list[tuple[int, ...]]:
        return [self.cut(dim, size) for dim, size in enumerate(grid, 2)]

    def place(self, dim: int) -> int:
        """Return the number of this rank's piece along a dim."""
        return self._places.get(dim, 0)

    def _own(self, dim: int, size: int) -> slice:
        return slice(*self.cut(dim, size)[self.place(dim) : self.place(dim) + 2])

    def rows(self, batch: int) -> slice:
        return self._own(0, batch)

    def region(self, grid: Sequence[int]) -> Region:
        return tuple(self._own(dim, size) for dim, size in enumerate(grid, 2))

    def local_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(len(range(size)[self._own(dim, size)]) for dim, size in enumerate(shape))

    def start(self, slab: np.ndarray, batch: int, grid: Sequence[int]) -> Callable[[], ShardTensor]:
        """Begin to upload this rank's piece of a float32 tensor (batch, channel, *grid), which the result gives."""
        upload, shape = self._uploader.start(slab), (batch, slab.shape[1], *grid)
        return functools.cache(lambda: self.wrap(upload(), shape))

    def wrap(self, local: torch.Tensor, shape: Sequence[int]) -> ShardTensor:
        """Make the tensor of which `local` is this rank's piece. Nothing is sent."""
        own = tuple(local.shape)
        pieces = {
            axis: [(*own[:dim], n, *own[dim + 1 :]) for n in np.diff(self.cut(dim, shape[dim])).tolist()]
            for axis, dim in enumerate(self._dims)
        }
        return ShardTensor.from_local(local, self.mesh, [Shard(dim) for dim in self._dims], pieces, global_shape=shape)
