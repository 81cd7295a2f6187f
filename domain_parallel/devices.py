"""What an accelerator asks of the host: few large kernels, and no copy that makes the host wait for the device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._torch import private

BYTES_OF_MEMORY_PER_ELEMENT = 1024  # a block of int64 then takes 1/128 of the device's memory

_played_memory: list[int] = []  # during a dry run for a GPU: the bytes that it has


@contextlib.contextmanager
def playing_gpu(memory: int) -> Iterator[None]:
    """Make rules choose as they would on a GPU of so many bytes, though the tensors of a dry run report the CPU."""
    _played_memory.append(memory)
    try:
        yield
    finally:
        _played_memory.pop()


def is_played_gpu() -> bool:
    return bool(_played_memory)


def is_cpu(device: torch.device) -> bool:
    """Whether to take the CPU's method. Rules ask this and not the tensor, so that `explain` can play a GPU."""
    return device.type == "cpu" and not _played_memory


@functools.cache
def _share_of_memory(device: torch.device) -> int:
    _, total = torch.get_device_module(device).mem_get_info(device)
    return total // BYTES_OF_MEMORY_PER_ELEMENT


def block_size(device: torch.device, on_cpu: int) -> int:
    """The number of elements to work on at a time, where a loop bounds the size of temporaries.

    A CPU wants them in its cache. An accelerator pays for each launch instead, and can spare a share of its memory.
    """
    if _played_memory:
        return max(1, _played_memory[-1] // BYTES_OF_MEMORY_PER_ELEMENT)
    return on_cpu if device.type == "cpu" else _share_of_memory(device)


def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies half-precision matrices into a float32 one, so that they need no wider copies."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    if device.type != "cuda":
        return is_played_gpu()
    return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)


@functools.lru_cache(maxsize=1024)
def _kept_table(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with private.outside_tracing():
        return torch.tensor(values, dtype=dtype, device=device)


def table_on(device: torch.device, values: tuple[Any, ...], dtype: torch.dtype) -> torch.Tensor:
    """A few numbers as a tensor that must not be written. An accelerator keeps it, so a steady step copies nothing."""
    if is_cpu(device):
        return torch.tensor(values, dtype=dtype, device=device)
    return _kept_table(values, dtype, device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor from the host through pinned memory, so that the host need not wait for the device."""
    if device.type == "cpu" or not tensor.numel():
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def ask_early(flag: torch.Tensor) -> Callable[[], bool]:
    """Start to bring a flag to the host. By the time that the result is called, the device has usually sent it."""
    if private.is_tracing() or private.recording():  # a compiled graph or a recording must serve either answer
        return lambda: True
    if flag.is_cpu:
        return flag.__bool__
    answer, arrived = flag.to("cpu", non_blocking=True), torch.Event(flag.device)
    arrived.record()

    def read() -> bool:
        arrived.synchronize()
        return bool(answer)

    return read
