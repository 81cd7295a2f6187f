"""Layouts for ops that fetch or write the rows of a table at the places that an index names."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .cut import Layout, Shape, Split
from .hints import Hints
from .recut import place


def covering(layout: Layout, axes: Iterable[int], dims: Sequence[int], hints: Hints, sole: bool = True) -> Layout:
    """Split `dims` over those of `axes` that still replicate: by a hinted cut of their extent, or else evenly.

    Where they have no rows to give, the first part holds the tensor, if `sole`.
    """
    axes = set(axes)
    if axes <= layout.used_axes:
        return layout
    order = sorted(dims, key=lambda dim: -layout.shape[dim])
    for dim in order:
        usual = hints.suggest(Layout(layout.mesh, (layout.shape[dim],)).with_partial(layout.used_axes)).splits
        if usual and not layout.splits_on(dim) and set(usual[0].axes) <= axes:
            refined = layout.refined_by([usual[0].on(dim)])
            # A short dim, whose extent may match by chance, leaves an axis for the longest.
            if refined.splits_on(order[0]) or axes - refined.used_axes:
                layout = refined
    if not (free := tuple(sorted(axes - layout.used_axes))):
        return layout
    first = Split(free, None, (0, *[1] * math.prod(layout.mesh[axis] for axis in free)))
    return place(layout, free, dims) or (layout.refined_by([first]) if sole else layout)


class Access(NamedTuple):
    """How a table and the data that is read from it, or written to it, correspond.

    Indices address the dims `rows` of the table, and have an element for each place in the dims `entries` of the
    data. The other dims of both are the same, in the same order: the features.
    """

    rows: tuple[int, ...]
    entries: tuple[int, ...]
    shape: Shape  # of the data
    aligned: tuple[tuple[int, int], ...] = ()  # dims of the table and of the data in which an entry keeps its place

    def features(self) -> dict[int, int]:
        """From the table's dims to the data's."""
        ours = [dim for dim in range(len(self.shape)) if dim not in self.entries]
        return dict(zip((dim for dim in range(len(ours) + len(self.rows)) if dim not in self.rows), ours))


class Plan(NamedTuple):
    table: Layout
    data: Layout
    rows: Layout  # the table without its features
    entries: Layout  # the data without its features


def _renamed(splits: Iterable[Split], dims: Mapping[int, int], keep_sole: bool = False) -> list[Split]:
    return [
        split if split.dim is None else split.on(dims[split.dim])
        for split in splits
        if split.dim in dims or (keep_sole and split.dim is None)
    ]


def _only(layout: Layout, dims: Sequence[int]) -> Layout:
    splits = _renamed(layout.splits, {dim: at for at, dim in enumerate(dims)}, True)
    return layout.with_splits(splits, tuple(layout.shape[dim] for dim in dims))


def _indexed(data: Layout, access: Access, indices: Iterable[Layout]) -> Layout:
    """Add the cuts of indices, which broadcast against the entries."""
    for index in indices:
        dims = zip(reversed(range(len(index.shape))), reversed(access.entries))
        whole = {own: dim for own, dim in dims if index.shape[own] == access.shape[dim]}
        data = data.refined_by(_renamed(index.splits, whole, True))
    return data


def _aligned(splits: Iterable[Split], pairs: Iterable[tuple[int, int]], source: Shape, target: Shape) -> list[Split]:
    return _renamed(splits, {old: new for old, new in pairs if source[old] == target[new]})


@functools.lru_cache(maxsize=1024)
def plan_reading(access: Access, table: Layout, indices: tuple[Layout, ...], unmade: bool, hints: Hints) -> Plan:
    """The table stays, and the result is cut like the indices. A table that is still `unmade` is cut first."""
    data = Layout(table.mesh, access.shape).with_splits(_renamed(table.splits, access.features()))
    data = _indexed(data, access, indices).refined_by(_aligned(table.splits, access.aligned, table.shape, data.shape))
    data = covering(data, table.split_axes, access.entries, hints)
    if unmade:
        table = covering(table, data.split_axes, access.rows, hints, sole=False)
    return Plan(table, data, _only(table, access.rows), _only(data, access.entries))


@functools.lru_cache(maxsize=1024)
def plan_writing(
    access: Access,
    table: Layout,
    indices: tuple[Layout, ...],
    source: Layout,
    unmade: bool,
    hints: Hints,
) -> Plan:
    """The source stays, and the table is cut wherever the entries are, so that no rank sums into all of it.

    Where the entries are replicated, each rank picks out its own. That is not for a large source that is `unmade`.
    """
    features = access.features()
    table = table.refined_by(_renamed(source.splits, {ours: theirs for theirs, ours in features.items()}))
    data = source.whole.with_splits(_renamed(table.splits, features))
    data = _indexed(data.refined_by(s for s in source.splits if s.dim not in features.values()), access, indices)
    table = table.refined_by(_aligned(data.splits, (pair[::-1] for pair in access.aligned), data.shape, table.shape))
    table = covering(table, {*data.split_axes, *source.split_axes}, access.rows, hints)
    large = unmade and 2 * data.numel > table.numel
    data = covering(data, table.split_axes if large else source.split_axes, access.entries, hints)
    return Plan(table, data, _only(table, access.rows), _only(data, access.entries))
