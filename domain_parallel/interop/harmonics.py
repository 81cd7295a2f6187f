"""The kernels of torch-harmonics: DISCO convolutions and neighbourhood attention on the sphere.

Each has a sparse table that joins latitudes of its input to nearby ones of its output, and slides it along whole
circles of latitude. So a rank keeps whole circles, fetches a halo of them, and runs the kernel on its part of the
table. The package's transforms need no rule: they are FFTs and changes of basis.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._torch import private
from ..comm.halo import Halo
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, rule
from ..layout.cut import Layout, Shape
from ..layout.recut import to_intervals, vacate
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec, TensorMeta
from ..tensor.storage import ShardStorage

disco: Any = torch.ops.disco_kernels
attention: Any = torch.ops.attention_kernels
Made = TypeVar("Made")

_parts: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by a table's storage


def _kept(tables: Sequence[Tensor], key: Hashable, make: Callable[[], Made]) -> Made:
    """What `make` finds from the values of `tables`, kept while they last. It sends nothing, but waits for a GPU."""

    def stamps() -> Hashable:
        return tuple((id(t.untyped_storage()), t.storage_offset(), len(t), private.write_count(t)) for t in tables)

    recorder, before = private.recording(), stamps()
    known = _parts.setdefault(tables[0].untyped_storage(), {})
    if (key, before) not in known:
        with private.outside_tracing() if recorder else contextlib.nullcontext():
            known[key, before] = make(), [table.untyped_storage() for table in tables[1:]]
    if recorder:
        recorder.assume(tables, lambda: stamps() == before, lambda: None)
    return known[key, before][0]


class _Table(NamedTuple):
    """For each entry of a table in compressed rows: its row, and the latitudes of input and output that it joins."""

    rows: Tensor
    inputs: Tensor
    outputs: Tensor

    def reach(self, count: int) -> Callable[[range], range]:
        """The latitudes of the input that some of the `count` latitudes of the output depend on."""
        first, last = (
            self.inputs.new_full((count,), none).scatter_reduce_(0, self.outputs, self.inputs, extreme).tolist()
            for none, extreme in ((1 << 30, "amin"), (-1, "amax"))
        )
        return lambda rows: range(min(first[rows.start : rows.stop]), max(last[rows.start : rows.stop]) + 1)

    def entries_for(self, outputs: range) -> Tensor:
        return ((self.outputs >= outputs.start) & (self.outputs < outputs.stop)).nonzero()[:, 0]


def _rows_of(offsets: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff().long())


def _offsets(counts: Tensor, like: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).to(like.dtype)


def _circles(call: Call, field: Spec, latitude: int, whole: Sequence[int]) -> Layout | None:
    """A cut of `field` that leaves the dims `whole` alone, or None if there is none."""
    layout = to_intervals(vacate(field.layout.complete, whole, preferred=[latitude]), [latitude])
    return layout if layout.splits and layout.split_axes == field.layout.split_axes else None


def _like(call: Call, layout: Layout, latitude: int, shape: Shape, own: int) -> Layout:
    """The cut of a field of `shape`, whose latitudes are its dim `own`, that fits `layout`."""
    if layout.splits_on(latitude):
        layout = call.hints.scaled(layout, latitude, shape[own])
    return layout.with_splits((split.on(own) if split.dim == latitude else split for split in layout.splits), shape)


def _whole(values: Sequence[ShardStorage]) -> list[Tensor]:
    return [value.read(value.spec.layout.whole) for value in values]


def _zeros(call: Call, form: TensorMeta, layout: Layout) -> Tensor:
    return torch.zeros(layout.local_shape(call.mesh.me), dtype=form.dtype, device=form.device)


# DISCO convolutions


def _contraction(call: Call, x: Spec, is_transposed: bool) -> OpPlan | None:
    """Between (batch, channel, latitude, longitude) and the same with a dim of basis functions after the channels.

    The rows of the table are latitudes of the latter; its columns are points of the former.
    """
    form, mesh, width = call.result, call.mesh, call.result.shape[-1] if is_transposed else x.shape[-1]
    source = _circles(call, x, x.ndim - 2, [2, 4] if is_transposed else [3])
    if source is None or any(spec.layout.splits for spec in call.specs[1:]):
        return None
    target = _like(call, source, x.ndim - 2, form.shape, len(form.shape) - 2)
    # Without the dim of basis functions on either side, the two differ only in their latitudes.
    reader = _like(call, target, len(form.shape) - 2, (*x.shape[:-2], form.shape[-2], x.shape[-1]), x.ndim - 2)

    def part(offsets: Tensor, functions: Tensor, rows: Tensor, columns: Tensor) -> tuple[Halo, Tensor, list[Tensor]]:
        latitudes = (rows, columns // width) if is_transposed else (columns // width, rows)
        table = _Table(_rows_of(offsets), *latitudes)
        halo = Halo(mesh, source, reader, {x.ndim - 2: table.reach(form.shape[-2])})
        if not halo.box:
            return halo, rows, []
        (inputs,), (outputs,) = halo.frame, halo.target_frame
        at, (of_rows, of_columns) = (
            table.entries_for(outputs),
            (inputs, outputs) if is_transposed else (outputs, inputs),
        )
        own_offsets = _offsets(table.rows[at].unique_consecutive(return_counts=True)[1], offsets)
        return halo, at, [own_offsets, functions[at], rows[at] - of_rows.start, columns[at] - of_columns.start * width]

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Tensor:
        *indices, weights = _whole(values[1:])
        halo, at, own = _kept(indices, (source, reader, mesh), lambda: part(*indices))
        block = halo.assemble(halo.start(values[0].read(source)))
        if not halo.box:
            return wrap_piece(_zeros(call, form, target), target, mesh, form)
        sizes = args[6], len(halo.target_frame[0]), args[8]
        return wrap_piece(call.op(block.contiguous(), *own, weights.index_select(0, at), *sizes), target, mesh, form)

    return run


@rule(disco.forward.default, disco._disco_s2_contraction_optimized.default)
def contraction(call: Call, x: Spec, *table: Any) -> OpPlan | None:
    return _contraction(call, x, is_transposed=False)


@rule(disco.backward.default, disco._disco_s2_transpose_contraction_optimized.default)
def transposed_contraction(call: Call, x: Spec, *table: Any) -> OpPlan | None:
    return _contraction(call, x, is_transposed=True)


@rule(disco.forward_kpacked.default)
def packed_contraction(call: Call, x: Spec, *table: Any) -> OpPlan:
    """The kernel for tensor cores has a table of another kind. It gets whole fields of some channels."""
    tables = [(None,) * spec.ndim for spec in call.specs[1:]]
    return einsum_rule(call, [(0, 1, None, None), *tables], [(0, 1, None, None, None)])


@rule(disco._disco_s2_fused_conv_optimized.default)
def fused_convolution(call: Call, *operands: Any) -> OpPlan:
    def steps(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        table, sizes, groups = rest[:5], rest[11:14], rest[14]
        responses = disco._disco_s2_contraction_optimized(x, *table, *sizes).unflatten(1, (groups, -1))
        return torch.einsum("bgckhw,gock->bgohw", responses, weight.to(x.dtype)).flatten(1, 2)

    return decomposed(call, steps)


# Neighbourhood attention, on fields of (batch, latitude, longitude, channel)


@rule(attention.permute_to_nhwc.default, attention.permute_to_nchw.default)
def permuted(call: Call, x: Spec) -> OpPlan:
    order = (0, 2, 3, 1) if call.op is attention.permute_to_nhwc.default else (0, 3, 1, 2)
    return einsum_rule(call, [(0, 1, 2, 3)], [order], kernel=lambda piece: call.op(piece.contiguous()))


@rule(attention.forward.default, attention._neighborhood_s2_attention_optimized.default, attention.backward.default)
def neighbourhood_attention(call: Call, keys: Spec, values: Spec, queries: Spec, *others: Any) -> OpPlan | None:
    mesh, goes_back = call.mesh, call.op is attention.backward.default
    fields, tables = call.specs[: 3 + goes_back], call.specs[3 + goes_back :]
    leader = next((spec for spec in (queries, *fields) if spec.layout.splits), queries)
    if (cut := _circles(call, leader, 1, [2, 3])) is None or any(spec.layout.splits for spec in tables[1:]):
        return None
    layouts = [_like(call, cut, 1, spec.shape, 1) for spec in fields]
    # To a finer grid, the rows of the table are latitudes of the keys, and otherwise those of the queries.
    upsamples = keys.shape[2] % queries.shape[2] != 0
    width = queries.shape[2] if upsamples else keys.shape[2]

    def part(columns: Tensor, offsets: Tensor, arcs: Tensor, arc_offsets: Tensor) -> tuple[list[Halo], list[Tensor]]:
        """The halos of keys and values, and this rank's part of the tables."""

        def table_of(offsets: Tensor, latitudes: Tensor) -> _Table:
            rows = _rows_of(offsets)
            return _Table(rows, *((rows, latitudes) if upsamples else (latitudes, rows)))

        by_point, by_arc = table_of(offsets, columns // width), table_of(arc_offsets, arcs[:, 0].long())
        reach = {1: by_point.reach(queries.shape[1])}
        halos = [Halo(mesh, layout, layouts[2], reach) for layout in layouts[:2]]
        if not halos[0].box:
            return halos, []
        (inputs,), (outputs,) = halos[0].frame, halos[0].target_frame
        of_rows, of_columns = (inputs, outputs) if upsamples else (outputs, inputs)

        def own(table: _Table, entries: Tensor, offsets: Tensor) -> list[Tensor]:
            at = table.entries_for(outputs)
            return [entries[at], _offsets((table.rows[at] - of_rows.start).bincount(minlength=len(of_rows)), offsets)]

        points = own(by_point, columns - of_columns.start * width, offsets)
        return halos, points + own(by_arc, arcs - arcs.new_tensor([of_columns.start, 0, 0]), arc_offsets)

    def run(args: Args, kwargs: Kwargs, operands: list[ShardStorage]) -> Any:
        areas, *indices = _whole(operands[len(fields) :])
        halos, own = _kept(indices, (*layouts[:3], mesh), lambda: part(*indices))
        pieces = [operand.read(layout) for operand, layout in zip(operands, layouts)]
        works = [halo.start(piece) for halo, piece in zip(halos, pieces)]
        blocks = [block.contiguous() for block in (*map(Halo.assemble, halos, works), *pieces[2:])]
        if halos[0].box:
            (inputs,), (outputs,), (heads, columns_in, _, columns_out) = (
                halos[0].frame,
                halos[0].target_frame,
                args[-4:],
            )
            areas = areas[inputs.start : inputs.stop].contiguous()
            found = call.op(*blocks, areas, *own, heads, columns_in, len(outputs), columns_out)
        if not goes_back:
            layout = _like(call, layouts[2], 1, call.result.shape, 1)
            return wrap_piece(found if halos[0].box else _zeros(call, call.result, layout), layout, mesh, call.result)
        grads = found if halos[0].box else [torch.zeros_like(block) for block in blocks[:3]]
        grads = [*map(Halo.adjoint, halos, grads), grads[2]]
        return tuple(wrap_piece(g, layout, mesh, form) for g, layout, form in zip(grads, layouts, call.results))

    return run
