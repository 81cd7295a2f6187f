"""An op that the library cannot look into, but whose output depends on its input only within a known distance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..comm.redistribute import RedistributePlan
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, substitute
from ..errors import LayoutError
from ..layout.cut import Box, Coordinate
from ..layout.propagation import Propagator
from ..layout.recut import to_intervals
from ..layout.transfer import box_shape
from ..tensor.base import wrap_piece
from ..tensor.storage import ShardStorage
from .common import broadcast, is_split


def stencil(call: Call, widths: Mapping[int, int], periodic: bool) -> OpPlan | None:
    """Run the op on each piece with its halo, and crop. At the domain's edge the op sees that edge itself."""
    mesh, shape = call.mesh, call.specs[0].shape
    if not all(-len(shape) <= dim < len(shape) for dim in widths) or any(
        not f or f.shape != shape for f in call.results
    ):
        raise LayoutError(f"{call.op} is a stencil on dims {list(widths)}, so its results must have the shape {shape}.")
    if not is_split(call):
        return None
    fields = [spec.layout.complete for spec in call.specs if spec.shape == shape]
    names = broadcast(shape, shape)
    layout = Propagator(fields, [names] * len(fields), [shape], [names], "sum").solve(mesh.habits, False).outputs[0]
    layout = to_intervals(layout, [dim % len(shape) for dim in widths])
    halos = {dim % len(shape): width for dim, width in widths.items() if layout.spreads(dim % len(shape))}

    def extended(dim: int, held: range) -> range:
        start, stop = held.start - halos[dim], held.stop + halos[dim]
        return range(start, stop) if periodic else range(max(start, 0), min(stop, shape[dim]))

    def wants(coordinate: Coordinate) -> Box | None:
        box = layout.box(coordinate)
        return box and tuple(
            _wrapped(extended(dim, runs[0]), shape[dim]) if dim in halos else runs for dim, runs in enumerate(box)
        )

    route, mine, box = RedistributePlan(mesh, layout, wants), layout.box(mesh.me), wants(mesh.me)

    def operand(value: ShardStorage) -> torch.Tensor:
        if value.spec.shape != shape:
            return value.read(value.spec.layout.whole)
        return route.start(value.read(layout)).assemble(box_shape(box) if box else (0,))

    def cropped(block: torch.Tensor) -> torch.Tensor:
        for dim in halos if mine else ():
            (held,) = mine[dim]  # type: ignore[index]
            block = block.narrow(dim, held.start - extended(dim, held).start, len(held))
        return block

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        args, kwargs = substitute(args, kwargs, iter([operand(value) for value in values]))
        forms = [form for form in call.results if form]
        blocks = call.op(*args, **kwargs) if mine else [torch.empty(0, dtype=f.dtype, device=f.device) for f in forms]
        blocks = [blocks] if isinstance(blocks, torch.Tensor) else blocks
        return call.pack([wrap_piece(cropped(b), layout, mesh, form) for b, form in zip(blocks, forms, strict=True)])

    return run


def _wrapped(rows: range, extent: int) -> tuple[range, ...]:
    laps = range(rows.start // extent * extent, rows.stop, extent)
    return tuple(range(max(rows.start - lap, 0), min(rows.stop - lap, extent)) for lap in laps)
