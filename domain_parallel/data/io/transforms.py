"""Arrays made of other arrays. Reading a block of one reads only what that block needs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from .arrays import LazyArray, Limit, Region, missing


def put(items: Sequence, axis: int, *new: object) -> tuple:
    """Return `items` with the one at `axis` replaced, or taken out."""
    return (*items[:axis], *new, *items[axis + 1 :])


def kept_whole(array: LazyArray, size: int, what: str, limit: Limit) -> LazyArray:
    """Load all `size` bytes when the array is first used, and keep them."""
    Limit(limit.gigabytes).keep(size, what)

    @functools.cache
    def values() -> np.ndarray:
        limit.keep(size, what)
        return array.read((slice(None),) * len(array.shape))

    return replace(array, read=lambda region: values()[region])


def transposed(array: LazyArray, order: Sequence[int]) -> LazyArray:
    back = np.argsort(order)
    return replace(
        array,
        shape=tuple(array.shape[i] for i in order),
        read=lambda region: array.read(tuple(region[i] for i in back)).transpose(order),
        dims=array.dims and tuple(array.dims[i] for i in order),
        axes=array.axes and "".join(array.axes[i] for i in order),
        chunks=array.chunks and tuple(array.chunks[i] for i in order),
    )


def mirror(part: slice, size: int) -> slice:
    start, stop, _ = part.indices(size)
    return slice(size - stop, size - start)


def flipped(array: LazyArray, dim: str) -> LazyArray:
    axis, coordinate = (array.dims or ()).index(dim), array.coordinates[dim]
    return replace(
        array,
        read=lambda region: np.flip(array.read(put(region, axis, mirror(region[axis], array.shape[axis]))), axis),
        coordinates={**array.coordinates, dim: replace(coordinate, values=coordinate.values[::-1])},
        flipped=dim,
    )


def with_axis(array: LazyArray, axis: int, letter: str, dim: str) -> LazyArray:
    """Insert an axis of size one."""
    return replace(
        array,
        shape=(*array.shape[:axis], 1, *array.shape[axis:]),
        read=lambda region: np.expand_dims(array.read(put(region, axis)), axis),
        dims=array.dims and (*array.dims[:axis], dim, *array.dims[axis:]),
        axes=array.axes and array.axes[:axis] + letter + array.axes[axis:],
        chunks=array.chunks and (*array.chunks[:axis], 1, *array.chunks[axis:]),
    )


def without_axis(array: LazyArray, axis: int, index: int = 0) -> LazyArray:
    """Take one element along an axis."""
    return replace(
        array,
        shape=put(array.shape, axis),
        read=lambda region: array.read((*region[:axis], slice(index, index + 1), *region[axis:])).squeeze(axis),
        dims=array.dims and put(array.dims, axis),
        axes=array.axes and "".join(put(array.axes, axis)),
        chunks=array.chunks and put(array.chunks, axis),
        coordinates={dim: own for dim, own in array.coordinates.items() if dim in put(array.dims or (), axis)},
    )


def runs(indices: np.ndarray) -> list[slice]:
    """Split ascending indices where they skip one."""
    return [slice(run[0], run[-1] + 1) for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)]


def taken(array: LazyArray, axis: int, indices: np.ndarray) -> LazyArray:
    """Take these elements along an axis, with their labels."""

    def read(region: Region) -> np.ndarray:
        distinct, back = np.unique(indices[region[axis]], return_inverse=True)
        blocks = [array.read(put(region, axis, run)) for run in runs(distinct)]
        block = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)
        return block if np.array_equal(back, np.arange(len(back))) else block.take(back, axis)

    coordinates = dict(array.coordinates)
    if array.dims and (old := array.coordinate(axis)):
        coordinates[array.dims[axis]] = replace(old, values=old.values[indices])
    return replace(array, shape=put(array.shape, axis, len(indices)), read=read, coordinates=coordinates)


def padded(array: LazyArray, axis: int, size: int) -> LazyArray:
    """Fill an axis up with missing values."""
    rest = missing(put(array.shape, axis, size - array.shape[axis]))
    return concatenated([array, rest], axis) if size > array.shape[axis] else array


def broadcast(array: LazyArray, shape: tuple[int, ...]) -> LazyArray:
    """Repeat the array along its axes of size one."""

    def read(region: Region) -> np.ndarray:
        block = array.read(tuple(part if n > 1 else slice(0, 1) for part, n in zip(region, array.shape)))
        return np.broadcast_to(block, [len(range(n)[part]) for part, n in zip(region, shape)])

    return replace(array, shape=shape, read=read)


def concatenated(arrays: Sequence[LazyArray], axis: int) -> LazyArray:
    edges = [0, *accumulate(array.shape[axis] for array in arrays)]

    def read(region: Region) -> np.ndarray:
        start, stop, _ = region[axis].indices(edges[-1])
        blocks = [
            array.read(put(region, axis, slice(max(start, low) - low, min(stop, high) - low)))
            for array, (low, high) in zip(arrays, pairwise(edges))
            if low < stop and start < high
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)

    return replace(arrays[0], shape=put(arrays[0].shape, axis, edges[-1]), read=read)


def block_means(array: LazyArray, axes: Sequence[int], size: int) -> LazyArray:
    """Give each point the mean of the known values in its block of `size` points along each of `axes`."""

    def read(region: Region) -> np.ndarray:
        wanted = {axis: np.arange(*region[axis].indices(array.shape[axis])) // size for axis in axes}
        for axis, blocks in wanted.items():
            region = put(region, axis, slice(blocks[0] * size, min((blocks[-1] + 1) * size, array.shape[axis])))
        sums = np.array(array.read(region), dtype=np.float64)
        counts = np.isfinite(sums)
        sums[~counts] = 0
        for axis in axes:
            starts = np.arange(0, sums.shape[axis], size)
            sums, counts = np.add.reduceat(sums, starts, axis), np.add.reduceat(counts, starts, axis, dtype=np.int32)
        means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
        for axis, blocks in wanted.items():
            means = means.take(blocks - blocks[0], axis)
        return means

    return replace(array, read=read)


def repeated(array: LazyArray, sizes: Mapping[int, int], factor: int) -> LazyArray:
    """Turn each point into a block of `factor` along the axes in `sizes`, and interpolate their coordinates."""

    def read(region: Region) -> np.ndarray:
        wanted = {axis: np.arange(*region[axis].indices(size)) // factor for axis, size in sizes.items()}
        for axis, blocks in wanted.items():
            region = put(region, axis, slice(blocks[0], blocks[-1] + 1))
        values = array.read(region)
        for axis, blocks in wanted.items():
            values = values.take(blocks - blocks[0], axis)
        return values

    coordinates = dict(array.coordinates)
    for axis, size in sizes.items():
        if array.dims and (old := coordinates.pop(array.dims[axis], None)) and old.is_numeric and len(old.values) > 1:
            starts, points = np.arange(0, size, factor), np.arange(size)
            centres, values = (starts + np.minimum(starts + factor, size) - 1) / 2, old.values.astype(np.float64)
            left = np.clip(np.searchsorted(centres, points) - 1, 0, len(centres) - 2)
            slopes = np.diff(values) / np.diff(centres)
            coordinates[array.dims[axis]] = replace(old, values=values[left] + (points - centres[left]) * slopes[left])
    scalars = {name: companion for name, companion in array.companions.items() if not companion.shape}
    shape = tuple(sizes.get(axis, n) for axis, n in enumerate(array.shape))
    return replace(array, shape=shape, read=read, coordinates=coordinates, companions=scalars, reordered={})
