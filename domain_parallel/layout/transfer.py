"""The messages of a move: what each rank wants, intersected with what the others hold."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .cut import Box, Coordinate, Layout, Runs, Shape, along, bounds_of, coordinates

Wants = Callable[[Coordinate], Box | None]


class Overlap(NamedTuple):
    """The same elements, by their positions in the holder's piece and in the wanted box."""

    peer: Coordinate
    held: Box
    wanted: Box

    @property
    def shape(self) -> Shape:
        return box_shape(self.held)


class Transfer(NamedTuple):
    own: Overlap | None
    sends: tuple[Overlap, ...]
    receives: tuple[Overlap, ...]
    moved: tuple[int, ...] = ()  # the dims in which some rank wants other indices than it holds


def box_shape(box: Box) -> Shape:
    return tuple(sum(map(len, runs)) for runs in box)


def _append(runs: list[range], start: int, length: int) -> None:
    if runs and runs[-1].stop == start:
        runs[-1] = range(runs[-1].start, start + length)
    else:
        runs.append(range(start, start + length))


def joined(runs: Iterable[range]) -> Runs:
    """The same indices in as few runs as their order allows."""
    result: list[range] = []
    for run in filter(None, runs):
        _append(result, run.start, len(run))
    return tuple(result)


def common_runs(held: Runs, wanted: Runs) -> tuple[Runs, Runs]:
    """Positions of the common indices in `held`, which ascends, and in `wanted`."""
    offsets = bounds_of(map(len, held))
    in_held: list[range] = []
    in_wanted: list[range] = []
    for position, want in zip(bounds_of(map(len, wanted)), wanted, strict=False):
        at = bisect.bisect_right(held, want.start, key=lambda run: run.stop)
        while at < len(held) and held[at].start < want.stop:
            start, stop = max(want.start, held[at].start), min(want.stop, held[at].stop)
            if start < stop:
                _append(in_held, offsets[at] + start - held[at].start, stop - start)
                _append(in_wanted, position + start - want.start, stop - start)
            at += 1
    return tuple(in_held), tuple(in_wanted)


def _overlap(peer: Coordinate, held: Box | None, wanted: Box | None) -> Overlap | None:
    if held is None or wanted is None:
        return None
    common = [common_runs(*runs) for runs in zip(held, wanted, strict=True)]
    if not all(runs for runs, _ in common):
        return None
    return Overlap(peer, tuple(runs for runs, _ in common), tuple(runs for _, runs in common))


def plan_transfer(source: Layout, wants: Wants, me: Coordinate) -> Transfer:
    """Of several replicas, a rank asks the one at its own coordinate."""
    boxes = {peer: (source.box(peer), wants(peer)) for peer in along(source.mesh, source.split_axes, me)}
    pairs = [pair for pair in boxes.values() if pair[0] and pair[1]]
    moved = tuple(dim for dim in range(len(source.shape)) if any(a[dim] != b[dim] for a, b in pairs))  # type: ignore[index]
    held, wanted = boxes.pop(me)
    sends = (_overlap(peer, held, theirs) for peer, (_, theirs) in boxes.items())
    receives = (_overlap(peer, theirs, wanted) for peer, (theirs, _) in boxes.items())
    return Transfer(_overlap(me, held, wanted), tuple(filter(None, sends)), tuple(filter(None, receives)), moved)


def plan_cross_mesh(
    source: Layout, holders: Mapping[int, Coordinate], wants: Mapping[int, Box | None], me: int
) -> Transfer:
    """A move between any two sets of ranks, whose peers are `(rank,)`. Replicas share the work of sending."""
    replicas: dict[int, list[int]] = {}
    turn = {rank: at for at, rank in enumerate(sorted(wants.keys() - holders.keys()))}
    for rank in sorted(holders):
        ranks = replicas.setdefault(source.part(source.split_axes, holders[rank]), [])
        turn[rank] = len(ranks)  # so a holder asks itself
        ranks.append(rank)

    def supplier(ranks: list[int], asker: int) -> int:
        return ranks[turn[asker] % len(ranks)]

    own, sends, receives = None, [], []
    if me in holders:
        held, ranks = source.box(holders[me]), replicas[source.part(source.split_axes, holders[me])]
        own = _overlap((me,), held, wants.get(me))
        sends = [_overlap((rank,), held, box) for rank, box in wants.items() if rank != me == supplier(ranks, rank)]
    if me in wants:
        suppliers = (supplier(ranks, me) for ranks in replicas.values())
        receives = [_overlap((rank,), source.box(holders[rank]), wants[me]) for rank in suppliers if rank != me]
    return Transfer(own, tuple(filter(None, sends)), tuple(filter(None, receives)))


def elements_crossed(
    source: Layout, holders: Mapping[int, Coordinate], target: Layout, receivers: Mapping[int, Coordinate]
) -> int:
    """How many elements all ranks together receive."""
    total = 0
    for rank, coordinate in receivers.items():
        if (wanted := target.box(coordinate)) is not None:
            kept = _overlap(coordinate, source.box(holders[rank]), wanted) if rank in holders else None
            total += math.prod(box_shape(wanted)) - (math.prod(kept.shape) if kept else 0)
    return total


@functools.lru_cache(maxsize=1024)
def elements_moved(source: Layout, target: Layout) -> int:
    """The same, within one mesh."""
    if set(source.splits) <= set(target.splits):
        return 0
    places = dict(enumerate(coordinates(source.mesh)))
    return elements_crossed(source, places, target, places)
