"""Which keys a query attends to along one axis, and tiles of queries that share most of theirs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .cut import Runs


class Neighborhood(NamedTuple):
    """A window of `size` rows, `dilation` apart, on an axis of `extent` rows."""

    extent: int
    size: int
    dilation: int
    periodic: bool

    def window(self, row: int) -> range:
        """At an edge it shifts inward. On a periodic axis it runs past the edge instead: take its rows modulo."""
        start, span = row - self.size // 2 * self.dilation, (self.size - 1) * self.dilation
        if not self.periodic:
            first, last = row % self.dilation, self.extent - 1 - (self.extent - 1 - row) % self.dilation
            start = min(max(start, first), last - span)
        return range(start, start + span + 1, self.dilation)

    def keys_for(self, queries: range) -> Runs:
        """The rows from the first to the last that some query needs, each once and in ascending order."""
        start = min(self.window(row)[0] for row in queries[: self.dilation])
        stop = max(self.window(row)[-1] for row in queries[-self.dilation :]) + 1
        if stop - start >= self.extent:
            return (range(self.extent),)
        start, stop = start % self.extent, (stop - 1) % self.extent + 1
        return (range(start, stop),) if start < stop else (range(stop), range(start, self.extent))

    def tiles(self, queries: range, longest: int) -> Iterator[range]:
        """Sets of queries of nearly one length, each with windows on one lattice."""
        lattices = [queries[first :: self.dilation] for first in range(min(self.dilation, len(queries)))]
        count = -(-len(lattices[0]) // longest)
        length = -(-len(lattices[0]) // count)
        return (rows[at : at + length] for rows in lattices for at in range(0, len(rows), length))
