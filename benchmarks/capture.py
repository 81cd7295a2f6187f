"""What a step costs the host, eager and captured, against plain PyTorch. Writes into docs/benchmarks.md."""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import torch
from measure import Step, Team, hardware, ratio, table, write_between_markers
from workloads import Workload, ours, transformer

import domain_parallel as dp

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
ROUNDS, STEPS = 7, 10

# So small that kernels take next to no time, as on a GPU.
TINY = {
    "DiT, 12 blocks": Workload(ours("DiT", 1, 1, 2, width=8, depth=12, heads=2), (1, 1, 8, 8), 2),
    "FNO": Workload(ours("FNO", 1, 1, 2, width=4, modes=2), (1, 1, 8, 8), 2),
    "transformer": Workload(transformer, (1, 4, 128), 1),
    "UNet": Workload(ours("UNet", 1, 1, 2, width=4), (1, 1, 16, 8), 2),
}


def training(name: str, kind: str) -> Step:
    build, shape, dim = TINY[name]
    model, x = build(), torch.randn(shape)
    if kind != "plain":
        mesh = dp.init_mesh()
        model, x = dp.parallelize(model, mesh), dp.shard(x, mesh, dim)

    def passes(x: torch.Tensor) -> None:
        model(x).square().mean().backward()

    run = dp.capture(passes) if kind == "captured" else passes

    def step() -> None:
        run(x)
        model.zero_grad()

    return step


def main() -> None:
    rows = []
    with Team(2) as plain, Team(2) as eager, Team(2) as captured:
        teams = {"plain": plain, "eager": eager, "captured": captured}
        for name in TINY:
            for kind, team in teams.items():
                team.prepare(training, name, kind)
                team.seconds(5)
            rounds = [[team.seconds(STEPS, time.thread_time) for team in teams.values()] for _ in range(ROUNDS)]
            base, *others = map(list, zip(*rounds))
            rows.append([name, f"{statistics.median(base) * 1e3:.1f} ms", *(f"{ratio(t, base):.1f}" for t in others)])
    print(text := f"{table(['Model', 'Plain PyTorch', 'Eager', 'Captured'], rows)}\n\nTaken on {hardware()}.")
    write_between_markers(PAGE, "host", text)


if __name__ == "__main__":
    main()
