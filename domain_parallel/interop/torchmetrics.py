"""torchmetrics adds up the states of all ranks. One that was updated with ShardTensors covers its whole mesh already.

So such a metric takes the state of one rank of each mesh: of each data-parallel replica, or of the job.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics.metric import Metric

from .._torch import patches
from .._torch.private import pytree
from ..autograd.factories import tensors_in
from ..autograd.functions import to_plain
from ..comm.mesh import any_meshes, this_rank
from ..dispatch.fallback import is_gather, report
from ..tensor.base import ShardTensorBase

RANKS = "_domain_parallel_ranks"  # an attribute of a metric: those that have the same state as this one

_wrap_update, _sync_dist = Metric._wrap_update, Metric._sync_dist


def _convert_states(metric: Metric, convert: Callable[[Any], torch.Tensor]) -> None:
    for name in metric._defaults:
        setattr(metric, name, pytree.tree_map_only(ShardTensorBase, convert, getattr(metric, name)))


def _plain_unless_split(state: ShardTensorBase) -> torch.Tensor:
    """So that one rank alone may read a result."""
    return state if is_gather(state._value.peek()) else to_plain(state)


def _gathered(state: ShardTensorBase) -> torch.Tensor:
    if is_gather(spec := state._value.peek()):
        report("torchmetrics", spec, "joins the replicas' states")
    return to_plain(state)


def _noting_ranks(metric: Metric, update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def noting(*args: Any, **kwargs: Any) -> None:
        given = tensors_in((args, kwargs)) if any_meshes() else ()
        specs = (tensor._value.spec for tensor in given if isinstance(tensor, ShardTensorBase))
        meshes = [spec.mesh for spec in specs if not spec.loose]
        if mesh := next(iter(meshes), None):
            vars(metric)[RANKS] = tuple(mesh.ranks.values())
        elif metric._update_count == 1:  # it has been reset
            vars(metric).pop(RANKS, None)
        if meshes and all(mesh.outside for mesh in meshes):  # it can read nothing, and its state will not count
            return
        update(*args, **kwargs)
        if mesh:
            _convert_states(metric, _plain_unless_split)

    return _wrap_update(metric, noting)


def _syncing_meshes(metric: Metric, *args: Any, **options: Any) -> None:
    if not (any_meshes() and dist.is_initialized() and args):
        return _sync_dist(metric, *args, **options)
    gather, ranks = args[0], vars(metric).get(RANKS, (this_rank(),))
    group = options.get("process_group") or metric.process_group
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    if RANKS in vars(metric) and {*members} <= {*ranks}:
        return None
    # All ranks say whether they count, also one that has had no sample.
    counts = torch.tensor([this_rank() == min({*ranks} & {*members})], dtype=torch.uint8, device=metric.device)
    kept = torch.cat(gather(counts, group=group)).tolist()
    _convert_states(metric, _gathered)

    def gather_kept(state: torch.Tensor, **given: Any) -> list[torch.Tensor]:
        return [part for part, is_kept in zip(gather(state, **given), kept, strict=True) if is_kept]

    return _sync_dist(metric, gather_kept, *args[1:], **options)


def _patch_collections() -> None:
    """A collection updates only the first metric of a group, and gives its state to the others."""
    kind = sys.modules["torchmetrics.collections"].MetricCollection
    share = kind._compute_groups_create_state_ref

    @functools.wraps(share)
    def sharing(collection: Any, *args: Any, **kwargs: Any) -> None:
        for first, *others in () if collection._state_is_copy else collection._groups.values():
            ranks = vars(getattr(collection, first)).get(RANKS)
            for attributes in (vars(getattr(collection, name)) for name in others):
                if ranks:
                    attributes[RANKS] = ranks
                else:
                    attributes.pop(RANKS, None)
        share(collection, *args, **kwargs)

    kind._compute_groups_create_state_ref = sharing


patches.when_imported("torchmetrics.collections", _patch_collections)
Metric._wrap_update, Metric._sync_dist = _noting_ranks, _syncing_meshes  # type: ignore[method-assign, assignment]
