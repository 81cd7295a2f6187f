"""Which rows of a split table travel between which ranks, for the entries of an index.

A rank holds its rows, and its data with a slice for each of its entries, along one dim each. A row crosses between two
ranks once, however many entries name it. Meanwhile one kernel serves the rank's own rows: it runs over all entries,
so that the data is never copied, with those of other ranks pointed at row 0. That row is then put right, and for
this its true entries are treated like those of another rank.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.types import Number

from .._torch import private
from ..devices import block_size, is_cpu
from ..layout.cut import Coordinate, Layout, along
from .collectives import ByPeer, all_to_all, peers_along, start_all_to_all_v
from .mesh import MeshInfo
from .redistribute import indices as expanded
from .reductions import identity

Tensor = torch.Tensor

STEP_ON_CPU = 1 << 18  # elements of the data that are copied at a time, for the entries of other ranks


class Link(NamedTuple):
    """The entries that name one peer's rows."""

    entries: Tensor
    slots: Tensor  # for each, the place of its row in the message
    length: int  # of the message

    def steps(self, data: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The entries and their slots, in blocks that bound the size of a copy of their data."""
        count = max(block_size(data.device, STEP_ON_CPU) * data.shape[dim] // max(data.numel(), 1), 1)
        return zip(self.entries.split(count), self.slots.split(count))


def _only_once() -> None:
    """A replay must not repeat a round whose result is kept."""
    if recorder := private.recording():
        recorder.refuse("what it sends depends on an index that is new in each call")


def _resized(tensor: Tensor, dim: int, length: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])


def _combine(rows: Tensor, dim: int, index: Tensor, data: Tensor, reduction: str, alpha: Number = 1) -> None:
    if reduction == "sum":
        rows.index_add_(dim, index, data, alpha=alpha)
    else:
        index = index.view(-1, *[1] * (data.ndim - dim - 1)).expand_as(data)
        rows.scatter_reduce_(dim, index, data, {"product": "prod", "max": "amax", "min": "amin"}[reduction])


def _locate(table: Layout, owners: Sequence[Coordinate], indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each entry, the number of its row's owner, and the row's place in that owner's flattened piece."""
    owner, places = torch.zeros_like(indices[0]), list(indices)
    for split in sorted(table.splits, key=lambda split: (split.period, split.sole), reverse=True):
        stride = math.prod(later.parts for later in table.splits[table.splits.index(split) + 1 :])
        if split.dim is None or split.sole:
            owner += split.sizes.index(split.period) * stride
            continue
        bounds, index = owner.new_tensor(split.bounds), places[split.dim]
        periodic = split.period < table.shape[split.dim]
        rest = index % split.period if periodic else index
        part = torch.bucketize(rest, bounds[1:], right=True)
        places[split.dim] = rest - bounds[part]
        if periodic:
            places[split.dim] += index // split.period * bounds.diff()[part]
        owner.add_(part, alpha=stride)
    row, extents = places[0], owner.new_tensor([table.local_shape(coordinate) for coordinate in owners])
    for dim, place in enumerate(places[1:], 1):
        row = row * extents[:, dim][owner] + place
    return owner, row


class IndexExchange:
    """The plan for reading and writing the rows that an index names.

    Making one takes two rounds: the counts, then the rows' numbers. Every use takes one, between linked ranks only.
    `table` and `entries` have no feature dims. `indices` has this rank's piece for each dim of the table, flat.
    Entries that are not `used` name no row. Nor do they on a mesh axis that cuts the table and replicates the
    entries, unless the row is this rank's. `flag` travels with the counts: `self.flag` says if any rank raised it.
    """

    def __init__(
        self,
        mesh: MeshInfo,
        table: Layout,
        entries: Layout,
        indices: Sequence[Tensor],
        flag: bool,
        used: Tensor | None = None,
    ) -> None:
        self.mesh, self.entries, self.length = mesh, entries, math.prod(table.local_shape(mesh.me))
        spans = [[int(end) for end in index.aminmax()] if len(index) else [0, 0] for index in indices]
        # A bad index is wrapped too, so that its rank keeps in step until all know of it.
        indices = [
            index.long().contiguous() if 0 <= low <= high < size else index.long() % size
            for index, (low, high), size in zip(indices, spans, table.shape)
        ]
        owners = list(along(mesh.shape, [axis for split in table.splits for axis in split.axes], mesh.me))
        me, fixed = owners.index(mesh.me), set(table.split_axes) - set(entries.split_axes)
        linked = [all(peer[axis] == mesh.me[axis] for axis in fixed) for peer in owners]
        owner, row = _locate(table, owners, indices)
        own = (owner == me) & (row > 0) if used is None else (owner == me) & (row > 0) & used
        away = ~own if used is None else ~own & used
        away = (away & away.new_tensor(linked)[owner] if fixed else away).nonzero()[:, 0]
        self.own = row * own
        self.links: dict[Coordinate, Link] = {}
        wanted: ByPeer = {}
        groups = away[owner[away].argsort(stable=True)].split(owner[away].bincount(minlength=len(owners)).tolist())
        for peer, group in zip(owners, groups):
            if len(group):
                wanted[peer], slots = row[group].unique(return_inverse=True)
                self.links[peer] = Link(group, slots, len(wanted[peer]))

        note = [flag, *(end for span in spans for end in span)]
        peers = peers_along(mesh, entries.split_axes)
        notes = row.new_tensor([[*note, len(wanted.get(peer, ()))] for peer in peers])
        notes = all_to_all(mesh, notes, entries.split_axes).cpu()
        self.flag, ends = bool(notes[:, 0].any()), notes[:, 1:-1]
        self.spans = list(zip(ends[:, ::2].amin(0).tolist(), ends[:, 1::2].amax(0).tolist()))
        counts = dict(zip(peers, notes[:, -1].tolist(), strict=True))
        asking = {peer: counts[peer] for peer, is_linked in zip(owners, linked) if is_linked}
        self.asked = start_all_to_all_v(mesh, wanted, {peer: n for peer, n in asking.items() if n}, row)()

    def _send_back(self, parcels: ByPeer, like: Tensor, dim: int) -> Callable[[], ByPeer]:
        return start_all_to_all_v(self.mesh, parcels, {peer: len(rows) for peer, rows in self.asked.items()}, like, dim)

    def fetch(self, rows: Tensor, dim: int) -> Callable[[], ByPeer]:
        """Begin to get the rows of each link. The function waits for them."""
        parcels = {peer: rows.index_select(dim, index) for peer, index in self.asked.items()}
        return start_all_to_all_v(
            self.mesh, parcels, {peer: link.length for peer, link in self.links.items()}, rows, dim
        )

    def read(self, rows: Tensor, dim: int) -> Tensor:
        """Each entry's row."""
        finish = self.fetch(rows, dim)
        data = rows.index_select(dim, self.own) if rows.numel() else rows.new_empty(_resized(rows, dim, len(self.own)))
        for peer, parcel in finish().items():
            for entries, slots in self.links[peer].steps(data, dim):
                data.index_copy_(dim, entries, parcel.index_select(dim, slots))
        return data

    def reduce(self, rows: Tensor, dim: int, data: Tensor, reduction: str, alpha: Number = 1) -> None:
        """Combine each entry's data into its row, in place. A rank combines its share of a row before it sends it."""
        parcels = {}
        for peer, link in self.links.items():
            parcels[peer] = data.new_full(_resized(data, dim, link.length), identity(reduction, data.dtype))
            for entries, slots in link.steps(data, dim):
                _combine(parcels[peer], dim, slots, data.index_select(dim, entries), reduction)
        finish = self._send_back(parcels, data, dim)
        if rows.numel() and data.numel() and not is_cpu(data.device) and self.links:  # atomics contend for row 0
            for entries, own in self._own_link.steps(data, dim):
                _combine(rows, dim, own, data.index_select(dim, entries), reduction, alpha)
        elif rows.numel() and data.numel():
            first = rows.select(dim, 0).clone()
            _combine(rows, dim, self.own, data, reduction, alpha)
            rows.select(dim, 0).copy_(first)
        self._merge(rows, dim, finish(), reduction, alpha)

    def _merge(self, rows: Tensor, dim: int, parcels: ByPeer, reduction: str, alpha: Number = 1) -> None:
        for peer, parcel in parcels.items():
            _combine(rows, dim, self.asked[peer], parcel, reduction, alpha)

    def add_back(self, rows: Tensor, parcels: ByPeer) -> None:
        """The adjoint of `fetch`, along dim 0."""
        self._merge(rows, 0, self._send_back(parcels, rows, 0)(), "sum")

    def fill(self, rows: Tensor, dim: int, value: Number | Tensor) -> None:
        """Give one value to all rows that any rank names. It sends nothing."""
        if rows.numel():
            rows.index_fill_(dim, self._named, value)

    def write(self, rows: Tensor, dim: int, data: Tensor) -> None:
        """Overwrite rows. Of the entries that name one, the last in the whole index wins, as on one device."""
        own_rows, own_entries, sent, kept = self._winners
        finish = self._send_back({peer: data.index_select(dim, entries) for peer, entries in sent.items()}, data, dim)
        rows.index_copy_(dim, own_rows, data.index_select(dim, own_entries))
        for peer, parcel in finish().items():
            rows.index_copy_(dim, self.asked[peer][kept[peer]], parcel.index_select(dim, kept[peer]))

    @functools.cached_property
    def counts(self) -> Tensor:
        """How many entries name each row. Asking first takes a round."""
        _only_once()
        counts = self.own.new_zeros(self.length)
        self.reduce(counts, 0, torch.ones_like(self.own), "sum")
        return counts

    @functools.cached_property
    def _own_link(self) -> Link:
        """The entries that name this rank's rows, but for row 0."""
        entries = self.own.nonzero()[:, 0]
        return Link(entries, self.own[entries], self.length)

    @functools.cached_property
    def _named(self) -> Tensor:
        named = self.own.new_zeros(self.length, dtype=torch.bool).index_fill_(0, self.own, True)
        named[0] = False
        for rows in self.asked.values():
            named[rows] = True
        return named.nonzero()[:, 0]

    @functools.cached_property
    def _winners(self) -> tuple[Tensor, Tensor, ByPeer, ByPeer]:
        """Find which entry writes each row last. That takes a round.

        Gives the own rows that own entries name, and the last entry for each. Then, by peer: the last entry for each
        row that is sent, and which of the rows that are received win.
        """

        _only_once()

        def last(length: int, index: Tensor, values: Tensor) -> Tensor:
            return values.new_full((length,), -1).scatter_reduce_(0, index, values, "amax")

        order = self.own.new_zeros(int(len(self.own) > 0))  # each entry's place in the whole index
        for dim, size in enumerate(self.entries.shape):
            order = (order[:, None] * size + expanded(self.entries.runs(dim, self.mesh.me), order.device)).flatten()
        sent = {peer: last(link.length, link.slots, link.entries) for peer, link in self.links.items()}
        claims = self._send_back({peer: order[entries] for peer, entries in sent.items()}, order, 0)()
        own = last(self.length + 1, self.own, torch.arange(len(order), device=order.device))
        own_rows = (own[1:] >= 0).nonzero()[:, 0] + 1
        best = last(self.length, own_rows, order[own[own_rows]])
        self._merge(best, 0, claims, "max")
        kept = {peer: (claim == best[self.asked[peer]]).nonzero()[:, 0] for peer, claim in claims.items()}
        return own_rows, own[own_rows], sent, kept
