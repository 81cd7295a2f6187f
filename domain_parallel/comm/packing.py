"""Boxes of indices as subscripts, and many boxes of one tensor as one buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._torch import private
from ..devices import is_cpu
from ..layout.cut import Box, Runs, Shape
from ..layout.transfer import box_shape

SMALL_INDEX = 1 << 16  # entries. A larger index is kept only if it is small beside what it packs.
WITHOUT_INDEX_PUT = torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu


def _listed(runs: Runs) -> np.ndarray:
    starts, lengths = (np.array(list(values), np.int64) for values in ((run.start for run in runs), map(len, runs)))
    return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())


def _on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    with private.outside_tracing():
        return torch.from_numpy(array).to(device)


@functools.lru_cache(maxsize=256)
def _kept_indices(runs: Runs, device: torch.device) -> torch.Tensor:
    return _on_device(_listed(runs), device)


def indices(runs: Runs, device: torch.device) -> torch.Tensor:
    """The indices in `runs`, as a tensor that must not be written. A steady step copies none from the host."""
    if len(runs) == 1:
        return torch.arange(runs[0].start, runs[0].stop, device=device)
    return _on_device(_listed(runs), device) if is_cpu(device) else _kept_indices(runs, device)


@functools.lru_cache(maxsize=4096)
def _slices(box: Box) -> tuple[slice, ...] | None:
    return None if any(len(runs) > 1 for runs in box) else tuple(slice(runs[0].start, runs[0].stop) for runs in box)


def subscript(box: Box, device: torch.device) -> tuple[Any, ...]:
    if (slices := _slices(box)) is not None:
        return slices
    if sum(len(runs) > 1 for runs in box) <= 1:
        return tuple(slice(runs[0].start, runs[0].stop) if len(runs) == 1 else indices(runs, device) for runs in box)
    return tuple(indices(runs, device).view(-1, *[1] * (len(box) - dim - 1)) for dim, runs in enumerate(box))


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view with size one in the dims that only repeat, or the tensor itself if it has none."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        if size > 1 and not stride:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


class Packing:
    """Boxes of a tensor, end to end in a flat buffer, each with the `outer` dims outermost.

    The boxes are usually whole in the other dims. Then one index of their points packs them all in a single kernel.
    """

    def __init__(self, boxes: Sequence[Box], outer: Sequence[int]) -> None:
        self.boxes, self.outer = boxes, outer
        self.shapes = [box_shape(box) for box in boxes]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        inner = [dim for dim in range(len(boxes[0]) if boxes else 0) if dim not in outer]
        self._order = [*outer, *inner]
        self._inverse = [self._order.index(dim) for dim in range(len(self._order))] if boxes else []
        self._row: Shape = tuple(self.shapes[0][dim] for dim in inner)
        rows = tuple((range(size),) for size in self._row)
        are_alike = all(tuple(box[dim] for dim in inner) == rows for box in boxes)
        entries = sum(self.sizes) // math.prod(self._row) * len(outer)
        self._is_indexed = len(boxes) > 1 and are_alike and 0 < entries <= max(SMALL_INDEX, sum(self.sizes) // 8)

    def _index_for(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ...] | None:
        fits = self._is_indexed and tuple(tensor.shape[dim] for dim in self._order[len(self.outer) :]) == self._row
        return _points(self, tensor.device) if fits and tensor.dtype not in WITHOUT_INDEX_PUT else None

    def blocks(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Each box as a view of the buffer, with its dims in their own order."""
        parts = zip(buffer.split_with_sizes(self.sizes), self.shapes, strict=True)
        return [part.view([shape[dim] for dim in self._order]).permute(self._inverse) for part, shape in parts]

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        if index := self._index_for(tensor):
            return tensor.permute(self._order)[index].reshape(-1)
        buffer = tensor.new_empty(sum(self.sizes))
        for box, block in zip(self.boxes, self.blocks(buffer), strict=True):
            block.copy_(tensor[subscript(box, tensor.device)])
        return buffer

    def unpack(self, buffer: torch.Tensor, tensor: torch.Tensor, accumulate: bool = False) -> None:
        """Write the boxes into `tensor`, or add them to it."""
        if index := self._index_for(tensor):
            tensor.permute(self._order).index_put_(index, buffer.view(-1, *self._row), accumulate)
            return
        for box, block in zip(self.boxes, self.blocks(buffer), strict=True):
            if accumulate:
                tensor[subscript(box, tensor.device)] += block
            else:
                tensor[subscript(box, tensor.device)] = block


@functools.lru_cache(maxsize=256)
def _points(packing: Packing, device: torch.device) -> tuple[torch.Tensor, ...]:
    """For each outer dim, the index of every point of the boxes."""
    grids = [np.meshgrid(*(_listed(box[dim]) for dim in packing.outer), indexing="ij") for box in packing.boxes]
    return tuple(_on_device(np.concatenate(along, axis=None), device) for along in zip(*grids, strict=True))
