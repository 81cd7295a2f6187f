"""Max pooling. The adaptive kind goes dim by dim, the last first, which breaks ties as torch does."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from ..comm.halo import Halo
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Shape
from ..layout.recut import to_intervals, vacate
from ..layout.windows import Frame, pad_widths, within
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import aten, labels, like_kernel, per_dim, piece_of, spatial_dims

NAMES = [name.format(n) for name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d") for n in (2, 3)]


def _kernel(call: Call, count: int) -> list[Shape]:
    """The window's size, stride, padding and dilation along each spatial dim. Adaptive pooling has none."""
    named = private.bind(call.op, call.args)
    if "kernel_size" not in named:
        return []
    named["stride"] = named["stride"] or named["kernel_size"]
    return list(zip(*(per_dim(named[key], count) for key in ("kernel_size", "stride", "padding", "dilation"))))


def _renumbered(places: Tensor, old: Frame, new: Frame) -> Tensor:
    """Turn flat indices into one frame into flat indices into another."""
    if old[1:] == new[1:]:
        return places + (old[0].start - new[0].start) * math.prod(map(len, new[1:]))
    inner = places % len(old[-1]) + (old[-1].start - new[-1].start)
    return _renumbered(places // len(old[-1]), old[:-1], new[:-1]).mul_(len(new[-1])).add_(inner)


def _windows(kernel: Shape | None, inputs: int, outputs: int) -> Tensor:
    """For each output row, the input rows in its window. A short window repeats its ends."""
    rows = torch.arange(outputs)[:, None]
    if kernel is None:
        first, last = rows * inputs // outputs, ((rows + 1) * inputs - 1) // outputs
        return (first + torch.arange(int((last - first).max()) + 1)).minimum(last)
    size, stride, padding, step = kernel
    taps = rows * stride - padding + torch.arange(size) * step
    return taps.clamp(taps % step, inputs - 1 - (inputs - 1 - taps) % step)


def _inputs_for(windows: Tensor, outputs: range) -> range:
    taps = windows[outputs.start : outputs.stop]
    return range(int(taps.min()), int(taps.max()) + 1)


def _outputs_for(windows: Tensor, inputs: range) -> range:
    hits = ((windows >= inputs.start) & (windows < inputs.stop)).any(1).nonzero()
    return range(int(hits[0]), int(hits[-1]) + 1) if len(hits) else range(0)


class _Pool:
    """Runs either pass of one call. A rank fetches the inputs of its outputs, or the gradients of its inputs."""

    def __init__(self, call: Call, x: Spec, shape: Shape) -> None:
        self.op, self.mesh, self.spatial = call.op, call.mesh, spatial_dims(call, x)
        self.kernel, self.whole = _kernel(call, len(self.spatial)), tuple(range(x.shape[dim]) for dim in self.spatial)
        kernels = dict(zip(self.spatial, self.kernel))
        self.windows = {dim: _windows(kernels.get(dim), x.shape[dim], shape[dim]) for dim in self.spatial}
        # A window that spans several ranks would bring all their rows to one.
        wide = [dim for dim in self.spatial for split in x.layout.splits_on(dim) if shape[dim] < split.parts]
        self.x = self.y = to_intervals(vacate(x.layout.complete, wide), self.spatial)
        for dim in self.spatial:
            if self.y.splits_on(dim):
                self.y = call.hints.scaled(self.y, dim, shape[dim])
        self.y = self.y.with_splits(self.y.splits, shape)
        self.inputs = Halo(self.mesh, self.x, self.y, {d: partial(_inputs_for, w) for d, w in self.windows.items()})
        self.outputs = Halo(self.mesh, self.y, self.x, {d: partial(_outputs_for, w) for d, w in self.windows.items()})
        self.taps = {}  # for adaptive pooling: the input rows of this rank's windows, by dim
        if not self.kernel:
            for dim, rows in zip(self.spatial, self.inputs.target_frame):
                self.taps[dim] = self.windows[dim][rows.start : rows.stop].T.to(x.form.device)
        self.straddled = {}  # this rank's rows in the dims along which a window that touches them reaches past them
        for dim, held, rows in zip(self.spatial, self.outputs.target_frame, self.outputs.frame):
            reached = _inputs_for(self.windows[dim], rows)
            if reached.start < held.start or reached.stop > held.stop:
                self.straddled[dim] = held

    def _by_kernel(self, block: Tensor, options: tuple[object, ...]) -> tuple[Tensor, Tensor]:
        """Pool by torch's kernel. Rows of zeros, which no window here reads, put the block in step with the stride."""
        mine, inputs, outputs = self.inputs.target_frame, [], []
        for rows, whole, (size, stride, padding, step) in zip(mine, self.whole, self.kernel):
            first = max(rows.start * stride - padding, 0) // stride
            inputs.append(whole[first * stride : rows[-1] * stride - padding + (size - 1) * step + 1])
            outputs.append(range(first, rows.stop))
        if any(widths := pad_widths(self.inputs.frame, tuple(inputs))):
            block = aten.constant_pad_nd(block, widths)
        best, local = (result[within(outputs, mine)] for result in self.op(block, *options))
        return best, _renumbered(local, tuple(inputs), self.whole)

    def _by_taps(self, best: Tensor) -> tuple[Tensor, Tensor]:
        """Pool dim by dim, comparing one row of all windows at a time."""
        where = torch.zeros((), dtype=torch.int64, device=best.device).expand(best.shape)
        for dim, held in zip(reversed(self.spatial), reversed(self.inputs.frame)):
            values, places, stride = best, where, math.prod(self.x.shape[dim + 1 :])
            for tap, rows in enumerate(self.taps[dim]):
                value, place = (tensor.index_select(dim, rows - held.start) for tensor in (values, places))
                place += (rows * stride).view(-1, *[1] * (best.ndim - dim - 1))
                if tap:
                    better = (value > best) | value.isnan()
                    value, place = value.where(better, best), place.where(better, where)
                best, where = value, place
        return best, where

    def forward(self, x: Tensor, *options: object) -> list[Tensor]:
        block = self.inputs.assemble(self.inputs.start(piece_of(x, self.x, self.mesh)))
        results = self._by_kernel(block, options) if self.kernel and self.inputs.box else self._by_taps(block)
        return [wrap_piece(result, self.y, self.mesh) for result in results]

    def backward(self, grad: Tensor, *args: Any) -> Tensor:
        halo = self.outputs
        grad, where = (halo.assemble(halo.start(piece_of(t, self.y, self.mesh))) for t in (grad, args[-1]))
        out = grad.new_zeros(self.x.local_shape(self.mesh.me))
        if halo.box:
            local = _renumbered(where, self.whole, halo.target_frame)
            for dim, held in self.straddled.items():
                stride = math.prod(self.x.shape[dim + 1 :])
                place = where if dim == self.spatial[0] else where % (stride * self.x.shape[dim])
                outside = (place < held.start * stride) | (place >= held.stop * stride)
                local, grad = local.masked_fill_(outside, 0), grad.masked_fill(outside, 0)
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
    forms = [like_kernel(form, x) for form in call.results]
    return decomposed(call, pool.backward if backward else pool.forward, forms)


@rule(*(getattr(aten, name) for name in NAMES))
def max_pool(call: Call, x: Spec, *options: object) -> OpPlan | None:
    return _planned(call, x, call.result.shape, backward=False)


@rule(*(getattr(aten, name + "_backward") for name in NAMES))
def max_pool_backward(call: Call, grad: Spec, x: Spec, *options: object) -> OpPlan | None:
    return _planned(call, x, grad.shape, backward=True)


@rule(aten.max_unpool2d, aten.max_unpool3d, aten.fractional_max_pool2d, aten.fractional_max_pool3d)
@rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def by_whole_planes(call: Call, x: Spec, *options: object) -> OpPlan:
    """Move the cut to the batch or the channels, since where these ops' windows lie depends on data."""
    names = labels(x.ndim, spatial_dims(call, x))
    inputs = [names if operand.ndim == x.ndim else (None,) * operand.ndim for operand in call.specs]
    if call.op.overloadpacket in (aten.fractional_max_pool2d, aten.fractional_max_pool3d):
        inputs[1] = (None, *(name for name in names if name is not None), None)[-3:]  # its random numbers
    return einsum_rule(call, inputs, [names] * len(call.results))
