"""Starting a job's ranks on this machine, and running one rank's part so that the job ends with one message.

Torch's `elastic_launch` would listen on every interface, and report a failure once more for each rank.
"""

import os
import signal
import socket
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import torch
import torch.distributed as dist
import torch.multiprocessing

from ..comm.environment import is_launched
from ..errors import DivergenceError, UserError
from . import job, rendezvous, signals, watchdog
from .signals import Stopped
from .watchdog import Outcome

INTERRUPTED = 128 + signal.SIGINT
GRACE = 5  # seconds that the launcher leaves the other ranks, once one has exited with a failure
SMALLEST_RANK = 10**8  # bytes that a process with torch takes, at the least


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def run_rank(function: Callable[..., None], *args: object) -> int:
    """Run this rank's part of a job, and return its exit status. If a job of several ranks fails, the rank exits."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        watchdog.die_with(os.getppid())
    try:  # with no handler for SIGTERM yet, which could not run while torch connects
        join()
        heartbeat = watchdog.Heartbeat() if job.size() > 1 else None
    except KeyboardInterrupt:
        return INTERRUPTED
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        print(
            f"error: rank {os.environ.get('RANK', 0)} cannot reach the others: {str(error).splitlines()[0]}\n"
            "On several nodes, set GLOO_SOCKET_IFNAME to the network interface that joins them.",
            file=sys.stderr,
        )
        return 1
    with signals.handled(lambda number: None):  # once the outcome is known, a signal must not keep it from being told
        outcome = _outcome_of(function, args)
        if heartbeat:
            heartbeat.finish(outcome)
        outcome.show()
    return outcome.status


def join() -> None:
    """Call `rendezvous.join` as a command does: on loopback if the job has one machine, and with plain warnings."""
    if dist.is_initialized():
        return
    if not is_launched() or os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    with warnings.catch_warnings(record=True) as caught:
        rendezvous.join()
    if job.rank() == 0:
        for warning in caught:
            print(f"warning: {warning.message}", file=sys.stderr, flush=True)


def _outcome_of(function: Callable[..., None], args: tuple[object, ...]) -> Outcome:
    try:
        with signals.handled(signals.stop):
            function(*args)
    except Stopped as stop:
        return Outcome(stop.status, stop.note)
    except (UserError, DivergenceError) as error:
        return Outcome(1, f"error: {error}")
    except BaseException:
        return Outcome(1, f"error: rank {job.rank()} failed:\n{traceback.format_exc().rstrip()}")
    return watchdog.FINISHED


def launch(ranks: int, function: Callable[..., None], *args: object, **options: str) -> int:
    """Run `function` on new processes of this machine, with the environment that torchrun would give them.

    `options` are those of torch's `start_processes`.
    """
    if ranks == 1:
        return run_rank(function, *args)
    if ranks * SMALLEST_RANK > host_memory():
        raise UserError(
            f"{ranks:,} ranks do not fit on this machine. Start them with torchrun on several, or try `explain`."
        )
    # A store listens on every interface unless it is handed a socket. Binding first also leaves no race for the port.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    environment = {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # all ranks are clients of the store above
    }
    with _shared_cores(ranks), signals.handled(None, (signal.SIGINT,)):  # or each would trace its imports on Ctrl-C
        arguments = (os.getpid(), environment, function, args)
        processes = torch.multiprocessing.start_processes(_child, arguments, ranks, join=False, **options).processes
    try:
        with signals.postponed() as request:
            return _supervise(processes, request)
    except Stopped as stop:
        return stop.status
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


@contextmanager
def without_main() -> Iterator[None]:
    """Hide the user's script, or each new process would run it again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _shared_cores(ranks: int) -> Iterator[None]:
    chosen = "OMP_NUM_THREADS" in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    try:
        yield
    finally:
        if not chosen:  # the next job of this process may have another size
            del os.environ["OMP_NUM_THREADS"]


def _supervise(processes: list[BaseProcess], request: signals.StopRequest) -> int:
    """Pass a signal on, and return the job's exit status as soon as it is known."""
    told = False
    while None in (codes := [process.exitcode for process in processes]) and not any(codes):
        if request.number and not told:
            told = True
            for process in processes:
                process.terminate()
        wait([process.sentinel for process, code in zip(processes, codes) if code is None], timeout=0.05)
    for index, code in enumerate(codes):
        if code and code < 0 and not (request.number and code == -signal.SIGTERM):
            cause = f"signal {-code} ({signal.strsignal(-code)})"
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            print(f"error: rank {index} was ended by {cause}.{hint}", file=sys.stderr)
            return 1
    for process in processes[:2]:  # one of these tells why the job ends
        process.join(GRACE)
    status = next(filter(None, codes), 0)
    return 128 + request.number if request.number and status != 1 else status


def _child(
    index: int, launcher: int, environment: dict[str, str], function: Callable[..., None], args: tuple[object, ...]
) -> None:
    watchdog.die_with(launcher)
    os.environ.update(environment, RANK=str(index), LOCAL_RANK=str(index))
    sys.exit(run_rank(function, *args))
