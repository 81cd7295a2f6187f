"""An op that the library cannot look into, but whose output depends on its input only within a known distance."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch

from ..comm.halo import Halo
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, substitute
from ..errors import LayoutError
from ..layout.propagation import Propagator
from ..layout.recut import to_intervals
from ..layout.windows import widened
from ..tensor.base import wrap_piece
from ..tensor.storage import ShardStorage
from .common import broadcast, is_split


def stencil(call: Call, widths: Mapping[int, int], periodic: bool) -> OpPlan | None:
    """Run the op on each piece with its halo, and crop. At the domain's edge the op sees that edge itself."""
    mesh, shape = call.mesh, call.specs[0].shape
    forms = [form for form in call.results if form and form.shape == shape]
    if len(forms) < len(call.results) or not all(-len(shape) <= dim < len(shape) for dim in widths):
        raise LayoutError(f"{call.op} is a stencil on dims {list(widths)}, so its results must have the shape {shape}.")
    if not is_split(call):
        return None
    fields = [spec.layout.complete for spec in call.specs if spec.shape == shape]
    names = broadcast(shape, shape)
    layout = Propagator(fields, [names] * len(fields), [shape], [names], "sum").solve(call.hints, False).outputs[0]
    layout = to_intervals(layout, [dim % len(shape) for dim in widths])
    widths = {dim % len(shape): width for dim, width in widths.items() if layout.spreads(dim % len(shape))}
    reach = {dim: partial(widened, width=width, extent=shape[dim], periodic=periodic) for dim, width in widths.items()}
    halo = Halo(mesh, layout, layout, reach)

    def operand(value: ShardStorage) -> torch.Tensor:
        if value.spec.shape != shape:
            return value.read(value.spec.layout.whole)
        return halo.assemble(halo.start(value.read(layout)))

    def cropped(block: torch.Tensor) -> torch.Tensor:
        for (dim, width), held in zip(widths.items(), halo.source_frame):
            block = block.narrow(dim, width if periodic else min(width, held.start), len(held))
        return block

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> object:
        args, kwargs = substitute(args, kwargs, iter([operand(value) for value in values]))
        out = call.op(*args, **kwargs) if halo.box else [torch.empty(0, dtype=f.dtype, device=f.device) for f in forms]
        blocks = [out] if isinstance(out, torch.Tensor) else out
        return call.pack([wrap_piece(cropped(b), layout, mesh, form) for b, form in zip(blocks, forms, strict=True)])

    return run
