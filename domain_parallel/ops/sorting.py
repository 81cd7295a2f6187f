"""Sorting a split vector, and finding its median or distinct values. No rank holds much more than its share."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._torch import private
from ..comm.collectives import all_to_all_v
from ..comm.mesh import MeshInfo
from ..comm.redistribute import redistribute
from ..comm.reductions import ordered_integers
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Split
from ..tensor.base import spec, wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten, piece_of, positions, relaid
from .ragged import as_held, as_one_interval, with_sizes
from .scan import along_whole_dim

Tensor = torch.Tensor

SAMPLES_A_RANK = 16  # on average. A rank's share of the sorted values is at most about twice the mean.
MOST_COLUMNS = 16  # of rows whose distinct ones are found: each column takes a sort


def _keys(values: Tensor, descending: bool) -> Tensor:
    """Integers that rise in the order of the result. Torch takes a NaN for the largest, and -0.0 for 0.0."""
    keys = (
        ordered_integers(values.to(accumulating(values.dtype)) + 0.0, "max") if values.is_floating_point() else values
    )
    return ~keys.long() if descending else keys.long()


def _shares(mesh: MeshInfo, layout: Layout, split: Split, keys: Tensor, places: Tensor) -> Tensor:
    """For each part, how many of this rank's sorted keys it takes. Equal keys are told apart by their places."""
    step = math.ceil(layout.numel / (SAMPLES_A_RANK * split.parts))
    sampled = with_sizes(layout, split, [size // step for size in split.sizes])
    all_keys, all_places = (
        redistribute(mesh, own[step - 1 :: step].contiguous(), sampled, sampled.whole) for own in (keys, places)
    )
    chosen = all_keys.argsort(stable=True)[[part * sampled.numel // split.parts for part in range(1, split.parts)]]
    # With the rank of its key among the borders' as the high digit, one search finds where each element belongs.
    borders, border_places = all_keys[chosen], all_places[chosen]
    high = torch.searchsorted(borders, keys)
    is_tied = borders[high.clamp(max=len(borders) - 1)] == keys
    pairs = torch.searchsorted(borders, borders) * layout.numel + border_places
    parts = torch.searchsorted(pairs, high * layout.numel + places * is_tied)
    return torch.bincount(parts, minlength=split.parts)


def _sample_sort(mesh: MeshInfo, x: Tensor, layout: Layout, descending: bool) -> tuple[Tensor, Tensor]:
    """A stable sort. Each rank sorts its piece, sends each other a range of it, and sorts what it has received."""
    (split,) = layout.splits
    values = piece_of(x, layout, mesh)
    keys, order = _keys(values, descending).sort(stable=True)
    places = order + layout.span(split, mesh.me).start
    sent = _shares(mesh, layout, split, keys, places).tolist()
    places = torch.cat(arrived := all_to_all_v(mesh, split.axes, places.split(sent)))
    values = torch.cat(all_to_all_v(mesh, split.axes, values[order].split(sent), list(map(len, arrived))))
    order, found = _keys(values, descending).argsort(stable=True), as_held(mesh, layout, split, len(values))
    values, places = (wrap_piece(redistribute(mesh, t[order], found, layout), layout, mesh) for t in (values, places))
    return values, places


def is_split_line(x: Spec, dim: int) -> bool:
    """Whether all elements lie along this one dim, and are spread over the ranks."""
    is_sortable = not x.dtype.is_complex and x.dtype != torch.uint64 and not x.mesh.outside
    return is_sortable and -x.ndim <= dim < x.ndim and x.shape[dim] == x.layout.numel and x.layout.spreads(dim % x.ndim)


@rule(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan:
    given = private.bind(call.op, call.args, kwargs)
    if not is_split_line(x, given["dim"]):
        return along_whole_dim(call, x, *args, **kwargs)

    def run(x: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        layout = as_one_interval(spec(flat := x.reshape(-1)))
        assert layout is not None
        return [result.view(x.shape) for result in _sample_sort(call.mesh, flat, layout, given["descending"])]

    return decomposed(call, run)


@rule(aten.median.default, aten.nanmedian.default, aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default)
def order_statistic(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan | None:
    """One element of the sorted values. Of equal ones the first comes first, and a median is the first NaN if any."""
    given = private.bind(call.op, call.args, kwargs)
    if "dim" in given and not is_split_line(x, given["dim"]):
        return along_whole_dim(call, x, *args, **kwargs)
    if not x.layout.is_spread or call.mesh.outside or x.dtype.is_complex or x.dtype == torch.bool:
        return None
    if not 1 <= given.get("k", 1) <= x.layout.numel:
        raise RuntimeError(f"kthvalue(): k is {given['k']}, but there are {x.layout.numel} values")

    def run(x: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        results, at = x.reshape(-1).sort(stable=True), given.get("k", 0) - 1
        if at < 0:
            count = x.numel() - int(x.isnan().sum())
            at = count if count < x.numel() and call.op.overloadpacket is aten.median else max(count - 1, 0) // 2
        layout = call.mesh.whole(call.result.shape)
        return [relaid(result[at].clone().view(layout.shape), layout) for result in results[: len(call.results)]]

    return decomposed(call, run)


def _runs(rows: Tensor, with_inverse: bool, with_counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, the number of each row's run, and the runs' lengths."""
    differs = rows != rows.roll(1, 0)
    differs = differs.any(1) if rows.ndim > 1 else differs
    place, nothing = positions(differs, 0), torch.empty(0, dtype=torch.int64, device=rows.device)
    is_first = differs | (place == 0)
    inverse, counts = is_first.cumsum(0) - 1 if with_inverse else nothing, nothing
    if with_counts:
        starts = place[is_first]
        counts = torch.where(starts == starts.amax(), len(rows), starts.roll(-1)) - starts
    return rows[is_first], inverse, counts


def _sorted_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows in lexical order, and where they were. It takes a stable sort for each column, from the last."""
    if rows.ndim == 1:
        return rows.sort()
    *columns, last = rows.unbind(1)
    order = last.argsort(stable=True)
    for column in reversed(columns):
        order = order[column[order].argsort(stable=True)]
    return rows[order], order


@rule(aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)
def unique(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan | None:
    given, sorts = private.bind(call.op, call.args, kwargs), call.op is not aten.unique_consecutive.default
    dim, with_inverse, with_counts = given.get("dim"), given["return_inverse"], given["return_counts"]
    if not x.layout.is_spread or x.dtype.is_complex or call.mesh.outside:
        return None
    if dim is not None and (not -x.ndim <= dim < x.ndim or (sorts and x.layout.numel > MOST_COLUMNS * x.shape[dim])):
        return None

    def run(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        rows = x.flatten() if dim is None else x.movedim(dim, 0).reshape(x.shape[dim], -1)
        rows, order = _sorted_rows(rows) if sorts else (rows, None)
        values, inverse, counts = _runs(rows, with_inverse, with_counts)
        if with_inverse and order is not None:
            inverse = torch.empty_like(order).scatter_(0, order, inverse)
        if dim is None:
            return values, inverse.view(x.shape) if with_inverse else inverse, counts
        return values.reshape(-1, *x.movedim(dim, 0).shape[1:]).movedim(0, dim), inverse, counts

    return direct(run)
