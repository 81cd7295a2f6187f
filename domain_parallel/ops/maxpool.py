"""Max pooling. The adaptive kind goes dim by dim, the last first, which breaks ties as torch does."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._torch import private
from ..comm.redistribute import RedistributePlan
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Box, Coordinate, Shape
from ..layout.recut import scaled, to_intervals, vacate
from ..layout.transfer import box_shape
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import aten, labels, like_kernel, per_dim, piece_of, spatial_dims

Tensor = torch.Tensor
NAMES = [name.format(n) for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d") for n in (2, 3)]


def _options(named: dict[str, Any], count: int) -> list[tuple[int, ...]]:
    named = {**named, "stride": named["stride"] or named["kernel_size"]}
    return list(zip(*(per_dim(named[key], count) for key in ("kernel_size", "stride", "padding", "dilation"))))


def _renumbered(places: Tensor, old: list[range], new: list[range]) -> Tensor:
    """Flat indices into a box of rows, as flat indices into another."""
    if old[1:] == new[1:]:
        return places + (old[0].start - new[0].start) * math.prod(map(len, new[1:]))
    inner = places % len(old[-1]) + (old[-1].start - new[-1].start)
    return _renumbered(places // len(old[-1]), old[:-1], new[:-1]).mul_(len(new[-1])).add_(inner)


def _windows(named: dict[str, Any], at: int, count: int, inputs: int, outputs: int) -> Tensor:
    """For each output row, the input rows in its window. A short window repeats its ends."""
    rows = torch.arange(outputs)[:, None]
    if "kernel_size" not in named:
        first, last = rows * inputs // outputs, ((rows + 1) * inputs - 1) // outputs
        return (first + torch.arange(int((last - first).max()) + 1)).minimum(last)
    size, stride, padding, step = _options(named, count)[at]
    taps = rows * stride - padding + torch.arange(size) * step
    return taps.clamp(taps % step, inputs - 1 - (inputs - 1 - taps) % step)


class _Pool:
    def __init__(self, call: Call, x: Spec, shape: Shape) -> None:
        self.mesh, self.spatial = call.mesh, spatial_dims(call, x)
        self.op, self.named = call.op, private.bind(call.op, call.args)
        named, count = self.named, len(self.spatial)
        self.windows = {d: _windows(named, at, count, x.shape[d], shape[d]) for at, d in enumerate(self.spatial)}
        # A window that spans several ranks would bring all their rows to one.
        wide = [
            s.dim for s in x.layout.splits if s.dim is not None and s.dim in self.spatial and shape[s.dim] < s.parts
        ]
        self.x = self.y = to_intervals(vacate(x.layout.complete, wide), self.spatial)
        for dim in self.spatial:
            if self.y.splits_on(dim):
                self.y = scaled(self.y, dim, shape[dim], call.mesh.habits)
        self.y = self.y.with_splits(self.y.splits, shape)
        self.fetch_inputs, self.fetch_outputs = (
            RedistributePlan(self.mesh, self.x, self._inputs),
            RedistributePlan(self.mesh, self.y, self._outputs),
        )
        self.inputs, self.outputs = self._inputs(self.mesh.me), self._outputs(self.mesh.me)
        own = self.y.box(self.mesh.me) if "kernel_size" not in named else None
        self.taps = {d: w[own[d][0].start : own[d][0].stop].T.to(x.form.device) for d, w in self.windows.items() if own}
        self.straddled = []  # the dims along which a window that touches this rank's rows reaches past them
        for dim in self.spatial if self.outputs else ():
            (held,), (rows,) = self.x.runs(dim, self.mesh.me), self.outputs[dim]  # type: ignore[index]
            taps = self.windows[dim][rows.start : rows.stop]
            self.straddled += [dim] * bool(((taps < held.start) | (taps >= held.stop)).any())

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

    def _fetched(self, route: RedistributePlan, box: Box | None, piece: Tensor) -> Tensor:
        return route.start(piece).assemble((0,) if box is None else box_shape(box))

    def _by_kernel(self, block: Tensor, box: Box, mine: Box, options: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        """Rows of zeros, which none of this rank's windows reads, put the block in step with the stride."""
        frame, crop = [], []
        widths: list[int] = []
        for dim, (size, stride, padding, step) in zip(self.spatial, _options(self.named, len(self.spatial))):
            (held,), (rows,) = box[dim], mine[dim]
            start = max(rows.start * stride - padding, 0) // stride * stride
            stop = min(rows[-1] * stride - padding + (size - 1) * step + 1, self.x.shape[dim])
            frame.append(range(start, stop))
            crop.append(slice(rows.start - start // stride, rows.stop - start // stride))
            widths[:0] = held.start - start, stop - held.stop
        block = aten.constant_pad_nd(block, widths) if any(widths) else block
        best, local = (result[..., *crop] for result in self.op(block, *options))
        return best, _renumbered(local, frame, [range(self.x.shape[dim]) for dim in self.spatial])

    def forward(self, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        box, mine = self.inputs, self.y.box(self.mesh.me)
        best = self._fetched(self.fetch_inputs, box, piece_of(x, self.x, self.mesh))
        if box and mine and "kernel_size" in self.named:
            best, where = self._by_kernel(best, box, mine, options)
            return wrap_piece(best, self.y, self.mesh), wrap_piece(where, self.y, self.mesh)
        where = torch.zeros((), dtype=torch.int64, device=best.device).expand(best.shape)
        for dim in reversed(self.spatial) if box and mine else ():
            assert box and mine
            values, places, stride = best, where, math.prod(self.x.shape[dim + 1 :])
            for tap, rows in enumerate(self.taps[dim]):
                value, place = (tensor.index_select(dim, rows - box[dim][0].start) for tensor in (values, places))
                place += (rows * stride).view(-1, *[1] * (x.ndim - dim - 1))
                better = (value > best) | value.isnan() if tap else None
                best, where = (
                    (value, place) if better is None else (value.where(better, best), place.where(better, where))
                )
        return wrap_piece(best, self.y, self.mesh), wrap_piece(where, self.y, self.mesh)

    def backward(self, grad: Tensor, *args: Any) -> Tensor:
        box, mine = self.outputs, self.x.box(self.mesh.me)
        grad, where = (self._fetched(self.fetch_outputs, box, piece_of(t, self.y, self.mesh)) for t in (grad, args[-1]))
        out = grad.new_zeros(self.x.local_shape(self.mesh.me))
        if box and mine:
            whole, held = [range(self.x.shape[dim]) for dim in self.spatial], [mine[dim][0] for dim in self.spatial]
            local = _renumbered(where, whole, held)
            for dim in self.straddled:
                row = where // math.prod(self.x.shape[dim + 1 :]) % self.x.shape[dim]
                outside = (row < mine[dim][0].start) | (row >= mine[dim][0].stop)
                local, grad = local.masked_fill(outside, 0), grad.masked_fill(outside, 0)
            out.flatten(self.spatial[0]).scatter_add_(-1, local.flatten(self.spatial[0]), grad.flatten(self.spatial[0]))
        return wrap_piece(out, self.x, self.mesh)


def _planned(call: Call, x: Spec, shape: Shape, backward: bool) -> OpPlan | None:
    pool = _Pool(call, x, shape) if x.layout.numel else None
    if pool is None or any((w < 0).any() or (w >= x.shape[dim]).any() for dim, w in pool.windows.items()):
        return None  # a window holds nothing but padding
    if not any(map(x.layout.spreads, pool.spatial)):
        names = labels(x.ndim, pool.spatial)
        return einsum_rule(call, [names] * len(call.specs), [names] * len(call.results))
    if not pool.x.is_spread:
        return None
    return decomposed(
        call, pool.backward if backward else pool.forward, [like_kernel(form, x) for form in call.results]
    )


@rule(*(getattr(aten, name) for name in NAMES))
def max_pool(call: Call, x: Spec, *options: Any) -> OpPlan | None:
    return _planned(call, x, call.result.shape, backward=False)


@rule(*(getattr(aten, name + "_backward") for name in NAMES))
def max_pool_backward(call: Call, grad: Spec, x: Spec, *options: Any) -> OpPlan | None:
    return _planned(call, x, grad.shape, backward=True)


@rule(aten.max_unpool2d, aten.max_unpool3d, aten.fractional_max_pool2d, aten.fractional_max_pool3d)
@rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def by_whole_planes(call: Call, x: Spec, *options: Any) -> OpPlan:
    """Where their windows lie depends on data, so the cut moves to the batch or the channels."""
    names = labels(x.ndim, spatial_dims(call, x))
    inputs = [names if operand.ndim == x.ndim else (None,) * operand.ndim for operand in call.specs]
    if call.op.overloadpacket in (aten.fractional_max_pool2d, aten.fractional_max_pool3d):
        inputs[1] = (None, *(name for name in names if name is not None), None)[-3:]  # its random numbers
    return einsum_rule(call, inputs, [names] * len(call.results))
