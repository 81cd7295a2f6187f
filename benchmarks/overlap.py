"""Steps over a slow link, with messages that travel while the rank computes and with ones that it waits for at once."""

from __future__ import annotations

import contextlib
from typing import Any

from contenders import Step
from link import slowed

from domain_parallel.comm import transport

BANDWIDTH, LATENCY = 500e6, 10e-3


class _Blocking(transport.CommHook):
    def start(self, round: transport.Round) -> None:
        self.inner.wait(round, self.inner.start(round))

    def wait(self, round: transport.Round, handle: Any) -> None:
        pass


class LinkedStep(Step):
    def __init__(self, work: str, link: str) -> None:
        super().__init__("eager", work)
        self.link = link

    def __call__(self) -> None:
        with contextlib.ExitStack() as stack:
            if self.link != "fast":
                stack.enter_context(slowed(BANDWIDTH, LATENCY))
            if self.link == "blocking":
                stack.enter_context(transport.using(_Blocking()))
            super().__call__()
