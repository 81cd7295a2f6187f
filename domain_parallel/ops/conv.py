"""Convolution and transposed convolution, in any number of dims.

A convolution is linear, so it is the sum of what each block of its input adds. A rank starts the halo exchange,
convolves its own piece, and then adds the thin blocks that arrived: no padded copy is made or saved.
The backward pass does the same with blocks of the output's gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..comm.mesh import MeshInfo
from ..comm.redistribute import RedistributePlan
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Box, Coordinate, Layout, Shape, Split
from ..layout.recut import even_split, to_intervals, vacate
from ..layout.windows import Window, intersection
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import aten, like_kernel, per_dim, piece_of, whole_of

Tensor = torch.Tensor
Frame = tuple[range, ...]  # the global rows of a block along each spatial dim


def _frame(layout: Layout, coordinate: Coordinate) -> Frame | None:
    box = layout.box(coordinate)
    return None if box is None else tuple(runs[0] for runs in box[2:])


def _within(frame: Frame, rows: Frame) -> tuple[slice, ...]:
    """The subscript of `rows` in a block that holds `frame`."""
    return slice(None), slice(None), *(slice(b.start - a.start, b.stop - a.start) for a, b in zip(frame, rows))


def _reframed(block: Tensor, frame: Frame, to: Frame) -> Tensor:
    """A block cropped, and filled up with zeros, to other rows."""
    if frame == to:
        return block
    widths = [n for a, b in zip(frame[::-1], to[::-1], strict=True) for n in (a.start - b.start, b.stop - a.stop)]
    return aten.constant_pad_nd(block, widths)


def _convolve(block: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    stride, padding, dilation, transposed, _, groups = options
    if not transposed and private.overlooks_onednn(block, weight):
        return aten.mkldnn_convolution(block.contiguous(), weight.contiguous(), bias, padding, stride, dilation, groups)
    return aten.convolution.default(block, weight, bias, *options)


def _convolve_back(grad: Tensor, block: Tensor, weight: Tensor, options: tuple[Any, ...], *wanted: bool) -> Any:
    transposed = options[3]
    if not transposed and private.overlooks_onednn(block, weight):
        block, weight = block.to_mkldnn(), weight.contiguous()
    return aten.convolution_backward.default(grad, block, weight, [grad.shape[1]], *options, wanted)


class _Halo:
    """Brings each rank the rows of `source` that touch its rows of `target`."""

    def __init__(
        self, mesh: MeshInfo, source: Layout, target: Layout, reaches: Sequence[Callable[[range], range]]
    ) -> None:
        def wants(coordinate: Coordinate) -> Box | None:
            if (frame := _frame(target, coordinate)) is None:
                return None
            spatial = ((reach(rows),) for reach, rows in zip(reaches, frame, strict=True))
            return (target.runs(0, coordinate), (range(source.shape[1]),), *spatial)

        self.route = RedistributePlan(mesh, source, wants)
        self.own = _frame(source, mesh.me)
        self.frames = [
            tuple(
                range(want[0].start + at[0].start, want[0].start + at[0].stop)
                for want, at in zip(wanted[2:], o.wanted[2:])
            )
            for o in self.route.receives
            if (wanted := wants(mesh.me))
        ]


class _Pair(NamedTuple):
    """One call of a kernel, on a block of the input."""

    taps: tuple[slice, ...]  # the subscript of the weight
    options: tuple[Any, ...]
    touched: Frame  # the rows of the output that it is for
    frame: Frame  # and those that it gives


@dataclass
class _Stencil:
    mesh: MeshInfo
    kernel: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    groups: int

    def __post_init__(self) -> None:
        count = len(self.kernel)
        self.stride, self.padding, self.dilation = (
            per_dim(v, count) for v in (self.stride, self.padding, self.dilation)
        )
        self.windows = [
            Window((size - 1) * dilation + 1, stride, padding, self.transposed)
            for size, stride, padding, dilation in zip(
                self.kernel, self.stride, self.padding, self.dilation, strict=True
            )
        ]

    def output_layout(self, x: Layout, shape: Shape) -> Layout:
        def split_of(split: Split) -> Split:
            if split.dim is None or split.dim == 0:
                return split
            window = self.windows[split.dim - 2]
            return self.mesh.habits.snap(window.output_split(split, shape[split.dim]), window.reach + window.stride)

        return x.with_splits(map(split_of, x.splits), shape)

    def _pair(self, inputs: Frame | None, outputs: Frame | None, thin: bool = False) -> _Pair | None:
        """None if the two blocks do not touch. A `thin` one meets only a few entries of the kernel."""
        if inputs is None or outputs is None:
            return None
        windows, taps = self.windows, [range(size) for size in self.kernel]
        if thin:
            taps = [w.taps(i, o, d) for w, i, o, d in zip(windows, inputs, outputs, self.dilation, strict=True)]
            windows = [w.of_taps(t, d) for w, t, d in zip(windows, taps, self.dilation, strict=True)]
        touched = tuple(intersection(w.outputs_for(i), o) for w, i, o in zip(windows, inputs, outputs, strict=True))
        if not all(taps) or not all(touched):
            return None
        padding, frame = zip(*(w.local(i, o) for w, i, o in zip(windows, inputs, touched, strict=True)), strict=True)
        options = self.stride, padding, self.dilation, self.transposed, [0] * len(inputs), self.groups
        return _Pair(_within(tuple(map(range, self.kernel)), tuple(taps)), options, touched, frame)

    def forward(self, x: Layout, y: Layout) -> Callable[..., Tensor]:
        halo = _Halo(self.mesh, x, y, [window.inputs_for for window in self.windows])
        mine, shape = _frame(y, self.mesh.me) or (), y.local_shape(self.mesh.me)
        own, edges = self._pair(halo.own, mine or None), [self._pair(rows, mine, thin=True) for rows in halo.frames]
        covers = own and all(intersection(a, b) == b for a, b in zip(own.frame, mine, strict=True))

        def run(piece: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            delivery = halo.route.start(piece)
            if own:
                out = _reframed(_convolve(piece, weight, bias if covers else None, own.options), own.frame, mine)
            else:
                out = piece.new_zeros(shape)
            if mine and bias is not None and not covers:
                out += bias.view(-1, *[1] * len(mine))
            for edge, (_, block) in zip(edges, delivery.blocks(), strict=True):
                if edge:
                    more = _convolve(block, weight[edge.taps], None, edge.options)
                    out[_within(mine, edge.touched)].add_(more[_within(edge.frame, edge.touched)])
            return out

        return run

    def backward(self, x: Layout, y: Layout, wanted: Sequence[bool]) -> Callable[..., tuple[Any, ...]]:
        halo = _Halo(self.mesh, y, x, [window.outputs_for for window in self.windows])
        mine = _frame(x, self.mesh.me) or ()
        own, held, edges = self._pair(mine or None, halo.own), halo.own or (), []
        for rows in halo.frames:
            inputs = tuple(intersection(w.inputs_for(o), i) for w, o, i in zip(self.windows, rows, mine, strict=True))
            edges.append((self._pair(inputs, rows, thin=True), rows, _within(mine, inputs)))
        with_bias = bool(wanted[2] and own and all(intersection(a, b) == b for a, b in zip(own.frame, held)))

        def run(grad: Tensor, piece: Tensor, weight: Tensor) -> tuple[Any, ...]:
            delivery = halo.route.start(grad)
            if own:
                grads = _convolve_back(
                    _reframed(grad, held, own.frame), piece, weight, own.options, *wanted[:2], with_bias
                )
            else:
                grads = torch.zeros_like(piece), torch.zeros_like(weight), None
            grad_x, grad_weight, grad_bias = grads
            if wanted[2] and not with_bias:
                grad_bias = grad.sum([0, *range(2, grad.ndim)]) if grad.numel() else grad.new_zeros(y.shape[1])
            for (edge, rows, inputs), (_, block) in zip(edges, delivery.blocks(), strict=True):
                if edge and any(wanted[:2]):
                    block = _reframed(block, rows, edge.frame)
                    more = _convolve_back(block, piece[inputs], weight[edge.taps], edge.options, *wanted[:2], False)
                    if wanted[0]:
                        grad_x[inputs].add_(more[0])
                    if wanted[1]:
                        grad_weight[edge.taps].add_(more[1])
            return grad_x, grad_weight, grad_bias

        return run


def _usable(layout: Layout) -> Layout:
    """Channels whole, and one interval a rank along each spatial dim."""
    return to_intervals(vacate(layout.complete, [1]), range(2, len(layout.shape)))


def _gradients(stencil: _Stencil, x: Layout, grad: Layout, wanted: Sequence[bool]) -> Callable[..., Any]:
    mesh, grad = stencil.mesh, _usable(grad)
    x = _usable(x)
    for split in grad.splits:  # a replicated input shares the work like the gradient
        if split.dim is not None and not x.splits_on(split.dim):
            x = x.refined_by([even_split(x.mesh, split.axes, split.dim, x.shape[split.dim]) if split.dim else split])
    y = stencil.output_layout(x, grad.shape)
    if [s[:2] if s.dim else s for s in grad.splits] == [s[:2] if s.dim else s for s in y.splits]:
        y = grad  # the halo exchange reaches any cut along the same dims
    backward = stencil.backward(x, y, wanted)

    pending_layout = functools.cache(lambda shape: mesh.whole(shape).with_partial(x.split_axes))

    def pending(piece: Tensor) -> Tensor:
        return wrap_piece(piece, pending_layout(piece.shape), mesh)

    def run(grad: Tensor, tensor: Tensor, weight: Tensor, *_: Any) -> Any:
        grad, weight = piece_of(grad, y, mesh), whole_of(weight, mesh)
        grad_x, grad_weight, grad_bias = backward(grad, piece_of(tensor, x, mesh), weight)
        return (
            wrap_piece(grad_x, x, mesh) if wanted[0] else None,
            pending(grad_weight) if wanted[1] else None,
            pending(grad_bias) if wanted[2] else None,
        )

    return run


def _correlation(call: Call, x: Spec, weight: Spec, stride: Any, padding: Any, dilation: Any) -> OpPlan:
    """Two split fields, as in a second derivative: this is the weight gradient of another convolution."""
    shape = call.result.shape
    stencil = _Stencil(call.mesh, shape[2:], dilation, padding, stride, False, 1)

    def swapped(layout: Layout) -> Layout:
        splits = (s if s.dim is None or s.dim > 1 else s.on(1 - s.dim) for s in layout.splits)
        return layout.with_splits(splits, (layout.shape[1], layout.shape[0], *layout.shape[2:]))

    gradients = _gradients(stencil, swapped(x.layout), swapped(weight.layout), [False, True, False])

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        kernel = torch.zeros(shape[1], shape[0], *shape[2:], dtype=x.dtype, device=x.device)
        out = gradients(weight.transpose(0, 1), x.transpose(0, 1), kernel)[1].transpose(0, 1)
        return out if bias is None else out + bias.view(-1, *[1] * len(shape[2:]))

    return decomposed(call, run)


def _is_field(weight: Spec) -> bool:
    return any(map(weight.layout.spreads, range(2, weight.ndim)))


@rule(aten.convolution)
def convolution(call: Call, x: Spec, weight: Spec, bias: Spec | None, *options: Any) -> OpPlan | None:
    stride, padding, dilation, transposed, _, groups = options
    form, mesh, layout = call.result, call.mesh, _usable(x.layout)
    if any(operand.dtype != x.dtype for operand in call.specs):
        raise RuntimeError(f"{call.op}: the dtypes must agree, but are {[operand.dtype for operand in call.specs]}")
    if weight.layout.numel >= form.stored and _is_field(weight):
        return None if transposed or groups > 1 else _correlation(call, x, weight, stride, padding, dilation)
    if all(operand.loose for operand in call.specs) or (x.layout.is_spread and not layout.is_spread) or 0 in x.shape:
        return None
    stencil = _Stencil(mesh, weight.shape[2:], stride, padding, dilation, transposed, groups)
    result = stencil.output_layout(layout, form.shape)
    forward = stencil.forward(layout, result)

    def run(x: Tensor, *args: Any) -> Tensor:
        weight, bias = (None if t is None else whole_of(t, mesh) for t in args[:2])
        return wrap_piece(forward(piece_of(x, layout, mesh), weight, bias), result, mesh)

    return decomposed(call, run, [like_kernel(form, x, weight)])


@rule(aten.convolution_backward)
def convolution_backward(call: Call, grad: Spec, x: Spec, weight: Spec, _: Any, *options: Any) -> OpPlan | None:
    stride, padding, dilation, transposed, _, groups, wanted = options
    if (
        all(operand.loose for operand in call.specs)
        or 0 in x.shape
        or (weight.layout.numel >= grad.layout.numel and _is_field(weight))
    ):
        return None
    stencil = _Stencil(call.mesh, weight.shape[2:], stride, padding, dilation, transposed, groups)
    forms = [*(like_kernel(form, x, weight) for form in call.results[:2]), call.results[2]]
    return decomposed(call, _gradients(stencil, x.layout, grad.layout, wanted), forms)
