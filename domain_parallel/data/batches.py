"""Reads this rank's slab of a batch: when asked, or while the step before it runs."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..runtime import job
from .grid.examples import Block, Examples
from .prefetch import Upload
from .slabs import Slabs
from .statistics import Statistics


class Batch(NamedTuple):
    input: Tensor  # normalised, with zero, the channel's mean, in place of missing values
    target: Tensor  # likewise
    weight: Tensor  # 0 where the target is missing, and otherwise 1, or the point's area
    slab: Block  # this rank's piece, in the data's own units
    later: tuple["Batch", ...] = ()  # a forecast's further steps: see rollout.py
    present: Tensor | None = None  # with further steps: 0 where the latest frame is missing, and otherwise 1


# A step's slab, and its input, target and weight. A first step that others follow also has `present`.
Piece = tuple[Block, tuple[Upload, ...]]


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
        start = slabs.uploader.start
        for block in examples.read_steps(own, region):
            if pieces and block is pieces[-1][0]:
                pieces.append(pieces[-1])
                continue
            same_input = pieces and block.input is pieces[-1][0].input
            given = pieces[-1][1][0] if same_input else start(statistics.input.for_model(block.input))
            weight = np.multiply(np.isfinite(block.target), 1 if area is None else area, dtype=np.float32)
            pieces.append((block, (given, start(statistics.target.for_model(block.target)), start(weight))))
        if len(pieces) > 1:
            first, uploads = pieces[0]
            pieces[0] = first, (*uploads, start(np.isfinite(first.offset)))
        return pieces

    return read


def assemble(read: Callable[[], list[Piece]], size: int, examples: Examples, slabs: Slabs) -> Batch:
    with job.together():
        pieces = read()
    distinct = dict.fromkeys(upload for _, uploads in pieces for upload in uploads)  # steps share what does not change
    local = {upload: upload() for upload in distinct}
    tensors = {upload: slabs.wrap(piece, (size, piece.shape[1], *examples.grid)) for upload, piece in local.items()}
    steps = []
    for block, uploads in pieces:
        given, target, weight, *present = (tensors[upload] for upload in uploads)
        steps.append(Batch(given, target, weight, block, present=present[0] if present else None))
    return steps[0]._replace(later=tuple(steps[1:]))


def blank_batch(examples: Examples, size: int, tensor: Callable[[tuple[int, ...]], Tensor]) -> Batch:
    """A batch of tensors that `tensor` makes from their shapes, and without a slab."""
    given, wanted = ((size, n, *examples.grid) for n in (examples.in_channels, examples.out_channels))
    first = Batch(tensor(given), tensor(wanted), tensor(wanted), Block(np.empty(0), np.empty(0), 0.0))
    later = tuple(first._replace(target=tensor(wanted), weight=tensor(wanted)) for _ in range(1, examples.steps))
    return first._replace(later=later, present=tensor(wanted) if later else None)
