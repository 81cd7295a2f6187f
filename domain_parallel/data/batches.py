"""Reads this rank's slab of a batch: when asked, or while the step before it runs."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..runtime import job
from .grid.examples import Block, Examples
from .points.samples import Dataset
from .prefetch import read_ahead
from .slabs import Slabs
from .statistics import Statistics


class Batch(NamedTuple):
    input: Tensor  # normalised, with zero, the channel's mean, in place of missing values
    target: Tensor  # likewise
    weight: Tensor  # 0 where the target is missing, and otherwise 1, or the point's area
    slab: Block  # this rank's piece, in the data's own units
    later: tuple["Batch", ...] = ()  # a forecast's further steps: see rollout.py
    present: Tensor | None = None  # with further steps: 0 where the latest frame is missing, and otherwise 1


class CloudGroup(NamedTuple):
    """Those of a replica's samples of a batch that have one number of points."""

    batch: Batch  # with tensors (sample, channel, point) on the mesh of the replica
    indices: Sequence[int]
    weight: float  # of its mean loss, given that gradients are averaged; 0 if it only keeps the replica in step


def read_batch(examples: Dataset, indices: Sequence[int], slabs: Slabs, statistics: Statistics) -> Batch:
    with job.together():
        finish = start_batch(examples, indices, slabs, statistics)
    return finish()


def prefetch(
    examples: Dataset, batches: Iterable[Sequence[int]], slabs: Slabs, statistics: Statistics
) -> Generator[Batch, None, None]:
    """Yield what `read_batch` gives for each list of indices, read one batch ahead. Closing it ends its thread."""
    return read_ahead(lambda indices: start_batch(examples, indices, slabs, statistics), batches)


def start_batch(examples: Dataset, indices: Sequence[int], slabs: Slabs, statistics: Statistics) -> Callable[[], Batch]:
    """Read and begin to upload this rank's slab, in any thread. The main thread then calls what this returns."""
    first = examples.example(indices[0])
    region = slabs.region(first.grid)
    area = first.weights(region)

    def start(slab: np.ndarray) -> Callable[[], Tensor]:
        return slabs.start(slab, len(indices), first.grid)

    steps, before = [], None
    for block in examples.read_steps(indices[slabs.rows(len(indices))], region):
        if before is None or block.input is not before.input:  # steps share what does not change
            given = start(statistics.input.for_model(block.input))
        if block is not before:
            target = start(statistics.target.for_model(block.target))
            weight = start(np.multiply(np.isfinite(block.target), 1 if area is None else area, dtype=np.float32))
        steps.append((given, target, weight, block))
        before = block
    present = start(np.isfinite(block.offset)) if len(steps) > 1 else None

    def finish() -> Batch:
        batch, *later = (Batch(given(), target(), weight(), block) for given, target, weight, block in steps)
        return batch._replace(later=tuple(later), present=present() if present else None)

    return finish


def start_groups(
    clouds: Dataset, indices: Sequence[int], slabs: Slabs, replica: Slabs, statistics: Statistics
) -> Callable[[], list[CloudGroup]]:
    """Start this replica's groups, which `replica` cuts. All get equally many, since a forward pass may send."""
    points = {index: math.prod(clouds.example(index).grid) for index in indices}

    def by_size(share: Sequence[int]) -> list[list[int]]:
        return [[index for index in share if points[index] == n] for n in dict.fromkeys(map(points.get, share))]

    groups = [by_size(indices[start:stop]) for start, stop in pairwise(slabs.cut(0, len(indices)))]
    own = [(group, len(group) * len(groups) / len(indices)) for group in groups[slabs.place(0)]]
    own += [([min(indices, key=points.__getitem__)], 0.0)] * (max(map(len, groups)) - len(own))
    started = [start_batch(clouds, group, replica, statistics) for group, _ in own]

    def as_points(batch: Batch) -> Batch:
        return Batch(batch.input.flatten(2), batch.target.flatten(2), batch.weight.flatten(2), batch.slab)

    return lambda: [CloudGroup(as_points(finish()), *group) for finish, group in zip(started, own)]


def blank_batch(
    examples: Examples, size: int, grid: Sequence[int], tensor: Callable[[tuple[int, ...]], Tensor]
) -> Batch:
    """Make a batch without a slab, of tensors that `tensor` makes from their shapes."""
    given, wanted = ((size, n, *grid) for n in (examples.in_channels, examples.out_channels))
    first = Batch(tensor(given), tensor(wanted), tensor(wanted), Block(np.empty(0), np.empty(0), 0.0))
    later = tuple(first._replace(target=tensor(wanted), weight=tensor(wanted)) for _ in range(1, examples.steps))
    return first._replace(later=later, present=tensor(wanted) if later else None)
