"""Where a run's time goes: the share that is spent waiting for messages, and traces of a few steps."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..comm import transport
from ..comm.backends import backends

WARM_UP, TRACED = 2, 3  # steps. The first ones make plans, and are not typical


class Stopwatch(transport.CommHook):
    """Adds up the time for which messages hold this rank up. On a GPU they hold up the stream, not the host."""

    def __init__(self) -> None:
        self._start, self._seconds, self._events = time.perf_counter(), 0.0, deque[Any]()

    def wait(self, round: transport.Round, handle: Any) -> None:
        if round.device.type == "cpu" or backends().carrier_for(round.device).type == "cpu":
            start = time.perf_counter()
            self.inner.wait(round, handle)
            self._seconds += time.perf_counter() - start
            return
        before, after = (torch.Event(enable_timing=True) for _ in range(2))
        before.record()
        self.inner.wait(round, handle)
        after.record()
        self._events.append((before, after))

    def settle(self) -> None:
        """Counts the waits that the device has behind it, without waiting for it. Call it after each step."""
        while self._events and self._events[0][1].query():
            before, after = self._events.popleft()
            self._seconds += before.elapsed_time(after) / 1000

    def share(self) -> float:
        """Of the time since it was made."""
        if self._events:
            self._events[-1][1].synchronize()
        self.settle()
        return self._seconds / (time.perf_counter() - self._start)


@contextlib.contextmanager
def traced(file: Path, steps: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each of the `steps`. Torch's profiler traces a few early ones into `file`."""
    first = max(0, min(WARM_UP, steps - TRACED))
    profile, done = torch.profiler.profile(), 0

    def write() -> None:
        profile.stop()
        file.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(file))

    with contextlib.ExitStack() as tracing:

        def advance() -> None:
            nonlocal done
            if done == first:
                profile.start()
                tracing.callback(write)
            elif done == first + TRACED:
                tracing.close()
            done += 1

        advance()
        yield advance
