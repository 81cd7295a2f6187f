"""The clocks of a played rank: its host, its device and its two links."""

from __future__ import annotations

from collections import defaultdict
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
        self.host = self.device = self.waiting = self.network_bytes = 0.0
        self._busy = [0.0, 0.0]  # for the node's link and the network's: the sum of its work
        self._free = [0.0, 0.0]  # and when it has done all that it was given
        self._streams = defaultdict[object, float](float)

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
