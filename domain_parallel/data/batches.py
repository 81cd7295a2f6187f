"""Reads this rank's slab of a batch: when asked, or while the step before it runs."""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from ..runtime import job
from .grid.examples import Block, Examples, Part, channels
from .points.samples import Dataset
from .prefetch import read_ahead
from .slabs import Slabs
from .statistics import Statistics, part_size


class Batch(NamedTuple):
    input: Tensor  # normalised, with zero, the channel's mean, in place of missing values
    target: Tensor  # likewise
    weight: Tensor  # 0 where the target is missing, and otherwise 1, or the point's area
    slab: Block  # this rank's piece, in the data's own units. It is read when it is first used.
    later: Sequence["Batch"] = ()  # a forecast's further steps, whose inputs end with what is given: see rollout.py
    present: Tensor | None = None  # with further steps: 0 where the latest frame is missing, and otherwise 1


class LazySlab:
    """Stands for a `Block`. Training never uses it, and so never holds a batch in float64."""

    def __init__(self, blocks: Callable[[], list[Block]], step: int) -> None:
        self._blocks, self._step = blocks, step

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._blocks()[self._step], name)

    def __getitem__(self, index: int) -> Any:
        return self._blocks()[self._step][index]


class _Later(Sequence[Batch]):
    """The further steps of a forecast without targets. There may be thousands, so each is read when it is due."""

    def __init__(self, count: int, batch_of: Callable[[int], Batch]) -> None:
        self._steps, self._batch_of = range(1, count), batch_of

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: Any) -> Any:
        steps = self._steps[index]
        return tuple(map(self._batch_of, steps)) if isinstance(steps, range) else self._batch_of(steps)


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
    first, own = examples.example(indices[0]), indices[slabs.rows(len(indices))]
    region, labelled_steps = slabs.region(first.grid), first.steps if first.labelled else 1
    first.check_size(region)
    shape, area = [part.stop - part.start for part in region], examples.weights_of(own, region)
    most = part_size(len(own) * (first.in_channels + labelled_steps * first.out_channels) * math.prod(shape))
    blocks = functools.cache(lambda: list(examples.read_steps(own, region)))

    def start(slab: np.ndarray) -> Callable[[], Tensor]:
        return slabs.start(slab, len(indices), first.grid)

    def fill(given: np.ndarray, targets: Sequence[np.ndarray], parts_of: Callable[[int], Iterator[Part]]) -> None:
        """Normalise into float32. `given` has the last channels of the input, or all."""
        for row, index in enumerate(own):
            for part in parts_of(index):
                is_target = part.side == "target"
                out, skipped = (targets[part.step], 0) if is_target else (given, first.in_channels - given.shape[1])
                scaler = (statistics.target if is_target else statistics.input).of(part.channels)
                out = out[row, part.channels.start - skipped : part.channels.stop - skipped, part.rows]
                np.divide(part.values.T - scaler.mean, scaler.std, out=out.T)
                del part  # before the next one is read

    def start_given(step: int) -> Callable[[], Tensor]:
        given = np.empty((len(own), channels(first.given), *shape), np.float32)
        fill(given, [], lambda index: examples.given_parts(index, region, most, step))
        _zero_missing(given)
        return start(given)

    inputs = np.empty((len(own), first.in_channels, *shape), np.float32)
    targets = [np.full((len(own), first.out_channels, *shape), np.nan, np.float32) for _ in range(labelled_steps)]
    fill(inputs, targets, lambda index: examples.parts(index, region, most))
    present = start(~np.isnan(inputs[:, : channels(first.state)])) if first.steps > 1 else None
    _zero_missing(inputs)
    given, moves_on = start(inputs), any("t" in field.axes for field in first.given)
    steps, before = [], None
    for step, target in enumerate(targets):
        known = _zero_missing(target)
        if before is None or not np.array_equal(known, before):  # steps share what does not change
            weight, before = start(np.multiply(known, 1 if area is None else area, dtype=np.float32)), known
        steps.append((start_given(step) if step and moves_on else given, start(target), weight))

    def finish() -> Batch:
        batch, *later = (
            Batch(given(), target(), weight(), cast(Block, LazySlab(blocks, step)))
            for step, (given, target, weight) in enumerate(steps)
        )

        def unlabelled(step: int) -> Batch:
            return batch._replace(input=start_given(step)()) if moves_on else batch

        rest = tuple(later) if len(steps) == first.steps else _Later(first.steps, unlabelled)
        return batch._replace(later=rest, present=present() if present else None)

    return finish


def _zero_missing(values: np.ndarray) -> np.ndarray:
    """Return which values were known."""
    missing = np.isnan(values)
    np.copyto(values, 0, where=missing)
    return np.logical_not(missing, out=missing)


def flattened(batch: Batch) -> Batch:
    """Make one axis of a grid's points."""
    if batch.input.dim() == 3:
        return batch
    later = _Later(len(batch.later) + 1, lambda step: flattened(batch.later[step - 1]))
    return batch._replace(
        input=batch.input.flatten(2),
        target=batch.target.flatten(2),
        weight=batch.weight.flatten(2),
        later=tuple(later) if isinstance(batch.later, tuple) else later,
        present=None if batch.present is None else batch.present.flatten(2),
    )


def blank_batch(
    examples: Examples, size: int, grid: Sequence[int], tensor: Callable[[tuple[int, ...]], Tensor]
) -> Batch:
    """Make a batch without a slab, of tensors that `tensor` makes from their shapes."""
    given, wanted = ((size, n, *grid) for n in (examples.in_channels, examples.out_channels))
    first = Batch(tensor(given), tensor(wanted), tensor(wanted), Block(np.empty(0), np.empty(0), 0.0))
    later = tuple(first._replace(target=tensor(wanted), weight=tensor(wanted)) for _ in range(1, examples.steps))
    return first._replace(later=later, present=tensor((size, channels(examples.state), *grid)) if later else None)
