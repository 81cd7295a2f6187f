"""A slow link between the ranks of one machine, made by holding messages back where the library waits for them.

    with slowed(bandwidth=50e6, latency=2e-3):  # on every rank
        step()

A message arrives when a link of that kind would deliver it, so a rank that computes meanwhile does not wait. Only this
library's messages are slowed. It needs no privileges and no kernel module, as `tc netem` would.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from domain_parallel import Hardware
from domain_parallel.comm import transport


class _SlowLink(transport.CommHook):
    def __init__(self, bandwidth: float, latency: float) -> None:
        self._link, self._free = Hardware(bandwidth=bandwidth, latency=latency), 0.0

    def start(self, round: transport.Round) -> Any:
        """Each sender adds the time of arrival, by the clock that all processes of a machine share."""
        busy, delay = self._link.link_seconds(round if round.group else round._replace(receives=()))
        self._free = max(self._free, time.monotonic()) + busy
        arrival = torch.tensor([self._free + delay], dtype=torch.float64)
        if round.group:
            return round, self.inner.start(round), [arrival]
        stamps = {peer: torch.empty_like(arrival) for peer, _ in round.receives}
        sends = [*round.sends, *((peer, arrival) for peer in dict(round.sends))]
        stamped = round._replace(sends=sends, receives=[*round.receives, *stamps.items()])
        return stamped, self.inner.start(stamped), list(stamps.values())

    def wait(self, round: transport.Round, handle: Any) -> None:
        stamped, works, arrivals = handle
        self.inner.wait(stamped, works)
        if (left := max((arrival.item() for arrival in arrivals), default=0) - time.monotonic()) > 0:
            time.sleep(left)


def slowed(bandwidth: float, latency: float) -> contextlib.AbstractContextManager[None]:
    """In bytes a second each way, and seconds. A `traffic()` that is entered inside it counts the real messages."""
    return transport.using(_SlowLink(bandwidth, latency))
