"""Ctrl-C and SIGTERM, which end a job at once unless it has asked for time to save."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOPS = (signal.SIGINT, signal.SIGTERM)
ECHO = 1.0  # seconds in which a repeated Ctrl-C is the same one, passed on by a launcher


class Stopped(BaseException):
    """The job ends because of a signal. Like KeyboardInterrupt, it is no `Exception`."""

    def __init__(self, number: int, note: str = "") -> None:
        super().__init__(number, note)
        self.status, self.note = 128 + number, note


@contextmanager
def handled(handler: Callable[[int], object] | None, numbers: tuple[int, ...] = STOPS) -> Iterator[None]:
    """Pass the signals to `handler` during the block. With None they are ignored, by new processes too."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    before = {n: signal.signal(n, (lambda number, _: handler(number)) if handler else signal.SIG_IGN) for n in numbers}
    try:
        yield
    finally:
        for number, action in before.items():
            signal.signal(number, action)


def stop(number: int) -> None:
    if not isinstance(sys.exception(), Stopped):  # the same signal may come by two ways
        raise Stopped(number)


@dataclass
class StopRequest:
    """The first signal that has come, or 0."""

    number: int = 0
    time: float = 0

    def note(self, number: int) -> None:
        if not self.number:
            self.number, self.time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self.time + ECHO:
            stop(number)


@contextmanager
def postponed() -> Iterator[StopRequest]:
    """Only note a signal, for the block to act on, or else stop after it. A second Ctrl-C stops at once."""
    request = StopRequest()
    with handled(request.note):
        yield request
    if request.number:
        stop(request.number)
