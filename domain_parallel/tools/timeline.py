"""The clocks of a played rank: its host, its device and its two links."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..comm.transport import Round
from .hardware import Hardware


class Reading(NamedTuple):
    """The clocks at one moment, or how far a stretch of work moves them."""

    host: float
    device: float
    waiting: float
    node_busy: float
    network_busy: float
    network_bytes: float

    def since(self, earlier: Reading) -> Reading:
        return Reading(*(now - then for now, then in zip(self, earlier, strict=True)))


class Timeline:
    """A GPU's host runs ahead of its device, so each has a clock, and a step takes the longer. A CPU has one for both.

    A round starts when the device has come to it. It shares the links with those in flight, and on a GPU it follows the
    earlier rounds of its group, which has one stream. The device stands still only when it needs what has not arrived.
    """

    def __init__(self, hardware: Hardware, rank: int, is_gpu: bool) -> None:
        self.hardware, self.rank, self.is_gpu = hardware, rank, is_gpu
        self.restart()

    def restart(self) -> None:
        self.host = self.device = self.waiting = self.network_bytes = 0.0
        self._busy = [0.0, 0.0]  # for the node's link and the network's: the sum of its work
        self._free = [0.0, 0.0]  # and when it has done all that it was given
        self._streams = defaultdict[object, float](float)  # when the latest round of each is complete
        self._side_streams = defaultdict[object, float](float)

    @property
    def seconds(self) -> float:
        return max(self.host, self.device)

    def on_host(self, seconds: float) -> None:
        self.host += seconds
        if not self.is_gpu:
            self.device += seconds

    def kernel(self, flops: int, touched: int) -> None:
        self.on_host(self.hardware.launch)
        self.device += self.hardware.kernel_seconds(flops, touched)

    def start(self, round: Round) -> float:
        """Returns the time at which the round is complete."""
        self.on_host(self.hardware.launch * (1 if round.group else len(round.sends) + len(round.receives)))
        transfer, stream = self.hardware.transfer(round, self.rank), round.stream
        *busy, delay = self.hardware.transfer_seconds(transfer)
        begin = end = max(self.device, self._streams[stream]) if self.is_gpu else self.device
        for link, seconds in enumerate(busy):
            if seconds:
                self._busy[link] += seconds
                self._free[link] = max(self._free[link], begin) + seconds
                end = max(end, self._free[link])
        self.network_bytes += transfer.network_bytes
        self._streams[stream] = end + delay
        return end + delay

    def wait(self, until: float) -> None:
        self.waiting += max(0, until - self.device)
        self.device = max(until, self.device)

    @contextlib.contextmanager
    def aside(self, since: Reading | None = None) -> Iterator[None]:
        """Put the block's work on another stream of a GPU, with groups of its own. The device does not wait.

        That stream starts now, or started at an earlier reading. The rounds since then have had the links first.
        """
        if not self.is_gpu:
            yield
            return
        device, waiting, free, streams = self.device, self.waiting, self._free, self._streams
        if since:
            self.device = since.device
            self._free = [
                min(end, since.device + busy - earlier)
                for end, busy, earlier in zip(free, self._busy, (since.node_busy, since.network_busy), strict=True)
            ]
        self._streams = self._side_streams
        try:
            yield
        finally:
            self.device, self.waiting, self._streams = device, waiting, streams
            self._free = list(map(max, free, self._free))

    def read(self) -> Reading:
        return Reading(self.host, self.device, self.waiting, self._busy[0], self._busy[1], self.network_bytes)

    def repeat(self, work: Reading) -> None:
        """Do again what an op did that waits for all its rounds. Those in flight from before it end later for that."""
        for link, seconds in enumerate((work.node_busy, work.network_busy)):
            self._busy[link] += seconds
            if self._free[link] > self.device:
                self._free[link] += seconds
        self.host += work.host
        self.device += work.device
        self.waiting += work.waiting
        self.network_bytes += work.network_bytes
