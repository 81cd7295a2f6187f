"""What planning costs on a large mesh, and whether the caches stay bounded. One process plays one rank."""

from __future__ import annotations

import gc
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from domain_parallel.models import Transolver

import domain_parallel as dp
from domain_parallel.comm import transport
from domain_parallel.comm.mesh import playing


class Silent(transport.Transport):
    """Sends nothing. A rank receives zeros, or if it `echoes`, what it has sent."""

    def __init__(self, echoes: bool = False) -> None:
        super().__init__()
        self.echoes = echoes

    def start(self, round: transport.Round) -> None:
        for _, buffer in round.receives:
            if not self.echoes:
                buffer.zero_()
            elif round.sends:
                buffer.copy_(round.sends[0][1])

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


def cost_of_new_counts(points: int, steps: int = 21) -> float:
    """A Transolver's step on a number of points that no step before it had, against one on a fixed number."""
    with playing(0, (2,), ("domain",)) as mesh, transport.using(Silent(echoes=True)):
        model = dp.parallelize(Transolver(3, 1, 3), mesh)
        optimizer = torch.optim.AdamW(model.parameters())

        def seconds(count: int) -> float:
            x = dp.shard(torch.rand(1, count, 3), mesh, 1)
            start = time.thread_time()
            optimizer.zero_grad()
            model(x, x).square().mean().backward()
            optimizer.step()
            return time.thread_time() - start

        return statistics.median(seconds(points + 1 + step) / seconds(points) for step in range(steps))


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
