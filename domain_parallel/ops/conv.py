"""Convolution and transposed convolution, in any number of dims.

A convolution is linear, so it is the sum of what each block of its input adds. A rank starts the halo exchange,
convolves its own piece, and then adds the thin blocks that arrived: no padded copy is made or saved.
The backward pass does the same with blocks of the output's gradient. Where the blocks are many, and the piece is
copied sooner than their kernels are launched, they are joined to it instead, and one kernel takes all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import private
from ..comm.halo import Halo
from ..comm.mesh import MeshInfo
from ..devices import block_size, is_cpu
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Shape, Split
from ..layout.hints import Hints
from ..layout.recut import even_split, to_intervals, vacate
from ..layout.windows import Frame, Subscript, Window, intersect, pad_widths, within
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import aten, cast, like_kernel, per_dim, piece_of, summing, whole_of

Ints = Sequence[int]
Gradients = Callable[..., tuple[Any, Any, Any]]  # of the input, the weight and the bias; None where not wanted

ELEMENTS_ON_CPU, EDGES_IN_A_BLOCK = 1 << 20, 8  # a block of elements is copied in the time of so many edges' kernels


class _Options(NamedTuple):
    """The last arguments of `aten.convolution`."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int


class _Launch(NamedTuple):
    """One call of a kernel, on a block of the input."""

    taps: Subscript  # the part of the weight that it uses
    options: _Options
    touched: Frame  # the rows of the output that it is for
    frame: Frame  # and those that it gives


def _reframed(block: Tensor, frame: Frame, to: Frame) -> Tensor:
    """A block cropped, and filled up with zeros, to other rows."""
    return block if frame == to else aten.constant_pad_nd(block, pad_widths(frame, to))


def _convolve(block: Tensor, weight: Tensor, bias: Tensor | None, options: _Options) -> Tensor:
    stride, padding, dilation, transposed, _, groups = options
    if not transposed and is_cpu(block.device) and private.overlooks_onednn(block, weight):
        return aten.mkldnn_convolution(block.contiguous(), weight.contiguous(), bias, padding, stride, dilation, groups)
    return aten.convolution.default(block, weight, bias, *options)


def _convolve_back(grad: Tensor, block: Tensor, weight: Tensor, options: _Options, *wanted: bool) -> tuple[Tensor, ...]:
    """The gradients of the block, the weight and the bias. The last two are in the dtype of `weight`."""
    if weight.dtype != block.dtype:
        grads = list(_convolve_back(grad.float(), block.float(), weight, options, False, *wanted[1:]))
        if wanted[0]:
            grads[0] = _convolve_back(grad, block, weight.to(block.dtype), options, True, False, False)[0]
        return tuple(grads)
    if not options.transposed and is_cpu(block.device) and private.overlooks_onednn(block, weight):
        block, weight = block.to_mkldnn(), weight.contiguous()
    return aten.convolution_backward.default(grad, block, weight, [grad.shape[1]], *options, wanted)


class _Convolution:
    """Plans the two passes of a convolution over pieces."""

    def __init__(self, mesh: MeshInfo, kernel: Shape, options: _Options) -> None:
        stride, padding, dilation = (per_dim(values, len(kernel)) for values in options[:3])
        self.mesh, self.taps = mesh, tuple(map(range, kernel))
        self.options = options._replace(stride=stride, dilation=dilation, output_padding=[0] * len(kernel))
        self.windows = [
            Window((size - 1) * d + 1, s, p, options.transposed)
            for size, s, p, d in zip(kernel, stride, padding, dilation, strict=True)
        ]

    def output_layout(self, x: Layout, shape: Shape, hints: Hints) -> Layout:
        def split_of(split: Split) -> Split:
            if split.dim is None or split.dim == 0:
                return split
            window = self.windows[split.dim - 2]
            return hints.snap(window.output_split(split, shape[split.dim]), window.reach + window.stride)

        return x.with_splits(map(split_of, x.splits), shape)

    def _launch(self, inputs: Frame, outputs: Frame, thin: bool = False) -> _Launch | None:
        """The call that adds what `inputs` give to `outputs`, if anything. A `thin` block meets only a few taps."""
        if not inputs or not outputs:
            return None
        windows, taps, dilation = self.windows, self.taps, self.options.dilation
        if thin:
            taps = tuple(map(Window.taps, windows, inputs, outputs, dilation))
            windows = list(map(Window.of_taps, windows, taps, dilation))
        touched = intersect(map(Window.outputs_for, windows, inputs), outputs)
        if not all(taps) or not all(touched):
            return None
        padding, frame = zip(*map(Window.local, windows, inputs, touched), strict=True)
        return _Launch(within(self.taps, taps), self.options._replace(padding=padding), touched, frame)

    def _should_join(self, halo: Halo) -> bool:
        """Each rank decides for itself, since the messages are the same."""
        edges, block = len(halo.edges), block_size(self.mesh.device, ELEMENTS_ON_CPU)
        return edges > 2 and math.prod(halo.shape) * EDGES_IN_A_BLOCK <= edges * block

    def forward(self, x: Layout, y: Layout) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        halo = Halo(self.mesh, x, y, {dim: window.inputs_for for dim, window in enumerate(self.windows, 2)})
        mine, shape = halo.target_frame, y.local_shape(self.mesh.me)
        joins = self._should_join(halo)
        own = self._launch(halo.frame if joins else halo.source_frame, mine)
        edges = [] if joins else [self._launch(rows, mine, thin=True) for rows in halo.edges]
        with_bias = own is not None and intersect(own.frame, mine) == mine

        def run(piece: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            work = halo.start(piece)
            piece = halo.assemble(work) if joins else piece
            if own:
                out = _reframed(_convolve(piece, weight, bias if with_bias else None, own.options), own.frame, mine)
            else:
                out = piece.new_zeros(shape)
            if mine and bias is not None and not with_bias:
                out += bias.view(-1, *[1] * len(mine))
            for edge, (_, block) in zip(edges, () if joins else work.blocks(), strict=True):
                if edge:
                    more = _convolve(block, weight[edge.taps], None, edge.options)
                    out[within(mine, edge.touched)].add_(more[within(edge.frame, edge.touched)])
            return out

        return run

    def backward(self, x: Layout, y: Layout, wanted: Sequence[bool]) -> Gradients:
        halo = Halo(self.mesh, y, x, {dim: window.outputs_for for dim, window in enumerate(self.windows, 2)})
        joins = self._should_join(halo)
        mine, held = halo.target_frame, halo.frame if joins else halo.source_frame
        own, edges = self._launch(mine, held), []
        for rows in () if joins else halo.edges:
            inputs = intersect(map(Window.inputs_for, self.windows, rows), mine)
            edges.append((self._launch(inputs, rows, thin=True), rows, within(mine, inputs)))
        with_bias = wanted[2] and not joins and own is not None and intersect(own.frame, held) == held

        def run(grad: Tensor, piece: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
            work = halo.start(grad)
            block = halo.assemble(work) if joins else grad
            if own:
                grad_x, grad_weight, grad_bias = _convolve_back(
                    _reframed(block, held, own.frame), piece, weight, own.options, *wanted[:2], with_bias
                )
            else:
                grad_x, grad_weight, grad_bias = torch.zeros_like(piece), torch.zeros_like(weight), None
            if wanted[2] and not with_bias:
                grad_bias = (
                    grad.sum([0, *range(2, grad.ndim)], dtype=weight.dtype)
                    if grad.numel()
                    else weight.new_zeros(y.shape[1])
                )
            for (edge, rows, inputs), (_, block) in zip(edges, () if joins else work.blocks(), strict=True):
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
    """The nearest layout with whole channels, and one interval a rank along each spatial dim."""
    return to_intervals(vacate(layout.complete, [1]), range(2, len(layout.shape)))


def _gradients(conv: _Convolution, x: Layout, grad: Layout, wanted: Sequence[bool]) -> Gradients:
    """The backward pass on ShardTensors. The gradients of the weight and the bias are pending sums."""
    mesh, x, grad = conv.mesh, _usable(x), _usable(grad)
    for split in grad.splits:  # a replicated input shares the work like the gradient
        if split.dim is not None and not x.splits_on(split.dim):
            x = x.refined_by([even_split(x.mesh, split.axes, split.dim, x.shape[split.dim]) if split.dim else split])
    y = conv.output_layout(x, grad.shape, Hints.of(grad))
    if [s[:2] if s.dim else s for s in grad.splits] == [s[:2] if s.dim else s for s in y.splits]:
        y = grad  # the halo exchange reaches any cut along the same dims
    backward = conv.backward(x, y, wanted)
    pending_layout = functools.cache(lambda shape: mesh.whole(shape).with_partial(x.split_axes))

    def pending(piece: Tensor) -> Tensor:
        return wrap_piece(piece, pending_layout(piece.shape), mesh)

    def run(
        grad: Tensor, tensor: Tensor, weight: Tensor, *_: object
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        grad, weight = piece_of(grad, y, mesh), whole_of(weight, mesh)
        if any(wanted[1:]) and pending_layout(weight.shape).partial:
            weight = cast(weight, summing(weight))
        grad_x, grad_weight, grad_bias = backward(grad, piece_of(tensor, x, mesh), weight)
        return (
            wrap_piece(grad_x, x, mesh) if wanted[0] else None,
            pending(grad_weight) if wanted[1] else None,
            pending(grad_bias) if wanted[2] else None,
        )

    return run


def _correlation(call: Call, x: Spec, weight: Spec, options: _Options) -> OpPlan:
    """Convolve two split fields, as a second derivative does. That is the weight gradient of another convolution."""
    shape = call.result.shape
    conv = _Convolution(call.mesh, shape[2:], options._replace(stride=options.dilation, dilation=options.stride))

    def swapped(layout: Layout) -> Layout:
        splits = (s if s.dim is None or s.dim > 1 else s.on(1 - s.dim) for s in layout.splits)
        return layout.with_splits(splits, (layout.shape[1], layout.shape[0], *layout.shape[2:]))

    gradients = _gradients(conv, swapped(x.layout), swapped(weight.layout), [False, True, False])

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        kernel = torch.zeros(shape[1], shape[0], *shape[2:], dtype=x.dtype, device=x.device)
        out = gradients(weight.transpose(0, 1), x.transpose(0, 1), kernel)[1].transpose(0, 1)
        return out if bias is None else out + bias.view(-1, *[1] * len(shape[2:]))

    return decomposed(call, run)


def _is_field(weight: Spec) -> bool:
    return any(map(weight.layout.spreads, range(2, weight.ndim)))


@rule(aten.convolution)
def convolution(call: Call, x: Spec, weight: Spec, bias: Spec | None, *args: Any) -> OpPlan | None:
    form, mesh, layout, options = call.result, call.mesh, _usable(x.layout), _Options(*args)
    if any(operand.dtype != x.dtype for operand in call.specs):
        raise RuntimeError(f"{call.op}: the dtypes must agree, but are {[operand.dtype for operand in call.specs]}")
    if weight.layout.numel >= form.stored and _is_field(weight):
        return None if options.transposed or options.groups > 1 else _correlation(call, x, weight, options)
    if all(operand.loose for operand in call.specs) or (x.layout.is_spread and not layout.is_spread) or 0 in x.shape:
        return None
    conv = _Convolution(mesh, weight.shape[2:], options)
    result = conv.output_layout(layout, form.shape, call.hints)
    forward = conv.forward(layout, result)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
        weight, bias = whole_of(weight, mesh), None if bias is None else whole_of(bias, mesh)
        return wrap_piece(forward(piece_of(x, layout, mesh), weight, bias), result, mesh)

    return decomposed(call, run, [like_kernel(form, x, weight)])


@rule(aten.convolution_backward)
def convolution_backward(call: Call, grad: Spec, x: Spec, weight: Spec, _: Ints | None, *args: Any) -> OpPlan | None:
    *options, wanted = args
    is_correlation = weight.layout.numel >= grad.layout.numel and _is_field(weight)
    if is_correlation or all(operand.loose for operand in call.specs) or 0 in x.shape:
        return None
    conv = _Convolution(call.mesh, weight.shape[2:], _Options(*options))
    forms = [*(like_kernel(form, x, weight) for form in call.results[:2]), call.results[2]]
    return decomposed(call, _gradients(conv, x.layout, grad.layout, wanted), forms)
