"""Which queries meet which keys, on which rank and at which step: attention in two levels (USP, arXiv 2405.07719).

Consecutive ranks form groups. Within a group they trade tokens for heads, so that each has the group's tokens for a
share of the heads. Ranks with the same share form a ring, round which blocks of keys pass from neighbour to neighbour.
Under a causal mask the trade also folds the tokens: a group takes half of its own number from the front and half from
the back, so that all have work in every step.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .cut import Axes, Box, Coordinate, Layout, Runs, Shape, Split, along, bounds_of, even_sizes
from .recut import even_split, place, vacate

HEADS, TOKENS, WIDTH = 1, 2, 3

MOST_IMBALANCE = 9 / 8  # the work of the busiest rank against an even share, for the sake of larger groups

Placed = list[tuple[int, range]]  # runs of tokens, each with its position in a piece or a block


def group_size(heads: int, ranks: int) -> int:
    """The size that leaves a rank the fewest heads, since the ring's traffic is proportional to them.

    It need divide neither number: shares of heads may differ by one, and ranks that fill no group stay idle.
    """
    shares = {size: -(-heads // size) for size in range(1, min(heads, ranks) + 1)}
    balanced = (size for size, share in shares.items() if share * ranks <= MOST_IMBALANCE * heads * (ranks // size))
    return min(balanced, key=shares.__getitem__)


def _token_axes(layout: Layout) -> Axes:
    """Those of the coarsest cut first."""
    return tuple(axis for split in layout.splits_on(TOKENS) for axis in split.axes)


def _in_intervals(layout: Layout, axes: Axes) -> Layout:
    """Each rank has as many tokens as before, in one interval. They follow each other along `axes`."""
    if not axes:
        return layout
    ranks = along(layout.mesh, axes, (0,) * len(layout.mesh))
    split = Split(axes, TOKENS, bounds_of(layout.count_below(TOKENS, layout.shape[TOKENS], rank) for rank in ranks))
    return layout.with_splits([*(other for other in layout.splits if other.dim != TOKENS), split])


def _aligned(q: Layout, k: Layout) -> tuple[Layout, Layout]:
    """Layouts that agree on batch and heads, with the keys split over no axis that the queries are not."""
    q, k = vacate(q.complete, [WIDTH]), k.complete
    q = q.refined_by(split for split in k.splits if split.dim in (0, HEADS))
    for split in k.splits:
        if not split.sole and not set(split.axes) & q.used_axes:
            q = place(q, split.axes, [TOKENS]) or q.refined_by(
                [even_split(q.mesh, split.axes, TOKENS, q.shape[TOKENS])]
            )
    shared = set(_token_axes(q))
    keys = q.with_splits([split for split in q.splits if split.dim != TOKENS], k.shape)
    keys = keys.refined_by(split for split in k.splits_on(TOKENS) if set(split.axes) <= shared)
    for axis in sorted(shared & set(k.split_axes) - keys.used_axes):
        keys = place(keys, (axis,), [TOKENS]) or keys
    return q, keys


def _placed(runs: Runs) -> Placed:
    return list(zip(bounds_of(map(len, runs)), runs))


def _part(placed: Placed, part: int, parts: int) -> Placed:
    """An even part of each run."""
    parted = ((at, run, len(run) * part // parts, len(run) * (part + 1) // parts) for at, run in placed)
    return [(at + start, run[start:stop]) for at, run, start, stop in parted if start < stop]


def _share(runs: Runs, share: int, shares: int) -> Runs:
    """An even part of all the runs together."""
    start, stop = bounds_of(even_sizes(sum(map(len, runs)), shares))[share : share + 2]
    return tuple(filter(None, (run[max(start - at, 0) : max(stop - at, 0)] for at, run in _placed(runs))))


class Side(NamedTuple):
    """Where the queries, or the keys and values, lie before a trade."""

    home: Layout  # in which they are read, and their results given
    numbered: Layout  # the same pieces as intervals: where their order does not matter, tokens are numbered by rank

    @staticmethod
    def of(layout: Layout, ordered: bool) -> Side:
        axes = _token_axes(layout)
        numbered = _in_intervals(layout, axes if ordered else tuple(sorted(axes)))
        return Side(numbered if ordered else layout, numbered)


class Tile(NamedTuple):
    """What one call of a kernel takes."""

    queries: slice  # of the rank's own
    keys: slice  # of the rank's own, or of the block that visits it
    global_keys: slice
    causal: bool


class Ring:
    """The schedule of the rank at `me`. In step `s` it attends to the keys of the group that is `s` before its own.

    With `ordered`, as a mask and dropout need it, tokens keep their numbers. Unless it `may_trade`, each rank is a
    group of its own and attends with the piece that it has.
    """

    def __init__(self, q: Layout, k: Layout, me: Coordinate, causal: bool, ordered: bool, may_trade: bool) -> None:
        self.me, self.causal = me, causal
        self.q, self.k = (Side.of(layout, causal or ordered) for layout in _aligned(q, k))
        q, k = self.q.numbered, self.k.numbered
        self.axes = _token_axes(k)
        self.k_gradient = self.k.home.with_partial(set(_token_axes(q)) - set(self.axes))
        self.rows = self.q.home.with_splits(self.q.home.splits, q.shape[:WIDTH])  # of a number for each query
        ranks = k.splits_on(TOKENS)[0].parts if self.axes else 1
        may_trade = may_trade and _token_axes(q) == self.axes
        heads = Layout(q.mesh, (q.shape[HEADS],), tuple(split.on(0) for split in q.splits_on(HEADS))).largest_numel
        # On two ranks the ring sends as little, in fewer messages; but a causal one must fold its tokens too.
        self.group_size = group_size(heads, ranks) if may_trade and ranks > (1 if causal else 2) else 1
        self.groups = ranks // self.group_size
        is_square = q.shape[TOKENS] == k.shape[TOKENS]
        self.folded = may_trade and causal and is_square and self.groups > 1 and q.spreads(TOKENS)
        self.trades = self.folded or self.group_size > 1
        self._has_idle_ranks = ranks % self.group_size > 0

        peers = list(along(q.mesh, self.axes, me))
        group, share = divmod(peers.index(me), self.group_size)
        attends = me[0] >= 0 and group < self.groups
        ring = peers[share :: self.group_size][: self.groups]
        # For each step: the rank whose keys this one attends to.
        self.owners = [ring[group - step] for step in range(self.groups)] if attends else [me]

    def tokens(self, side: Side, coordinate: Coordinate) -> Runs:
        """Those that a rank attends with."""
        layout = (self.q if self.folded else side).numbered
        if not self.trades:
            return layout.runs(TOKENS, coordinate) if layout.holds(coordinate) else ()
        (split,), end = layout.splits_on(TOKENS), layout.shape[TOKENS]
        group = layout.part(self.axes, coordinate) // self.group_size
        if not 0 <= group < self.groups:
            return ()
        if self._has_idle_ranks:  # all groups share their tokens
            start, stop = end * group // self.groups, end * (group + 1) // self.groups
        else:
            start, stop = split.bounds[group * self.group_size], split.bounds[(group + 1) * self.group_size]
        halves = range(start // 2, stop // 2), range(end - (stop + 1) // 2, end - (start + 1) // 2)
        return tuple(filter(None, halves if self.folded else [range(start, stop)]))

    def _heads_of(self, coordinate: Coordinate) -> tuple[Runs, Runs]:
        """The samples and the heads that a rank attends with."""
        layout = self.q.numbered
        if not layout.with_splits(split for split in layout.splits if split.dim != TOKENS).holds(coordinate):
            return (), ()
        share = layout.part(self.axes, coordinate) % self.group_size
        return layout.runs(0, coordinate), _share(layout.runs(HEADS, coordinate), share, self.group_size)

    def box(self, side: Side, coordinate: Coordinate) -> Box | None:
        """The samples, heads and tokens that a rank attends with."""
        box = *self._heads_of(coordinate), self.tokens(side, coordinate)
        return box if all(box) else None

    def shape(self, side: Side) -> Shape:
        """That of this rank's box, even if it is empty."""
        return tuple(sum(map(len, runs)) for runs in (*self._heads_of(self.me), self.tokens(side, self.me)))

    def block(self, owner: Coordinate, lap: int, laps: int) -> Placed:
        """The keys of `owner` that go round in one of so many laps, by their positions there."""
        return _part(_placed(self.tokens(self.k, owner)), lap, laps)

    def tiles(self, owner: Coordinate, lap: int, laps: int, parts: int = 1) -> list[Tile]:
        """Those of a block, with its keys in at least so many `parts`."""
        if self.box(self.q, self.me) is None:
            return []
        block = self.block(owner, lap, laps)
        if owner != self.me:
            block = _placed(tuple(run for _, run in block))
        if len(block) == 1:
            block = [keys for part in range(parts) for keys in _part(block, part, parts)]
        pairs = itertools.product(_placed(self.tokens(self.q, self.me)), block)
        return [tile for queries, keys in pairs for tile in self._between(*queries, *keys)]

    def _between(self, row: int, queries: range, column: int, keys: range) -> Iterator[Tile]:
        # The keys that every query sees; the others form a triangle with the queries from the first of them on.
        seen = min(max(queries.start - keys.start, 0), len(keys)) if self.causal else len(keys)
        first, end = keys.start + seen, row + len(queries)
        if seen:
            yield Tile(slice(row, end), slice(column, column + seen), slice(keys.start, first), False)
        if (side := min(keys.stop, queries.stop) - first) > 0:
            top, columns = row + first - queries.start, slice(column + seen, column + seen + side)
            # A square, since kernels differ on where an oblong's diagonal lies; then the queries below it.
            yield Tile(slice(top, top + side), columns, slice(first, first + side), True)
            if top + side < end:
                yield Tile(slice(top + side, end), columns, slice(first, first + side), False)
