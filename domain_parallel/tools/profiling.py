"""Where a run's time goes: the share that is spent waiting for messages, and traces of a few steps."""

import time
from collections import deque
from pathlib import Path

import torch
from torch.profiler import ProfilerAction, profile

from ..comm import transport
from ..comm.backends import backends

WARM_UP, TRACED = 2, 3  # steps. The first ones make plans, and are not typical


class Stopwatch(transport.CommHook):
    """Adds up the time for which messages hold this rank up. On a GPU they hold up the stream, not the host."""

    def __init__(self) -> None:
        self._start, self._seconds, self._events = time.perf_counter(), 0.0, deque[tuple[torch.Event, ...]]()

    def wait(self, round: transport.Round, handle: object) -> None:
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
        """Count the waits that the device has behind it, without waiting for it. Call it after each step."""
        while self._events and self._events[0][1].query():
            before, after = self._events.popleft()
            self._seconds += before.elapsed_time(after) / 1000

    def share(self) -> float:
        """Return the waits' share of the time since it was made."""
        if self._events:
            self._events[-1][1].synchronize()
        self.settle()
        return self._seconds / (time.perf_counter() - self._start)


def profiler(file: Path, steps: int) -> profile:
    """Set up torch's profiler to trace a few early ones of `steps` into `file`."""
    first = max(0, min(WARM_UP, steps - TRACED))
    actions = dict.fromkeys(range(first, first + TRACED), ProfilerAction.RECORD)
    actions[max(actions)] = ProfilerAction.RECORD_AND_SAVE

    def write(done: profile) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        done.export_chrome_trace(str(file))

    return profile(schedule=lambda step: actions.get(step, ProfilerAction.NONE), on_trace_ready=write)
