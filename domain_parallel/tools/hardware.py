"""How long kernels and messages would take. It is a model: a roofline for kernels, and one link for each rank."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch

from .._torch import private
from ..comm.transport import Round


@dataclass(frozen=True)
class Hardware:
    """One device and its link, in bytes and seconds. The defaults are round figures for a large GPU."""

    memory: float = 80e9
    bandwidth: float = 25e9  # of the link, each way
    latency: float = 10e-6  # of the link
    flops: float = 100e12  # that matrix products reach
    memory_bandwidth: float = 2e12
    launch: float = 10e-6  # the least that an op or a message costs the host

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("latency", "launch")
            if not isinstance(value, numbers.Real) or not (float(value) > 0 or (may_be_zero and value == 0)):
                raise ValueError(f"{name} must be a positive number, in bytes and seconds, but is {value!r}")

    def kernel_seconds(self, flops: int, touched: int) -> float:
        return max(self.launch, flops / self.flops, touched / self.memory_bandwidth)

    def link_seconds(self, round: Round) -> tuple[float, float]:
        """Predict how long a round keeps the link busy, and how much later it is complete."""
        volume: float = max(sum(tensor.nbytes for _, tensor in side) for side in (round.sends, round.receives))
        hops = 1
        if ranks := len(round.group):
            passes = 2 if round.kind == "all_reduce" else 1  # a reduce-scatter, then an all-gather
            volume, hops = passes * volume * (ranks - 1) / ranks, passes * math.ceil(math.log2(ranks))
        return volume / self.bandwidth, hops * self.latency


def flops_of(op: private.Op, args: Any, kwargs: Any, result: Any) -> int:
    """Count the operations of products, convolutions and attention. Other kernels count as bound by memory."""
    from torch.utils import flop_counter  # slow to import

    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        return flop_counter.sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return flop_counter.sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    formula = flop_counter.flop_registry.get(op.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0
