"""How long kernels and messages would take: a roofline for kernels, and NCCL's algorithms on two kinds of link."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..comm.transport import Round

USUAL_NODE = 8  # ranks

_MAY_BE_ZERO = "latency", "launch", "node_latency", "plain_op", "sharded_op", "shortest_kernel"


class _Default(float):
    """Tells a link that was not given from one that was given the same figure."""


class Transfer(NamedTuple):
    """What a round asks of a rank's two links: the bytes through each, the busier way, and the hops in a row."""

    node_bytes: float = 0
    network_bytes: float = 0
    node_hops: int = 0
    network_hops: int = 0


@dataclass(frozen=True)
class Hardware:
    """One device, its links and its host, in bytes and seconds. The defaults are round figures for nodes of 8 GPUs.

    A `bandwidth` or a `latency` that is given with nothing about nodes describes the one link between all ranks.
    """

    memory: float = 80e9
    bandwidth: float = _Default(25e9)  # of a rank's link to the network, each way
    latency: float = _Default(10e-6)  # of that link
    flops: float = 100e12  # that matrix products reach
    memory_bandwidth: float = 2e12
    launch: float = 10e-6  # what a kernel or a message costs the host
    ranks_per_node: int | None = None  # consecutive ranks share a node
    node_bandwidth: float = _Default(300e9)  # of a rank's link to the others of its node, each way
    node_latency: float = _Default(2e-6)
    plain_op: float = 7e-6  # what an op that launches nothing, such as a view, costs the host
    sharded_op: float = 37e-6  # what an op on ShardTensors costs the host, beyond the ops on its pieces
    shortest_kernel: float = 2e-6  # on the device
    captured: bool = False  # both passes are replayed by `capture`, so that in them the host pays only for launches

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "captured" or (value is None and name == "ranks_per_node"):
                continue
            if not isinstance(value, numbers.Real) or not (float(value) > 0 or (name in _MAY_BE_ZERO and value == 0)):
                raise ValueError(f"{name} must be a positive number, in bytes and seconds, but is {value!r}")
        if not isinstance(self.ranks_per_node, numbers.Integral | None):
            raise ValueError(f"ranks_per_node must be a whole number, but is {self.ranks_per_node!r}")

    @property
    def node_size(self) -> int:
        """`ranks_per_node`, or what stands for it."""
        links = (self.bandwidth, self.latency), (self.node_bandwidth, self.node_latency)
        gives_link, gives_node = (not all(isinstance(value, _Default) for value in link) for link in links)
        return self.ranks_per_node or (1 if gives_link and not gives_node else USUAL_NODE)

    def kernel_seconds(self, flops: int, touched: int) -> float:
        return max(self.shortest_kernel, flops / self.flops, touched / self.memory_bandwidth)

    def transfer_seconds(self, transfer: Transfer) -> tuple[float, float, float]:
        """How long the node's link is busy, how long the network's, and how much later the round is complete."""
        delay = transfer.node_hops * self.node_latency + transfer.network_hops * self.latency
        return transfer.node_bytes / self.node_bandwidth, transfer.network_bytes / self.bandwidth, delay

    def transfer(self, round: Round, rank: int) -> Transfer:
        """What `rank` does in a round, by the quickest of the algorithms that NCCL has for it."""
        first = rank - rank % self.node_size
        node = range(first, first + self.node_size)
        if not round.group:
            return _direct(round, node)
        size = max(sum(tensor.nbytes for _, tensor in side) for side in (round.sends, round.receives))
        choices = _collective(round.kind, size, len(round.group), sum(map(node.__contains__, round.group)))

        def seconds(transfer: Transfer) -> float:
            *busy, delay = self.transfer_seconds(transfer)
            return max(busy) + delay

        return min(choices, key=seconds)

    def link_seconds(self, round: Round, rank: int = 0) -> tuple[float, float]:
        """Predict how long a round keeps the busier link of `rank` busy, and how much later it is complete."""
        *busy, delay = self.transfer_seconds(self.transfer(round, rank))
        return max(busy), delay


def _direct(round: Round, node: range) -> Transfer:
    """Point-to-point messages, which all leave at once."""
    sides = round.sends, round.receives
    near = max(sum(tensor.nbytes for peer, tensor in side if peer in node) for side in sides)
    far = max(sum(tensor.nbytes for peer, tensor in side if peer not in node) for side in sides)
    return Transfer(near, far, network_hops=1) if far else Transfer(near, node_hops=1)


def _collective(kind: str, size: int, ranks: int, local: int) -> Iterator[Transfer]:
    """The ways to run a collective of `ranks`, `local` of them on each node. `size` is that of its larger buffer.

    The ranks of a node run as many rings or trees side by side, each of which leaves by another rank's network link.
    """
    nodes = math.ceil(ranks / local)
    depth = math.ceil(math.log2(nodes))

    def through(volume: float, node_hops: int, network_hops: int) -> Transfer:
        return Transfer(volume if local > 1 else 0, volume / local if nodes > 1 else 0, node_hops, network_hops)

    if kind == "all_to_all":  # a message to each peer
        share = size / ranks
        yield Transfer(share * (local - 1), share * (ranks - local), int(nodes == 1), int(nodes > 1))
    elif kind == "broadcast":  # a chain
        yield through(size, ranks - nodes, nodes - 1)
    elif kind == "all_reduce":
        yield through(2 * size * (ranks - 1) / ranks, 2 * (ranks - nodes), 2 * (nodes - 1))  # twice round a ring
        yield through(2 * size, 2 * (local - 1), 2 * depth)  # up and down two trees, with a chain within each node
    else:  # an all-gather or a reduce-scatter goes once round a ring, or by trees if each node has one rank
        yield through(size * (ranks - 1) / ranks, ranks - nodes, nodes - 1 if local > 1 else depth)


def flops_of(op: private.Op, args: Any, kwargs: Any, result: Any) -> int:
    """Count the operations of products, convolutions and attention. Other kernels count as bound by memory."""
    from torch.utils import flop_counter  # slow to import

    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        return flop_counter.sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return flop_counter.sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    formula = flop_counter.flop_registry.get(op.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0
