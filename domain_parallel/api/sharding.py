"""Meshes, and the ways to cut a tensor over one."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement

from ..autograd import agreement, functions
from ..autograd.grad_reducer import reductions
from ..comm import collectives, transport
from ..comm.backends import backends, connecting_on_demand
from ..comm.mesh import DATA_AXIS, MeshInfo, mesh_info, world_size
from ..comm.redistribute import redistribute
from ..errors import LayoutError
from ..layout.cut import Axes, Layout, Split, bounds_of, chunk_sizes
from ..runtime.rendezvous import default_device_type, join
from ..tensor import foreign
from ..tensor.placements import ParsedPlacements
from .shard_tensor import ShardTensor


def init_mesh(
    domain: int | Sequence[int] | None = None, data: int = 1, *, device_type: str | None = None
) -> DeviceMesh:
    """A mesh of all ranks, from the environment of torchrun or srun, or for this process alone.

    Its axes are "data", if `data` is above 1, then "domain", or "domain0", "domain1" and so on.
    Without `domain`, one axis takes all ranks that `data` leaves.
    """
    ranks = world_size()
    sizes = list(domain) if isinstance(domain, Sequence) else [] if domain is None else [domain]
    if not all(type(size) is int and size > 0 for size in (*sizes, data)) or (domain is not None and not sizes):
        raise LayoutError(f"init_mesh: sizes must be positive integers, but got domain={domain!r}, data={data!r}.")
    sizes = sizes or [max(ranks // data, 1)]
    if (needed := data * math.prod(sizes)) != ranks:
        wanted = f"{needed} ranks" if needed > 1 else "1 rank"
        raise LayoutError(
            f"init_mesh: domain={domain}, data={data} needs {wanted}, but this job has "
            f"{ranks}. Change the mesh, or start it with torchrun --nproc-per-node {needed}."
        )
    axes = mesh_axes(sizes, data)
    join(device_type)
    device_type = device_type or default_device_type()
    with contextlib.nullcontext() if device_type == "cpu" else connecting_on_demand():
        mesh = init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    backends().connect_hosts(torch.device(device_type))
    collectives.synchronise_generators(mesh_info(mesh))
    return mesh


def mesh_axes(domain: Sequence[int], data: int) -> dict[str, int]:
    names = ["domain"] if len(domain) == 1 else [f"domain{axis}" for axis in range(len(domain))]
    return ({DATA_AXIS: data} if data > 1 else {}) | dict(zip(names, domain, strict=True))


def domain_cut(mesh: MeshInfo, shape: tuple[int, ...], dim: int | Sequence[int], sizes: Any) -> Layout:
    """The cut that `shard` makes over the domain axes."""
    dims = list(dim) if isinstance(dim, Sequence) else [dim]
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    flat = sizes is not None and len(dims) == 1 and not any(isinstance(size, Sequence) for size in sizes)
    cuts = [None] * len(dims) if sizes is None else [sizes] if flat else list(sizes)
    axes: list[Axes] = [(axis,) for axis in mesh.domain_axes]
    if len(dims) == 1:
        axes = [mesh.domain_axes]
    if len(dims) != len(axes) or len(cuts) != len(dims) or not mesh.domain_axes:
        raise LayoutError(
            f"shard: {mesh} has {len(mesh.domain_axes)} domain axes, but got dim={dim}, sizes={sizes}. "
            "Give a dim and a list of sizes for each axis, or one for all of them together."
        )
    if not all(-len(shape) <= d < len(shape) for d in dims) or len({d % len(shape) for d in dims}) < len(dims):
        raise LayoutError(f"shard: dim={dim} must name distinct dims of shape {shape}.")
    splits = []
    for group, d, cut in zip(axes, (d % len(shape) for d in dims), cuts, strict=True):
        parts = math.prod(mesh.shape[axis] for axis in group)
        cut = chunk_sizes(shape[d], parts) if cut is None else cut
        if not isinstance(cut, Sequence) or len(cut) != parts or sum(cut) != shape[d] or min(cut) < 0:
            raise LayoutError(
                f"shard: dim {d} of shape {shape} needs {parts} sizes, none negative, that add up to {shape[d]}, "
                f"but got {cut}."
            )
        splits.append(Split(group, d, bounds_of(map(operator.index, cut))))
    return mesh.whole(shape).with_splits(splits)


def shard(tensor: torch.Tensor, mesh: DeviceMesh, dim: int | Sequence[int], sizes: Any = None) -> ShardTensor:
    """Keep this rank's piece of a tensor that every rank holds, or recut a ShardTensor from any mesh. Differentiable.

    `dim` names a dim for each domain axis, and `sizes` the sizes of the pieces along each; by default those of
    `torch.chunk`. A data axis splits dim 0.
    """
    info = mesh_info(mesh)
    layout = domain_cut(info, tuple(tensor.shape), dim, sizes)
    if info.data_axis is not None:
        if layout.splits_on(0):
            raise LayoutError(f"shard: dim 0 is the batch, which the data axis of {info} splits. Add a batch dim.")
        batch = Split((info.data_axis,), 0, bounds_of(chunk_sizes(len(tensor), info.shape[info.data_axis])))
        layout = layout.with_splits((*layout.splits, batch))
    if not isinstance(tensor, ShardTensor | DTensor) and not foreign.kind_of(tensor):
        transport.current.handed(info, layout.whole, tensor)
    info.note_cuts(layout)
    result = functions.redistributed(tensor, layout, info)
    result = result if result.device == info.device else result.to(info.device)
    if not isinstance(tensor, ShardTensor | DTensor):
        agreement.note_sharded(tensor, result)
    return result


def split_weight(tensor: torch.Tensor, layout: Layout, mesh: MeshInfo) -> ShardTensor:
    """A tensor of a model as a ShardTensor, which data-parallel replicas are to keep equal."""
    mesh.note_cuts(layout)
    new = functions.redistributed(tensor, layout, mesh)
    (new._value.root or new._value).is_weight = True
    return new


def split_in_place(tensor: torch.Tensor, layout: Layout, mesh: MeshInfo) -> None:
    """Turn a parameter or a buffer into a ShardTensor, in place, so that optimizers and ties follow."""
    new: torch.Tensor = split_weight(tensor.detach(), layout, mesh)
    new = torch.nn.Parameter(new, False) if isinstance(tensor, torch.nn.Parameter) else new
    new.requires_grad_(tensor.is_leaf and tensor.requires_grad)
    new.grad = tensor.grad
    vars(new).update((name, value) for name, value in vars(tensor).items() if name not in vars(new))
    reductions.pop(tensor, None)
    torch.utils.swap_tensors(tensor, new)
    # The object still lists its hooks, but autograd learns of them only when they are set.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def scatter_tensor(
    tensor: torch.Tensor | None,
    global_src: int,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    global_shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> ShardTensor:
    """Send each rank its piece of a tensor that only rank `global_src` holds. The result is a new leaf."""
    info = mesh_info(mesh)
    if isinstance(tensor, ShardTensor) and tensor._value.peek().loose:
        tensor = tensor.to_local()
    source = next((coordinate for coordinate, rank in info.ranks.items() if rank == global_src), None)
    if source is None:
        raise LayoutError(f"scatter_tensor: global_src={global_src} is not a rank of {info}.")
    mine = tensor if source == info.me and type(tensor) in (torch.Tensor, torch.nn.Parameter) else None
    note = collectives.all_gather_object(info, None if mine is None else [list(mine.shape), str(mine.dtype)])[source]
    if note is None:
        raise LayoutError(f"scatter_tensor: rank {global_src} is the source, but has no plain tensor.")
    shape, found = tuple(note[0]), getattr(torch, note[1].removeprefix("torch."))
    if (global_shape is not None and tuple(global_shape) != shape) or dtype not in (None, found):
        raise LayoutError(f"scatter_tensor: the source has {found} of shape {shape}, not {dtype} of {global_shape}.")
    request = ParsedPlacements(info, placements, len(shape))
    if request.partial:
        raise LayoutError(f"scatter_tensor: placements must be Shard or Replicate, but got {placements}.")
    layout, axes = request.layout(shape, {}), tuple(range(len(info.shape)))
    holder = bounds_of(int(coordinate == source) for coordinate in info.ranks)
    held = layout.whole.with_splits([Split(axes, None, holder)])
    if mine is None:
        piece = torch.empty(held.local_shape(info.me), dtype=found, device=info.device)
    else:
        piece = mine.detach().to(info.device).resolve_conj().resolve_neg()
    info.note_cuts(layout)
    return functions.from_local(redistribute(info, piece, held, layout).clone(), layout, info).requires_grad_(
        requires_grad
    )
