"""Reads this rank's slab of a batch."""

from collections.abc import Sequence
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


def read_batch(examples: Examples, indices: Sequence[int], slabs: Slabs, statistics: Statistics) -> Batch:
    with job.together():
        slab = examples.read(indices[slabs.rows(len(indices))], slabs.region(examples.grid))

    def join(values: np.ndarray) -> ShardTensor:
        return slabs.join(np.nan_to_num(values), len(indices), examples.grid)

    return Batch(
        input=join(statistics.input.normalise(slab.input)),
        target=join(statistics.target.normalise(slab.target)),
        known=join(~np.isnan(slab.target)),
        slab=slab,
    )
