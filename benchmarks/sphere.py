"""torch-harmonics at 361 x 720 on ranks against one process. Run it on a quiet machine: python benchmarks/sphere.py

It needs the `sphere` extra, and writes its table into docs/benchmarks.md.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch_harmonics as th
import torch_harmonics.distributed as thd
from measure import Failure, Team, hardware, interleaved, peak_bytes, ratio, table, write_between_markers
from torch import Tensor, nn
from torch_harmonics.examples.models import SphericalFourierNeuralOperator

import domain_parallel as dp

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
ROWS, WIDTH = 361, 64
WORK = {"transforms": "Transform and inverse", "sfno": "SFNO", "disco": "DISCO convolution"}
PLAIN, EAGER, CAPTURED, THEIRS = "plain", "eager", "captured", "theirs"


def build(work: str, grid: tuple[int, int], theirs: bool) -> tuple[nn.Module, int]:
    """The model, and the channels of its input."""
    if work == "sfno":
        return SphericalFourierNeuralOperator(grid, in_chans=8, out_chans=8, embed_dim=WIDTH), 8
    if work == "disco":
        kind = thd.DistributedDiscreteContinuousConvS2 if theirs else th.DiscreteContinuousConvS2
        return kind(8, 8, grid, grid, (3, 3)), 8
    kinds = (thd.DistributedRealSHT, thd.DistributedInverseRealSHT) if theirs else (th.RealSHT, th.InverseRealSHT)
    return nn.Sequential(*(kind(*grid, lmax=grid[0] // 2).float() for kind in kinds)), WIDTH


def own(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, dp.ShardTensor) else tensor


class Step:
    """Forward and backward, with the gradient of the input."""

    def __init__(self, work: str, rows: int, way: str) -> None:
        grid = rows, 2 * (rows - 1)
        if way == THEIRS and not thd.is_initialized():
            thd.init(dist.group.WORLD, None)
        self.model, channels = build(work, grid, way == THEIRS)
        x = torch.randn(1, channels, *grid, generator=torch.Generator().manual_seed(0))
        self.count, self.way = x.numel(), way
        if way == THEIRS:
            x = thd.split_tensor_along_dim(x, 2, dist.get_world_size())[dist.get_rank()].clone()
        elif way != PLAIN:
            mesh = dp.init_mesh(device_type="cpu")
            self.model, x = dp.parallelize(self.model, mesh, split="auto"), dp.shard(x, mesh, 2)
        self.x, model, count = x.requires_grad_(), self.model, self.count

        def passes(x: Tensor) -> Tensor:
            (loss := model(x).square().sum() / count).backward()
            return loss.detach()

        self.passes = dp.capture(passes) if way == CAPTURED else passes
        for _ in range(3 if way == CAPTURED else 1):
            self()

    def __call__(self) -> None:
        self.model.zero_grad()
        self.x.grad = None
        with dp.strict():
            self.loss = self.passes(self.x).item()


def loss_of(step: Step) -> float:
    return step.loss


def held(step: Step) -> int:
    """The peak in bytes, with the tables, the weights, their gradients and the input."""
    step.model.zero_grad()
    step.x.grad = None
    return peak_bytes(step) + sum(own(t).nbytes for t in (step.x, *step.model.parameters(), *step.model.buffers()))


def row(work: str, rows: int, rounds: int) -> list[str]:
    ways = [PLAIN, CAPTURED, EAGER] + [THEIRS] * (work != "sfno")
    teams, cells = {way: Team(2) for way in ways}, {THEIRS: ""}
    try:
        for way in ways:
            try:
                teams[way].prepare(Step, work, rows, way)
            except Failure as failure:
                if way != THEIRS:
                    raise
                cells[way] = f"fails: {str(failure).strip().splitlines()[-1][:80]}"
                del teams[way]
        expected = teams[PLAIN].apply(loss_of)[0]
        for way, team in teams.items():
            found = team.apply(loss_of)
            if not math.isclose(sum(found) if way == THEIRS else found[0], expected, rel_tol=1e-3):
                raise AssertionError(f"{work}, {way}: the loss is not that of one process")
        times = interleaved(teams, rounds)
        cells |= {way: f"{ratio(times[PLAIN], times[way]) / 2:.2f}" for way in teams}
        alone, two = (max(teams[way].apply(held)) for way in (PLAIN, EAGER))
        theirs = f"{max(teams[THEIRS].apply(held)) / alone:.2f}" if THEIRS in teams else ""
    finally:
        for team in teams.values():
            team.close()
    with Team(4) as team:
        team.prepare(Step, work, rows, EAGER)
        four = max(team.apply(held))
    one = f"{sorted(times[PLAIN])[rounds // 2]:.2f} s, {alone / 2**20:,.0f} MiB"
    return [
        WORK[work],
        one,
        *map(cells.get, (CAPTURED, EAGER, THEIRS)),
        f"{two / alone:.2f}",
        f"{four / alone:.2f}",
        theirs,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS, help="only the default size is written to the manual")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.rows < 25 or options.rounds < 1:
        parser.error("--rows must be at least 25, and --rounds at least 1")
    head = ["Work", "One process", "Efficiency, captured", "Eager", "Its own twin"]
    head += ["Memory, two ranks", "Four ranks", "Its own twin, two ranks"]
    rows = [row(work, options.rows, options.rounds) for work in WORK]
    print(text := f"{table(head, rows)}\n\nMeasured on {hardware()}, with torch-harmonics {th.__version__}.")
    if options.rows == ROWS:
        write_between_markers(PAGE, "sphere", text)


if __name__ == "__main__":
    main()
