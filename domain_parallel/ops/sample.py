"""`grid_sample`. Each rank fetches the cells that its points touch, and weighs them itself."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..comm.index_exchange import IndexExchange
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.index_cache import remembered
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout
from ..layout.indexing import Access, plan_reading
from ..layout.recut import vacate
from ..tensor.base import value_of, wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten
from .gather_scatter import Flat

Tensor = torch.Tensor

LINEAR, NEAREST, CUBIC = ZEROS, BORDER, REFLECTION = range(3)
KEYS = -0.75  # the free parameter of cubic convolution, as torch sets it


class Tap(NamedTuple):
    """Along one axis, for each point: a cell, its weight, and the weight's derivative by the point's coordinate."""

    cell: Tensor
    weight: Tensor
    slope: Tensor


def _padded(x: Tensor, size: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Positions in cells, brought inside as the padding says, and their derivatives."""
    slope = torch.ones_like(x)
    if padding == REFLECTION and size > 1:
        edge, span = (0, size - 1) if aligned else (-0.5, size)
        folded = (x - edge).abs() % (2 * span)
        slope = torch.where((x < edge) != (folded > span), -slope, slope)
        x = torch.minimum(folded, 2 * span - folded) + edge
    if padding == ZEROS:
        return x, slope
    return x.nan_to_num(0).clamp(0, size - 1), slope * ((x > 0) & (x < size - 1))


def _cubic(x: Tensor, near: bool) -> tuple[Tensor, Tensor]:
    """The weight of a cell at distance `x`, and its derivative."""
    if near:
        return ((KEYS + 2) * x - KEYS - 3) * x * x + 1, (3 * (KEYS + 2) * x - 2 * (KEYS + 3)) * x
    return KEYS * (((x - 5) * x + 8) * x - 4), KEYS * ((3 * x - 10) * x + 8)


def _taps(coordinates: Tensor, size: int, mode: int, padding: int, aligned: bool) -> list[Tap]:
    scale = (size - aligned) / 2
    x = (coordinates + 1) * scale - (not aligned) / 2
    if mode == CUBIC:
        taps = []
        for step in (-1, 0, 1, 2):
            sign = 1 if step <= 0 else -1
            weight, slope = _cubic(sign * (x - x.floor() - step), step in (0, 1))
            taps.append(Tap(_padded(x.floor() + step, size, padding, aligned)[0], weight, sign * scale * slope))
        return taps
    x, slope = _padded(x, size, padding, aligned)
    if mode == NEAREST:
        return [Tap(x.round(), torch.ones_like(x), torch.zeros_like(x))]
    cell, slope = x.floor(), scale * slope
    return [Tap(cell, cell + 1 - x, -slope), Tap(cell + 1, x - cell, slope)]


class _Sampler:
    """A rank's points, and a table of the cells at hand: its own, those of other ranks, and one of zeros."""

    def __init__(self, call: Call, field: Tensor, points: Tensor, options: Sequence[Any]) -> None:
        mesh, dims = call.mesh, field.ndim - 2
        self.mesh, self.field, where = mesh, value_of(field, mesh), value_of(points, mesh)
        self.dtype, addressed = accumulating(field.dtype), (0, *range(2, dims + 2))
        access = Access(addressed, addressed, (*field.shape[:2], *points.shape[1:-1]), ((0, 0),))
        cuts = where.spec.layout.complete
        cuts = cuts.with_splits((s for s in cuts.splits if s.dim != dims + 1), cuts.shape[:-1])
        held = self.field.spec.layout.complete
        if any(set(split.axes) & cuts.used_axes for split in held.splits_on(1)):
            held = vacate(held, [1])  # or each rank would need all points for its channels
        self.plan = plan = plan_reading(access, held, (cuts,), False, call.hints)
        self.points: Layout = plan.entries.with_splits(plan.entries.splits, tuple(points.shape))
        if mesh.outside:
            return
        self.cells = Flat(plan.table, addressed, 0, plan.rows, mesh.me)
        self.values = Flat(plan.data, addressed, 0, plan.entries, mesh.me)
        coordinates = where.read(self.points).reshape(-1, dims).to(self.dtype)
        self.axes = [_taps(coordinates[:, -1 - d], size, *options) for d, size in enumerate(field.shape[2:])]
        key = plan.rows, plan.entries, *options
        self.pattern = pattern = remembered(mesh, [where], key, self._build)
        slots, start = pattern.own.where(self._inside(), pattern.length), pattern.length + 1
        for link in pattern.links.values():
            slots[link.entries] = start + link.slots
            start += link.length
        self.slots, self.length = slots.view(math.prod(map(len, self.axes)), len(coordinates)), start

    def _inside(self) -> Tensor:
        sizes = self.plan.rows.shape[1:]
        inside = [[(tap.cell >= 0) & (tap.cell < size) for tap in taps] for taps, size in zip(self.axes, sizes)]
        return torch.cat([functools.reduce(torch.logical_and, corner) for corner in itertools.product(*inside)])

    def _build(self, flag: bool) -> IndexExchange:
        rows, entries, me, inside = self.plan.rows, self.plan.entries, self.mesh.me, self._inside()
        corners, shape = list(itertools.product(*self.axes)), entries.local_shape(me)
        samples = inside.new_tensor([i for run in entries.runs(0, me) for i in run], dtype=torch.int64)
        indices = [samples.repeat_interleave(math.prod(shape[1:])).repeat(len(corners))]
        indices += [torch.cat([tap.cell for tap in taps]).where(inside, 0).long() for taps in zip(*corners)]
        return IndexExchange(self.mesh, rows, entries, indices, flag, inside)

    def table(self) -> Tensor:
        own = self.cells.of(self.field.fresh().read(self.plan.table))
        fetched = self.pattern.fetch(own, 0)()
        return torch.cat([own, own.new_zeros(1, own.shape[1]), *fetched.values()]).to(self.dtype)

    def corners(self) -> Iterator[tuple[Tensor, Tensor, tuple[Tap, ...]]]:
        """For each cell of a point's stencil: its row in the table, its weight, and its taps."""
        for slots, taps in zip(self.slots, itertools.product(*self.axes)):
            yield slots, functools.reduce(torch.mul, (tap.weight for tap in taps))[:, None], taps

    def result(self, piece: Tensor | None, layout: Layout) -> Tensor:
        piece = torch.empty(0, device=self.field.spec.form.device) if piece is None else piece
        return wrap_piece(piece.to(self.field.spec.dtype), layout, self.mesh)


def _sample(call: Call, field: Tensor, points: Tensor, *options: Any) -> Tensor:
    sampler = _Sampler(call, field, points, options)
    if call.mesh.outside:
        return sampler.result(None, sampler.plan.data)
    table = sampler.table()
    values = table.new_zeros(sampler.values.shape)
    for slots, weight, _ in sampler.corners():
        values.addcmul_(table.index_select(0, slots), weight)
    return sampler.result(sampler.values.undo(values), sampler.plan.data)


def _field_gradient(sampler: _Sampler, grad: Tensor) -> Tensor:
    pattern, table = sampler.pattern, grad.new_zeros(sampler.length, grad.shape[1])
    for slots, weight, _ in sampler.corners():
        table.index_add_(0, slots, grad * weight)
    own, _, *shares = table.split([pattern.length, 1, *(link.length for link in pattern.links.values())])
    pattern.add_back(own, dict(zip(pattern.links, shares)))
    return sampler.cells.undo(own)


def _points_gradient(sampler: _Sampler, grad: Tensor) -> Tensor:
    table, total = sampler.table(), grad.new_zeros(len(sampler.axes), len(grad))
    for slots, _, taps in sampler.corners():
        change = (table.index_select(0, slots) * grad).sum(1)
        for axis, tap in enumerate(taps):
            others = (other.weight for other in taps if other is not tap)
            total[-1 - axis].addcmul_(functools.reduce(torch.mul, others, tap.slope), change)
    return total.T.reshape(sampler.points.local_shape(sampler.mesh.me))


def _gradients(call: Call, grad: Tensor, field: Tensor, points: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    *options, (for_field, for_points) = options  # type: ignore[assignment]
    sampler = _Sampler(call, field, points, options)
    plan, inside = sampler.plan, not call.mesh.outside
    # Ranks that share cells have each seen some of the points; ranks that share points, some of the channels.
    of_field = plan.table.with_partial(plan.data.used_axes - plan.table.used_axes)
    of_points = sampler.points.with_partial(plan.data.used_axes - plan.entries.used_axes)
    if inside:
        grad = sampler.values.of(value_of(grad, call.mesh).read(plan.data)).to(sampler.dtype)
    return (
        sampler.result(_field_gradient(sampler, grad) if inside else None, of_field) if for_field else None,
        sampler.result(_points_gradient(sampler, grad) if inside else None, of_points) if for_points else None,
    )


def _is_cut(field: Spec) -> bool:
    return any(field.layout.spreads(dim) for dim in range(1, field.ndim))


def _labels(ndim: int) -> list[tuple[int | None, ...]]:
    """Those of the result, the field and the points."""
    return [tuple(range(ndim)), (0, 1, *[None] * (ndim - 2)), (0, *range(2, ndim), None)]


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(call: Call, field: Spec, points: Spec, mode: int, *options: Any) -> OpPlan | None:
    fits = points.ndim == field.ndim == points.shape[-1] + 2 == 2 + int(call.op.name()[-2])
    if not fits or points.shape[0] != field.shape[0] or points.dtype != field.dtype or 0 in field.shape[2:]:
        raise RuntimeError(
            f"grid_sample: a field of {field.dtype} and shape {field.shape} cannot be sampled at points of "
            f"{points.dtype} and shape {points.shape}: they need its dtype, its batch and a coordinate for each axis"
        )
    if mode == CUBIC and field.ndim > 4:
        raise RuntimeError("grid_sample: bicubic interpolation only supports 4D input")
    if 0 in call.result.shape:
        return direct(lambda field, *_: field.new_empty(call.result.shape))
    if _is_cut(field):
        return decomposed(call, functools.partial(_sample, call))
    values, *operands = _labels(field.ndim)
    return einsum_rule(call, operands, [values])


@rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(call: Call, grad: Spec, field: Spec, *args: Any) -> OpPlan | None:
    if 0 in grad.shape:
        return direct(lambda _, field, points, *options: (torch.zeros_like(field), torch.zeros_like(points)))
    if _is_cut(field):
        return direct(functools.partial(_gradients, call))
    return einsum_rule(call, _labels(field.ndim), _labels(field.ndim)[1:])


# On a GPU, torch gives the commonest case to cuDNN.


@rule(aten.cudnn_grid_sampler.default)
def cudnn_grid_sample(call: Call, *operands: Spec) -> OpPlan:
    return direct(lambda *operands: aten.grid_sampler_2d(*operands, LINEAR, ZEROS, True))


@rule(aten.cudnn_grid_sampler_backward.default)
def cudnn_grid_sample_backward(call: Call, *operands: Spec) -> OpPlan:
    backward = aten.grid_sampler_2d_backward
    return direct(lambda field, points, grad: backward(grad, field, points, LINEAR, ZEROS, True, [True, True]))
