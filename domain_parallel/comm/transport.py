"""The one place where messages start and are waited for, within NCCL's rules: matched by order, and real."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._torch import private
from ..callsite import CallSite, call_site
from ..errors import DEBUG_HINT, DivergenceError
from ..layout.cut import Coordinate, Layout
from .backends import backends
from .environment import timeout
from .mesh import MeshInfo, this_rank

Message = tuple[Coordinate, torch.Tensor]
Tensors = Sequence[torch.Tensor]

ALL = -1  # the peer of a collective's tensors


def tag_of(tensor: torch.Tensor) -> int:
    """The tag of a message over gloo, which would take a shorter message than it expects without a word.

    Messages of unequal lengths thus never meet, and the wait ends in a `DivergenceError`. The tags lie far above any
    that a user would choose, for a job whose messages share the default group.
    """
    return (1 << 30) + tensor.nbytes % ((1 << 30) - 35)  # a prime


class Round(NamedTuple):
    """What a rank starts at once: point-to-point messages, or its part in a collective. Peers are ranks of the job."""

    kind: str  # "exchange", or the collective's name
    sends: Sequence[tuple[int, torch.Tensor]]
    receives: Sequence[tuple[int, torch.Tensor]]
    group: Sequence[int] = ()  # all ranks of a collective
    launch: Callable[[Round], Any] | None = None  # starts the collective on a round's tensors; gives torch's handle
    stream: Hashable = None  # rounds with the same one use one communicator, and so run one after the other on a GPU
    site: CallSite | None = None  # of a round that is replayed: where it was recorded

    @property
    def device(self) -> torch.device:
        return (self.sends or self.receives)[0][1].device

    @property
    def peers(self) -> list[int]:
        return sorted({*self.group} - {this_rank()} or {peer for peer, _ in (*self.sends, *self.receives)})


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a contiguous tensor, which every backend can carry whatever its dtype."""
    if private.is_tracing():  # a compiler chooses its own strides
        return tensor.reshape(-1).clone().view(torch.uint8)
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Started(NamedTuple):
    """A round that torch.distributed has in hand."""

    round: Round  # with the tensors that the backend was given
    works: list[dist.Work]  # torch's handles that are still to be waited for


def _staged(round: Round, device: torch.device) -> Round:
    """The round with copies of its tensors on `device`."""
    copies = {id(tensor): tensor.to(device) for _, tensor in round.sends}
    for _, buffer in round.receives:
        if id(buffer) not in copies:  # a collective may work in place
            copies[id(buffer)] = torch.empty_like(buffer, device=device)
    sends, receives = ([(peer, copies[id(tensor)]) for peer, tensor in side] for side in (round.sends, round.receives))
    return round._replace(sends=sends, receives=receives)


def _finish(works: list[dist.Work], limit: timedelta | None = None) -> None:
    while works:
        works[0].wait(limit) if limit else works[0].wait()
        del works[0]


class Transport:
    """Carries rounds over torch.distributed. A tool puts another in its place with `using`."""

    @property
    def watches_ops(self) -> bool:
        """Whether it must hear of every op, so that none may be replayed."""
        return False

    def __init__(self) -> None:
        self._on_gpus: dict[int, Started] = {}  # by id: the rounds on GPUs that have not been waited for

    def start(self, round: Round) -> Any:
        """Returns a handle for `wait`."""
        device = backends().carrier_for(own := round.device)
        round = round if device == own else _staged(round, device)
        if device.type == "cpu":
            return Started(round, [round.launch(round)] if round.launch else self.start_on_host(round))
        if not backends().orders_launches:  # then NCCL allows work on one communicator at a time
            for other in self._on_gpus.values():
                if other.round.stream != round.stream:
                    _finish(other.works)
        started = Started(round, [round.launch(round)] if round.launch else self.start_on_device(round))
        self._on_gpus[id(started)] = started
        return started

    def start_on_host(self, round: Round) -> list[dist.Work]:
        """Start each message by itself: gloo sends any dtype, and torch's checks of a batch take longer than a send."""
        group: Any = backends().host_exchange_group or dist.group.WORLD
        receives = [group.recv([buffer], peer, tag_of(buffer)) for peer, buffer in round.receives]
        return receives + [group.send([tensor], peer, tag_of(tensor)) for peer, tensor in round.sends]

    def start_on_device(self, round: Round) -> list[dist.Work]:
        group = backends().exchange_group
        return self.start_batch(round, group) if group else self.run_in_pairs(round)

    def start_batch(self, round: Round, group: dist.ProcessGroup | None = None) -> list[dist.Work]:
        ops = [dist.P2POp(dist.irecv, as_bytes(buffer), peer, group) for peer, buffer in round.receives]
        ops += [dist.P2POp(dist.isend, as_bytes(tensor), peer, group) for peer, tensor in round.sends]
        return dist.batch_isend_irecv(ops)

    def run_in_pairs(self, round: Round) -> list[dist.Work]:
        """Exchange with one peer after the other, in a job that has no mesh of all its ranks.

        A lone message needs no rank but its two. All ranks take their peers in order, and the lower of two sends
        first, so no circle of ranks waits for each other.
        """
        me = dist.get_rank()
        messages: list[Any] = [(peer, peer < me, dist.isend, tensor) for peer, tensor in round.sends]
        messages += [(peer, peer > me, dist.irecv, buffer) for peer, buffer in round.receives]
        for peer, _, start, tensor in sorted(messages, key=lambda message: message[:2]):
            _finish([start(as_bytes(tensor), peer)])
        return []

    def wait(self, round: Round, handle: Any) -> None:
        # With a limit of its own, a wait for a GPU would block the host. There the process group's limit holds.
        _finish(handle.works, None if self._on_gpus.pop(id(handle), None) else timeout())
        if handle.round is not round:
            for (_, buffer), (_, arrived) in zip(round.receives, handle.round.receives, strict=True):
                buffer.copy_(arrived)

    def handed(self, mesh: MeshInfo, layout: Layout, tensor: torch.Tensor) -> None:
        """The user gives the whole `tensor`, or this rank's piece, to be laid out so. That sends nothing."""

    def repeatable(self, key: Hashable, function: Callable[[], Tensors], operands: Tensors) -> Tensors:
        """Run a function whose work follows from `key` and its operands' forms. A dry run need play it only once."""
        return function()


class CommHook(Transport):
    """Passes everything on to the transport that was in use before it. Subclasses watch."""

    inner: Transport

    @property
    def watches_ops(self) -> bool:
        return self.inner.watches_ops

    def start(self, round: Round) -> Any:
        return self.inner.start(round)

    def wait(self, round: Round, handle: Any) -> None:
        self.inner.wait(round, handle)

    def handed(self, mesh: MeshInfo, layout: Layout, tensor: torch.Tensor) -> None:
        self.inner.handed(mesh, layout, tensor)


current = Transport()  # of the process: a backward pass may run on another thread


@contextlib.contextmanager
def using(transport: Transport) -> Iterator[None]:
    global current
    before, current = current, transport
    if isinstance(transport, CommHook):
        transport.inner = before
    try:
        yield
    finally:
        current = before


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Send past all hooks, for messages that are no part of a step: they are neither counted nor recorded."""
    carrier = current
    while isinstance(carrier, CommHook):
        carrier = carrier.inner
    return using(carrier)


@dataclass(eq=False)
class Traffic(CommHook):
    bytes: int = 0
    messages: int = 0
    received: int = 0

    def start(self, round: Round) -> Any:
        self.received += sum(tensor.nbytes for _, tensor in round.receives)
        self.bytes += sum(tensor.nbytes for _, tensor in round.sends)
        self.messages += len(round.sends)
        return self.inner.start(round)


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Count what this rank sends and receives. A collective sends its input in one message, and receives its result."""
    with using(meter := Traffic()):
        yield meter


def _attempt(action: Callable[..., Any], label: str, round: Round, *args: Any) -> Any:
    try:
        if not private.is_profiling():
            return action(round, *args)
        with torch.profiler.record_function(
            f"domain_parallel::{label} {round.kind} ({(round.site or call_site()).op})"
        ):
            return action(round, *args)
    except RuntimeError as error:
        text = str(error).lower()
        late = "timed out" in text or "timeout" in text
        if isinstance(error, DivergenceError) or not (late or "connection" in text):
            raise
        peers = round.peers
        listed = ", ".join(map(str, peers if len(peers) <= 8 else [*peers[:8], "..."]))
        others = f"ranks {listed}" if len(peers) > 1 else f"rank {listed}"
        raise DivergenceError(
            f"rank {this_rank()} {'timed out' if late else 'lost its connection'} while it waited for {others} in "
            f"{round.site or call_site()}\n"
            f"A rank has ended or stalled, or the ranks do not run the same ops. {DEBUG_HINT}"
        ) from error


# Dropping a message in flight, as an exception would, leaves the backend out of step for good.
_in_flight: set[Work] = set()


class Work:
    """A round under way. Its tensors must be contiguous, and those sent stay unchanged until `wait`."""

    started = 0  # how many this rank has taken part in

    def __init__(self, round: Round) -> None:
        self._finish: Callable[[], None] | None = None
        if round.sends or round.receives:
            handle = _attempt(current.start, "start", round)
            self._finish = functools.partial(_attempt, current.wait, "wait", round, handle)
            _in_flight.add(self)
            Work.started += 1

    def wait(self) -> None:
        if self._finish:
            self._finish()
            self._finish = None
            _in_flight.discard(self)


class Exchange(Work):
    """Point-to-point messages, in logical order. Receive buffers must be contiguous.

    Peers are coordinates in `mesh`. Without one, they are coordinates in the job as a whole: `(rank,)`.
    """

    def __init__(self, mesh: MeshInfo | None, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        rank_of = mesh.ranks.__getitem__ if mesh else operator.itemgetter(0)
        leaving = [(rank_of(peer), tensor.contiguous()) for peer, tensor in sends]
        super().__init__(Round("exchange", leaving, [(rank_of(peer), buffer) for peer, buffer in receives]))
