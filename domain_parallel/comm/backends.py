"""What the job's process group can carry, and the groups that we add to it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._torch import private
from .environment import timeout

ORDER_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"

CPU = torch.device("cpu")


class Backends:
    """One for the default process group; get it with `backends`."""

    def __init__(self) -> None:
        self.name = str(dist.get_backend() or dist.Backend.UNDEFINED)
        self.by_device: dict[str, Any] = dist.BackendConfig(self.name).get_device_backend_map()  # type: ignore[arg-type]
        self.exchange_group: dist.ProcessGroup | None = None  # of all ranks, for what GPUs wait for
        self.host_exchange_group: dist.ProcessGroup | None = None  # for point-to-point messages over gloo
        # Whether NCCL orders the kernels of all communicators alike on every rank, so that several may be busy at once.
        self.orders_launches = os.environ.get(ORDER_VARIABLE) == "1"

    @property
    def device_type(self) -> str:
        """The device that the group was made for. A backend that serves any device, named alone, means the CPU."""
        serves_both = self.by_device.get("cpu") == self.name
        return "cuda" if "cuda" in self.by_device and not serves_both and torch.cuda.is_available() else "cpu"

    def carrier_for(self, device: torch.device) -> torch.device:
        """The device on which a tensor of `device` travels: gloo sends from the host, and NCCL from a GPU."""
        if device.type == "cpu":
            return device if "cpu" in self.by_device else torch.device("cuda", torch.cuda.current_device())
        return CPU if self.by_device.get(device.type, "gloo") == "gloo" else device

    def connect_hosts(self, device: torch.device) -> None:
        """Start `host_exchange_group`, if `device` sends over gloo. All ranks of the job must call this."""
        if self.host_exchange_group is None and dist.get_world_size() > 1 and self.carrier_for(device) == CPU:
            self.host_exchange_group = dist.new_group(timeout=timeout() or private.default_timeout(CPU), backend="gloo")

    def connect_devices(self, device: torch.device) -> None:
        """Start `exchange_group`. All ranks of the job must call this.

        NCCL wants every rank in a group's first operation, and a halo exchange may leave some out. A group of their
        own also keeps halos and small collectives from queueing behind a bucket of gradients.
        """
        if self.exchange_group is None and dist.get_world_size() > 1 and self.carrier_for(device) != CPU:
            with connecting_on_demand():
                self.exchange_group = dist.new_group(timeout=timeout())
            dist.all_reduce(torch.zeros(1, device=self.carrier_for(device)), group=self.exchange_group)


@functools.lru_cache(maxsize=1)
def _backends_of(world: dist.ProcessGroup) -> Backends:
    return Backends()


def backends() -> Backends:
    return _backends_of(dist.group.WORLD)


def forget_backends() -> None:
    _backends_of.cache_clear()


@contextlib.contextmanager
def connecting_on_demand() -> Iterator[None]:
    """Make the gloo groups that start in the block connect only the ranks that talk, instead of all pairs."""
    is_chosen = LAZY_VARIABLE in os.environ
    os.environ.setdefault(LAZY_VARIABLE, "1")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[LAZY_VARIABLE]


def host_group() -> dist.ProcessGroup:
    """A new gloo group of all ranks, for a thread beside the main one. All ranks must call this."""
    with connecting_on_demand():
        return dist.new_group(backend="gloo")
