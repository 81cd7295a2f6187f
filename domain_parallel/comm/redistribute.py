"""The one way to move data: each rank fetches the indices that it wants from those who hold them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ..devices import is_cpu
from ..layout.cut import Axes, Layout, Shape
from ..layout.transfer import Overlap, Wants, plan_cross_mesh, plan_transfer
from . import collectives
from .gathering import AllGather
from .mesh import Group, MeshInfo, this_rank
from .packing import Packing, subscript
from .packing import indices as indices
from .transport import Exchange, Work


class _Side:
    """The messages that leave a rank or that come to it, and the boxes of a tensor that they are of."""

    def __init__(self, overlaps: Sequence[Overlap], are_held: bool, outer: Sequence[int] | None) -> None:
        """With `outer`, the messages are parts of one buffer: see `Packing`. Otherwise each is a tensor of its own."""
        self.peers, self.shapes = [o.peer for o in overlaps], [o.shape for o in overlaps]
        self.boxes = [o.held if are_held else o.wanted for o in overlaps]
        self.packing = None if outer is None else Packing(self.boxes, outer)

    def read(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.packing:
            return [self.packing.pack(tensor)]
        return [tensor[subscript(box, tensor.device)] for box in self.boxes]

    def buffers(self, like: torch.Tensor) -> list[torch.Tensor]:
        return [like.new_empty(shape) for shape in ([(sum(self.packing.sizes),)] if self.packing else self.shapes)]

    def write(self, buffers: list[torch.Tensor], tensor: torch.Tensor, accumulate: bool = False) -> None:
        if self.packing:
            return self.packing.unpack(buffers[0], tensor, accumulate)
        for box, block in zip(self.boxes, buffers, strict=True):
            if accumulate:
                tensor[subscript(box, tensor.device)] += block
            else:
                tensor[subscript(box, tensor.device)] = block

    def messages(self, buffers: list[torch.Tensor]) -> list[tuple[tuple[int, ...], torch.Tensor]]:
        parts = buffers[0].split_with_sizes(self.packing.sizes) if self.packing else buffers
        return list(zip(self.peers, parts, strict=True))


class RedistributePlan:
    """This rank's part in a move. Worth caching: it depends on layouts alone.

    On GPUs and among many ranks, all messages are packed by one kernel, and unpacked by one. With a `group`, whose
    ranks must be the only ones that exchange anything, they travel as one all-to-all.
    """

    def __init__(self, mesh: MeshInfo, source: Layout, wants: Wants, group: Group | None = None) -> None:
        self.mesh: MeshInfo | None = mesh
        self.own, self.sends, self.receives, moved = plan_transfer(source, wants, mesh.me)
        self._group, peers = group, len(collectives.peers_along(mesh, source.split_axes))
        if group:
            place = {rank: at for at, rank in enumerate(group.members)}
            self.sends, self.receives = (
                tuple(sorted(side, key=lambda o: place[mesh.ranks[o.peer]])) for side in (self.sends, self.receives)
            )
        packs = not collectives.are_few(mesh, source.split_axes) or (not is_cpu(mesh.device) and peers > 2)
        self._plan_sides(moved if packs else None)

    def _plan_sides(self, outer: Sequence[int] | None) -> None:
        self.held, self.wanted = _Side(self.sends, True, outer), _Side(self.receives, False, outer)
        self.found = sum(map(math.prod, self.wanted.shapes)) + (math.prod(self.own.shape) if self.own else 0)

    @functools.cached_property
    def _sizes_by_member(self) -> dict[_Side, list[int]]:
        assert self.mesh and self._group
        sizes = {}
        for side in (self.held, self.wanted):
            assert side.packing
            of_rank = dict(zip(map(self.mesh.ranks.get, side.peers), side.packing.sizes, strict=True))
            sizes[side] = [of_rank.get(rank, 0) for rank in self._group.members]
        return sizes

    def exchange(self, tensor: torch.Tensor, leaving: _Side, arriving: _Side) -> tuple[Work, list[torch.Tensor]]:
        """Begin to send one side's boxes of `tensor`. Gives the work, and the buffers that the other side comes in."""
        sent, buffers = leaving.read(tensor), arriving.buffers(tensor)
        if self._group is None:
            return Exchange(self.mesh, leaving.messages(sent), arriving.messages(buffers)), buffers
        ins, outs = ([n * tensor.itemsize for n in self._sizes_by_member[side]] for side in (leaving, arriving))
        work = collectives.start(
            self._group, "all_to_all", sent[0], buffers[0], input_split_sizes=ins, output_split_sizes=outs
        )
        return work, buffers

    def start(self, piece: torch.Tensor) -> RedistributeWork:
        return RedistributeWork(self, piece)

    def return_sums(self, block: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The adjoint of the move: each rank's wanted box is added to the pieces that it would have come from."""
        (work, buffers), piece = self.exchange(block, self.wanted, self.held), block.new_zeros(shape)
        if self.own:
            piece[subscript(self.own.held, block.device)] = block[subscript(self.own.wanted, block.device)]
        work.wait()
        self.held.write(buffers, piece, accumulate=True)
        return piece


class _CrossMeshPlan(RedistributePlan):
    """A plan to another mesh, or to a set of ranks that each want the whole."""

    def __init__(self, mesh: MeshInfo, source: Layout, to: MeshInfo | frozenset[int], target: Layout) -> None:
        places = to.places if isinstance(to, MeshInfo) else dict.fromkeys(sorted(to), (0,) * len(target.mesh))
        wants = {rank: target.box(coordinate) for rank, coordinate in places.items()}
        self.mesh, self._group, me = None, None, this_rank()
        self.own, self.sends, self.receives, _ = plan_cross_mesh(source, mesh.places, wants, me)
        self._plan_sides(None)
        self.shape = target.local_shape(places.get(me, (-1,) * len(target.mesh)))


class RedistributeWork:
    """A move in flight. The rank may compute before it asks for the blocks."""

    def __init__(self, plan: RedistributePlan, piece: torch.Tensor) -> None:
        self._plan, self._piece = plan, piece
        self._work, self._buffers = plan.exchange(piece, plan.held, plan.wanted)

    def blocks(self) -> Iterator[tuple[Overlap, torch.Tensor]]:
        """Wait, then give what the other ranks sent."""
        self._work.wait()
        packing = self._plan.wanted.packing
        return zip(self._plan.receives, packing.blocks(self._buffers[0]) if packing else self._buffers, strict=True)

    def assemble(self, shape: tuple[int, ...]) -> torch.Tensor:
        """The wanted box, with zeros past the edge of the tensor. It is a view of the piece if all of it was here."""
        piece, own = self._piece, self._plan.own
        kept = piece[subscript(own.held, piece.device)] if own else None
        if kept is not None and kept.shape == shape:
            self._work.wait()
            return kept
        result = piece.new_empty(shape) if self._plan.found == math.prod(shape) else piece.new_zeros(shape)
        if own and kept is not None:
            result[subscript(own.wanted, piece.device)] = kept
        self._work.wait()
        self._plan.wanted.write(self._buffers, result)
        return result


def _crowd(mesh: MeshInfo, source: Layout, target: Layout) -> Axes:
    """The axes of the cuts that change, if so many ranks leave their dim that each talks to many. Else none."""
    changing = [split for split in source.splits if split not in target.splits]
    leaving = [s for s in changing if not any(t.dim == s.dim and {*t.axes} & {*s.axes} for t in target.splits)]
    if collectives.are_few(mesh, tuple(axis for split in leaving for axis in split.axes)):
        return ()
    return tuple(sorted(axis for split in changing for axis in split.axes))


@functools.lru_cache(maxsize=1024)
def redistribute_plan(mesh: MeshInfo, source: Layout, target: Layout) -> tuple[RedistributePlan | AllGather, Shape]:
    """The plan, and the shape of the new piece. Among many ranks it is an all-gather or an all-to-all, if one fits."""
    axes, shape = _crowd(mesh, source, target), target.local_shape(mesh.me)
    if axes and {*target.splits} <= {*source.splits}:
        return AllGather(mesh, source, target), shape
    groups = mesh.groups(axes)
    return RedistributePlan(mesh, source, target.box, groups[0] if len(groups) == 1 else None), shape


def redistribute(mesh: MeshInfo, piece: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """This rank's piece under `target`. It may share memory with `piece`."""
    if source.splits == target.splits:
        return piece
    plan, shape = redistribute_plan(mesh, source, target)
    return plan.run(piece) if isinstance(plan, AllGather) else plan.start(piece).assemble(shape)


def reduce_scatter(mesh: MeshInfo, share: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """This rank's piece of a sum that is pending over the axes of the cuts which `target` adds to `source`."""
    return redistribute_plan(mesh, target, source)[0].return_sums(share, target.local_shape(mesh.me))


_crossing = functools.lru_cache(maxsize=1024)(_CrossMeshPlan)


def start_cross_mesh(
    mesh: MeshInfo, piece: torch.Tensor, source: Layout, to: MeshInfo | frozenset[int], target: Layout
) -> Callable[[], torch.Tensor]:
    """Begin a move to other ranks. The function waits, and gives the new piece, which may share memory with `piece`."""
    plan = _crossing(mesh, source, to, target)
    return functools.partial(plan.start(piece).assemble, plan.shape)
