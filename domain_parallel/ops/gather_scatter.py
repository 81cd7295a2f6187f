"""Reading and writing a table at the rows that indices name, wherever the rows and the indices lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..comm.index_exchange import IndexExchange
from ..comm.redistribute import indices as expanded
from ..comm.reductions import identity
from ..dispatch.index_cache import remembered
from ..dispatch.mixed_devices import result_device
from ..dispatch.registry import Call
from ..layout.cut import Coordinate, Layout
from ..layout.indexing import Access, Plan, plan_reading, plan_writing
from ..layout.propagation import project
from ..tensor.base import value_of, wrap_piece
from ..tensor.storage import ShardStorage
from .common import broadcast, cast, sharded, summing

Tensor = torch.Tensor

REDUCTIONS = {"add": "sum", "multiply": "product", "prod": "product", "amax": "max", "amin": "min"}


class Flat:
    """A rank's piece with the dims `merged` as one, which stands after `dim` of the others."""

    def __init__(self, layout: Layout, merged: Sequence[int], dim: int, part: Layout, me: Coordinate) -> None:
        others = [d for d in range(len(layout.shape)) if d not in merged]
        sizes = [layout.count_below(d, layout.shape[d], me) for d in others]
        self.order = (*others[:dim], *merged, *others[dim:])
        self.shape = (*sizes[:dim], math.prod(part.local_shape(me)), *sizes[dim:])
        self._local = layout.local_shape(me)

    def of(self, piece: Tensor) -> Tensor:
        return piece.permute(self.order).reshape(self.shape) if piece.numel() else piece.new_empty(self.shape)

    def undo(self, flat: Tensor) -> Tensor:
        if not flat.numel():
            return flat.new_empty(self._local)
        unmerged = flat.view([self._local[dim] for dim in self.order])
        return unmerged.permute([self.order.index(dim) for dim in range(len(self.order))])


class Rows:
    """An op's access to its table. `indices` has a tensor for each addressed dim that is not aligned.

    They broadcast against the entries. Negative ones count from the end if the op `wraps`.
    """

    def __init__(self, call: Call, access: Access, indices: Sequence[Tensor], wraps: bool = False) -> None:
        self.op, self.mesh, self.access, self.wraps = call.op, call.mesh, access, wraps
        self.device, self.hints = result_device(call.op, call.specs), call.hints
        self.indices = [value_of(index, self.mesh) for index in indices]
        self.dim = min(access.entries, default=min(access.rows[0], len(access.shape)))

    def _layouts(self) -> tuple[Layout, ...]:
        return tuple(sorted((index.spec.layout.complete for index in self.indices), key=lambda layout: -layout.numel))

    def _flats(self, plan: Plan) -> tuple[Flat, Flat]:
        table = Flat(plan.table, self.access.rows, self.dim, plan.rows, self.mesh.me)
        return table, Flat(plan.data, self.access.entries, self.dim, plan.entries, self.mesh.me)

    def _build(self, plan: Plan, flag: bool) -> IndexExchange:
        mesh, entries, aligned = self.mesh, plan.entries, dict(self.access.aligned)
        given, shape, pieces = iter(self.indices), entries.local_shape(mesh.me), []
        for dim in self.access.rows:
            if dim in aligned:
                at = self.access.entries.index(aligned[dim])
                piece = expanded(entries.runs(at, mesh.me), self.device).view(-1, *[1] * (len(shape) - at - 1))
            else:
                index = next(given).fresh()
                piece = index.read(project(entries, broadcast(index.spec.shape, entries.shape), index.spec.shape))
            pieces.append((piece.new_empty(0) if 0 in shape else piece.expand(shape).reshape(-1)).to(self.device))
        return IndexExchange(mesh, plan.rows, entries, pieces, flag)

    def _pattern(self, plan: Plan) -> IndexExchange:
        key = plan.rows, plan.entries, *(self.access.rows.index(dim) for dim, _ in self.access.aligned)
        pattern = remembered(self.mesh, self.indices, key, lambda flag: self._build(plan, flag))
        for dim, size, (low, high) in zip(self.access.rows, plan.rows.shape, pattern.spans):
            if high >= size or low < (-size if self.wraps else 0):
                bad = high if high >= size else low
                raise IndexError(f"{self.op}: index {bad} is out of bounds for dimension {dim} with size {size}")
        return pattern

    def read(self, table: Tensor) -> Tensor:
        mesh, value = self.mesh, value_of(table, self.mesh)
        plan = plan_reading(self.access, value.spec.layout.complete, self._layouts(), value.spec.deferred, self.hints)
        if mesh.outside:
            return wrap_piece(torch.empty(0, dtype=table.dtype, device=self.device), plan.data, mesh)
        pattern, (rows, data) = self._pattern(plan), self._flats(plan)
        return wrap_piece(data.undo(pattern.read(rows.of(value.fresh().read(plan.table)), self.dim)), plan.data, mesh)

    def _plan_writing(self, table: ShardStorage, source: ShardStorage | None) -> Plan:
        unmade = source is not None and source.spec.deferred
        held = source.spec.layout.complete if source else self.mesh.whole(self.access.shape)
        layout = table.spec.layout.complete
        return plan_writing(self.access, layout, self._layouts(), held, unmade, self.hints)

    def write(
        self,
        table: Tensor,
        source: Any,
        in_place: bool,
        reduction: str | None = None,
        include_self: bool = True,
        alpha: Any = 1,
    ) -> Tensor:
        """Overwrite the rows with `source`, a number or a tensor that broadcasts, or else combine it into them."""
        mesh, value, data = self.mesh, value_of(table, self.mesh), None
        if not isinstance(source, Tensor):
            source = torch.empty((), dtype=table.dtype, device=self.device).fill_(source)
        if source.numel() == 1:
            source = value_of(source, mesh).read(mesh.whole(source.shape)).to(self.device, table.dtype)
        else:
            data = value_of(sharded(source, mesh).expand(self.access.shape), mesh)
        if in_place:
            value.begin_write(False, self._plan_writing(value, data).table, self.hints)
        plan = self._plan_writing(value, data and data.fresh())
        if mesh.outside:
            return (
                table
                if in_place
                else wrap_piece(torch.empty(0, dtype=table.dtype, device=self.device), plan.table, mesh)
            )
        pattern, (flat_table, flat_data) = self._pattern(plan), self._flats(plan)
        values = flat_data.of(data.fresh().read(plan.data)) if data else source.reshape(())
        directly = in_place and plan.table == value.spec.layout
        piece = value.read(plan.table) if directly else value.fresh().copy(plan.table)
        rows = flat_table.of(piece)
        if reduction is None:
            pattern.write(rows, self.dim, values) if data else pattern.fill(rows, self.dim, values)
        else:
            wide = cast(rows, summing(rows))
            self._reduce(
                pattern, wide, cast(values, wide.dtype).expand(flat_data.shape), reduction, include_self, alpha
            )
            if wide is not rows:
                rows.copy_(wide)
        if not in_place:
            return wrap_piece(flat_table.undo(rows), plan.table, mesh)
        value.end_write(piece if rows.data_ptr() == piece.data_ptr() else flat_table.undo(rows), plan.table)
        return table

    def _reduce(
        self, pattern: IndexExchange, rows: Tensor, data: Tensor, name: str, include_self: bool, alpha: Any
    ) -> None:
        reduction = "sum" if name == "mean" else REDUCTIONS.get(name, name)
        if not include_self:
            pattern.fill(rows, self.dim, identity(reduction, rows.dtype))
        pattern.reduce(rows, self.dim, data, reduction, alpha)
        if name == "mean":
            counts = (pattern.counts + include_self).clamp_(min=1).view(-1, *[1] * (rows.ndim - self.dim - 1))
            rows.div_(counts, rounding_mode=None if rows.is_floating_point() or rows.is_complex() else "floor")
