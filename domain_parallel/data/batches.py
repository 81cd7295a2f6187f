"""Reads this rank's slab of a batch: when asked, or while the step before it runs."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..comm import job
from .examples import Block, Examples
from .slabs import Slabs
from .statistics import Statistics


class Batch(NamedTuple):
    input: Tensor  # normalised, with zero, the channel's mean, in place of missing values
    target: Tensor  # likewise
    weight: Tensor  # 0 where the target is missing, and otherwise 1, or the point's area
    slab: Block  # this rank's piece, in the data's own units
    later: tuple["Batch", ...] = ()  # a forecast's further steps: see rollout.py
    present: Tensor | None = None  # with further steps: 0 where the latest frame is missing, and otherwise 1


Piece = tuple[Block, tuple[np.ndarray, ...]]  # a step's slab, and the arrays for input, target and weight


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
            weight = np.multiply(np.isfinite(block.target), 1 if area is None else area, dtype=np.float32)
            pieces.append((block, (given, statistics.target.for_model(block.target), weight)))
        return pieces

    return read


def assemble(read: Callable[[], list[Piece]], size: int, examples: Examples, slabs: Slabs) -> Batch:
    with job.together():
        pieces = read()
    distinct = {id(array): array for _, arrays in pieces for array in arrays}  # steps share what does not change
    tensors = {key: slabs.join(array, size, examples.grid) for key, array in distinct.items()}
    steps = []
    for block, arrays in pieces:
        given, target, weight = (tensors[id(array)] for array in arrays)
        steps.append(Batch(given, target, weight, block))
    present = slabs.join(np.isfinite(steps[0].slab.offset), size, examples.grid) if steps[1:] else None
    return steps[0]._replace(later=tuple(steps[1:]), present=present)


def blank_batch(examples: Examples, size: int, tensor: Callable[[tuple[int, ...]], Tensor]) -> Batch:
    """A batch of tensors that `tensor` makes from their shapes, and without a slab."""
    given, wanted = ((size, n, *examples.grid) for n in (examples.in_channels, examples.out_channels))
    first = Batch(tensor(given), tensor(wanted), tensor(wanted), Block(np.empty(0), np.empty(0), 0.0))
    later = tuple(first._replace(target=tensor(wanted), weight=tensor(wanted)) for _ in range(1, examples.steps))
    return first._replace(later=later, present=tensor(wanted) if later else None)
