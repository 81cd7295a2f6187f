"""Which queries meet which keys, on which rank and at which step.

Where the heads divide among the ranks, ranks trade tokens for heads and attend alone.
Otherwise each keeps its queries, and the blocks of keys visit it in turn. Under a causal mask the tokens are
first folded: a rank takes half of its share from the front and half from the back, so that all have work in every step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .cut import Box, Coordinate, Layout, Runs, along, bounds_of, even_sizes
from .recut import even_split, place, to_intervals, vacate

HEADS, TOKENS, WIDTH = 1, 2, 3


def _token_axes(layout: Layout) -> tuple[int, ...]:
    return tuple(sorted(axis for split in layout.splits_on(TOKENS) for axis in split.axes))


def _aligned(q: Layout, k: Layout, ordered: bool) -> tuple[Layout, Layout]:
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
    return (to_intervals(q, [TOKENS]), to_intervals(keys, [TOKENS])) if ordered else (q, keys)


class Tile(NamedTuple):
    """What one call of a kernel takes."""

    queries: slice  # of the rank's own
    keys: slice  # of the block
    global_keys: slice
    causal: bool


class Ring:
    """`q` and `k` are the layouts in which the ranks attend; results go back to `q_home` and `k_home`.

    With `ordered`, as a mask and dropout need it, each rank's tokens are one interval.
    """

    def __init__(self, q: Layout, k: Layout, me: Coordinate, causal: bool, ordered: bool, masked: bool) -> None:
        self.me, self.causal = me, causal
        self.q_home, k = _aligned(q, k, causal or ordered)
        self.q, self.k = self.q_home, k
        axes, heads = _token_axes(k), q.shape[HEADS]
        self.k_home = k.with_partial(set(_token_axes(self.q)) - set(axes))
        ranks = math.prod(q.mesh[axis] for axis in axes)
        can_trade = heads % ranks == 0 and axes == _token_axes(self.q) and not self.q.splits_on(HEADS)
        # On two ranks the ring sends as little, in fewer messages; but a causal one must fold its tokens too.
        if can_trade and ranks > (1 if causal else 2):
            splits = [*(s for s in self.q.splits if s.dim != TOKENS), even_split(q.mesh, axes, HEADS, heads)]
            self.q, self.k, axes = self.q.with_splits(splits), k.with_splits(splits), ()
        self.rows = self.q.with_splits(self.q.splits, q.shape[:WIDTH])  # of a number for each query
        alike = self.q.splits_on(TOKENS) == self.k.splits_on(TOKENS)
        self.folded = causal and not masked and alike and self.q.spreads(TOKENS)
        peers = list(along(q.mesh, axes, me))
        at = peers.index(me)
        pairs = ((peers[(at + step) % len(peers)], peers[at - step]) for step in range(len(peers)))
        # For each step: whose keys this rank reads, and who reads its keys.
        self.steps = [
            (owner if self._reads(me, owner) else None, reader if self._reads(reader, me) else None)
            for owner, reader in pairs
        ]

    def tokens(self, layout: Layout, coordinate: Coordinate) -> Runs:
        """Those that a rank attends with. Unless they are `ordered`, only their number is right."""
        if not layout.holds(coordinate):
            return ()
        start = sum(layout.span(split, coordinate).start for split in layout.splits_on(TOKENS))
        stop, end = start + layout.local_shape(coordinate)[TOKENS], layout.shape[TOKENS]
        if not self.folded:
            return (range(start, stop),)
        halves = range(start // 2, stop // 2), range(end - (stop + 1) // 2, end - (start + 1) // 2)
        return tuple(filter(None, halves))

    def folded_box(self, layout: Layout, coordinate: Coordinate) -> Box | None:
        box = layout.box(coordinate)
        return box and (*box[:TOKENS], self.tokens(layout, coordinate), *box[WIDTH:])

    def _reads(self, reader: Coordinate, owner: Coordinate) -> bool:
        queries, keys = self.tokens(self.q, reader), self.tokens(self.k, owner)
        return bool(queries and keys) and not (self.causal and keys[0].start >= queries[-1].stop)

    def tiles(self, owner: Coordinate | None, parts: int = 1) -> list[Tile]:
        """With the keys in at least so many `parts`."""
        if owner is None:
            return []
        runs = self.tokens(self.k, owner)
        if len(runs) == 1:
            bounds = bounds_of(even_sizes(len(runs[0]), parts))
            runs = tuple(filter(None, (runs[0][start:stop] for start, stop in itertools.pairwise(bounds))))
        pairs = itertools.product(_placed(self.tokens(self.q, self.me)), _placed(runs))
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


def _placed(runs: Runs) -> list[tuple[int, range]]:
    """Each run with its position in the piece."""
    return list(zip(bounds_of(map(len, runs)), runs))
