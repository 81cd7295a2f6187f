"""Teams of one-thread ranks, and the figures that are taken on them.

Each contender has a team of its own, so that none sees another's patches or caches, and one that crashes or hangs
takes no other with it. A team that waits for its turn uses no CPU.
"""

from __future__ import annotations

import datetime
import itertools
import multiprocessing
import os
import platform
import re
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Step = Callable[[], Any]

_steps: list[Step] = []  # in a rank: the one that was prepared last


# Glibc returns a freed block above 32 MB to the system, and the next one faults in again. That slows a whole sample
# and spare its halves, so every rank keeps its memory, as a GPU's allocator does.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Failure(Exception):
    """A rank raised, died or hung. The last line of the message says why."""


def _backend(device: str, ranks: int) -> str:
    """NCCL refuses two ranks on one GPU."""
    return "gloo" if device == "cpu" else f"cpu:gloo,cuda:{'nccl' if torch.cuda.device_count() >= ranks else 'gloo'}"


def _serve(rank: int, size: int, store: str, pipe: Connection, device: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if platform.system() == "Linux" else "lo0")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=10)
    if device == "cuda":
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = _backend(device, size)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((True, function(*args)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


def device() -> str:
    """In a rank: what its team computes on."""
    return "cpu" if dist.get_backend() == "gloo" else "cuda"


def _finish_kernels() -> None:
    if device() == "cuda":
        torch.cuda.synchronize()


def _prepare(build: Callable[..., Step], *args: Any) -> None:
    _steps.clear()
    torch.cuda.empty_cache()  # other teams use the same GPUs
    torch.manual_seed(0)
    _steps.append(build(*args))


def _time(count: int, clock: Callable[[], float]) -> float:
    _finish_kernels()
    dist.all_reduce(torch.zeros(1))  # a barrier on the host
    start = clock()
    for _ in range(count):
        _steps[0]()
    _finish_kernels()
    return (clock() - start) / count


def _apply(function: Callable[[Step], Any]) -> Any:
    return function(_steps[0])


def peak_bytes(step: Step) -> int:
    """The most that torch's allocator holds during a step, beyond what it held before."""
    if device() == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)


class Team:
    """Starts its ranks on first use, and again after a failure."""

    def __init__(self, ranks: int, patience: float = 300, device: str = "cpu") -> None:
        self.ranks, self.patience, self.device = ranks, patience, device
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []

    def _start(self) -> None:
        os.environ.update(KEEP_MEMORY, KINETO_LOG_LEVEL="6")  # or the profiler announces every start
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.tensor"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            args = rank, self.ranks, f"{self._folder.name}/store", theirs, self.device
            self._processes.append(context.Process(target=_serve, args=args))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def call(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each rank's result of a module-level function."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        results: dict[Any, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready: list[Any] = wait(waiting, self.patience)
            try:
                passed, result = ready[0].recv() if ready else (False, f"no answer in {self.patience} s")
            except (EOFError, ConnectionError):
                passed, result = False, "a rank died"
            if not passed:
                self.close()
                raise Failure(result)
            results[ready[0]] = result
        return [results[pipe] for pipe in self._pipes]

    def prepare(self, build: Callable[..., Step], *args: Any) -> None:
        """Each rank keeps the step that `build(*args)` returns, in the place of its last one."""
        self.call(_prepare, build, *args)

    def apply(self, function: Callable[[Step], Any]) -> list[Any]:
        """Each rank's `function(step)`."""
        return self.call(_apply, function)

    def seconds(self, count: int = 1, clock: Callable[[], float] = time.perf_counter) -> float:
        """For one of `count` steps in a row, on the slowest rank."""
        return max(self.call(_time, count, clock))

    def peak(self) -> int:
        """On the fullest rank. Run a step before, so that nothing is counted that is made only once."""
        return max(self.apply(peak_bytes))

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []

    def __enter__(self) -> Team:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def interleaved(teams: Mapping[str, Team], rounds: int = 7, turn: float = 0.3) -> dict[str, list[float]]:
    """Seconds a step, in each round. In a round, each team in turn runs its step for about `turn` seconds.

    For the baseline of an efficiency, let each rank of a team of two run the whole sample: both cores are then busy.
    """
    for team in teams.values():
        team.seconds()
    counts = {name: max(1, round(turn / team.seconds())) for name, team in teams.items()}
    times = [{name: team.seconds(counts[name]) for name, team in teams.items()} for _ in range(rounds)]
    return {name: [row[name] for row in times] for name in teams}


def ratio(above: list[float], below: list[float]) -> float:
    """The median over rounds, so that a drift in the machine's speed cancels."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def hardware(device: str = "cpu") -> str:
    version = torch.__version__.split("+")[0]
    if device == "cuda":
        count = torch.cuda.device_count()
        carrier = "NCCL" if count >= 4 else "NCCL, or gloo where ranks share a GPU" if count > 1 else "gloo"
        return f"{count} {torch.cuda.get_device_name()}, torch {version}, {carrier}"
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} cores of {name[1] if name else platform.machine()}, torch {version}, gloo"


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def write_between_markers(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    before, rest = page.read_text().split(f"<!-- {name} -->")
    after = rest.split(f"<!-- /{name} -->")[1]
    page.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}")
