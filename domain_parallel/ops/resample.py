"""Interpolation and average pooling: along each dim, a banded linear map.

Its coefficients are read off torch's own kernel, by giving that a few combs of ones, so every mode and option
comes out as on one device. Dims that are not split go through the kernel itself.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from .. import compat
from ..comm.grid import Grid
from ..comm.move import Route
from ..core import history
from ..core.call import Call, Runner, rule
from ..core.carrier import wrap_piece
from ..core.factored import factored
from ..core.runners import composed
from ..core.spec import Spec
from ..layout.cut import Box, Coordinate, Layout, Shape
from ..layout.recut import scaled, to_intervals
from .common import accumulating, aten, labels, like_kernel, per_dim, piece_of, spatial_dims

Tensor = torch.Tensor

NAMES = [
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"{name}{n}d" for name in ("avg_pool", "_adaptive_avg_pool") for n in (2, 3)),
    *(f"upsample_{name}d" for name in ("linear1", "bilinear2", "trilinear3", "bicubic2")),
    *(f"_upsample_{name}2d_aa" for name in ("bilinear", "bicubic", "lanczos")),
]
NEUTRAL = {"kernel_size": 1, "stride": 1, "padding": 0}  # with these, pooling leaves a dim as it is


class _Map(NamedTuple):
    """An op, or its derivative if `backward`, with the forward op's sizes and a value of each option for each dim."""

    name: str
    backward: bool
    inputs: Shape
    outputs: Shape
    options: tuple[tuple[str, Any], ...]

    @property
    def sizes(self) -> tuple[Shape, Shape]:
        return (self.outputs, self.inputs) if self.backward else (self.inputs, self.outputs)

    def __call__(self, tensor: Tensor, active: list[int]) -> Tensor:
        """Apply it along the `active` spatial dims only."""
        count = len(self.inputs)
        if tensor.shape[-1] == 1 and count - 1 not in active:  # the antialiasing kernels go wrong on a width of one
            return self(tensor.expand(*tensor.shape[:-1], 2), active)[..., :1]

        def chosen(values: Any, otherwise: Any) -> list[Any]:
            return [values[dim] if dim in active else otherwise[dim] for dim in range(count)]

        shape = [*tensor.shape[:-count], *chosen(self.inputs, tensor.shape[-count:])]
        named = dict(self.options, output_size=chosen(self.outputs, shape[-count:]), input_size=shape)
        named.update((name, chosen(named[name], [value] * count)) for name, value in NEUTRAL.items() if name in named)
        op = getattr(aten, self.name + "_backward" * self.backward).default
        _, *others = compat.argument_names(op)
        named.update(
            zip([name for name in others if name.startswith("scales")], chosen(named["scales"], [None] * count))
        )
        if "self" in others:
            named["self"] = tensor.new_empty(shape)
        return op(tensor.contiguous(), *(named[name] for name in others))


def _options(named: dict[str, Any], count: int) -> tuple[tuple[str, Any], ...]:
    options: dict[str, Any] = {key: value for key, value in named.items() if isinstance(value, bool)}
    options["scales"] = tuple(value for key, value in named.items() if key.startswith("scales")) or (None,) * count
    if "kernel_size" in named:
        named = {**named, "stride": named["stride"] or named["kernel_size"]}
        options.update((key, per_dim(named[key], count)) for key in NEUTRAL)
        options["divisor_override"] = named["divisor_override"] and 1  # the division comes once, at the end
    return tuple(options.items())


def _probe(linear: _Map, dim: int, teeth: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor] | None:
    """The rows, columns and values of the map's matrix, if its band is no wider than `teeth`."""
    sources, targets = (sizes[dim] for sizes in linear.sizes)
    combs = (torch.arange(sources) % teeth == torch.arange(teeth)[:, None]).to(dtype)
    test = torch.arange(sources, dtype=dtype).mul(0.7).sin()
    shape = [sources if d == dim else 1 for d in range(len(linear.inputs))]
    answers = linear(torch.cat([combs, test[None]]).view(1, -1, *shape), [dim]).reshape(teeth + 1, targets)
    tooth, rows = answers[:-1].nonzero().T
    first = ((2 * rows + 1) * sources // (2 * targets) - teeth // 2).clamp(0, sources - teeth)
    columns, values = first + (tooth - first) % teeth, answers[tooth, rows]
    predicted = torch.zeros(targets, dtype=dtype).index_add_(0, rows, values * test[columns])
    return (rows, columns, values) if teeth == sources or torch.allclose(predicted, answers[-1], atol=1e-4) else None


@functools.lru_cache(maxsize=128)
def _matrix(linear: _Map, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    sources, targets = (sizes[dim] for sizes in linear.sizes)
    if sources > 32 * targets:  # the transpose has the narrower band
        columns, rows, values = _matrix(linear._replace(backward=not linear.backward), dim, dtype)
        return rows, columns, values
    teeth = 8 * math.ceil(sources / targets) + 4 + 2 * dict(linear.options).get("kernel_size", [0] * 3)[dim]
    while (matrix := _probe(linear, dim, min(teeth, sources), dtype)) is None:
        teeth *= 4
    return matrix


class _Band:
    """The map along one split dim. A rank works on its own rows of the longer side; the shorter side travels."""

    def __init__(self, grid: Grid, linear: _Map, dim: int, source: Layout, target: Layout, dtype: torch.dtype) -> None:
        rows, columns, values = _matrix(linear, dim - len(source.shape) + len(linear.inputs), dtype)
        self.dim, self.grows = dim, target.shape[dim] >= source.shape[dim]
        long, short = (target, source) if self.grows else (source, target)
        along_long, along_short = (rows, columns) if self.grows else (columns, rows)

        @functools.cache
        def entries(held: range) -> tuple[Tensor, range]:
            mine = ((along_long >= held.start) & (along_long < held.stop)).nonzero()[:, 0]
            reached = along_short[mine]
            return mine, range(int(reached.min()), int(reached.max()) + 1) if len(mine) else range(0)

        def wants(coordinate: Coordinate) -> Box | None:
            box = long.box(coordinate)
            return None if box is None else (*box[:dim], (entries(box[dim][0])[1],), *box[dim + 1 :])

        self.route, self.shape = Route(grid, short, wants), target.local_shape(grid.me)
        held = long.runs(dim, grid.me)[0] if long.holds(grid.me) else range(0)
        mine, reached = entries(held)
        self.block = [len(reached) if d == dim else size for d, size in enumerate(long.local_shape(grid.me))]
        pair = along_long[mine] - held.start, along_short[mine] - reached.start
        parts = (*(pair if self.grows else pair[::-1]), values[mine].view(-1, *[1] * (len(self.shape) - dim - 1)))
        # In chunks, so that no temporary outgrows the piece.
        self.chunks = (
            list(zip(*(part.to(grid.device).split(len(held)) for part in parts), strict=True)) if reached else []
        )

    def __call__(self, piece: Tensor) -> Tensor:
        if self.grows:
            piece = self.route.start(piece).assemble(tuple(self.block))
        out = piece.new_zeros(self.shape if self.grows else self.block)
        for rows, columns, values in self.chunks:
            out.index_add_(self.dim, rows, piece.index_select(self.dim, columns).mul_(values))
        return out if self.grows else self.route.return_sums(out, self.shape)


_band = functools.lru_cache(maxsize=512)(_Band)


@rule(*(getattr(aten, name + end).default for name in NAMES if hasattr(aten, name) for end in ("", "_backward")))
def resample(call: Call, x: Spec, *args: Any) -> Runner | None:
    name, grid, shape = call.op.overloadpacket.__name__, call.grid, call.result.shape
    spatial, dtype = spatial_dims(call, x), accumulating(x.dtype)
    count, backward = len(spatial), name.endswith("_backward")
    if not any(map(x.layout.spreads, spatial)):
        return _whole_planes(call, spatial)
    if not dtype.is_floating_point:
        return None
    start = to_intervals(x.layout.complete, spatial)
    crossed = [dim for dim in spatial if start.splits_on(dim)]

    def steps(x: Tensor, *args: Any) -> Tensor:
        named = compat.bind(call.op, (x, *args))
        divisor, ends = named.get("divisor_override"), (start.shape[-count:], shape[-count:])
        linear = _Map(
            name.removesuffix("_backward"), backward, ends[backward], ends[not backward], _options(named, count)
        )
        layout = start.with_splits(
            start.splits, tuple(n if d in crossed else shape[d] for d, n in enumerate(start.shape))
        )
        piece = piece_of(x, start, grid).to(dtype)
        if not start.holds(grid.me):
            piece = piece.new_empty(layout.local_shape(grid.me))
        elif len(crossed) < count:
            piece = linear(piece, [at for at, dim in enumerate(spatial) if dim not in crossed])
        forward = history.forward_layout(shape, grid) if backward else None
        for dim in crossed:
            target = scaled(layout, dim, shape[dim], grid.habits, forward)
            piece, layout = _band(grid, linear, dim, layout, target, dtype)(piece), target
        return wrap_piece(piece / divisor if divisor else piece, layout, grid)

    return composed(call, steps, [like_kernel(call.result, x)])


def _whole_planes(call: Call, spatial: range) -> Runner:
    """No plane is split, so the kernel runs on the pieces. It may be told their number."""
    names = labels(call.specs[0].ndim, spatial)

    def kernel(piece: Tensor, *args: Any) -> Tensor:
        named = compat.bind(call.op, (piece, *args))
        if "input_size" in named:
            named["input_size"] = [*piece.shape[:2], *named["input_size"][2:]]
        return call.op(*named.values())

    return factored(call, [names] * len(call.specs), [names], kernel=kernel)
