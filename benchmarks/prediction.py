"""`explain`'s predicted steps: against measured ones on two ranks, and up to 1,024. Writes into docs/scaling.md."""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from domain_parallel.models import FNO, DiT, UNet
from link import slowed
from measure import Step, Team, hardware, interleaved, table, write_between_markers

import domain_parallel as dp
from domain_parallel.comm.transport import Exchange
from domain_parallel.tools.text import size_text, time_text

PAGE = Path(__file__).parents[1] / "docs" / "scaling.md"
SLOW = {"bandwidth": 50e6, "latency": 2e-3}
SAMPLE = 1, 3, 256, 256
SMALL = {"UNet": lambda: UNet(3, 3, 2), "FNO": lambda: FNO(3, 3, 2), "DiT": lambda: DiT(3, 3, 2, depth=2)}

GRIDS = {(721, 1440): 1, (5761, 11520): 128}  # each with the fewest ranks that it is played on
LARGE = {  # each with the rows and columns that its cuts are aligned to
    "UNet": (lambda: UNet(73, 73, 2, width=128), 8),
    "FNO": (lambda: FNO(73, 73, 2, width=128, modes=32), 1),
    "DiT, window 7": (lambda: DiT(73, 73, 2, patch=4, width=1024, depth=24, heads=16, window=7), 4),
    "DiT": (lambda: DiT(73, 73, 2, patch=4, width=1024, depth=24, heads=16), 4),
}
MESHES = (1, 1), (4, 4), (8, 16), (32, 32)


def training(name: str, kind: str) -> Step:
    """Of the kind "whole", each rank takes the whole sample alone, so that both cores are busy as in the others."""
    model, x = SMALL[name](), torch.randn(SAMPLE)
    if kind != "whole":
        mesh = dp.init_mesh()
        model, x = dp.parallelize(model, mesh), dp.shard(x, mesh, 2)

    def step() -> None:
        with slowed(**SLOW) if kind == "slow" else contextlib.nullcontext():
            model(x).square().mean().backward()
        model.zero_grad()

    return step


def seconds(step: Step, count: int) -> float:
    dist.barrier()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def this_machine() -> dp.Hardware:
    def exchange(tensor: torch.Tensor) -> Step:
        peer, buffer = (1 - dist.get_rank(),), torch.empty_like(tensor)
        return lambda: Exchange(None, [(peer, tensor)], [(peer, buffer)]).wait()

    tiny, square, long = dp.shard(torch.ones(2), dp.init_mesh(), 0), torch.ones(512, 512), torch.ones(1 << 20)
    return dp.Hardware(
        bandwidth=long.nbytes / seconds(exchange(long), 20),
        latency=seconds(exchange(torch.ones(1)), 200),
        flops=2 * 512**3 / seconds(lambda: square @ square, 20),
        memory_bandwidth=2 * long.nbytes / seconds(long.neg, 20),
        launch=(plain := seconds(torch.ones(1).neg, 200)),
        plain_op=seconds(torch.ones(1).squeeze, 200),
        sharded_op=seconds(tiny.neg, 200) - plain,
        shortest_kernel=0,
    )


def predicted(name: str, ranks: int, machine: dp.Hardware) -> float:
    x = torch.empty(SAMPLE, device="meta")
    options = {"optimizer": None, "hardware": machine, "device": "cpu", "ranks": [0], "quiet": True}
    return dp.explain(SMALL[name](), x, domain=ranks, **options).seconds


def against_measurements() -> str:
    rows = []
    with Team(2) as whole, Team(2) as quick, Team(2) as slow:
        teams, machine = {"whole": whole, "quick": quick, "slow": slow}, quick.call(this_machine)[0]
        for name in SMALL:
            for kind, team in teams.items():
                team.prepare(training, name, kind)
            measured = {kind: statistics.median(times) for kind, times in interleaved(teams, rounds=5).items()}
            fitted = machine
            for _ in range(2):  # one factor for each model makes the prediction for one rank right
                factor = predicted(name, 1, fitted) / measured["whole"]
                fitted = replace(fitted, flops=fitted.flops * factor, memory_bandwidth=fitted.memory_bandwidth * factor)
            for kind, link in (("quick", fitted), ("slow", replace(fitted, **SLOW))):
                guess = predicted(name, 2, link)
                times = map(time_text, (measured["whole"], guess, measured[kind]))
                label = f"{size_text(link.bandwidth)}/s, {time_text(link.latency)}"
                rows.append([name, label, *times, f"{guess / measured[kind] - 1:+.0%}"])
    head = ["Model", "Link", "One rank, measured", "Two ranks, predicted", "Two ranks, measured", "Error"]
    return f"{table(head, rows)}\n\nMeasured on {hardware()}."


def cell(model: torch.nn.Module, grid: tuple[int, int], mesh: tuple[int, int], align: int) -> str:
    x, inner = torch.empty(1, 73, *grid, device="meta"), (mesh[1] + 1) * (mesh[0] > 1)  # with neighbours all round
    sizes = [dp.balanced_sizes(extent, pieces, align) for extent, pieces in zip(grid, mesh)]
    report = dp.explain(model, x, domain=mesh, sizes=sizes, ranks=[inner], quiet=True)
    text = f"{time_text(report.seconds)}, {size_text(report.peak_bytes)}"
    return text if report.fits else f"({text})"


def scaling() -> str:
    with torch.device("meta"):
        models = {name: (build(), align) for name, (build, align) in LARGE.items()}
    rows = [
        [
            " x ".join(map(str, grid)),
            name,
            *(cell(model, grid, (a, b), align) if a * b >= least else "" for a, b in MESHES),
        ]
        for grid, least in GRIDS.items()
        for name, (model, align) in models.items()
    ]
    return table(["Grid", "Model", *(f"{a * b:,} rank{'s' * (a * b > 1)}" for a, b in MESHES)], rows)


if __name__ == "__main__":
    tables = {"measured": against_measurements, "predicted": scaling}
    for marker in sys.argv[1:] or tables:
        print(text := tables[marker](), flush=True)
        write_between_markers(PAGE, marker, text)
