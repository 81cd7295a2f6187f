"""What the ranks of a job do together: adding up small results, and failing with one message instead of one a rank."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..comm.backends import host_group
from ..comm.mesh import is_playing
from ..comm.mesh import this_rank as rank  # noqa: F401
from ..comm.mesh import world_size as size
from ..errors import UserError, printable
from . import watchdog

T = TypeVar("T")


def _has_peers() -> bool:
    """Whether there are ranks to talk to. In a dry run, all are taken to say what this one says."""
    return size() > 1 and dist.is_initialized() and not is_playing()


def total(values: np.ndarray) -> np.ndarray:
    """Sum over all ranks."""
    if not _has_peers():
        return values * size()
    summed = torch.tensor(values)  # `join` keeps gloo beside NCCL for tensors on the CPU
    dist.all_reduce(summed)
    return summed.numpy()


def collect(value: T) -> list[T]:
    """List every rank's value, in the order of the ranks."""
    values = [value] * size()
    if _has_peers():
        dist.all_gather_object(values, value)
    return values


def warn(text: str) -> None:
    """Print a warning that all ranks have, once."""
    if rank() == 0:
        print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def background_group() -> dist.ProcessGroup:
    """Return a group of all ranks for one thread beside the main one. The first call is made by all main threads."""
    return _second_group(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _second_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return host_group()


def set_timeout(seconds: float) -> None:
    """Set how long a rank may be silent before the job ends. One that merely computes is not silent."""
    watchdog.timeout = seconds


_holding = ContextVar("holding", default=False)


class HeldError:
    """Holds back this rank's first `UserError`, until the ranks have told each other whether they have one."""

    def __init__(self) -> None:
        self.error: UserError | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Catch the error of a block that does not communicate. Inside it, `together` sends nothing."""
        token = _holding.set(True)
        try:
            yield
        except UserError as error:
            self.error = self.error or error
        finally:
            _holding.reset(token)

    def raise_everywhere(self) -> NoReturn:
        """Raise the first rank's error. All ranks call this, once they know that one of them has an error."""
        messages = collect(None if self.error is None else str(self.error))
        first = next(index for index, message in enumerate(messages) if message is not None)
        raise UserError(f"on rank {first}: {messages[first]}" if first else messages[0]) from self.error

    def settle(self) -> None:
        """Ask all ranks, and raise the first one's error on all."""
        if total(np.array([int(self.error is not None)])).item():
            self.raise_everywhere()


@contextmanager
def together() -> Iterator[None]:
    """Raise on all ranks a `UserError` that the block, which must not communicate, raises on any."""
    if _holding.get():
        yield
        return
    with (failure := HeldError()).held():
        yield
    failure.settle()
