"""A job as a whole: starting its ranks, adding up small results, and failing with one message instead of one a rank."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from .grid import default_device_type, join

T = TypeVar("T")

INTERRUPTED = 128 + signal.SIGINT


class UserError(Exception):
    """A fault in what the user gave, with a message that says what to do. It is shown without a traceback.

    Raise it on all ranks alike, or else inside `together`.
    """


def is_launched() -> bool:
    """Whether this process is one of the ranks that torchrun, or `launch`, started."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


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


def collect(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Raises on all ranks a `UserError` that the block, which must not communicate, raises on any."""
    problem = None
    try:
        yield
    except UserError as error:
        problem = error
    if not total(np.array([int(problem is not None)])).item():
        return
    messages = collect(None if problem is None else str(problem))
    first = next(index for index, message in enumerate(messages) if message is not None)
    raise UserError(f"on rank {first}: {messages[first]}" if first else messages[0]) from problem


def run_rank(function: Callable[..., None], *args: Any) -> int:
    """Runs this rank's part of a job, and returns its exit status."""
    try:
        join(default_device_type())
        status = 0
        try:
            function(*args)
        except UserError as error:
            status = 1
            if rank() == 0:
                print(f"error: {error}", file=sys.stderr, flush=True)
        total(np.zeros(1))  # the first rank to exit with a failure ends the others, so wait until the message is out
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def launch(ranks: int, function: Callable[..., None], *args: Any) -> int:
    """Runs `function` on new processes of this machine, with the environment that torchrun would give them."""
    if ranks == 1:
        return run_rank(function, *args)
    # A store listens on every interface unless it is handed a socket. Binding first also leaves no race for the port.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # all ranks are clients of the store above
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it would list each rank that it ends
    context = torch.multiprocessing.start_processes(_child, (environment, function, args), ranks, join=False)
    try:
        while not context.join():
            pass
    except KeyboardInterrupt:
        return INTERRUPTED
    except torch.multiprocessing.ProcessRaisedException as error:
        print(str(error).strip(), file=sys.stderr)
        return 1
    except torch.multiprocessing.ProcessExitedException as error:
        if error.signal_name:
            print(f"error: rank {error.error_index} was ended by {error.signal_name}.", file=sys.stderr)
        return max(error.exit_code, 1)
    finally:
        for process in context.processes:
            process.kill()
            process.join()
    return 0


def _child(index: int, environment: dict[str, str], function: Callable[..., None], args: tuple[Any, ...]) -> None:
    os.environ.update(environment, RANK=str(index), LOCAL_RANK=str(index))
    sys.exit(run_rank(function, *args))
