"""Reads this rank's slab of a batch: when asked, or while the step before it runs."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .. import ShardTensor
from ..comm import job
from .examples import Block, Examples
from .slabs import Slabs
from .statistics import Statistics


class Batch(NamedTuple):
    input: ShardTensor  # normalised, with zero, the channel's mean, in place of missing values
    target: ShardTensor  # likewise
    known: ShardTensor  # 1 where the target is not missing
    slab: Block  # this rank's piece, in the data's own units
    weight: ShardTensor  # `known`, times the area weights if there are any
    later: tuple["Batch", ...] = ()  # a forecast's further steps: see rollout.py


Piece = tuple[Block, tuple[np.ndarray, ...]]  # a step's slab, and the arrays for input, target, known and weight


def read_batch(examples: Examples, indices: Sequence[int], slabs: Slabs, statistics: Statistics) -> Batch:
    return assemble(reader(examples, indices, slabs, statistics), len(indices), examples, slabs)


def prefetch(
    examples: Examples, batches: Iterable[Sequence[int]], slabs: Slabs, statistics: Statistics
) -> Generator[Batch, None, None]:
    """What `read_batch` gives for each list of indices, read one batch ahead. Closing it ends its thread."""
    thread = ThreadPoolExecutor(1, "prefetch")
    reads = ((thread.submit(reader(examples, own, slabs, statistics)).result, len(own)) for own in batches)
    try:
        waiting = next(reads, None)
        while waiting:
            ready = [assemble(*waiting, examples, slabs)]
            waiting = next(reads, None)
            yield ready.pop()  # no name here keeps a batch alive
    finally:
        thread.shutdown(cancel_futures=True)


def reader(
    examples: Examples, indices: Sequence[int], slabs: Slabs, statistics: Statistics
) -> Callable[[], list[Piece]]:
    """A function that touches no process group, so that any thread may call it."""
    own, region = indices[slabs.rows(len(indices))], slabs.region(examples.grid)
    area = examples.weights(region)

    def read() -> list[Piece]:
        pieces: list[Piece] = []
        for block in examples.read_steps(own, region):
            if pieces and block is pieces[-1][0]:
                pieces.append(pieces[-1])
                continue
            same_input = pieces and block.input is pieces[-1][0].input
            given = pieces[-1][1][0] if same_input else statistics.input.for_model(block.input)
            known = np.isfinite(block.target).astype(np.float32)
            weight = known if area is None else np.multiply(known, area, dtype=np.float32)
            pieces.append((block, (given, statistics.target.for_model(block.target), known, weight)))
        return pieces

    return read


def assemble(read: Callable[[], list[Piece]], size: int, examples: Examples, slabs: Slabs) -> Batch:
    with job.together():
        pieces = read()
    distinct = {id(array): array for _, arrays in pieces for array in arrays}  # steps share what does not change
    tensors = {key: slabs.join(array, size, examples.grid) for key, array in distinct.items()}
    steps = []
    for block, arrays in pieces:
        given, target, known, weight = (tensors[id(array)] for array in arrays)
        steps.append(Batch(given, target, known, block, weight))
    return steps[0]._replace(later=tuple(steps[1:]))
