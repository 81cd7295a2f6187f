"""Random values that depend on the seed and the global index, and so are the same for every cut."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import torch

from .._torch import private
from ..autograd import agreement
from ..comm.redistribute import indices
from ..devices import block_size
from ..dispatch.plans import decomposed, direct
from ..dispatch.registry import Call, OpPlan, rule
from ..dispatch.replica_draws import is_initialising
from ..layout.cut import Runs
from ..tensor.base import ShardTensorBase, spec, wrap_piece
from ..tensor.spec import Spec
from .common import aten, require
from .random_bits import as_unit, draw_key, for_replica, random_bits, with_chance

BLOCK_ON_CPU = 1 << 16  # elements hashed at once, to stay in cache

Generator = torch.Generator | None
Shaper = Callable[[torch.Tensor], torch.Tensor]  # from random bits to values


def _counters(of: Spec) -> tuple[torch.Tensor, torch.Tensor]:
    """A column and a row, whose sum has the global index of each element of this rank's piece."""
    dims: list[tuple[Runs, int]] = [((range(1),), 1)]
    for dim, extent in enumerate(of.shape):
        runs, (outer, size) = of.layout.runs(dim, of.mesh.me), dims[-1]
        if size == 1:
            dims[-1] = runs, extent
        elif runs == (range(extent),) and len(outer) == 1 and dim < of.ndim - 1:  # merging dims saves launches
            dims[-1] = (range(outer[0].start * extent, outer[0].stop * extent),), size * extent
        else:
            dims.append((runs, extent))
    *outer_dims, (last, width) = dims
    rows = indices(outer_dims[0][0] if outer_dims else (range(1),), of.form.device)
    for runs, extent in outer_dims[1:]:
        rows = torch.add(indices(runs, of.form.device), rows[:, None], alpha=extent).flatten()
    return rows[:, None] * width, indices(last, of.form.device)


def _is_weight(tensor: torch.Tensor) -> bool:
    """Data-parallel replicas draw alike for a split weight, or their copies of it would part."""
    assert isinstance(tensor, ShardTensorBase)
    return isinstance(tensor, torch.nn.Parameter) or tensor._value.holds_weight or is_initialising()


def _empty_like(x: torch.Tensor, **options: object) -> torch.Tensor:
    result = aten.empty_like(x, **options)
    if _is_weight(x):
        result._value.is_weight = True
    return result


def _draw_bits(like: torch.Tensor, dtype: torch.dtype, generator: Generator, shaper: Shaper) -> torch.Tensor:
    """A tensor that is cut as `like` is, whose values `shaper` makes of random bits."""
    of = spec(like)
    key, device = draw_key(of.form.device, generator), of.form.device
    if agreement.state.watches_ops and of.layout.complete.has_free_axis:
        agreement.note_draw(of.mesh, key)
    if of.mesh.replica and not _is_weight(like):
        key = for_replica(key, of.mesh.replica)
    if of.idle:
        return wrap_piece(torch.empty(of.local_shape, dtype=dtype, device=device), of.layout.complete, of.mesh)
    rows, columns = _counters(of)
    size = block_size(device, BLOCK_ON_CPU)
    if len(rows) * len(columns) <= size:
        piece = shaper(random_bits(key, rows, columns)).to(dtype)
    else:
        piece, height = rows.new_empty(len(rows), len(columns), dtype=dtype), max(1, size // len(columns))
        for top, left in itertools.product(range(0, len(rows), height), range(0, len(columns), size)):
            down, across = slice(top, top + height), slice(left, left + size)
            piece[down, across] = shaper(random_bits(key, rows[down], columns[across]))
    return wrap_piece(piece.view(of.local_shape), of.layout.complete, of.mesh)


def _draw(like: torch.Tensor, dtype: torch.dtype, generator: Generator, shaper: Shaper) -> torch.Tensor:
    """Like `_draw_bits`, but `shaper` takes uniform numbers."""
    return _draw_bits(like, dtype, generator, lambda bits: shaper(as_unit(bits)))


def _chance(like: torch.Tensor, p: float, generator: Generator = None) -> torch.Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p in [0, 1], but got {p}")
    return _draw_bits(like, torch.bool, generator, lambda bits: with_chance(bits, p))


def _uniform(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Generator = None) -> torch.Tensor:
    if not low <= high:
        raise RuntimeError(f"uniform_ expects from <= to, but got from={low}, to={high}")
    steps = 2 / torch.finfo(x.dtype).eps  # no finer than the dtype, so that rounding never gives 1
    return x.copy_(_draw(x, x.dtype, generator, lambda u: (u * steps).floor_().mul_((high - low) / steps).add_(low)))


def _normal(x: torch.Tensor, mean: float = 0, std: float = 1, *, generator: Generator = None) -> torch.Tensor:
    if not std >= 0:
        raise RuntimeError(f"normal_ expects std >= 0, but got {std}")
    return x.copy_(_draw(x, x.dtype, generator, lambda u: torch.special.ndtri(u).mul_(std).add_(mean)))


def _bernoulli(x: torch.Tensor, p: float | torch.Tensor = 0.5, *, generator: Generator = None) -> torch.Tensor:
    if isinstance(p, torch.Tensor):
        return x.copy_(_draw(x, torch.float64, generator, lambda u: u) < p)
    return x.copy_(_chance(x, p, generator))


def _exponential(x: torch.Tensor, rate: float = 1, *, generator: Generator = None) -> torch.Tensor:
    if not rate > 0:
        raise RuntimeError(f"exponential_ expects lambda > 0, but got {rate}")
    return x.copy_(_draw(x, x.dtype, generator, lambda u: u.log_().div_(-rate)))


def _cauchy(x: torch.Tensor, median: float = 0, sigma: float = 1, *, generator: Generator = None) -> torch.Tensor:
    if not sigma > 0:
        raise RuntimeError(f"cauchy_ expects sigma > 0, but got {sigma}")
    return x.copy_(_draw(x, x.dtype, generator, lambda u: u.sub_(0.5).mul_(math.pi).tan_().mul_(sigma).add_(median)))


def _log_normal(x: torch.Tensor, mean: float = 1, std: float = 2, *, generator: Generator = None) -> torch.Tensor:
    if not std > 0:
        raise RuntimeError(f"log_normal_ expects std > 0, but got {std}")
    return x.copy_(_draw(x, x.dtype, generator, lambda u: torch.special.ndtri(u).mul_(std).add_(mean).exp_()))


def _geometric(x: torch.Tensor, p: float, *, generator: Generator = None) -> torch.Tensor:
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p in (0, 1), but got {p}")
    return x.copy_(_draw(x, x.dtype, generator, lambda u: u.log_().div_(math.log1p(-p)).ceil_()))


FILLS: dict[private.OpPacket, Callable[..., torch.Tensor]] = {
    aten.uniform_: _uniform,
    aten.normal_: _normal,
    aten.bernoulli_: _bernoulli,
    aten.exponential_: _exponential,
    aten.cauchy_: _cauchy,
    aten.log_normal_: _log_normal,
    aten.geometric_: _geometric,
}


@rule(*FILLS)
def fill(call: Call, x: Spec, *args: object, **kwargs: object) -> OpPlan | None:
    real = x.dtype.is_floating_point or call.op.overloadpacket in (aten.bernoulli_, aten.geometric_)
    return direct(FILLS[call.op.overloadpacket]) if real and not all(s.loose for s in call.specs) else None


@rule(aten.randint_like.default, aten.randint_like.low_dtype)
def integers_like(call: Call, x: Spec, *bounds: int, **options: object) -> OpPlan | None:
    low, high = (0, *bounds)[-2:]
    if x.loose or not 0 < high - low <= 1 << 32:  # beyond that, 52 bits would not be uniform enough
        return None
    return decomposed(
        call, lambda x, *_, **__: _draw(x, call.result.dtype, None, lambda u: (u * (high - low)).long() + low)
    )


@rule(getattr(aten.random_, "from"), aten.random_.to)
def integers(call: Call, x: Spec, *bounds: int | None, **options: object) -> OpPlan | None:
    low, high = (0, *bounds)[-2:]
    if x.loose or low is None or high is None or not 0 < high - low <= 1 << 32:
        return None

    def run(x: torch.Tensor, *_: int, generator: Generator = None) -> torch.Tensor:
        return x.copy_(_draw(x, x.dtype, generator, lambda u: (u * (high - low)).long() + low))

    is_exact = x.dtype.is_floating_point or (
        x.dtype != torch.bool and torch.iinfo(x.dtype).min <= low < high <= torch.iinfo(x.dtype).max + 1
    )
    return direct(run) if is_exact else None


@rule(aten.multinomial.default)
def multinomial(call: Call, p: Spec, count: int, replacement: bool = False, **options: object) -> OpPlan | None:
    """With replacement, a search in the running sum. Without, the first to finish in a race at the given rates."""
    if (
        not p.layout.splits
        or not p.dtype.is_floating_point
        or p.ndim > 2
        or not 0 < count <= (count if replacement else p.shape[-1])
    ):
        return None

    def run(p: torch.Tensor, *_: object, generator: Generator = None) -> torch.Tensor:
        error = RuntimeError("multinomial: probabilities must be finite and not negative, and those of a row not all 0")
        require(((p >= 0) & p.isfinite()).all(-1) & (p > 0).any(-1), call.mesh, error)
        p = p.double().squeeze(0) if p.ndim == 2 else p.double()
        if not replacement or count == 1:
            found = (p / _draw(p, p.dtype, generator, lambda u: u.log_().neg_())).topk(count).indices
        else:
            shares = _draw(p.new_empty(*p.shape[:-1], count), p.dtype, generator, lambda u: u)
            found = torch.searchsorted(p.cumsum(-1), shares * p.sum(-1, keepdim=True), right=True)
        return found.clamp(max=p.shape[-1] - 1).view(call.result.shape)

    return decomposed(call, run)


@rule(aten.rand_like, aten.randn_like)
def like(call: Call, x: Spec, **options: object) -> OpPlan | None:
    if x.loose or not (call.result.dtype.is_floating_point or call.result.dtype.is_complex):
        return None

    def run(x: torch.Tensor, generator: Generator = None, **options: object) -> torch.Tensor:
        result = _empty_like(x, **options)
        parts = torch.view_as_real(result) if result.is_complex() else result
        if call.op.overloadpacket is aten.randn_like:
            _normal(parts, std=math.sqrt(0.5) if result.is_complex() else 1, generator=generator)
        else:
            _uniform(parts, generator=generator)
        return result

    return direct(run)


@rule(aten.bernoulli.default)
def bernoulli(call: Call, p: Spec, **options: object) -> OpPlan | None:
    return None if p.loose else direct(lambda p, **options: _bernoulli(torch.empty_like(p), p, **options))


@rule(aten.native_dropout)
def dropout(call: Call, x: Spec, p: float, train: bool | None) -> OpPlan | None:
    def run(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
        p = 0 if train is False else p
        kept = _chance(x, 1 - p)
        return aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept  # it masks and scales

    return None if x.loose else decomposed(call, run)
