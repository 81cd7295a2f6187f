"""What planning costs on a large mesh, and whether the caches stay bounded. One process plays one rank."""

from __future__ import annotations

import gc
import itertools
import time

import torch
import torch.nn.functional as F

import domain_parallel as dp
from domain_parallel.comm import transport
from domain_parallel.comm.mesh import playing


class Silent(transport.Transport):
    def start(self, round: transport.Round) -> None:
        for _, buffer in round.receives:
            buffer.zero_()

    def wait(self, round: transport.Round, handle: None) -> None:
        pass


def _ops(x: torch.Tensor) -> torch.Tensor:
    x = F.group_norm(F.conv2d(x, torch.ones(2, 2, 3, 3), padding=1), 1)
    x = F.interpolate(F.max_pool2d(x, 2), scale_factor=2.0, mode="bilinear")
    return F.pad(x[:, :, 2:] - x[:, :, :-2], (0, 0, 1, 1)).roll(1, 2)


def seconds_to_plan(ranks: int) -> float:
    """The first run, forward and backward, of a few ops with halos. A rank holds eight rows."""
    with playing(ranks // 2, (ranks,), ("domain",)) as mesh, transport.using(Silent()):
        x = dp.shard(torch.ones(1, 2, 8 * ranks, 4), mesh, 2).requires_grad_()
        start = time.process_time()
        _ops(x).sum().backward()
        return time.process_time() - start


def objects_held(checkpoints: list[int]) -> list[int]:
    """The number of Python objects alive after so many steps, each on a shape that no step before it had."""
    counts = []
    with playing(0, (2,), ("domain",)) as mesh, transport.using(Silent()):
        for start, stop in itertools.pairwise([0, *checkpoints]):
            for step in range(start, stop):
                x = dp.shard(torch.ones(4 + step // 100, 1 + step % 100), mesh, 0).requires_grad_()
                (x[1:] * x[:-1]).tanh().mean().backward()
            gc.collect()
            counts.append(len(gc.get_objects()))
    return counts
