"""What every rank knows of a tensor without looking at its data."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._torch import private
from ..comm.mesh import MeshInfo
from ..layout.cut import Layout, Shape
from ..layout.hints import NO_HINTS, Hints

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


@functools.lru_cache(maxsize=4096)
def _contiguous_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class TensorMeta(NamedTuple):
    """The metadata that the whole tensor would have on one device."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor, device: torch.device | None = None) -> TensorMeta:
        geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return TensorMeta(*geometry, tensor.dtype, device or tensor.device, tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def contiguous(shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorMeta:
        return TensorMeta(tuple(shape), _contiguous_strides(tuple(shape)), 0, dtype, device)

    def meta(self) -> torch.Tensor:
        storage = torch.empty(self.offset + self.span, dtype=self.dtype, device="meta")
        tensor = storage.as_strided(self.shape, self.strides, self.offset)
        private.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor

    @property
    def span(self) -> int:
        """The number of elements in memory from the first to the last."""
        return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.strides == _contiguous_strides(self.shape)

    @property
    def stored(self) -> int:
        """The number of elements, less those that only repeat others."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)


@functools.lru_cache(maxsize=1024)
def may_overlap(a: TensorMeta, b: TensorMeta) -> bool:
    """Whether two views of one storage may have an element in common, at different indices."""
    if a == b or 0 in a.shape or 0 in b.shape:
        return False
    if (a.shape, a.strides, a.dtype) != (b.shape, b.strides, b.dtype):
        return a.dtype != b.dtype or max(a.offset, b.offset) < min(a.offset + a.span, b.offset + b.span)
    shifts = {b.offset - a.offset}  # what is left of it after a whole number of steps along each dim
    for stride, size in sorted(zip(a.strides, a.shape), reverse=True):
        if stride:
            steps = ((shift, n) for shift in shifts for n in (shift // stride, shift // stride + 1, 0))
            shifts = {shift - n * stride for shift, n in steps if abs(n) < size}
    return 0 in shifts


@functools.lru_cache(maxsize=1024)
def copy_form(form: TensorMeta) -> TensorMeta:
    """The form of a copy: dense, with the same order of dims."""
    copy = TensorMeta.of(torch.empty_like(form.meta()), form.device)
    return copy._replace(conj=False, neg=False)


@dataclass(frozen=True, eq=False)
class Spec:
    """Hashed by identity, which keeps plan look-ups cheap. Get one with `spec_of`."""

    form: TensorMeta
    layout: Layout
    mesh: MeshInfo
    deferred: bool  # not computed yet: see `LazyShard`
    loose: bool  # made from plain tensors alone, so a result that is computed from it is plain too
    hints: Hints

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def ndim(self) -> int:
        return len(self.form.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def nbytes(self) -> int:
        return self.layout.numel * self.form.dtype.itemsize

    @functools.cached_property
    def is_scalar(self) -> bool:
        return self.layout.numel == 1

    @functools.cached_property
    def piece_dtype(self) -> torch.dtype:
        return piece_dtype(self.form.dtype, self.layout)

    @functools.cached_property
    def local_shape(self) -> Shape:
        return self.layout.local_shape(self.mesh.me)

    @functools.cached_property
    def held(self) -> bool:
        return self.layout.holds(self.mesh.me)

    @functools.cached_property
    def idle(self) -> bool:
        """Whether this rank holds none of the elements."""
        return 0 in self.local_shape


_interned = functools.lru_cache(maxsize=8192)(Spec)


def spec_of(
    form: TensorMeta,
    layout: Layout,
    mesh: MeshInfo,
    deferred: bool = False,
    loose: bool = False,
    hints: Hints = NO_HINTS,
) -> Spec:
    """A tensor that inherits no hints is its own origin. One that is stored without a cut has none to hand on."""
    if not (layout.splits or deferred):
        hints = NO_HINTS
    elif hints is NO_HINTS:
        hints = Hints.of(layout)
    return _interned(form, layout, mesh, deferred, loose, hints)


@functools.lru_cache(maxsize=4096)
def with_hints(spec: Spec, hints: Hints) -> Spec:
    """The spec with other hints. It keeps those of spectra, which only its own op can know."""
    return spec_of(spec.form, spec.layout, spec.mesh, spec.deferred, spec.loose, hints.with_spectra(spec.hints.spectra))


def piece_dtype(dtype: torch.dtype, layout: Layout) -> torch.dtype:
    """The dtype of a piece. A share of a half-precision sum is wider: it may overflow where the total does not."""
    return _WIDER.get(dtype, dtype) if layout.partial and layout.reduction in ("sum", "product") else dtype


@functools.lru_cache(maxsize=4096)
def dense_spec(layout: Layout, dtype: torch.dtype, device: torch.device, mesh: MeshInfo) -> Spec:
    return spec_of(TensorMeta.contiguous(layout.shape, dtype, device), layout, mesh)


@functools.lru_cache(maxsize=4096)
def plain_spec(
    shape: Shape, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, mesh: MeshInfo
) -> Spec:
    return spec_of(TensorMeta(tuple(shape), strides, 0, dtype, device), mesh.whole(shape), mesh, loose=True)
