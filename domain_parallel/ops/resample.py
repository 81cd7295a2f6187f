"""Interpolation and average pooling: along each dim, a banded linear map.

Its coefficients are read off torch's own kernel, by giving that a few combs of ones, so every mode and option
comes out as on one device. Dims that are not split go through the kernel itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._torch import private
from ..comm.halo import Halo
from ..comm.mesh import MeshInfo
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import decomposed
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout, Shape
from ..layout.recut import to_intervals
from ..tensor.base import wrap_piece
from ..tensor.spec import Spec
from .common import accumulating, aten, labels, like_kernel, per_dim, piece_of, spatial_dims

T = TypeVar("T")
Entries = tuple[Tensor, Tensor, Tensor]  # the rows, columns and values of a sparse matrix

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
        """The sizes that it maps from and to."""
        return (self.outputs, self.inputs) if self.backward else (self.inputs, self.outputs)

    def __call__(self, tensor: Tensor, active: list[int]) -> Tensor:
        """Apply it along the `active` spatial dims only."""
        count = len(self.inputs)
        if tensor.shape[-1] == 1 and count - 1 not in active:  # the antialiasing kernels go wrong on a width of one
            return self(tensor.expand(*tensor.shape[:-1], 2), active)[..., :1]

        def chosen(values: Sequence[T], otherwise: Sequence[T]) -> list[T]:
            return [values[dim] if dim in active else otherwise[dim] for dim in range(count)]

        shape = [*tensor.shape[:-count], *chosen(self.inputs, tensor.shape[-count:])]
        named = dict(self.options, output_size=chosen(self.outputs, shape[-count:]), input_size=shape)
        named.update((name, chosen(named[name], [value] * count)) for name, value in NEUTRAL.items() if name in named)
        op = getattr(aten, f"{self.name}_backward" if self.backward else self.name).default
        _, *others = private.argument_names(op)
        scales = [name for name in others if name.startswith("scales")]
        named.update(zip(scales, chosen(named["scales"], [None] * count)))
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


def _probe(linear: _Map, dim: int, teeth: int, dtype: torch.dtype) -> Entries | None:
    """The map's matrix along `dim`, if its band is no wider than `teeth`."""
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
def _matrix(linear: _Map, dim: int, dtype: torch.dtype) -> Entries:
    sources, targets = (sizes[dim] for sizes in linear.sizes)
    if sources > 32 * targets:  # the transpose has the narrower band
        columns, rows, values = _matrix(linear._replace(backward=not linear.backward), dim, dtype)
        return rows, columns, values
    teeth = 8 * math.ceil(sources / targets) + 4 + 2 * dict(linear.options).get("kernel_size", [0] * 3)[dim]
    while (matrix := _probe(linear, dim, min(teeth, sources), dtype)) is None:
        teeth *= 4
    return matrix


def _differing_rows(a: Entries, b: Entries, width: int) -> Tensor:
    places, at = torch.cat([a[0] * width + a[1], b[0] * width + b[1]]).unique(return_inverse=True)
    difference = a[2].new_zeros(len(places)).index_add_(0, at, torch.cat([a[2], -b[2]]))
    return (places[difference != 0] // width).unique()


class _Band:
    """The map along one split dim, and along the whole dims in `others`.

    A rank works on its own rows of the longer side; the shorter side travels. Where the kernel, run on the piece
    alone, gets most rows right, only the others are computed from the map's entries.
    """

    def __init__(
        self,
        mesh: MeshInfo,
        linear: _Map,
        dim: int,
        others: tuple[int, ...],
        source: Layout,
        target: Layout,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.at = dim - len(source.shape) + len(linear.inputs)
        rows, columns, values = _matrix(linear, self.at, dtype)
        self.linear, self.others, self.dim = linear, list(others), dim
        self.grows = target.shape[dim] >= source.shape[dim]
        long, short = (target, source) if self.grows else (source, target)
        along_long, along_short = (rows, columns) if self.grows else (columns, rows)

        @functools.cache
        def entries(held: range) -> tuple[Tensor, range]:
            mine = ((along_long >= held.start) & (along_long < held.stop)).nonzero()[:, 0]
            reached = along_short[mine]
            return mine, range(int(reached.min()), int(reached.max()) + 1) if len(mine) else range(0)

        self.halo = Halo(mesh, short, long, {dim: lambda rows: entries(rows)[1]})
        self.shape = target.local_shape(mesh.me)
        (held,) = self.halo.target_frame or [range(0)]
        mine, reached = entries(held)
        mine = mine[rows[mine].argsort(stable=True)]
        rows, columns, values = rows[mine], columns[mine], values[mine]
        self.local: _Map | None = None
        if reached and source.holds(mesh.me) and target.holds(mesh.me):
            inputs, outputs = source.runs(dim, mesh.me)[0], target.runs(dim, mesh.me)[0]
            if (wrong := self._try_kernel((rows, columns, values), inputs, outputs)) is not None:
                needed = torch.isin(rows, wrong)
                rows, columns, values = rows[needed], columns[needed], values[needed]
                own = wrong[(wrong >= outputs.start) & (wrong < outputs.stop)]
                self.wrong = (own - outputs.start).to(device)
        computed, rows = rows.unique(return_inverse=True)
        self.computed = (computed - (held if self.grows else reached).start).to(device)
        columns = columns - (reached if self.grows else held).start
        parts = rows, columns, values.view(-1, *[1] * (len(self.shape) - dim - 1))
        self.is_unit = bool((values == 1).all())
        self.only_picks = self.is_unit and torch.equal(rows, torch.arange(len(rows))) and len(rows) <= len(held)
        # In chunks, so that no temporary outgrows the piece.
        self.chunks = list(zip(*(part.to(device).split(len(held)) for part in parts))) if len(rows) else []

    def _try_kernel(self, entries: Entries, inputs: range, outputs: range) -> Tensor | None:
        """Set `self.local` to the kernel on this piece, if that gets few rows wrong, and return those rows."""
        whole = [sizes[self.at] for sizes in self.linear.sizes]
        if len(inputs) * whole[1] != len(outputs) * whole[0]:
            return None
        if min(len(inputs), len(outputs)) == 1:  # beside other dims, the antialiasing kernels go wrong on it
            return None
        lengths = (len(outputs), len(inputs)) if self.linear.backward else (len(inputs), len(outputs))
        sizes = zip((self.linear.inputs, self.linear.outputs), lengths, strict=True)
        before, after = ((*size[: self.at], length, *size[self.at + 1 :]) for size, length in sizes)
        local = self.linear._replace(inputs=before, outputs=after)
        try:
            rows, columns, values = _matrix(local, self.at, entries[2].dtype)
        except RuntimeError:  # pooling has another idea of the result's size
            return None
        wrong = _differing_rows(entries, (rows + outputs.start, columns + inputs.start, values), whole[0])
        if 2 * len(wrong) > len(outputs):
            return None
        self.local = local
        return wrong

    def _rows(self, block: Tensor) -> Tensor:
        """Compute the rows `self.computed` from the map's entries."""
        early = self.others and self.local is None and self.grows  # the other dims' kernel goes where rows are fewest
        block = self.linear(block, self.others) if early else block
        if self.only_picks:  # as nearest neighbours do
            out = block.index_select(self.dim, self.chunks[0][1])
        else:
            out = block.new_zeros([len(self.computed) if d == self.dim else n for d, n in enumerate(block.shape)])
            for rows, columns, values in self.chunks:
                terms = block.index_select(self.dim, columns)
                out.index_add_(self.dim, rows, terms if self.is_unit else terms.mul_(values))
        return self.linear(out, self.others) if self.others and not early else out

    def __call__(self, piece: Tensor) -> Tensor:
        work = self.halo.start(piece) if self.grows else None
        out = self.local(piece, [*self.others, self.at]) if self.local else None
        if out is not None and len(self.wrong):
            out.index_fill_(self.dim, self.wrong, 0)
        if work is None:
            if out is not None and not self.chunks and self.halo.is_local:
                return out
            block = piece.new_zeros(self.halo.shape)
            if self.chunks:
                block.index_copy_(self.dim, self.computed, self._rows(piece))
            sums = self.halo.adjoint(block)
            return sums if out is None else out.add_(sums)
        if not self.chunks:
            work.blocks()
            return piece.new_zeros(self.shape) if out is None else out
        rows = self._rows(self.halo.assemble(work))
        if out is None and rows.shape == self.shape:
            return rows
        return (piece.new_zeros(self.shape) if out is None else out).index_copy_(self.dim, self.computed, rows)


@functools.lru_cache(maxsize=512)
def _band(*args: Any) -> _Band:
    with private.outside_tracing():
        return _Band(*args)


@rule(*(getattr(aten, name + end).default for name in NAMES if hasattr(aten, name) for end in ("", "_backward")))
def resample(call: Call, x: Spec, *args: object) -> OpPlan | None:
    name, mesh, shape = call.op.overloadpacket.__name__, call.mesh, call.result.shape
    spatial, dtype = spatial_dims(call, x), accumulating(x.dtype)
    count, backward = len(spatial), name.endswith("_backward")
    if not any(map(x.layout.spreads, spatial)):
        return _whole_planes(call, spatial)
    if not dtype.is_floating_point:
        return None
    start = to_intervals(x.layout.complete, spatial)
    crossed = [dim for dim in spatial if start.splits_on(dim)]
    inputs, outputs = (shape, start.shape) if backward else (start.shape, shape)

    def steps(x: Tensor, *args: object) -> Tensor:
        named = private.bind(call.op, (x, *args))
        linear = _Map(
            name.removesuffix("_backward"), backward, inputs[-count:], outputs[-count:], _options(named, count)
        )
        piece, layout = piece_of(x, start, mesh).to(dtype), start
        others = tuple(at for at, dim in enumerate(spatial) if dim not in crossed)
        forward = saved_specs.forward_layout(shape, mesh) if backward else None
        for dim in crossed:
            target = call.hints.scaled(layout, dim, shape[dim], forward)
            sizes = tuple(n if d in crossed else shape[d] for d, n in enumerate(target.shape))
            target = target.with_splits(target.splits, sizes)
            piece = _band(mesh, linear, dim, others, layout, target, dtype, piece.device)(piece)
            layout, others = target, ()
        divisor = named.get("divisor_override")
        return wrap_piece(piece / divisor if divisor else piece, layout, mesh)

    return decomposed(call, steps, [like_kernel(call.result, x)])


def _whole_planes(call: Call, spatial: range) -> OpPlan:
    """Run the kernel on the pieces, since no plane is split. A backward kernel is told how many planes it has."""
    names = labels(call.specs[0].ndim, spatial)

    def kernel(piece: Tensor, *args: object) -> Tensor:
        named = private.bind(call.op, (piece, *args))
        if "input_size" in named:
            named["input_size"] = [*piece.shape[:2], *named["input_size"][2:]]
        return call.op(*named.values())

    return einsum_rule(call, [names] * len(call.specs), [names], kernel=kernel)
