"""Threads that end this rank when the job cannot go on, even while its main thread computes or waits for a message."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from ..callsite import call_site
from ..comm import transport
from ..comm.backends import host_group
from ..errors import DEBUG_HINT
from .desync import listing

PERIOD = 0.5  # seconds between heartbeats
WAITING = (transport.__file__, os.path.dirname(dist.__file__) + os.sep)  # where a thread waits for messages

timeout = 300.0  # seconds of silence after which a rank counts as lost


class Outcome(NamedTuple):
    status: int  # to exit with
    report: str = ""

    def show(self) -> None:
        if self.report:
            print(self.report, file=sys.stderr, flush=True)


RUNNING, FINISHED = Outcome(-1), Outcome(0)
STUCK = -2  # a status: the rank has waited for one message for longer than the time-out


def end(status: int) -> NoReturn:
    """Exit at once. Python's own exit would wait for threads and process groups, which may wait for a lost rank."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def die_with(launcher: int) -> None:
    """End this rank when its launcher is gone, or it would train on and keep the run's folder locked."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()


class Lost(Exception):
    """A rank does not answer."""


class Heartbeat:
    """All ranks tell rank 0 how they are, over a group of their own, and it answers with what becomes of the job.

    A rank that fails keeps its connections until all have the verdict, so that the others have no error of their own.
    """

    def __init__(self) -> None:
        self._group = host_group()
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._outcome, self._ended = RUNNING, threading.Event()
        self._period = PERIOD * max(1, self._size / 256)  # rank 0 has a step to compute as well
        self._thread = threading.Thread(target=self._watch, name="heartbeat", daemon=True)
        self._speaks = self._rank < 2 or os.environ.get("LOCAL_RANK") == "0"  # of a lost rank, which may be rank 0
        self._awaited, self._silence = 0, 0.0
        self._main, self._stuck_for = threading.get_ident(), 0.0
        self._waits_in: tuple[FrameType, int] | None = None
        self._thread.start()
        self._timer, self._over = threading.Thread(target=self._time, name="timer", daemon=True), threading.Event()
        self._timer.start()

    def finish(self, outcome: Outcome) -> None:
        """Report this rank's outcome, and return when all ranks have succeeded. Otherwise the process exits."""
        self._outcome = outcome
        self._ended.set()
        self._thread.join()
        # A thread that lets go of the group while Python is shutting down aborts the process.
        self._over.set()
        self._timer.join()

    def _watch(self) -> None:
        verdict = self._report() if self._rank else self._judge()
        if verdict != FINISHED:
            end(verdict.status)

    def _state(self) -> Outcome:
        """Tell how this rank is. It is stuck if its main thread is still in the same call that communicates."""
        frame = sys._current_frames().get(self._main)
        now = (frame, frame.f_lasti) if frame and frame.f_code.co_filename.startswith(WAITING) else None
        self._stuck_for = self._stuck_for + self._period if now and now == self._waits_in else 0
        self._waits_in = now
        if self._outcome == RUNNING and self._stuck_for > timeout:
            return Outcome(STUCK, f"waits in {call_site(frame)}")
        return self._outcome

    def _judge(self) -> Outcome:
        """Do rank 0's part, until there is a verdict."""
        peers, verdict, failed = range(1, self._size), RUNNING, False
        while verdict == RUNNING:
            self._ended.wait(self._period)
            try:
                outcomes = [self._state(), *(self._pass(dist.recv_object_list, peer) for peer in peers)]
                failures = [outcome for outcome in outcomes if outcome.status > 0]
                # A failure waits one more round, which shows whether it only followed from another rank's death.
                if failed:
                    verdict = failures[0]
                elif set(outcomes) == {FINISHED}:
                    verdict = FINISHED
                elif {outcome.status for outcome in outcomes} <= {STUCK, FINISHED.status}:
                    places = listing({rank: outcome.report or "has finished" for rank, outcome in enumerate(outcomes)})
                    verdict = Outcome(
                        1,
                        f"error: timed out: all ranks have waited for each other for {timeout:g} s (run.timeout).\n"
                        f"{places}\nThey do not seem to run the same ops. {DEBUG_HINT}",
                    )
                failed = bool(failures)
            except Lost as error:
                verdict = Outcome(1, f"error: {error}")
            verdict.show()
            for peer in peers:
                with contextlib.suppress(Lost):  # the next round finds it, if there is one
                    self._pass(dist.send_object_list, peer, verdict)
        return verdict

    def _report(self) -> Outcome:
        """Do another rank's part, until there is a verdict."""
        verdict, first_of_node = RUNNING, os.environ.get("LOCAL_RANK") == "0"  # each node has a log of its own
        try:
            while verdict == RUNNING:
                self._ended.wait(self._period)
                self._pass(dist.send_object_list, 0, self._state())
                verdict = self._pass(dist.recv_object_list, 0)
        except Lost as error:
            time.sleep(2 * PERIOD)  # whoever knows more speaks first
            verdict, first_of_node = Outcome(1, f"error: {error}"), self._speaks
        if first_of_node:
            verdict.show()
        return verdict

    def _pass(self, transfer: Callable[..., object], peer: int, outcome: Outcome = RUNNING) -> Outcome:
        """Send or receive one outcome."""
        self._awaited, self._silence = peer, 0
        try:
            transfer(message := [outcome], peer, self._group)
        except RuntimeError as error:
            raise Lost(f"rank {peer} has ended, or its connection to rank {self._rank} broke.") from error
        return message[0]

    def _time(self) -> None:
        """End the rank when a peer is silent. It counts ticks, not the clock, so that a suspended job can go on."""
        allowance = self._period * (4 if self._rank else 2)  # rank 0 gives up first, since it knows who is silent
        while self._thread.is_alive():
            if self._silence > timeout + allowance:
                message = (
                    f"error: timed out: rank {self._rank} has heard nothing from rank {self._awaited} "
                    f"for {timeout:g} s (run.timeout). Check that node, and the network between them."
                )
                Outcome(1, message if self._speaks else "").show()
                end(1)
            self._over.wait(PERIOD)
            self._silence += PERIOD
