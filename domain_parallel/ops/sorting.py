"""Sorting a split vector, and the ops that find its distinct values. No rank holds much more than its share."""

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
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten, piece_of, positions
from .ragged import as_held, as_one_interval, with_sizes
from .scan import along_whole_dim

Tensor = torch.Tensor

SAMPLES_A_RANK = 16  # on average. A rank's share of the sorted values is at most about twice the mean.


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


@rule(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan:
    if (layout := as_one_interval(x)) is None or x.dtype == torch.uint64 or call.mesh.outside:
        return along_whole_dim(call, x, *args, **kwargs)
    descending = private.bind(call.op, call.args, kwargs)["descending"]
    return decomposed(call, lambda x, *_, **__: _sample_sort(call.mesh, x, layout, descending))


def _runs(flat: Tensor, with_inverse: bool, with_counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The first value of each run of equal ones, the number of each element's run, and the runs' lengths."""
    place, nothing = positions(flat, 0), torch.empty(0, dtype=torch.int64, device=flat.device)
    is_first = (flat != flat.roll(1)) | (place == 0)
    inverse, counts = is_first.cumsum(0) - 1 if with_inverse else nothing, nothing
    if with_counts:
        starts = place[is_first]
        counts = torch.where(starts == starts.amax(), len(flat), starts.roll(-1)) - starts
    return flat[is_first], inverse, counts


@rule(aten._unique2.default, aten.unique_consecutive.default)
def unique(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan | None:
    given = private.bind(call.op, call.args, kwargs)
    if not x.layout.is_spread or given.get("dim") is not None or x.dtype.is_complex:
        return None
    with_inverse, with_counts = given["return_inverse"], given["return_counts"]

    def run(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        flat, order = x.flatten().sort() if call.op is aten._unique2.default else (x.flatten(), None)
        values, inverse, counts = _runs(flat, with_inverse, with_counts)
        if with_inverse and order is not None:
            inverse = torch.empty_like(order).scatter_(0, order, inverse)
        return values, inverse.view(x.shape) if with_inverse else inverse, counts

    return direct(run)
