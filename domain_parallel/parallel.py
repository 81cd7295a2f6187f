"""Making a module ready for ShardTensor inputs."""

from __future__ import annotations

import zlib
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from . import compat
from .comm import collective
from .comm.grid import Grid, grid_of
from .core.buckets import bucketed
from .core.carrier import Carrier
from .core.factories import Factories
from .errors import LayoutError

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_modes: list[Factories | None] = []  # one for each parallelized forward that is running


def _before_forward(module: nn.Module, args: Any, kwargs: Any) -> None:
    if compat.inside_ddp():  # also those that only a recomputation will use
        for parameter in module.parameters():
            bucketed.pop(parameter, None)
    specs = (leaf._value.spec for leaf in compat.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Carrier))
    grid = next((spec.grid for spec in specs if not spec.loose), None)
    _modes.append(Factories(grid).__enter__() if grid and len(grid.ranks) > 1 and not grid.outside else None)


def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    if _modes and (mode := _modes.pop()):
        mode.__exit__(None, None, None)


def _check_same_model(grid: Grid, state: dict[str, torch.Tensor]) -> None:
    mine = [f"{name}: {tensor.dtype}{list(tensor.shape)}" for name, tensor in state.items()]
    if grid.outside or len(set(collective.share_notes(grid, zlib.crc32(repr(mine).encode())).values())) == 1:
        return
    (first, expected), *others = collective.share_notes(grid, mine).items()
    other, found = next((coordinate, note) for coordinate, note in others if note != expected)
    pairs = zip([*expected, "nothing more"], [*found, "nothing more"], strict=False)
    here, there = next(pair for pair in pairs if pair[0] != pair[1])
    raise LayoutError(
        f"the modules differ: rank {grid.ranks[first]} has {here} where rank {grid.ranks[other]} has {there}. "
        "Build the same model on every rank, from global sizes."
    )


def _plain_state(module: nn.Module) -> dict[str, torch.Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not isinstance(tensor, Carrier | DTensor)}


def sync_module_over_mesh(module: nn.Module, mesh: DeviceMesh, src_mesh_rank: int = 0, verify: bool = False) -> None:
    """Give all ranks the plain parameters and buffers of the mesh's `src_mesh_rank`-th rank.

    That their names, shapes and dtypes agree is checked whatever `verify` says.
    """
    grid, state = grid_of(mesh), _plain_state(module)
    if lazy := [name for name, tensor in state.items() if nn.parameter.is_lazy(tensor) or tensor.is_meta]:
        raise LayoutError(f"{lazy[0]} has no values yet. Initialise the module first.")
    if not 0 <= src_mesh_rank < len(grid.ranks):
        raise LayoutError(f"src_mesh_rank={src_mesh_rank} is not a position in {grid}.")
    _check_same_model(grid, state)
    collective.broadcast(grid, list(state.values()), list(grid.ranks)[src_mesh_rank])


def parallelize(module: AnyModule, mesh: DeviceMesh) -> AnyModule:
    """Prepare `module`, in place, to be called with ShardTensors on `mesh`. Returns the same module.

    All ranks get the first rank's parameters, buffers and random state. Parameters stay plain tensors, whose gradients
    are summed in buckets. Tensors that `forward` makes from a shape are computed only for each rank's own piece.
    """
    grid = grid_of(mesh)
    sync_module_over_mesh(module, mesh)
    if grid.device.type != "cpu":
        module.to(grid.device)
    collective.synchronise_generators(grid)
    for tensor in _plain_state(module).values():
        bucketed[tensor] = True
    if not vars(module).get("_domain_parallel"):
        vars(module)["_domain_parallel"] = True
        module.register_forward_pre_hook(_before_forward, with_kwargs=True)
        module.register_forward_hook(_after_forward, always_call=True)
    return module
