"""What the ranks of a job do together: adding up small results, and failing with one message instead of one a rank."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..comm.backends import host_group
from ..errors import UserError
from . import watchdog

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def total(values: np.ndarray) -> np.ndarray:
    """The sum over all ranks."""
    if size() == 1:
        return values
    summed = torch.tensor(values)  # `join` keeps gloo beside NCCL for tensors on the CPU
    dist.all_reduce(summed)
    return summed.numpy()


def collect(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group)
    return values


def background_group() -> dist.ProcessGroup:
    """All ranks again, for one thread beside the main one. The first call is made by all main threads."""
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
    """Raises on all ranks a `UserError` that the block, which must not communicate, raises on any."""
    if _holding.get():
        yield
        return
    with (failure := HeldError()).held():
        yield
    failure.settle()
