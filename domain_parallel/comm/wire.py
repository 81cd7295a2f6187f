"""Point-to-point messages, within NCCL's rules: matched by order, untagged, real, in logical order."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..layout.cut import Coordinate
from .grid import Grid

Message = tuple[Coordinate, torch.Tensor]


@dataclass(eq=False)
class Traffic:
    bytes: int = 0
    messages: int = 0


_meters: list[Traffic] = []


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Count what this rank sends. A collective counts as one message of its input's size."""
    _meters.append(meter := Traffic())
    try:
        yield meter
    finally:
        _meters.remove(meter)


def count(tensor: torch.Tensor) -> None:
    for meter in _meters:
        meter.bytes += tensor.nbytes
        meter.messages += 1


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor, which every backend can carry whatever its dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


# Dropping a message in flight, as an exception would, leaves the backend out of step for good.
_in_flight: set[Exchange] = set()


class Exchange:
    """Messages in flight. Receive buffers must be contiguous, and sent tensors stay unchanged until `wait`.

    Peers are coordinates in `grid`. Without one, they are coordinates in the job as a whole: `(rank,)`.
    """

    def __init__(self, grid: Grid | None, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        rank_of = grid.ranks.__getitem__ if grid else operator.itemgetter(0)
        self._ops = [dist.P2POp(dist.irecv, as_bytes(buffer), rank_of(peer)) for peer, buffer in receives]
        for peer, tensor in sends:
            count(tensor)
            self._ops.append(dist.P2POp(dist.isend, as_bytes(tensor.contiguous()), rank_of(peer)))
        self._works = dist.batch_isend_irecv(self._ops) if self._ops else []
        _in_flight.add(self)

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._ops, self._works = [], []
        _in_flight.discard(self)
