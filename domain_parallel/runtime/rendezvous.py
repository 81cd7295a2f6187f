"""Starting the process group: how the ranks of a job find each other, and agree on CPUs or GPUs."""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import time
import uuid
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from ..comm import environment
from ..comm.backends import ORDER_VARIABLE, backends, connecting_on_demand, forget_backends
from ..comm.mesh import forget_meshes

CONNECTING = timedelta(seconds=30)  # to a launcher's store, which listens before its ranks start
ARRIVING = timedelta(minutes=10)  # for all ranks, which may load Python from a slow file system

BACKEND_ON_CPUS = "gloo"
BACKEND_ON_GPUS = "cpu:gloo,cuda:nccl"
BACKEND_ON_SHARED_GPUS = "cpu:gloo,cuda:gloo"  # NCCL refuses two ranks on one GPU


class CpuFallbackWarning(UserWarning):
    """There are GPUs, but the job runs on CPUs."""


def default_device_type() -> str:
    """The device of the process group or, before there is one, the device that a job on this machine would take."""
    if asked := environment.asked_device_type():
        return asked
    if dist.is_initialized():
        return backends().device_type
    return "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")) else "cpu"


def join(device_type: str | None = None) -> None:
    """Start the process group, unless there is one: from the launcher's environment, or for this process alone.

    Without a `device_type`, the job takes GPUs if each of its ranks has one to itself.
    """
    if dist.is_initialized():
        return
    device_type = device_type or environment.asked_device_type()
    store, rank, size = _store()
    _allow_many_sockets()
    backend = BACKEND_ON_CPUS if device_type == "cpu" else _agree_on_backend(store, size, device_type == "cuda")
    on_gpus = backend != BACKEND_ON_CPUS
    if on_gpus:
        torch.cuda.set_device(_gpu_index())
        os.environ.setdefault(ORDER_VARIABLE, "1")
    with connecting_on_demand() if on_gpus else contextlib.nullcontext():
        timeout = environment.timeout() if on_gpus else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


def _leave() -> None:
    forget_meshes()
    forget_backends()
    if dist.is_initialized():
        dist.destroy_process_group()


def _store() -> tuple[dist.Store, int, int]:
    """The job's key-value store, this rank, and the number of ranks."""
    if not environment.is_launched() and "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=CONNECTING)
        store.set_timeout(ARRIVING)
    else:
        store, rank, size = next(dist.rendezvous("env://", timeout=ARRIVING))
    return unused_part(store, rank, size), rank, size


def _allow_many_sockets() -> None:
    """Raise the limit on open files as far as allowed. Rank 0 has a socket for every rank, and 1,024 is usual."""
    if os.name != "posix":
        return
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _gpu_index() -> int:
    return environment.local_rank() % torch.cuda.device_count()


def _gpu_name() -> str:
    """A name for this rank's GPU that only ranks on the same one share. Asking CUDA would take memory on it."""
    variables = [os.environ.get(name) for name in ("GROUP_RANK", "CUDA_VISIBLE_DEVICES")]
    task = os.environ["RANK"] if environment.has_gpus_to_itself() else None
    return repr((socket.gethostname(), *variables, task, _gpu_index()))


def _agree_on_backend(store: dist.Store, size: int, needs_gpus: bool) -> str:
    """All ranks count the job's GPUs together, since a node that chose for itself would leave the others waiting."""
    store = dist.PrefixStore("devices", store)
    if torch.cuda.device_count():
        store.add("ranks with a GPU", 1)
        store.add("GPUs", int(store.add(_gpu_name(), 1) == 1))
    if store.add("ranks", 1) == size:
        store.set("counted", f"{store.add('ranks with a GPU', 0)} {store.add('GPUs', 0)}")
    served, gpus = map(int, store.get("counted").split())
    if gpus == size:
        return BACKEND_ON_GPUS
    if needs_gpus:
        if served < size:
            raise ValueError(f"the job asks for cuda, but {size - served} of its {size} rank(s) see no GPU.")
        return BACKEND_ON_SHARED_GPUS
    if gpus:
        variable = environment.DEVICE_VARIABLE
        warnings.warn(
            f"this job runs on CPUs, because its {size} ranks have only {gpus} GPU(s) between them. Start one rank "
            f"for each GPU, or set {variable}=cuda to let ranks share GPUs, or {variable}=cpu to stay on CPUs.",
            CpuFallbackWarning,
            stacklevel=4,
        )
    return BACKEND_ON_CPUS


def unused_part(store: dist.Store, rank: int, size: int) -> dist.Store:
    """torchrun keeps its store over a restart, and with it the addresses of dead ranks, which gloo would call.

    Nodes count restarts differently, so rank 0 names the attempt. Each rank asks under a name that is new as well.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        attempt = store.get(f"answer/{name}").decode()
        store.set(f"{attempt}/knows/{rank}", "")
        return dist.PrefixStore(attempt, store)
    deadline = time.monotonic() + ARRIVING.total_seconds()
    for peer in range(1, size):
        while not store.check([f"{name}/knows/{peer}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {peer} has not started")
            store.set(f"answer/{store.get(f'asks/{peer}').decode()}", name)
            time.sleep(0.002)
    return dist.PrefixStore(name, store)
