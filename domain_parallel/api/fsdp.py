"""Weights and optimizer state that FSDP2 shards over the ranks of a mesh, or of some of its axes."""

from __future__ import annotations

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .._torch import private
from ..autograd.grad_reducer import mean_over, reduction_of
from ..comm.mesh import DATA_AXIS, MeshInfo, world_size
from ..errors import LayoutError
from ..layout.cut import Axes, Layout, Split, along, bounds_of, chunk_sizes
from . import optim
from .shard_tensor import ShardTensor

UNIT_ELEMENTS = 1 << 18  # a smaller layer is gathered with the rest of the model, which saves messages

Pieces = Mapping[torch.Tensor, torch.Tensor]  # this rank's values for parameters that are on the meta device


class Sharding(NamedTuple):
    """What FSDP2 is to do with a model. It follows from shapes alone. Names start from the root."""

    mesh: MeshInfo
    axes: Axes  # the weights are sharded over these, and their gradients averaged over the others
    units: dict[str, list[str]]  # the modules that are gathered one at a time, each with its parameters; the root last
    dims: dict[str, int]  # in which each of those parameters is cut

    @property
    def others(self) -> Axes:
        return tuple(axis for axis, size in enumerate(self.mesh.shape) if axis not in self.axes and size > 1)

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        dim, ranks = self.dims[name], math.prod(self.mesh.shape[axis] for axis in self.axes)
        return self.mesh.whole(shape).with_splits([Split(self.axes, dim, bounds_of(chunk_sizes(shape[dim], ranks)))])

    def layouts(self, module: nn.Module) -> dict[torch.Tensor, Layout]:
        return {p: self.layout(name, tuple(p.shape)) for name, p in module.named_parameters() if name in self.dims}


def _ascend(mesh: MeshInfo, axes: Axes) -> bool:
    """Whether the ranks ascend along `axes`. FSDP2 cuts in the order of the ranks, but its DTensors in the mesh's."""
    corners = along(mesh.shape, [axis for axis in range(len(mesh.shape)) if axis not in axes], (0,) * len(mesh.shape))
    lines = ([mesh.ranks[coordinate] for coordinate in along(mesh.shape, axes, corner)] for corner in corners)
    return all(line == sorted(line) for line in lines)


def _axes(mesh: MeshInfo, over: bool | str) -> Axes:
    names, everything = mesh.device_mesh.mesh_dim_names or (), tuple(range(len(mesh.shape)))
    if len(mesh.shape) > 1 and not names:
        raise LayoutError("shard_parameters needs a mesh whose axes have names, such as init_mesh() returns.")
    if not isinstance(over, str):
        axes = everything
    elif over in names:
        axes = (names.index(over),)
    elif over == "domain" and mesh.domain_axes:
        axes = mesh.domain_axes
    else:
        raise LayoutError(f"shard_parameters={over!r} names no axis of {mesh}. Give one of its axes, or True for all.")
    # It takes all ranks of the job to start a group.
    if private.root_of(mesh.device_mesh).size() < world_size() or not _ascend(mesh, axes):
        return (max(axes, key=lambda axis: (axis == mesh.data_axis, mesh.shape[axis])),)
    return axes


def _units(module: nn.Module, owners: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The layers that are gathered one at a time: large entries of lists that share no weight with the rest."""
    for child in module.children():
        own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
        is_layer = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.Sequential)
        is_layer = is_layer and type(child).forward is not nn.Module.forward
        if is_layer and sum(p.numel() for p in own) >= UNIT_ELEMENTS and all(owners[p] == own[p] for p in own):
            yield child
        else:
            yield from _units(child, owners)


def _dims(parameters: Mapping[str, nn.Parameter], ranks: int) -> dict[str, int]:
    """Choose the parameters to shard, and a dim for each. FSDP2 takes contiguous real tensors of one dtype.

    It pads dim 0 to a multiple of the ranks, and cuts another dim only if they divide it. A weight with few rows, such
    as a table of shape (1, n, width), would thus be gathered at many times its size.
    """
    fit = {n: p for n, p in parameters.items() if p.ndim and p.numel() and p.is_floating_point() and p.is_contiguous()}
    totals = Counter[torch.dtype]()
    for parameter in fit.values():
        totals[parameter.dtype] += parameter.numel()
    dims = {}
    for name, parameter in fit.items():
        ((dtype, total),), rows = totals.most_common(1), len(parameter)
        dim = 0 if rows >= ranks else next((dim for dim, size in enumerate(parameter.shape) if size % ranks == 0), 0)
        padding = 0 if dim else -rows % ranks * parameter.numel() // rows
        if parameter.dtype == dtype and padding <= max(total, UNIT_ELEMENTS):
            dims[name] = dim
    return dims


def plan(module: nn.Module, mesh: MeshInfo, over: bool | str, split: Collection[torch.Tensor] = ()) -> Sharding | None:
    """Plan `shard_parameters=over` for the plain parameters that are not about to be `split`, if there are any."""
    is_alone = over == DATA_AXIS and mesh.data_axis is None  # `init_mesh` leaves out a data axis of one rank
    if not over or is_alone or private.is_fsdp(module):
        return None
    mesh.require_member("shard_parameters")
    axes = _axes(mesh, over)
    if not _ascend(mesh, axes) and any(parameter.is_meta for parameter in module.parameters()):
        raise LayoutError(
            f"shard_parameters needs ascending ranks for a model on the meta device. Sort those of {mesh}."
        )
    plain = {n: p for n, p in module.named_parameters() if not isinstance(p, ShardTensor | DTensor) and p not in split}
    dims = _dims(plain, math.prod(mesh.shape[axis] for axis in axes))
    left, paths = {plain[name]: name for name in dims}, {child: path for path, child in module.named_modules()}
    owners = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    units = {paths[u]: [left.pop(p) for p in u.parameters() if p in left] for u in [*_units(module, owners), module]}
    units = {path: names for path, names in units.items() if names or not path}
    return Sharding(mesh, axes, units, dims) if dims else None


def _refuse_second_derivative(grad: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise LayoutError(
            "create_graph=True cannot go through a model whose parameters are sharded: FSDP2 frees the weights that "
            "a second derivative needs. Leave out shard_parameters=True."
        )


def _guarded(output: torch.Tensor) -> torch.Tensor:
    if not (output.requires_grad and torch.is_grad_enabled()):
        return output
    # An in-place op on a view, such as a ReLU after a linear layer, would drop the hook that gathers the weights.
    output = output.clone() if private.is_view(output) else output
    output.register_hook(_refuse_second_derivative)
    return output


def guard_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    return private.pytree.tree_map_only(torch.Tensor, _guarded, output)


def _leave_sums_to_fsdp(mesh: MeshInfo, names: list[str], module: nn.Module, args: Any) -> None:
    for name in names:
        reduction_of(module.get_parameter(name)).fsdp_mesh = mesh


Prepare = Callable[[nn.Module, Pieces], None]


def _copy_of(module: nn.Module, skeleton: nn.Module, prepare: Prepare, memo: dict[int, Any]) -> nn.Module:
    """FSDP2 refuses `deepcopy`, which is how an EMA model is made. Each rank copies its own pieces."""
    tensors, pieces = dict((*module.named_parameters(), *module.named_buffers())), {}
    for name, empty in (*skeleton.named_parameters(), *skeleton.named_buffers()):
        tensor = tensors[name].detach()
        new = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if empty.is_meta else copy.deepcopy(tensor)
        memo[id(empty)] = new = nn.Parameter(new, tensors[name].requires_grad) if type(empty) is nn.Parameter else new
        if empty.is_meta:
            pieces[new] = private.local_of(tensor).clone()  # type: ignore[arg-type]
    twin = copy.deepcopy(skeleton, memo)
    for ours, theirs in zip(twin.modules(), module.modules(), strict=True):
        ours.training = theirs.training
    prepare(twin, pieces)
    return twin


def _mesh_of(sharding: Sharding) -> DeviceMesh:
    """The ranks that share the weights, along one axis."""
    mesh = sharding.mesh.device_mesh
    if len(sharding.axes) < mesh.ndim:
        mesh = mesh[tuple(name for axis, name in enumerate(mesh.mesh_dim_names or ()) if axis in sharding.axes)]
    return private.flattened(mesh) if mesh.ndim > 1 else mesh


def shard_parameters(module: nn.Module, sharding: Sharding, pieces: Pieces, prepare: Prepare) -> None:
    """Hand the parameters to FSDP2. `prepare` does for a copy what was done for `module`."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    info, mesh = sharding.mesh, _mesh_of(sharding)
    before = {name: module.get_parameter(name) for name in sharding.dims}
    placements = {parameter: Shard(sharding.dims[name]) for name, parameter in before.items()}
    ignored = set(module.parameters()) - placements.keys()
    empty = {id(p): nn.Parameter(torch.empty(0, device="cpu" if p in ignored else "meta")) for p in module.parameters()}
    skeleton = copy.deepcopy(module, empty | {id(buffer): torch.empty(0) for buffer in module.buffers()})
    for path, names in sharding.units.items():
        unit, own = module.get_submodule(path), {before[name] for name in names}
        inner_names = [name for name, parameter in unit.named_parameters() if parameter in own]
        unit.register_forward_hook(guard_outputs)
        sharded = fully_shard(
            unit, mesh=mesh, reshard_after_forward=True, shard_placement_fn=placements.get, ignored_params=ignored
        )
        unit.register_forward_pre_hook(functools.partial(_leave_sums_to_fsdp, info, inner_names))
        if sharding.others and names:
            sharded.set_all_reduce_hook(functools.partial(mean_over, info, sharding.others))
    after = {old: module.get_parameter(name) for name, old in before.items()}
    for old, piece in pieces.items():
        filled = DTensor.from_local(piece, mesh, [placements[old]], shape=old.shape, stride=old.stride())  # type: ignore[index]
        torch.utils.swap_tensors(after[old], nn.Parameter(filled, old.requires_grad))  # type: ignore[index]
    if pieces:
        module.to(info.device)  # FSDP2 looks for new pieces after any conversion
    optim.follow(after)
    vars(module)["__deepcopy__"] = functools.partial(_copy_of, module, skeleton, prepare)
