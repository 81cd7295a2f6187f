"""Random chains of views, writes and reductions, with every alias kept and compared at the end."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import CUTS, Input, check


def refactored(rng, shape):
    rest, sizes = math.prod(shape), []
    for _ in range(rng.randrange(4)):
        sizes.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= sizes[-1]
    return [*sizes, rest]


def step(rng, tensors):
    x = rng.choice(tensors)
    if x.ndim == 0:
        return x[None]
    dim = rng.randrange(x.ndim)
    size = x.shape[dim]
    start = rng.randrange(size)
    partners = [y for y in tensors if y.numel() == x.numel()]
    return rng.choice(
        [
            lambda: x.reshape(refactored(rng, x.shape)),
            lambda: x.flatten(dim),
            lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
            lambda: x[(slice(None),) * dim + (slice(start // 2, None, rng.randint(1, 3)),)],
            lambda: x.select(dim, start),
            lambda: x.unsqueeze(dim),
            lambda: x.mul_(-0.5),
            lambda: x.add_(rng.choice(partners).reshape(x.shape) * 0.5),
            lambda: x.narrow(dim, start, 1).copy_(x.mean(dim, keepdim=True)),
            lambda: x - rng.choice(partners).reshape(x.shape),
            lambda: x.sum(dim) * 0.5,
            lambda: x.clone().softmax(dim) * 2,
            lambda: x.roll(start, dim).flip(0),
            lambda: torch.cat([x, x.narrow(dim, start, 1)], dim),
            lambda: F.pad(x, (1, 2)),
            lambda: x.new_zeros(2, *x.shape).add(x),
            lambda: x @ torch.arange(x.shape[-1] * 3.0, dtype=x.dtype).cos().view(-1, 3),
        ]
    )()


def run_programs(cut, seeds):
    for seed in seeds:

        def program(x, y, seed=seed):
            rng, tensors = random.Random(seed), [x * 1, y * 1]
            for _ in range(12):
                tensors.append(step(rng, tensors))
            return tensors

        rng = random.Random(seed)
        shape = tuple(rng.choice([1, 2, 3, 4, 6, 9]) for _ in range(3))
        try:
            check(
                program, [Input(shape, tuple(rng.sample(range(3), 2)), reverse) for reverse in (False, True)], cut, True
            )
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("cut", CUTS)
def test_random_programs(ranks, cut):
    ranks.run(run_programs, cut, range(25))
