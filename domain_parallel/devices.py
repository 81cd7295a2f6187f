"""What an accelerator asks of the host: few large kernels, and no copy that makes the host wait for the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._torch import private

BYTES_OF_MEMORY_PER_ELEMENT = 1024  # a block of int64 then takes 1/128 of the device's memory


@functools.cache
def _share_of_memory(device: torch.device) -> int:
    _, total = torch.get_device_module(device).mem_get_info(device)
    return total // BYTES_OF_MEMORY_PER_ELEMENT


def block_size(device: torch.device, on_cpu: int) -> int:
    """The number of elements to work on at a time, where a loop bounds the size of temporaries.

    A CPU wants them in its cache. An accelerator pays for each launch instead, and can spare a share of its memory.
    """
    return on_cpu if device.type == "cpu" else _share_of_memory(device)


def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies half-precision matrices into a float32 one, so that they need no wider copies."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return False
    return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)


@functools.lru_cache(maxsize=1024)
def _kept_table(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with private.outside_tracing():
        return torch.tensor(values, dtype=dtype, device=device)


def table_on(device: torch.device, values: tuple[Any, ...], dtype: torch.dtype) -> torch.Tensor:
    """A few numbers as a tensor that must not be written. An accelerator keeps it, so a steady step copies nothing."""
    if device.type == "cpu":
        return torch.tensor(values, dtype=dtype, device=device)
    return _kept_table(values, dtype, device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor from the host through pinned memory, so that the host need not wait for the device."""
    if device.type == "cpu" or not tensor.numel():
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def ask_early(flag: torch.Tensor) -> Callable[[], bool]:
    """Start to bring a flag to the host. By the time that the result is called, the device has usually sent it."""
    if private.is_tracing():  # a compiled graph must serve either answer
        return lambda: True
    if flag.is_cpu:
        return flag.__bool__
    answer, arrived = flag.to("cpu", non_blocking=True), torch.Event(flag.device)
    arrived.record()

    def read() -> bool:
        arrived.synchronize()
        return bool(answer)

    return read
