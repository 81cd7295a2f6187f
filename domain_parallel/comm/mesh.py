"""A device mesh as the library uses it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._torch import private
from ..errors import LayoutError
from ..layout.cut import Axes, Coordinate, Layout, Shape, along, coordinates
from ..layout.hints import Hints
from .backends import backends
from .environment import is_launched

DATA_AXIS = "data"
NOTED_CUTS = 512


class Group:
    """The ranks along some mesh axes through this one, which have a process group."""

    def __init__(self, mesh: MeshInfo, axes: Axes) -> None:
        self.mesh, self.axes = mesh, axes
        self.ranks = [mesh.ranks[peer] for peer in along(mesh.shape, axes, mesh.me)]  # in the order of their parts

    def process_group(self, in_background: bool = False) -> dist.ProcessGroup | None:
        """On GPUs the whole job has two, so that what a rank waits for does not queue behind a bucket of gradients."""
        if len(self.ranks) < world_size():
            return self.mesh.device_mesh.get_group(self.axes[0])
        return (None if in_background else backends().exchange_group) or dist.group.WORLD

    @functools.cached_property
    def members(self) -> list[int]:
        """The same ranks in the order of the process group."""
        return sorted(self.ranks) if _played else dist.get_process_group_ranks(self.process_group())

    @functools.cached_property
    def parts(self) -> tuple[int, ...] | None:
        """The part of each member, or None if the two orders agree, as they usually do."""
        part = {rank: at for at, rank in enumerate(self.ranks)}
        return None if self.members == self.ranks else tuple(part[rank] for rank in self.members)


class MeshInfo:
    """One for each distinct mesh; get it with `mesh_info`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        coordinate = mesh.get_coordinate()
        self.device_mesh = mesh
        self.shape: Shape = tuple(mesh.shape)
        self.outside = coordinate is None
        self.me: Coordinate = (-1,) * mesh.ndim if coordinate is None else tuple(coordinate)
        self.ranks = dict(zip(coordinates(self.shape), mesh.mesh.flatten().tolist(), strict=True))
        self.latest_cuts: dict[tuple[Axes, int], tuple[int, ...]] = {}
        self._groups: dict[Axes, list[Group]] = {}
        self.device = torch.empty(0, device=mesh.device_type).device
        names = mesh.mesh_dim_names or ()
        self.data_axis = names.index(DATA_AXIS) if DATA_AXIS in names else None
        self.domain_axes = tuple(axis for axis in range(mesh.ndim) if axis != self.data_axis)
        if self.device.type == "cpu":
            _let_gloo_wait_its_turn()
        elif private.root_of(mesh).size() == dist.get_world_size():
            backends().connect_devices(self.device)

    @functools.cached_property
    def places(self) -> dict[int, Coordinate]:
        """Each rank's coordinate. A slice such as `mesh["domain"]` is another mesh on each rank, and stands for all."""
        with private.outside_tracing():
            root = private.root_of(self.device_mesh).mesh.flatten().tolist()
        position = {rank: at for at, rank in enumerate(root)}
        first = min(position[rank] for rank in self.ranks.values())
        places: dict[int, Coordinate] = {}
        for start, corner in enumerate(root):
            if corner not in places:
                places.update((root[start + position[rank] - first], c) for c, rank in self.ranks.items())
        return places

    @functools.cached_property
    def _replica_axes(self) -> list[tuple[int, int]]:
        """This rank's index on, and the size of, the axes along which a slice such as `mesh["domain"]` is repeated.

        That is the axis named "data" or, around axes named "domain...", any other, such as PhysicsNeMo's "ddp".
        """
        root, own = private.root_of(self.device_mesh), self.device_mesh.mesh_dim_names or ()
        is_domain = all(name.startswith("domain") for name in own)
        return [
            (index, size)
            for name, size, index in zip(root.mesh_dim_names or (), root.shape, root.get_coordinate() or ())
            if name == DATA_AXIS or (is_domain and not name.startswith("domain"))
            if name not in own and len(self.ranks) < math.prod(root.shape)
        ]

    @functools.cached_property
    def replica(self) -> int:
        """Which of the data-parallel `replicas` this slice is. Any other mesh is the first of one."""
        return functools.reduce(lambda number, axis: number * axis[1] + axis[0], self._replica_axes, 0)

    @property
    def replicas(self) -> int:
        return math.prod(size for _, size in self._replica_axes)

    @functools.cached_property
    def reach(self) -> frozenset[int]:
        return frozenset(self.places)

    def groups(self, axes: Axes) -> list[Group]:
        """The process groups that together span `axes`, the outermost first: the whole job's, or one for each axis."""
        if axes not in self._groups:
            long = tuple(axis for axis in axes if self.shape[axis] > 1)
            is_job = len(long) > 1 and math.prod(self.shape[axis] for axis in long) == world_size()
            self._groups[axes] = [Group(self, long)] if is_job else [Group(self, (axis,)) for axis in long]
        return self._groups[axes]

    def groups_by_axis(self, axes: Axes) -> list[Group]:
        """For collectives that go round a ring, which over the whole job would take a hop for every rank."""
        return [group for axis in axes for group in self.groups((axis,))]

    def note_cuts(self, layout: Layout) -> None:
        """Keep the cuts that the user gives, by extent. Only `parallelize` reads them, if all ranks agree."""
        for axes, bounds in Hints.of(layout).cuts:
            self.latest_cuts.pop((axes, bounds[-1]), None)
            self.latest_cuts[axes, bounds[-1]] = bounds
            if len(self.latest_cuts) > NOTED_CUTS:
                del self.latest_cuts[next(iter(self.latest_cuts))]

    def whole(self, shape: Shape) -> Layout:
        return Layout(self.shape, tuple(shape))

    def require_member(self, what: str) -> None:
        if self.outside:
            raise LayoutError(
                f"{what} is not possible on rank {this_rank()}, which is outside {self} and holds nothing. "
                "Do it only where mesh.get_coordinate() is not None."
            )

    def __str__(self) -> str:
        names = self.device_mesh.mesh_dim_names
        ranks = list(self.ranks.values())
        some = f" of ranks {reprlib.repr(ranks)}" if len(ranks) < world_size() else ""
        return f"mesh {dict(zip(names, self.shape, strict=True)) if names else self.shape}{some}"


_meshes: dict[tuple[DeviceMesh, object], MeshInfo] = {}
_played: list[tuple[int, int]] = []  # during a dry run: the rank that this process plays, and of how many


@contextlib.contextmanager
def playing(rank: int, shape: Shape, names: tuple[str, ...], device_type: str = "cpu") -> Iterator[DeviceMesh]:
    """Be one rank of a job that does not exist, on a CPU mesh without process groups. Real meshes are set aside."""
    real = dict(_meshes)
    _meshes.clear()
    _played.append((rank, math.prod(shape)))
    try:
        yield private.mesh_without_groups(rank, shape, names, device_type)
    finally:
        _played.pop()
        _meshes.clear()
        _meshes.update(real)


def mesh_info(mesh: DeviceMesh) -> MeshInfo:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, such as init_mesh() returns, but got {type(mesh).__name__}")
    key = (mesh, dist.group.WORLD)  # a mesh does not outlive its process group
    if key not in _meshes:
        _meshes[key] = MeshInfo(mesh)
    return _meshes[key]


def forget_meshes() -> None:
    _meshes.clear()


def any_meshes() -> bool:
    return bool(_meshes)


def several_meshes() -> bool:
    return len(_meshes) > 1


def known_meshes() -> list[MeshInfo]:
    return [mesh for (_, world), mesh in _meshes.items() if world is dist.group.WORLD]


def _let_gloo_wait_its_turn() -> None:
    """When ranks fill all cores, gloo's I/O thread pre-empts the thread that it then waits for."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # only a matter of speed; threads come and go
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def is_playing() -> bool:
    return bool(_played)


def this_rank() -> int:
    if _played:
        return _played[-1][0]
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    if _played:
        return _played[-1][1]
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1
