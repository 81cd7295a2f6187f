"""What balanced cuts gain when one of two ranks is slow. Writes its table into docs/benchmarks.md. Linux only."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from domain_parallel.models import FNO, UNet
from measure import Step, Team, hardware, interleaved, ratio, table, write_between_markers

import domain_parallel as dp

ROWS = 384
MODELS = {"UNet": (lambda: UNet(3, 3, 2), 8), "FNO": (lambda: FNO(3, 3, 2), 1)}  # each with its total stride


def pin() -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[dist.get_rank()]})


def training(name: str, sizes: tuple[int, ...] | None) -> Step:
    """Without `sizes`, each rank takes half a sample alone."""
    model, x = MODELS[name][0](), torch.randn(1, 3, ROWS if sizes else ROWS // 2, 384)
    if sizes:
        mesh = dp.init_mesh()
        model, x = dp.parallelize(model, mesh), dp.shard(x, mesh, 2, sizes)
    return lambda: model(x).square().mean().backward()


def speed(step: Step) -> float:
    step()
    dist.barrier()
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + 2:
        step()
        count += 1
    return count / (time.perf_counter() - start)


def row(name: str, even: Team, balanced: Team) -> list[str]:
    even.prepare(training, name, None)
    speeds = even.apply(speed)
    sizes = dp.balanced_sizes(ROWS, speeds, align=MODELS[name][1])
    even.prepare(training, name, (ROWS // 2, ROWS // 2))
    balanced.prepare(training, name, sizes)
    times = interleaved({"even": even, "balanced": balanced}, rounds=7, turn=1)
    return [
        name,
        f"{speeds[1] / speeds[0]:.2f}",
        "/".join(map(str, sizes)),
        *(f"{1000 * statistics.median(seconds):.0f} ms" for seconds in times.values()),
        f"{ratio(times['even'], times['balanced']):.2f}",
        f"{sum(speeds) / (2 * min(speeds)):.2f}",
    ]


def main() -> None:
    with Team(2) as even, Team(2) as balanced, subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, {sorted(os.sched_getaffinity(0))[1]})
            for team in (even, balanced):
                team.call(pin)
            rows = [row(name, even, balanced) for name in MODELS]
        finally:
            rival.kill()
    head = ["Model", "Speed of rank 1", "Balanced rows", "Even step", "Balanced step", "Gain", "Ideal gain"]
    text = f"{table(head, rows)}\n\nMeasured on {hardware()}."
    print(text)
    write_between_markers(Path(__file__).parents[1] / "docs" / "benchmarks.md", "balance", text)


if __name__ == "__main__":
    main()
