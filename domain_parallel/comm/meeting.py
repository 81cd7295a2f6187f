"""How the ranks of a job find each other."""

import atexit
import os
import sys
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from . import grid

CONNECTING = timedelta(seconds=30)  # to a launcher's store, which listens before its ranks start
ARRIVING = timedelta(minutes=10)  # for all ranks, which may load Python from a slow file system


def join() -> None:
    """Starts the process group. The ranks of a job on one machine listen on loopback only."""
    if dist.is_initialized():
        return
    if "RANK" not in os.environ or os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    device_type = grid.default_device_type()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        grid.join(device_type)
        return
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=CONNECTING)
    store.set_timeout(ARRIVING)
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    timeout = grid.timeout() if device_type == "cuda" else None
    dist.init_process_group(backend, store=unused_part(store, rank, size), rank=rank, world_size=size, timeout=timeout)
    atexit.register(grid._leave)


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
