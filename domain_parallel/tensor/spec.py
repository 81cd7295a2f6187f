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
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        storage = torch.empty(self.offset + span, dtype=self.dtype, device="meta")
        tensor = storage.as_strided(self.shape, self.strides, self.offset)
        private.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor

    @property
    def is_contiguous(self) -> bool:
        return self.strides == _contiguous_strides(self.shape)

    @property
    def stored(self) -> int:
        """The number of elements, less those that only repeat others."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)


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


def spec_of(form: TensorMeta, layout: Layout, mesh: MeshInfo, deferred: bool = False, loose: bool = False) -> Spec:
    return _interned(form, layout, mesh, deferred, loose)


@functools.lru_cache(maxsize=4096)
def dense_spec(layout: Layout, dtype: torch.dtype, device: torch.device, mesh: MeshInfo) -> Spec:
    return spec_of(TensorMeta.contiguous(layout.shape, dtype, device), layout, mesh)


@functools.lru_cache(maxsize=4096)
def plain_spec(
    shape: Shape, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, mesh: MeshInfo
) -> Spec:
    return spec_of(TensorMeta(tuple(shape), strides, 0, dtype, device), mesh.whole(shape), mesh, loose=True)
