"""Max pooling, adaptive too. It goes dim by dim, the last first, which breaks ties as torch does."""

from __future__ import annotations

import math
from typing import Any

import torch

from .. import compat
from ..comm.move import Route, indices
from ..core.call import Call, Runner, rule
from ..core.carrier import wrap_piece
from ..core.factored import factored
from ..core.runners import composed
from ..core.spec import Spec
from ..layout.cut import Box, Coordinate, Shape
from ..layout.recut import scaled, to_intervals, vacate
from ..layout.transfer import box_shape
from .common import aten, labels, like_kernel, per_dim, piece_of, spatial_dims

Tensor = torch.Tensor
NAMES = [name.format(n) for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d") for n in (2, 3)]


def _windows(named: dict[str, Any], at: int, count: int, inputs: int, outputs: int) -> Tensor:
    """For each output row, the input rows in its window. A short window repeats its ends."""
    rows = torch.arange(outputs)[:, None]
    if "kernel_size" not in named:
        first, last = rows * inputs // outputs, ((rows + 1) * inputs - 1) // outputs
        return (first + torch.arange(int((last - first).max()) + 1)).minimum(last)
    named = {**named, "stride": named["stride"] or named["kernel_size"]}
    size, stride, padding, step = (
        per_dim(named[k], count)[at] for k in ("kernel_size", "stride", "padding", "dilation")
    )
    taps = rows * stride - padding + torch.arange(size) * step
    return taps.clamp(taps % step, inputs - 1 - (inputs - 1 - taps) % step)


class _Pool:
    def __init__(self, call: Call, x: Spec, shape: Shape) -> None:
        self.grid, self.spatial = call.grid, spatial_dims(call, x)
        named, count = compat.bind(call.op, call.args), len(self.spatial)
        self.windows = {d: _windows(named, at, count, x.shape[d], shape[d]) for at, d in enumerate(self.spatial)}
        # A window that spans several ranks would bring all their rows to one.
        wide = [
            s.dim for s in x.layout.splits if s.dim is not None and s.dim in self.spatial and shape[s.dim] < s.parts
        ]
        self.x = self.y = to_intervals(vacate(x.layout.complete, wide), self.spatial)
        for dim in self.spatial:
            if self.y.splits_on(dim):
                self.y = scaled(self.y, dim, shape[dim], call.grid.habits)
        self.y = self.y.with_splits(self.y.splits, shape)
        self.fetch_inputs, self.fetch_outputs = (
            Route(self.grid, self.x, self._inputs),
            Route(self.grid, self.y, self._outputs),
        )

    def _inputs(self, coordinate: Coordinate) -> Box | None:
        if (box := self.y.box(coordinate)) is None:
            return None
        windows = (self.windows[dim][box[dim][0].start : box[dim][0].stop] for dim in self.spatial)
        return (*box[: self.spatial[0]], *((range(int(rows.min()), int(rows.max()) + 1),) for rows in windows))

    def _outputs(self, coordinate: Coordinate) -> Box | None:
        if (box := self.x.box(coordinate)) is None:
            return None
        hits = [((w >= box[d][0].start) & (w < box[d][0].stop)).any(1).nonzero() for d, w in self.windows.items()]
        if not all(map(len, hits)):
            return None
        return (*box[: self.spatial[0]], *((range(int(rows[0]), int(rows[-1]) + 1),) for rows in hits))

    def _fetched(self, route: Route, box: Box | None, piece: Tensor) -> Tensor:
        return route.start(piece).assemble((0,) if box is None else box_shape(box))

    def forward(self, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        box, mine = self._inputs(self.grid.me), self.y.box(self.grid.me)
        best = self._fetched(self.fetch_inputs, box, piece_of(x, self.x, self.grid))
        where = torch.zeros((), dtype=torch.int64, device=best.device).expand(best.shape)
        for dim in reversed(self.spatial) if box and mine else ():
            assert box and mine
            values, places, stride = best, where, math.prod(self.x.shape[dim + 1 :])
            for tap, rows in enumerate(self.windows[dim].to(x.device)[indices(mine[dim], x.device)].T):
                value, place = (tensor.index_select(dim, rows - box[dim][0].start) for tensor in (values, places))
                place += (rows * stride).view(-1, *[1] * (x.ndim - dim - 1))
                better = (value > best) | value.isnan() if tap else None
                best, where = (
                    (value, place) if better is None else (value.where(better, best), place.where(better, where))
                )
        return wrap_piece(best, self.y, self.grid), wrap_piece(where, self.y, self.grid)

    def backward(self, grad: Tensor, *args: Any) -> Tensor:
        box, mine = self._outputs(self.grid.me), self.x.box(self.grid.me)
        grad, where = (self._fetched(self.fetch_outputs, box, piece_of(t, self.y, self.grid)) for t in (grad, args[-1]))
        out = grad.new_zeros(self.x.local_shape(self.grid.me))
        if box and mine:
            local, outside = torch.zeros_like(where), torch.zeros_like(where, dtype=torch.bool)
            for dim in self.spatial:
                (held,) = mine[dim]
                row = where // math.prod(self.x.shape[dim + 1 :]) % self.x.shape[dim] - held.start
                outside |= (row < 0) | (row >= len(held))
                local.mul_(len(held)).add_(row)
            local, grad = (tensor.masked_fill(outside, 0).flatten(self.spatial[0]) for tensor in (local, grad))
            out.flatten(self.spatial[0]).scatter_add_(-1, local, grad)
        return wrap_piece(out, self.x, self.grid)


def _planned(call: Call, x: Spec, shape: Shape, backward: bool) -> Runner | None:
    pool = _Pool(call, x, shape) if x.layout.numel else None
    if pool is None or any((w < 0).any() or (w >= x.shape[dim]).any() for dim, w in pool.windows.items()):
        return None  # a window holds nothing but padding
    if not any(map(x.layout.spreads, pool.spatial)):
        names = labels(x.ndim, pool.spatial)
        return factored(call, [names] * len(call.specs), [names] * len(call.results))
    if not pool.x.is_spread:
        return None
    return composed(call, pool.backward if backward else pool.forward, [like_kernel(form, x) for form in call.results])


@rule(*(getattr(aten, name) for name in NAMES))
def max_pool(call: Call, x: Spec, *options: Any) -> Runner | None:
    return _planned(call, x, call.result.shape, backward=False)


@rule(*(getattr(aten, name + "_backward") for name in NAMES))
def max_pool_backward(call: Call, grad: Spec, x: Spec, *options: Any) -> Runner | None:
    return _planned(call, x, grad.shape, backward=True)


@rule(aten.max_unpool2d, aten.max_unpool3d, aten.fractional_max_pool2d, aten.fractional_max_pool3d)
@rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def by_whole_planes(call: Call, x: Spec, *options: Any) -> Runner:
    """Where their windows lie depends on data, so the cut moves to the batch or the channels."""
    names = labels(x.ndim, spatial_dims(call, x))
    inputs = [names if operand.ndim == x.ndim else (None,) * operand.ndim for operand in call.specs]
    if call.op.overloadpacket in (aten.fractional_max_pool2d, aten.fractional_max_pool3d):
        inputs[1] = (None, *(name for name in names if name is not None), None)[-3:]  # its random numbers
    return factored(call, inputs, [names] * len(call.results))
