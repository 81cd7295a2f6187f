"""`explain`'s predicted steps: against measured ones on two ranks, and up to 1,024. Writes into docs/benchmarks.md."""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from domain_parallel.models import FNO, DiT, UNet
from link import slowed
from measure import Step, Team, hardware, interleaved, table, write_between_markers

import domain_parallel as dp
from domain_parallel.comm.transport import Exchange
from domain_parallel.tools.dry_run import Play
from domain_parallel.tools.text import size_text, time_text

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SLOW = {"bandwidth": 50e6, "latency": 2e-3}
SAMPLE = 1, 3, 256, 256
SMALL = {"UNet": lambda: UNet(3, 3, 2), "FNO": lambda: FNO(3, 3, 2), "DiT": lambda: DiT(3, 3, 2, depth=2)}

GRID, WIDE_GRID = (721, 1440), (5761, 11520)  # a rank's piece of the first on 16 ranks is that of the second on 1,024
MESHES = {1: (1, 1), 16: (4, 4), 128: (8, 16), 1024: (32, 32)}
LARGE_DIT = functools.partial(DiT, 73, 73, 2, patch=4, width=1024, depth=24, heads=16)
LARGE = {  # each with the rows and columns that its cuts are aligned to, and whether its parameters are sharded
    "UNet": (lambda: UNet(73, 73, 2, width=128), 8, False),
    "FNO": (lambda: FNO(73, 73, 2, width=128, modes=32), 1, False),
    "DiT, window 7": (lambda: LARGE_DIT(window=7), 4, False),
    "DiT": (LARGE_DIT, 4, False),
    "DiT, sharded parameters": (LARGE_DIT, 4, True),
}
Job = tuple[tuple[int, int], int]  # a grid and a number of ranks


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
        sharded_op=max(0, seconds(tiny.neg, 200) - plain),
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


@functools.cache
def played(name: str, grid: tuple[int, int], ranks: int, captured: bool) -> Play:
    """The step of a rank with neighbours all round, at the edge of its node. The model is split as by the command."""
    (build, align, is_sharded), mesh = LARGE[name], MESHES[ranks]
    with torch.device("meta"):
        model, x = build(), torch.empty(1, 73, *grid)
    sizes = [dp.balanced_sizes(extent, pieces, align) for extent, pieces in zip(grid, mesh)]
    rank, options = 0, {}
    if ranks > 1:
        rank = mesh[1] + min(mesh[1] - 2, dp.Hardware().node_size - 1)
        options = {"split": getattr(model, "parameter_splits", None), "shard_parameters": is_sharded}
    options["hardware"] = dp.Hardware(captured=captured and not is_sharded)
    return dp.explain(model, x, domain=mesh, sizes=sizes, ranks=[rank], quiet=True, **options).ranks[rank]


def cell(play: Play) -> str:
    text = f"{time_text(play.seconds)}, {size_text(play.peak_bytes)}"
    return text if play.peak_bytes <= dp.Hardware().memory else f"({text})"


def steps() -> str:
    rows = [
        [" x ".join(map(str, grid)), name, *(cell(played(name, grid, n, True)) if n >= least else "" for n in MESHES)]
        for grid, least in ((GRID, 1), (WIDE_GRID, 128))
        for name in LARGE
    ]
    return table(["Grid", "Model", "1 rank", *(f"{ranks:,} ranks" for ranks in MESHES if ranks > 1)], rows)


def efficiencies(names: Iterable[str], few: Job, many: Job, ideal_speedup: int) -> str:
    """For each model, its step on many ranks against that on few, and where the former's time goes."""
    rows = []
    for name in names:
        speedups = (played(name, *few, on).seconds / played(name, *many, on).seconds for on in (True, False))
        play = played(name, *many, True)
        times = play.host_seconds, play.device_seconds - play.waiting_seconds, play.waiting_seconds
        ratios = (f"{speedup / ideal_speedup:.2f}" for speedup in speedups)
        rows.append([name, *ratios, f"{play.launches:,}", *map(time_text, times)])
    return table(["Model", "Efficiency", "Without capture", "Launches", "Host", "Kernels", "Waiting"], rows)


def predictions() -> dict[str, str]:
    strong = efficiencies(LARGE, (GRID, 1), (GRID, 16), 16)
    # The work of global attention grows with the grid, whatever a rank's piece.
    weak = efficiencies(("UNet", "FNO", "DiT, window 7"), (GRID, 16), (WIDE_GRID, 1024), 1)
    return {"predicted": steps(), "strong": strong, "weak": weak}


if __name__ == "__main__":
    parts = {"measured": lambda: {"measured": against_measurements()}, "predicted": predictions}
    for part in sys.argv[1:] or parts:
        for marker, text in parts[part]().items():
            print(text, end="\n\n", flush=True)
            write_between_markers(PAGE, marker, text)
