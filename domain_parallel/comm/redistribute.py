"""The one way to move data: each rank fetches the indices that it wants from those who hold them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import private
from ..devices import is_cpu
from ..layout.cut import Box, Coordinate, Layout, Runs, Shape
from ..layout.transfer import Overlap, Wants, plan_cross_mesh, plan_transfer
from .mesh import MeshInfo, this_rank
from .transport import Exchange


def _indices_on_host(runs: Runs) -> torch.Tensor:
    starts = torch.tensor([run.start for run in runs], dtype=torch.int64, device="cpu")
    lengths = torch.tensor([len(run) for run in runs], dtype=torch.int64, device="cpu")
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


@functools.lru_cache(maxsize=256)
def _kept_indices(runs: Runs, device: torch.device) -> torch.Tensor:
    with private.outside_tracing():
        return _indices_on_host(runs).to(device)


def indices(runs: Runs, device: torch.device) -> torch.Tensor:
    """The indices in `runs`, as a tensor that must not be written. A steady step copies none from the host."""
    if len(runs) == 1:
        return torch.arange(runs[0].start, runs[0].stop, device=device)
    return _indices_on_host(runs) if is_cpu(device) else _kept_indices(runs, device)


@functools.lru_cache(maxsize=4096)
def _slices(box: Box) -> tuple[slice, ...] | None:
    return None if any(len(runs) > 1 for runs in box) else tuple(slice(runs[0].start, runs[0].stop) for runs in box)


def _subscript(box: Box, device: torch.device) -> tuple[Any, ...]:
    if (slices := _slices(box)) is not None:
        return slices
    if sum(len(runs) > 1 for runs in box) <= 1:
        return tuple(slice(runs[0].start, runs[0].stop) if len(runs) == 1 else indices(runs, device) for runs in box)
    return tuple(indices(runs, device).view(-1, *[1] * (len(box) - dim - 1)) for dim, runs in enumerate(box))


class RedistributePlan:
    """This rank's part in a move. Worth caching: it depends on layouts alone."""

    def __init__(self, mesh: MeshInfo, source: Layout, wants: Wants) -> None:
        self.mesh: MeshInfo | None = mesh
        self.own, self.sends, self.receives = plan_transfer(source, wants, mesh.me)

    @functools.cached_property
    def arriving(self) -> list[tuple[Coordinate, Shape]]:
        return [(overlap.peer, overlap.shape) for overlap in self.receives]

    def start(self, piece: torch.Tensor) -> RedistributeWork:
        return RedistributeWork(self, piece)

    def return_sums(self, block: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The adjoint of the move: each rank's wanted box is added to the pieces that it would have come from."""
        buffers = [(overlap.peer, block.new_empty(overlap.shape)) for overlap in self.sends]
        sends = [(overlap.peer, block[_subscript(overlap.wanted, block.device)]) for overlap in self.receives]
        exchange, piece = Exchange(self.mesh, sends, buffers), block.new_zeros(shape)
        if self.own:
            piece[_subscript(self.own.held, block.device)] = block[_subscript(self.own.wanted, block.device)]
        exchange.wait()
        for overlap, (_, share) in zip(self.sends, buffers, strict=True):
            piece[_subscript(overlap.held, block.device)] += share
        return piece


class _CrossMeshPlan(RedistributePlan):
    """A plan to another mesh, or to a set of ranks that each want the whole."""

    def __init__(self, mesh: MeshInfo, source: Layout, to: MeshInfo | frozenset[int], target: Layout) -> None:
        places = to.places if isinstance(to, MeshInfo) else dict.fromkeys(sorted(to), (0,) * len(target.mesh))
        wants = {rank: target.box(coordinate) for rank, coordinate in places.items()}
        self.mesh, me = None, this_rank()
        self.own, self.sends, self.receives = plan_cross_mesh(source, mesh.places, wants, me)
        self.shape = target.local_shape(places.get(me, (-1,) * len(target.mesh)))


class RedistributeWork:
    """A move in flight. The rank may compute before it asks for the blocks."""

    def __init__(self, plan: RedistributePlan, piece: torch.Tensor) -> None:
        self._plan, self._piece = plan, piece
        self._buffers = [(peer, piece.new_empty(shape)) for peer, shape in plan.arriving]
        sends = [(overlap.peer, piece[_subscript(overlap.held, piece.device)]) for overlap in plan.sends]
        self._exchange = Exchange(plan.mesh, sends, self._buffers)

    def blocks(self) -> Iterator[tuple[Overlap, torch.Tensor]]:
        """Wait, then give what the other ranks sent."""
        self._exchange.wait()
        return zip(self._plan.receives, (buffer for _, buffer in self._buffers), strict=True)

    def assemble(self, shape: tuple[int, ...]) -> torch.Tensor:
        """The wanted box. It is a view of the piece if all of it was here."""
        piece, own = self._piece, self._plan.own
        kept = piece[_subscript(own.held, piece.device)] if own else None
        if kept is not None and kept.shape == shape:
            self._exchange.wait()
            return kept
        result = piece.new_empty(shape)
        if own and kept is not None:
            result[_subscript(own.wanted, piece.device)] = kept
        for overlap, block in self.blocks():
            result[_subscript(overlap.wanted, piece.device)] = block
        return result


@functools.lru_cache(maxsize=1024)
def redistribute_plan(mesh: MeshInfo, source: Layout, target: Layout) -> tuple[RedistributePlan, tuple[int, ...]]:
    return RedistributePlan(mesh, source, target.box), target.local_shape(mesh.me)


def redistribute(mesh: MeshInfo, piece: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """This rank's piece under `target`. It may share memory with `piece`."""
    if source.splits == target.splits:
        return piece
    plan, shape = redistribute_plan(mesh, source, target)
    return plan.start(piece).assemble(shape)


_crossing = functools.lru_cache(maxsize=1024)(_CrossMeshPlan)


def start_cross_mesh(
    mesh: MeshInfo, piece: torch.Tensor, source: Layout, to: MeshInfo | frozenset[int], target: Layout
) -> Callable[[], torch.Tensor]:
    """Begin a move to other ranks. The function waits, and gives the new piece, which may share memory with `piece`."""
    plan = _crossing(mesh, source, to, target)
    return functools.partial(plan.start(piece).assemble, plan.shape)
