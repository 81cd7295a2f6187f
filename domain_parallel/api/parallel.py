"""Making a module ready for ShardTensor inputs."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import functools
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._torch import private
from ..autograd import agreement, functions
from ..autograd.factories import Factories, largest_input, tensors_in
from ..autograd.grad_reducer import Replicas, reduction_of
from ..comm import collectives
from ..comm.mesh import MeshInfo, mesh_info
from ..comm.packing import unexpanded
from ..comm.redistribute import redistribute
from ..devices import is_cpu
from ..errors import LayoutError, needs_memory
from ..layout.cut import Layout
from ..tensor import foreign
from ..tensor.base import ShardTensorBase
from . import auto_split, fsdp, meta_init, module_state
from .sharding import domain_cut, split_in_place

AnyModule = TypeVar("AnyModule", bound=nn.Module)

MARK = "_domain_parallel"  # an attribute of a prepared module

_modes: list[Factories | None] = []  # one for each parallelized forward that is running
_prepared: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()


class _Mark:
    """Lists a module as prepared, and with it each copy that is made of it."""

    def __init__(self, module: nn.Module, has_data_axis: bool, is_new_copy: bool = False) -> None:
        self.has_replicas = False  # as the latest forward pass found
        self.module, self.has_data_axis, self.is_new_copy = weakref.ref(module), has_data_axis, is_new_copy
        _prepared[module] = None

    def __reduce__(self) -> Any:
        return _Mark, (self.module(), self.has_data_axis, True)


def _note_replicas(module: nn.Module, mesh: MeshInfo) -> None:
    """With samples on `mesh["domain"]`, find the gradients that neither DDP nor FSDP2 averages over the data axis."""
    root, mark = mesh_info(private.root_of(mesh.device_mesh)), vars(module)[MARK]
    if mesh.data_axis is not None or root.data_axis is None:
        if mark.has_replicas:
            for parameter in module.parameters():
                reduction_of(parameter).replicas = None
        mark.has_replicas = False
        return
    has_data_axis, in_ddp, in_fsdp = mark.has_data_axis, private.inside_ddp(), private.is_fsdp(module)

    def is_left(parameter: torch.Tensor) -> bool:
        if isinstance(parameter, ShardTensorBase):
            return has_data_axis or in_ddp or in_fsdp
        if isinstance(parameter, DTensor) or in_ddp:
            return False
        return reduction_of(parameter).bucketed if in_fsdp else has_data_axis

    if left := list(filter(is_left, module.parameters())):
        replicas, mark.has_replicas = Replicas(root, left), True
        for parameter in left:
            reduction_of(parameter).replicas = replicas


def note_replicas_of(tensors: Sequence[torch.Tensor], mesh: MeshInfo) -> None:
    """Do what the hooks of their modules would, for a compiled graph that takes these tensors."""
    given, is_slice = set(map(id, tensors)), private.root_of(mesh.device_mesh) is not mesh.device_mesh
    for module in list(_prepared):
        if (is_slice or vars(module)[MARK].has_replicas) and not given.isdisjoint(map(id, module.parameters())):
            _note_replicas(module, mesh)


def _before_forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return None
    if foreign.KINDS and any(map(foreign.kind_of, private.pytree.tree_leaves((args, kwargs)))):
        args, kwargs = private.pytree.tree_map_only(tuple(foreign.KINDS), functions.adopted, (args, kwargs))
    if private.inside_ddp():  # also those that only a recomputation will use
        for parameter in module.parameters():
            reduction_of(parameter).bucketed = False
    specs = (leaf._value.spec for leaf in tensors_in((args, kwargs)) if isinstance(leaf, ShardTensorBase))
    mesh = next((spec.mesh for spec in specs if not spec.loose), None)
    if mesh is not None and torch.is_grad_enabled():
        _note_replicas(module, mesh)
        if vars(module)[MARK].is_new_copy:
            vars(module)[MARK].is_new_copy = False
            _keep_equal(module, mesh)
    if mesh is not None and not any(mode and mode.mesh is mesh for mode in _modes):
        agreement.before_forward(mesh, tensors_in((args, kwargs)))
    is_split = mesh is not None and len(mesh.ranks) > 1 and not mesh.outside
    _modes.append(Factories(mesh, largest_input((args, kwargs))).__enter__() if mesh and is_split else None)
    return args, kwargs


def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and _modes and (mode := _modes.pop()):
        try:
            mode.cut_lost(output)
        finally:
            mode.__exit__(None, None, None)
        if output is None and (error := sys.exception()) and private.is_pointer_error(error):
            error.add_note(str(needs_memory("A compiled extension", f"on {mode.mesh}")))
        if mode.used:
            mode.mark(output)


@contextlib.contextmanager
def deferred(mesh: DeviceMesh) -> Iterator[None]:
    """Compute tensors that the block makes from a shape only for each rank's own piece, as in a parallelized model.

    It is for the code around a model: a loss that makes one-hot labels, a solver that fills an array, a sampler.
    """
    info = mesh_info(mesh)
    with Factories(info) if len(info.ranks) > 1 and not info.outside else contextlib.nullcontext():
        yield


def _save_replicas_as_plain(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """What `forward` has stored from its factories is a plain tensor for all that the model's author knows."""
    for name, tensor in state.items():
        if isinstance(tensor, ShardTensorBase) and not tensor.requires_grad:
            present = tensor._value.peek()
            if present.layout == present.layout.whole and not present.mesh.outside:
                state[name] = functions.to_local(tensor).detach()


HOOKS = _before_forward, _after_forward


def _check_same_model(mesh: MeshInfo, state: dict[str, torch.Tensor]) -> None:
    def described(tensor: torch.Tensor) -> str:
        stored = [list(unexpanded(part).shape) for part in private.dense_parts(tensor.detach())]
        return f"{tensor.dtype}{list(tensor.shape)}" + (
            "" if stored == [list(tensor.shape)] else f" stored as {stored}"
        )

    mine = [f"{name}: {described(tensor)}" for name, tensor in state.items()]
    if mesh.outside or collectives.is_same_on_all(mesh, mine):
        return
    (first, expected), *others = collectives.all_gather_object(mesh, mine).items()
    other, found = next((coordinate, note) for coordinate, note in others if note != expected)
    pairs = zip([*expected, "nothing more"], [*found, "nothing more"], strict=False)
    here, there = next(pair for pair in pairs if pair[0] != pair[1])
    raise LayoutError(
        f"the modules differ: rank {mesh.ranks[first]} has {here} where rank {mesh.ranks[other]} has {there}. "
        "Build the same model on every rank, from global sizes."
    )


def _plain_state(module: nn.Module) -> dict[str, torch.Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not isinstance(tensor, ShardTensorBase | DTensor)}


def sync_module_over_mesh(module: nn.Module, mesh: DeviceMesh, src_mesh_rank: int = 0, verify: bool = False) -> None:
    """Give all ranks the plain parameters and buffers of the mesh's `src_mesh_rank`-th rank.

    That their names, shapes and dtypes agree is checked whatever `verify` says.
    """
    info, state = mesh_info(mesh), _plain_state(module)
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise LayoutError(f"{empty[0]} has no values yet. Initialise the module first.")
    if not 0 <= src_mesh_rank < len(info.ranks):
        raise LayoutError(f"src_mesh_rank={src_mesh_rank} is not a position in {info}.")
    _synchronise(state, info, src_mesh_rank)
    _keep_equal(module, info)


def _synchronise(state: dict[str, torch.Tensor], mesh: MeshInfo, source: int = 0) -> None:
    if lazy := [name for name, tensor in state.items() if nn.parameter.is_lazy(tensor)]:
        raise LayoutError(f"{lazy[0]} has no values yet. Initialise the module first.")
    _check_same_model(mesh, state)
    collectives.broadcast(mesh, [tensor for tensor in state.values() if not tensor.is_meta], list(mesh.ranks)[source])


def _keep_equal(module: nn.Module, mesh: MeshInfo) -> None:
    """On GPUs, average even those gradients of the plain parameters that each rank computes for itself."""
    if not is_cpu(mesh.device) and len(mesh.ranks) > 1:
        for tensor in _plain_state(module).values():
            if isinstance(tensor, nn.Parameter):
                reduction_of(tensor).equal_over = mesh


def _as_last_given(layout: Layout, mesh: MeshInfo) -> Layout:
    """The layout with the cuts that the user last gave its extents, if those are the same on all ranks."""
    latest = [mesh.latest_cuts.get((split.axes, split.period), split.bounds) for split in layout.splits]
    if not mesh.outside and not collectives.is_same_on_all(mesh, latest):
        return layout
    return layout.with_splits(split._replace(bounds=bounds) for split, bounds in zip(layout.splits, latest))


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers, under all their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def _layouts(module: nn.Module, mesh: MeshInfo, cuts: Mapping[str, Any]) -> dict[torch.Tensor, Layout]:
    """Find the parameters and buffers that `cuts` names, and their layouts."""
    state = _state(module)
    layouts: dict[torch.Tensor, Layout] = {}
    for pattern, cut in cuts.items():
        if not (names := [pattern] if pattern in state else fnmatch.filter(state, pattern)):
            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(pattern, state, 1))
            raise LayoutError(f"parallelize: the module has no parameter or buffer {pattern!r} to split.{hint}")
        dim, sizes = (cut["dim"], cut.get("sizes")) if isinstance(cut, Mapping) else (cut, None)
        for name in names:
            try:
                layout = domain_cut(mesh, tuple(state[name].shape), dim, sizes)
            except LayoutError as error:
                raise LayoutError(f"parallelize cannot split {name}. {error}") from None
            layouts[state[name]] = layout if sizes is not None else _as_last_given(layout, mesh)
    return layouts


def _initialise(
    tensors: Sequence[torch.Tensor],
    mesh: MeshInfo,
    split: Mapping[torch.Tensor, Layout],
    sharded: Mapping[torch.Tensor, Layout],
) -> fsdp.Pieces:
    """Give values to tensors on the meta device, keeping only this rank's pieces. Return those that are for FSDP2."""
    pieces = {}

    def keep(tensor: torch.Tensor, values: torch.Tensor) -> None:
        if layout := sharded.get(tensor):
            piece = redistribute(mesh, values, layout.whole, layout)
            pieces[tensor] = piece.to(mesh.device, memory_format=torch.contiguous_format, copy=True)
            return
        meta_init.fill(tensor, values)
        if tensor in split:
            split_in_place(tensor, split[tensor], mesh)

    meta_init.initialise(tensors, mesh, keep)
    collectives.synchronise_generators(mesh)  # a constructor may have seeded them
    return pieces


def _prepare(mesh: MeshInfo, sharding: fsdp.Sharding | None, module: nn.Module, pieces: fsdp.Pieces) -> None:
    """Hook the module and shard its parameters, once the ranks agree on their values."""
    if mesh.device.type != "cpu" and not pieces:  # otherwise it moves when it has them
        module.to(mesh.device)
    if MARK not in vars(module):
        module.register_forward_pre_hook(_before_forward, with_kwargs=True)
        module.register_forward_hook(_after_forward, always_call=True)
        module.register_state_dict_post_hook(_save_replicas_as_plain)
    vars(module)[MARK] = _Mark(module, mesh.data_axis is not None)
    if sharding:
        fsdp.shard_parameters(module, sharding, pieces, functools.partial(_prepare, mesh, sharding))
    _keep_equal(module, mesh)
    for tensor in _plain_state(module).values():
        reduction_of(tensor).bucketed = True


def parallelize(
    module: AnyModule,
    mesh: DeviceMesh,
    *,
    split: Mapping[str, int | Sequence[int] | Mapping[str, Any]] | str | None = None,
    shard_parameters: bool | str = False,
) -> AnyModule:
    """Prepare `module`, in place, to be called with ShardTensors on `mesh`. Returns the same module.

    All ranks get the first rank's parameters, buffers and random state. Parameters stay plain tensors, whose gradients
    are summed in buckets. Tensors that `forward` makes from a shape are computed only for each rank's own piece.
    A module that was built under `torch.device("meta")` is initialised here, a tensor at a time, as on the CPU.

    split: the parameters and buffers to cut with the domain, by name or glob. Each has its `dim`, or a dict of `dim`
        and `sizes`, as `shard` takes them. With "auto", the first call cuts all that are as large as the domain, and
        tensor attributes too, like what they meet. It runs `forward` twice, and logs what it has cut.
    shard_parameters: FSDP2 shards the other weights over all ranks of the mesh, or over the axis of this name.
    """
    info, empty = mesh_info(mesh), meta_init.meta_tensors(module)
    if torch.get_default_device().type == "meta":
        raise LayoutError('parallelize makes tensors with values. Call it after the `with torch.device("meta")` block.')
    if isinstance(split, str) and split != auto_split.AUTO:
        raise LayoutError(f'parallelize: split must be "auto" or a dict such as {{{split!r}: 2}}, but is {split!r}.')
    _synchronise(_plain_state(module), info)
    layouts = _layouts(module, info, {} if isinstance(split, str) else split or {})
    sharding = fsdp.plan(module, info, shard_parameters, layouts)
    collectives.synchronise_generators(info)
    for tensor, layout in layouts.items():
        if not tensor.is_meta:
            split_in_place(tensor, layout, info)
    pieces = _initialise(empty, info, layouts, sharding.layouts(module) if sharding else {}) if empty else {}
    module_state.hide_split_from_ddp(module)
    _prepare(info, sharding, module, pieces)
    agreement.restart(module, info)
    if isinstance(split, str) and auto_split.PENDING not in vars(module):
        auto_split.AutoSplit(module)
    return module
