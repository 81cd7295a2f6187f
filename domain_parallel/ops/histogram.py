"""Histograms. Each rank counts its piece into the same bins, and the counts are a pending sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..layout.propagation import project
from ..layout.recut import vacate
from ..tensor.base import spec, wrap_piece
from ..tensor.spec import Spec
from .common import aten, labels, piece_of, whole_of

Tensor = torch.Tensor
Kernel = Callable[[Tensor, Tensor | None], Tensor]  # from samples, one to a row, and their weights to the counts


def _counts(call: Call, x: Tensor, weight: Tensor | None, kernel: Kernel) -> Tensor:
    """The last dim of `x` has a sample's coordinates. Idle ranks run the kernel too, so that all raise its errors."""
    mesh, layout = call.mesh, vacate(spec(x).layout.complete, [x.ndim - 1])
    if weight is not None and weight.shape != x.shape[:-1]:
        raise RuntimeError(f"{call.op}: samples of shape {tuple(x.shape[:-1])} have weights of {tuple(weight.shape)}")
    if weight is not None:
        weight = piece_of(weight, project(layout, labels(weight.ndim), tuple(weight.shape)), mesh).reshape(-1)
    counts = kernel(piece_of(x, layout, mesh).reshape(-1, x.shape[-1]), weight)
    return wrap_piece(counts, mesh.whole(counts.shape).with_partial(layout.split_axes), mesh)


def _range(call: Call, x: Tensor, given: Sequence[float] | None) -> Sequence[float]:
    """The lowest and the highest value of each coordinate, unless they are `given`."""
    if given is not None:
        return given
    dims = list(range(x.ndim - 1))
    return whole_of(torch.stack([x.amin(dims), x.amax(dims)], 1), call.mesh).flatten().tolist()


def _density(counts: Tensor, edges: Sequence[Tensor]) -> Tensor:
    density = counts / counts.sum()
    for dim, borders in enumerate(edges):
        density = density / borders.diff().view(-1, *[1] * (len(edges) - dim - 1))
    return density


def _edges(call: Call, x: Tensor, bins: Sequence[int], range: Sequence[float] | None = None, **_: Any) -> list[Tensor]:
    nothing = torch.empty(0, x.shape[-1], dtype=x.dtype, device=x.device)
    return aten._histogramdd_bin_edges(nothing, bins, range=_range(call, x, range))


def _between(
    call: Call, x: Tensor, edges: Sequence[Tensor], weight: Tensor | None = None, density: bool = False
) -> Tensor:
    edges = [whole_of(borders, call.mesh) for borders in edges]
    counts = _counts(call, x, weight, lambda own, weight: aten._histogramdd_from_bin_tensors(own, edges, weight=weight))
    return _density(counts, edges) if density else counts


def _in_equal_bins(
    call: Call,
    x: Tensor,
    bins: Sequence[int],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:
    ends = _range(call, x, range)
    counts = _counts(call, x, weight, lambda own, w: aten._histogramdd_from_bin_cts(own, bins, range=ends, weight=w))
    return _density(counts, _edges(call, x, bins, ends)) if density else counts


def _histogram(call: Call, x: Tensor, bins: int | Tensor = 100, **options: Any) -> tuple[Tensor, Tensor]:
    x = x.unsqueeze(-1)
    if isinstance(bins, Tensor):
        return _between(call, x, [bins], **options), whole_of(bins, call.mesh).clone()
    options["range"] = _range(call, x, options.get("range"))
    return _in_equal_bins(call, x, [bins], **options), _edges(call, x, [bins], options["range"])[0]


def _histc(call: Call, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    x = x.unsqueeze(-1)
    ends = _range(call, x, None if low == high else (low, high))
    return _counts(call, x, None, lambda own, _: torch.histc(own, bins, *ends))


HISTOGRAMS: dict[Any, Callable[..., Any]] = {
    aten.histc.default: _histc,
    aten.histogram.bin_ct: _histogram,
    aten.histogram.bins_tensor: _histogram,
    aten._histogramdd_bin_edges.default: _edges,
    aten._histogramdd_from_bin_cts.default: _in_equal_bins,
    aten._histogramdd_from_bin_tensors.default: _between,
}


@rule(*HISTOGRAMS)
def histogram(call: Call, x: Spec, *args: Any, **kwargs: Any) -> OpPlan | None:
    if "histogramdd" in call.op.name() and (x.ndim < 2 or not vacate(x.layout, [x.ndim - 1]).splits):
        return None
    if not x.ndim or not x.layout.splits or call.mesh.outside:
        return None
    return direct(lambda *args, **kwargs: HISTOGRAMS[call.op](call, *args, **kwargs))
