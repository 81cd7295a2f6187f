"""Random values that depend on the seed and the global index, and so are the same for every cut."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import compat
from ..comm.move import indices
from ..core.call import Call, Runner, rule
from ..core.carrier import spec, wrap_piece
from ..core.runners import composed, direct
from ..core.spec import Spec
from .common import accumulating, aten

BLOCK = 1 << 16  # elements hashed at once, to stay in cache

Shaper = Callable[[torch.Tensor], torch.Tensor]


def _signed(word: int) -> int:
    return word - (1 << 64) * (word >> 63)


def _shifted(words: torch.Tensor, bits: int) -> torch.Tensor:
    return (words >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def unit(counters: torch.Tensor, key: int) -> torch.Tensor:
    """SplitMix64, as float64 in the open interval from 0 to 1."""
    words = counters.mul_(_signed(0x9E3779B97F4A7C15)).add_(key)
    words.bitwise_xor_(_shifted(words, 30)).mul_(_signed(0xBF58476D1CE4E5B9))
    words.bitwise_xor_(_shifted(words, 27)).mul_(_signed(0x94D049BB133111EB))
    words.bitwise_xor_(_shifted(words, 31))
    return _shifted(words, 12).double().add_(0.5).mul_(2.0**-52)


def draw_key(generator: torch.Generator | None = None) -> Any:
    """Every rank takes one key from the generator for each op, even if it holds nothing. A traced key is a tensor."""
    key = torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu")
    return key if compat.is_tracing() else int(key)


def _draw(like: torch.Tensor, dtype: torch.dtype, generator: torch.Generator | None, shaper: Shaper) -> torch.Tensor:
    key, of = draw_key(generator), spec(like)
    layout, device = of.layout.complete, of.form.device
    piece = torch.empty(of.local_shape, dtype=dtype, device=device)
    if not of.idle:
        *outer, columns = [indices(layout.runs(dim, of.grid.me), device) for dim in range(of.ndim)] or [
            piece.new_zeros(1).long()
        ]
        starts = columns.new_zeros(1)
        for held, extent in zip(outer, of.shape[1:], strict=True):
            starts = ((starts[:, None] + held) * extent).flatten()
        rows = max(1, BLOCK // len(columns))
        for block, part in zip(piece.view(-1, len(columns)).split(rows), starts.split(rows), strict=True):
            block.copy_(shaper(unit(part[:, None] + columns, key)))
    return wrap_piece(piece, layout, of.grid)


def _uniform(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> torch.Tensor:
    if not low <= high:
        raise RuntimeError(f"uniform_ expects from <= to, but got from={low}, to={high}")
    steps = 2 / torch.finfo(x.dtype).eps  # no finer than the dtype, so that rounding never gives 1
    return x.copy_(_draw(x, x.dtype, generator, lambda u: (u * steps).floor_().mul_((high - low) / steps).add_(low)))


def _normal(x: torch.Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> torch.Tensor:
    if not std >= 0:
        raise RuntimeError(f"normal_ expects std >= 0, but got {std}")
    return x.copy_(_draw(x, x.dtype, generator, lambda u: torch.special.ndtri(u).mul_(std).add_(mean)))


def _bernoulli(x: torch.Tensor, p: Any = 0.5, *, generator: Any = None) -> torch.Tensor:
    if isinstance(p, torch.Tensor):
        return x.copy_(_draw(x, torch.float64, generator, lambda u: u) < p)
    if not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p in [0, 1], but got {p}")
    return x.copy_(_draw(x, torch.bool, generator, lambda u: u < p))


@rule(aten.uniform_, aten.normal_, aten.bernoulli_)
def fill(call: Call, x: Spec, *args: Any, **kwargs: Any) -> Runner | None:
    fills: dict[Any, Any] = {aten.uniform_: _uniform, aten.normal_: _normal, aten.bernoulli_: _bernoulli}
    real = x.dtype.is_floating_point or call.op.overloadpacket is aten.bernoulli_
    return direct(fills[call.op.overloadpacket]) if real and not all(s.loose for s in call.specs) else None


@rule(aten.randint_like.default, aten.randint_like.low_dtype)
def integers_like(call: Call, x: Spec, *bounds: int, **options: Any) -> Runner | None:
    low, high = (0, *bounds)[-2:]
    if x.loose or not 0 < high - low <= 1 << 32:  # beyond that, 52 bits would not be uniform enough
        return None
    return composed(
        call, lambda x, *_, **__: _draw(x, call.result.dtype, None, lambda u: (u * (high - low)).long() + low)
    )


@rule(aten.exponential_)
def exponential(call: Call, x: Spec, *rate: float, **options: Any) -> Runner | None:
    def run(x: torch.Tensor, rate: float = 1, generator: Any = None) -> torch.Tensor:
        if not rate > 0:
            raise RuntimeError(f"exponential_ expects lambda > 0, but got {rate}")
        return x.copy_(_draw(x, x.dtype, generator, lambda u: u.log_().div_(-rate)))

    return direct(run) if x.dtype.is_floating_point and not x.loose else None


@rule(aten.rand_like, aten.randn_like)
def like(call: Call, x: Spec, **options: Any) -> Runner | None:
    normal = call.op.overloadpacket is aten.randn_like

    def run(x: torch.Tensor, generator: Any = None, **options: Any) -> torch.Tensor:
        result = aten.empty_like(x, **options)
        parts = torch.view_as_real(result) if result.is_complex() else result
        if normal:
            _normal(parts, std=math.sqrt(0.5) if result.is_complex() else 1, generator=generator)
        else:
            _uniform(parts, generator=generator)
        return result

    return (
        direct(run) if not x.loose and (call.result.dtype.is_floating_point or call.result.dtype.is_complex) else None
    )


@rule(aten.bernoulli.default)
def bernoulli(call: Call, p: Spec, **options: Any) -> Runner | None:
    return None if p.loose else direct(lambda p, **options: _bernoulli(torch.empty_like(p), p, **options))


@rule(aten.native_dropout)
def dropout(call: Call, x: Spec, p: float, train: bool | None) -> Runner | None:
    def run(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
        p = 0 if train is False else p
        kept = _bernoulli(torch.empty_like(x, dtype=torch.bool), 1 - p)
        return (x * kept).to(accumulating(x.dtype)) * (1 / (1 - p) if p < 1 else 0), kept

    return None if x.loose else composed(call, run)
