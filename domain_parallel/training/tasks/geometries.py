"""Partitions each geometry and finds its graph once, however many steps and samples it serves."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard

from ... import ShardTensor, deferred, partition
from ...comm.mesh import mesh_info
from ...comm.reductions import start_all_reduce
from ...data.points.groups import CloudGroup
from ...data.slabs import Slabs
from ...devices import upload
from ...points import Partition
from .point_models import edges_argument, is_local, own_module

MOST_POINTS = 1 << 17  # on a rank, of the geometries that are kept besides those in use
KEPT_BATCHES = 4  # for each size of batch that a fixed geometry comes in


class Geometry(NamedTuple):
    order: Partition
    edges: Tensor | None  # this rank's, into its own points in the new order
    counts: Sequence[int]  # of all ranks' edges


@dataclass(frozen=True)
class Arrangement:
    """The order in which a model gets the points of some samples, and the edges between them in that order."""

    orders: Sequence[Partition] = ()  # one for each sample, or one for all, or none to leave the points as they are
    edges: Tensor | None = None

    def call(self, model: nn.Module, given: Tensor, features: int) -> Tensor:
        """Map (sample, channel, point) to the same, with the points in the order and the cut that they came in.

        The channels after the `features` are the positions.
        """
        given = self._reordered(given.mT, Partition.apply)
        graph = () if self.edges is None else (self.edges,)
        return self._reordered(model(given[..., :features], given[..., features:], *graph), Partition.restore).mT

    def _reordered(self, values: Tensor, move: Callable[[Partition, Tensor, int], Tensor]) -> Tensor:
        if len(self.orders) > 1:
            return torch.stack([move(order, own, 0) for order, own in zip(self.orders, values)])
        return move(self.orders[0], values, 1) if self.orders else values


class Geometries:
    """The geometries that a replica has met lately. Its ranks make the same calls, and so keep the same ones."""

    def __init__(self, replica: Slabs, dims: int) -> None:
        self.replica, self.dims = replica, dims
        self._digests: dict[Hashable, int] = {}
        self._kept: OrderedDict[int, Geometry] = OrderedDict()
        self._batches: OrderedDict[tuple[int, ...], Arrangement] = OrderedDict()

    def arrange(self, model: nn.Module, group: CloudGroup) -> Arrangement:
        if not (is_local(model) or group.edges):
            return Arrangement()
        digests = tuple(self._digest(group, row) for row in range(len(group.clouds)))
        if digests not in self._batches:
            for row, digest in enumerate(digests):
                if digest not in self._kept:
                    self._kept[digest] = self._geometry(model, group, row)
                self._kept.move_to_end(digest)
            geometries, is_fixed = [self._kept[digest] for digest in digests], len(set(digests)) == 1
            self._forget(keep=len(set(digests)))
            orders = [own.order for own in geometries[: 1 if is_fixed else None]]
            arrangement = Arrangement(orders, self._joined(geometries))
            if not is_fixed:
                return arrangement
            self._batches[digests] = arrangement
        self._batches.move_to_end(digests)
        arrangement = self._batches[digests]
        if len(self._batches) > KEPT_BATCHES:
            self._batches.popitem(last=False)
        return arrangement

    def _positions(self, group: CloudGroup, row: int) -> Tensor:
        return group.batch.input[row, -self.dims :].mT

    def _digest(self, group: CloudGroup, row: int) -> int:
        """Tell a sample's geometry by its content, since each case's file may hold a copy of one mesh."""
        if (key := group.clouds[row].geometry) not in self._digests:
            piece = cast(ShardTensor, self._positions(group, row)).to_local()
            content = hashlib.blake2b(str(self.replica.place(2)).encode(), digest_size=12)
            for array in (piece.cpu().numpy(), *group.edges[row : row + 1]):
                content.update(array.tobytes())
            own = upload(torch.from_numpy(np.frombuffer(content.digest(), np.uint32).astype(np.int64)), piece.device)
            self._digests[key] = hash(tuple(start_all_reduce(mesh_info(self.replica.mesh), own, (0,))().tolist()))
        return self._digests[key]

    @torch.no_grad()
    def _geometry(self, model: nn.Module, group: CloudGroup, row: int) -> Geometry:
        positions, mesh = self._positions(group, row), self.replica.mesh
        order, find = partition(positions), getattr(own_module(model), "find_edges", None)
        if group.edges:
            own = upload(torch.from_numpy(group.edges[row]), positions.device)
            edges = ShardTensor.from_local(own, mesh, [Shard(1)], "infer")
        elif find and edges_argument(model):
            with deferred(mesh):
                edges = find(order.apply(positions))
        else:
            return Geometry(order, None, ())
        # Whoever found them, a rank is to hold the edges into its own points.
        edges = cast(ShardTensor, order.edges(edges if group.edges else order.order[edges]))
        counts = torch.zeros(mesh.size(), dtype=torch.int64, device=positions.device)
        counts[self.replica.place(2)] = (piece := edges.to_local()).shape[1]
        return Geometry(order, piece, start_all_reduce(mesh_info(mesh), counts, (0,))().tolist())

    def _joined(self, geometries: Sequence[Geometry]) -> Tensor | None:
        """Number a batch's points through. Edges stay on their ranks, in an order that is the same for every cut."""
        points, pieces = len(geometries[0].order.order), [own.edges for own in geometries if own.edges is not None]
        if not pieces:
            return None
        own = torch.cat([piece + row * points for row, piece in enumerate(pieces)], 1)
        own = own[:, (own[1] % points).argsort(stable=True)] if len(pieces) > 1 else own
        counts = np.sum([geometry.counts for geometry in geometries], 0).tolist()
        shapes = {0: [(2, count) for count in counts]}
        # A copy, whose piece nobody holds, need not be checked for changes at each use.
        return ShardTensor.from_local(own, self.replica.mesh, [Shard(1)], shapes, (2, sum(counts))).clone()

    def _forget(self, keep: int) -> None:
        points = sum(max(own.order.sizes) for own in self._kept.values())
        while len(self._kept) > keep and points > MOST_POINTS:
            digest, oldest = self._kept.popitem(last=False)
            points -= max(oldest.order.sizes)
            self._batches = OrderedDict((key, own) for key, own in self._batches.items() if key[0] != digest)
