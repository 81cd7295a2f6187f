"""Fourier transforms. A split dim is transformed after its cut has moved to another dim, where it then stays."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._torch import private
from ..autograd.functions import redistributed
from ..autograd.torch_function import override
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.cut import Layout
from ..layout.hints import Spectrum
from ..layout.recut import even_split, vacate
from ..tensor.base import ShardTensorBase, spec, wrap
from ..tensor.spec import Spec, TensorMeta, spec_of, with_hints
from ..tensor.storage import ShardStorage
from .common import aten, labels, positions, relaid, wrapped

Tensor = torch.Tensor
UNSCALED, BY_ROOT, BY_LENGTH = 0, 1, 2  # torch's codes for the normalisation


def _vacated(of: Spec, dim: int, preferred: Sequence[int]) -> Layout:
    return of.hints.snapped(vacate(of.layout.complete, [dim], preferred))


def _rows_before(dim: int) -> list[int]:
    """Where the cut goes when a spectrum becomes a field again: convolutions want no cut of its channels."""
    return [dim - 1] if dim else []


def _pencils(x: Tensor, dim: int, preferred: Sequence[int] = ()) -> Tensor:
    """`x` with `dim` whole on every rank."""
    return relaid(x, _vacated(spec(x), dim, preferred)) if spec(x).layout.spreads(dim) else x


def _as_spectrum(x: Any, before: Layout, dim: int) -> Tensor:
    """Hint where the cuts of a new tensor have moved to. A spectrum that is built from zeros will want the same."""
    of = spec(x)
    moved = tuple(split for split in of.layout.splits if split not in before.splits and split.dim is not None)
    tail = of.shape[min([dim, *(split.dim or 0 for split in moved)]) :]
    x._value.spec = with_hints(of, of.hints.with_spectra([Spectrum(of.ndim, tail, moved)]))
    return x


def _is_lone_signal(layout: Layout, dim: int) -> bool:
    """Whether the other dims are too short to keep the ranks busy."""
    vacated = vacate(layout.complete, [dim])
    return len(vacated.split_axes) < len(layout.split_axes) or any(
        0 in split.sizes and not split.sole for split in vacated.splits if split not in layout.splits
    )


def _phase(turns: Tensor, period: int, forward: bool, dtype: torch.dtype) -> Tensor:
    angle = (turns % period).double() * ((-2 if forward else 2) * math.pi / period)
    return torch.complex(angle.cos().to(dtype.to_real()), angle.sin().to(dtype.to_real()))


def _evenly(x: Tensor, dim: int, axes: tuple[int, ...]) -> Tensor:
    layout = spec(x).layout.complete
    others = [split for split in layout.splits if not set(split.axes) & set(axes) and split.dim != dim]
    hinted = spec(x).hints.snap(even_split(layout.mesh, axes, dim, layout.shape[dim]))
    return relaid(x, layout.with_splits([*others, hinted]))


def _axes(x: Tensor, dim: int) -> tuple[int, ...]:
    return tuple(axis for split in spec(x).layout.splits_on(dim) for axis in split.axes)


def _long_transform(x: Tensor, dim: int, forward: bool) -> Tensor:
    """Unscaled, for a lone signal: folded into a matrix (Cooley and Tukey), or as a convolution (Bluestein)."""
    length, axes = x.shape[dim], _axes(x, dim)
    ranks = math.prod(spec(x).mesh.shape[axis] for axis in axes)
    rows = next(rows for rows in range(math.isqrt(length), 0, -1) if length % rows == 0)
    if rows >= ranks:
        folded = aten._fft_c2c(_pencils(x.unflatten(dim, (rows, -1)), dim), [dim], UNSCALED, forward)
        folded = folded * _phase(positions(folded, dim) * positions(folded, dim + 1), length, forward, x.dtype)
        folded = aten._fft_c2c(_pencils(folded, dim + 1), [dim + 1], UNSCALED, forward)
        return _evenly(folded.transpose(dim, dim + 1).flatten(dim, dim + 1), dim, axes)
    padded = (2 ** max(math.isqrt(2 * length), ranks).bit_length()) ** 2
    chirp = _phase(positions(x, dim) ** 2, 2 * length, forward, x.dtype)
    signal = _evenly(aten.constant_pad_nd(x * chirp, [0, 0] * (x.ndim - 1 - dim) + [0, padded - length]), dim, axes)
    at = positions(signal, dim)
    response = _phase(torch.minimum(at, padded - at) ** 2, 2 * length, not forward, x.dtype)
    product = _long_transform(signal, dim, True) * _long_transform(response, dim, True)
    return _evenly(_long_transform(product, dim, False).narrow(dim, 0, length), dim, axes) * chirp / padded


def _complex(x: Tensor, dims: Sequence[int], scaling: int, forward: bool) -> Tensor:
    """The dims that are whole go first, so that the cuts can move onto them."""
    left = list(dims)
    while left:
        ready = [dim for dim in left if not spec(x).layout.spreads(dim)]
        if ready:
            x = aten._fft_c2c(x, ready, scaling, forward)
        elif _is_lone_signal(spec(x).layout, left[0]):
            ready = left[:1]
            x = _long_transform(x, left[0], forward) / x.shape[left[0]] ** (scaling / 2)
        else:
            x = _as_spectrum(_pencils(x, left[0]), spec(x).layout, left[0])
        left = [dim for dim in left if dim not in ready]
    return x


@functools.lru_cache(maxsize=256)
def _real_transform_form(x: TensorMeta, sizes: tuple[int, ...], dims: tuple[int, ...]) -> TensorMeta:
    with private.outside_tracing():
        return TensorMeta.of(torch.fft.rfftn(x.meta(), sizes, dims), x.device)


class _Restrided(torch.autograd.Function):
    """Gives a new tensor other global strides. Its pieces stay as they are."""

    @staticmethod
    def forward(ctx: private.Context, x: ShardTensorBase, form: TensorMeta) -> Tensor:
        with private.below_autograd():
            of = x._value.fresh().spec
            piece = x._value.read(of.layout)
        return wrap(ShardStorage(spec_of(form, of.layout, of.mesh, hints=of.hints), piece))

    @staticmethod
    def jvp(ctx: private.Context, tangent: Tensor, _: None) -> Tensor:  # type: ignore[override]
        return tangent.clone()

    @staticmethod
    def backward(ctx: private.Context, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


def _real_in_two_steps(function: Any, usual: Any) -> None:
    """Torch's derivative of a real transform goes through the two-sided spectrum in all dims: twice the traffic."""

    @override(function)
    def run(input: Any, s: Any = None, dim: Any = usual, norm: Any = None, **out: Any) -> Tensor:
        simple = isinstance(input, ShardTensorBase) and input.requires_grad and torch.is_grad_enabled() and not out
        if not simple or isinstance(s, int) or isinstance(dim, int):
            return function(input, s, dim, norm, **out)
        given = range(-len(s or input.shape), 0) if dim is None else dim
        dims = wrapped(given, input.ndim)
        is_valid = all(-input.ndim <= d < input.ndim for d in given) and len({*dims}) == len(s or given) == len(given)
        if not is_valid or not any(map(input._value.peek().layout.spreads, dims[:-1])):
            return function(input, s, dim, norm)
        *sizes, last = [input.shape[d] if n == -1 else n for d, n in zip(dims, s or [-1] * len(dims), strict=True)]
        result = torch.fft.fftn(torch.fft.rfft(input, last, dims[-1], norm), sizes, dims[:-1], norm)
        form = _real_transform_form(input._value.spec.form, (*sizes, last), dims)
        return result if result._value.spec.form == form else _Restrided.apply(result, form)


_real_in_two_steps(torch.fft.rfft2, (-2, -1))
_real_in_two_steps(torch.fft.rfftn, None)


@override(torch.fft.irfft)
def _irfft(input: Any, n: int | None = None, dim: int = -1, norm: str | None = None, **out: Any) -> Tensor:
    """Move the cut off a truncated spectrum before torch fills it up, or most of what travels would be zeros."""
    if isinstance(input, ShardTensorBase) and isinstance(n, int) and -input.ndim <= dim < input.ndim:
        of, last = input._value.peek(), dim % input.ndim
        if of.layout.spreads(last) and n // 2 + 1 > of.shape[last] and not _is_lone_signal(of.layout, last):
            input = redistributed(input, _vacated(of, last, _rows_before(last)), of.mesh)
            input._value.spec = with_hints(input._value.spec, of.hints)
    return torch.fft.irfft(input, n, dim, norm, **out)


def _transform(call: Call, dims: Sequence[int], steps: Any) -> OpPlan:
    names = labels(call.specs[0].ndim, dims)
    return einsum_rule(call, [names], [names], otherwise=steps)


@rule(aten._fft_c2c)
def complex_to_complex(call: Call, x: Spec, dims: Sequence[int], scaling: int, forward: bool) -> OpPlan:
    dims = wrapped(dims, x.ndim) if dims else ()
    return _transform(call, dims, lambda x, *_: _complex(x, dims, scaling, forward))


@rule(aten._fft_r2c)
def real_to_complex(call: Call, x: Spec, dims: Sequence[int], scaling: int, onesided: bool) -> OpPlan:
    *others, last = wrapped(dims, x.ndim)

    def steps(x: Tensor, *_: Any) -> Tensor:
        if spec(x).layout.spreads(last) and _is_lone_signal(spec(x).layout, last):
            full = _complex(x.to(call.result.dtype), [last], scaling, True)
            x = _evenly(full.narrow(last, 0, call.result.shape[last]), last, _axes(full, last))
        else:
            x = aten._fft_r2c(_pencils(x, last), [last], scaling, onesided)
        return _complex(x, others, scaling, True)

    return _transform(call, [*others, last], steps)


@rule(aten._fft_c2r)
def complex_to_real(call: Call, x: Spec, dims: Sequence[int], scaling: int, length: int) -> OpPlan:
    *others, last = wrapped(dims, x.ndim)

    def steps(x: Tensor, *_: Any) -> Tensor:
        x = _complex(x, others, scaling, False)
        if not (spec(x).layout.spreads(last) and _is_lone_signal(spec(x).layout, last)):
            return aten._fft_c2r(_pencils(x, last, _rows_before(last)), [last], scaling, length)
        mirror = x.narrow(last, 1, (length - 1) // 2).flip(last).conj_physical()
        full = _evenly(torch.cat([x.narrow(last, 0, length // 2 + 1), mirror], last), last, _axes(x, last))
        return _complex(full, [last], scaling, False).real.clone()

    return _transform(call, [*others, last], steps)
