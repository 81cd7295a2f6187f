"""Each rank's share of a batch of clouds: the mesh axis `data` deals out the samples, and `domain` cuts each."""

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from ... import ShardTensor
from ...errors import UserError
from ...runtime import job
from ..grid.examples import Block
from ..io.arrays import Limit
from ..prefetch import Upload
from ..slabs import Slabs
from ..statistics import MOST_EXAMPLES, Scaler, Statistics, moments
from .samples import Cloud, Clouds


class CloudGroup(NamedTuple):
    """Samples with one number of points, as (sample, channel, point) on the mesh of one replica."""

    input: Tensor  # normalised, and ending with the positions
    target: Tensor
    known: Tensor  # 1 where the target is not missing
    weight: float  # of its mean loss, given that gradients are averaged over the replicas
    indices: Sequence[int] = ()  # none, if it only keeps this replica in step with the others
    blocks: Sequence[Block] = ()  # this rank's rows of each, in the data's own units


class Shares:
    def __init__(self, mesh: DeviceMesh, limit: Limit) -> None:
        self.slabs, self.limit, self.domain = Slabs(mesh), limit, mesh["domain"]
        self.pieces, self.replicas = self.domain.size(), mesh.size() // self.domain.size()
        self.replica = mesh.get_local_rank("data") if self.replicas > 1 else 0

    def rows(self, cloud: Cloud) -> slice:
        piece = self.domain.get_local_rank()
        return slice(*cloud.cut(self.pieces)[piece : piece + 2])

    def read(self, clouds: Clouds, index: int) -> Block:
        cloud, schema = clouds.samples[index], clouds.schema
        size = 8 * (schema.dims + schema.in_channels + schema.out_channels) * cloud.cut(self.pieces)[1]
        self.limit.check(size, f"one rank's share of {cloud.name} in {cloud.path}", ", or raise mesh.domain")
        return cloud.read(self.rows(cloud))

    def plan(self, clouds: Clouds, indices: Sequence[int]) -> list[tuple[list[int], float]]:
        """This replica's groups and their weights. All replicas get equally many, since a forward pass may send."""
        plans = []
        for own in np.array_split(indices, self.replicas):
            by_size: dict[int, list[int]] = {}
            for index in own.tolist():
                by_size.setdefault(clouds.samples[index].points, []).append(index)
            plans.append([(group, len(group) * self.replicas / len(indices)) for group in by_size.values()])
        smallest = min(indices, key=lambda index: clouds.samples[index].points)
        return plans[self.replica] + [([smallest], 0.0)] * (max(map(len, plans)) - len(plans[self.replica]))

    def join(self, values: np.ndarray, cloud: Cloud) -> ShardTensor:
        """The float32 tensor of which `values` are this rank's rows. Nothing is sent."""
        return self._wrap(self.slabs.uploader.start(values)(), cloud)

    def _wrap(self, local: Tensor, cloud: Cloud) -> ShardTensor:
        shapes = [(*local.shape[:2], n) for n in np.diff(cloud.cut(self.pieces)).tolist()]
        return ShardTensor.from_local(local, self.domain, [Shard(2)], {0: shapes}, (*local.shape[:2], cloud.points))

    def prefetch(
        self, clouds: Clouds, batches: Iterable[Sequence[int]], statistics: Statistics
    ) -> Generator[list[CloudGroup], None, None]:
        """The groups of each batch, read one batch ahead. Closing it ends its thread."""

        def read(group: list[int]) -> tuple[list[Block], list[Upload]]:
            blocks = [self.read(clouds, index) for index in group]
            given, target = (np.concatenate([block[side] for block in blocks]) for side in (0, 1))
            wanted = statistics.target.for_model(target) if target.shape[1] else target.astype(np.float32)
            arrays = statistics.input.for_model(given), wanted, np.isfinite(target)
            return blocks, [self.slabs.uploader.start(array) for array in arrays]

        thread = ThreadPoolExecutor(1, "prefetch")
        plans = (self.plan(clouds, indices) for indices in batches)
        reads = ([(group, weight, thread.submit(read, group)) for group, weight in plan] for plan in plans)

        def assemble(group: list[int], weight: float, blocks: list[Block], uploads: list[Upload]) -> CloudGroup:
            given, target, known = (self._wrap(upload(), clouds.samples[group[0]]) for upload in uploads)
            return CloudGroup(given, target, known, weight, group if weight else [], blocks)

        try:
            waiting = next(reads, None)
            while waiting:
                with job.together():
                    ready = [[assemble(group, weight, *future.result()) for group, weight, future in waiting]]
                waiting = next(reads, None)
                yield ready.pop()  # no name here keeps a batch alive
        finally:
            thread.shutdown(cancel_futures=True)

    def statistics(self, clouds: Clouds) -> Statistics:
        """Positions are only shifted and scaled, alike along all axes, so that their box fits the unit cube."""
        schema, found, corners = clouds.schema, [], []
        chosen = np.linspace(0, len(clouds) - 1, min(len(clouds), MOST_EXAMPLES)).round().astype(int).tolist()
        with job.together():
            for index in chosen[self.slabs.rows(len(chosen))]:
                block = self.read(clouds, index)
                found.append(moments(block, None)[1:])
                if (positions := block.input[0, schema.in_channels :]).size:
                    corners += [positions.min(1), positions.max(1)]
        everyone = job.collect((found, corners))
        counts, means, squares = np.stack([own for ranks, _ in everyone for own in ranks], 1)
        total, given = counts.sum(0), schema.in_channels + schema.dims
        if not total.all():
            fields = [*schema.inputs.items(), ("positions", [schema.dims]), *schema.targets.items()]
            name = [name for name, shape in fields for _ in range(np.prod(shape, dtype=int))][total.argmin()]
            raise UserError(
                f"a channel of {name} in {clouds.path} has only missing values in the training split. "
                "Choose other fields with data.inputs and data.targets."
            )
        mean = (counts * means).sum(0) / total
        std = np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)
        std = np.where(std > 1e-12 * np.abs(mean), std, np.maximum(np.abs(mean), 1))  # or it is rounding noise
        low, high = (reduce([own for _, ranks in everyone for own in ranks], 0) for reduce in (np.min, np.max))
        side, places = (high - low).max() or 1, slice(schema.in_channels, given)
        mean[places], std[places] = (low + high - side) / 2, side
        missing = 1 - np.delete(total, places).mean() / sum(clouds.samples[index].points for index in chosen)
        return Statistics(Scaler(mean[:given], std[:given]), Scaler(mean[given:], std[given:]), float(missing))
