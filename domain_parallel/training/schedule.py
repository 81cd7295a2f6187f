"""The examples and the learning rate of each step. Neither depends on the mesh, nor on where a run is stopped."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

LONGEST_WARMUP = 50


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int

    def learning_rate(self, step: int) -> float:
        """Warm up linearly and decay as a cosine, over steps that count from 1."""
        warmup = min(LONGEST_WARMUP, self.steps / 10)
        return self.peak * min(1, step / warmup) * (1 + math.cos(math.pi * (step - 1) / self.steps)) / 2


def batches(examples: int, batch_size: int, seed: int, taken: int = 0) -> Iterator[list[int]]:
    """Yield epoch after epoch of shuffled indices, but for the first `taken` batches. An epoch's last may be short."""
    first, within = divmod(taken, math.ceil(examples / batch_size))
    for epoch in itertools.count(first):
        order = np.random.default_rng([seed, epoch]).permutation(examples)
        for start in range(within * batch_size if epoch == first else 0, examples, batch_size):
            yield order[start : start + batch_size].tolist()
