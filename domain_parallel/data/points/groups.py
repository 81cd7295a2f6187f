"""Deals the samples of a batch to the replicas, and reads those with equally many points together."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..batches import Batch, flattened, start_batch
from ..io.arrays import reading
from ..slabs import Slabs
from ..statistics import Statistics
from .samples import Cloud, Clouds


class CloudGroup(NamedTuple):
    """Those of a replica's samples of a batch that have one number of points."""

    batch: Batch  # with tensors (sample, channel, point) on the mesh of the replica
    indices: Sequence[int]
    weight: float  # of its mean loss, given that gradients are averaged; 0 if it only keeps the replica in step
    clouds: Sequence[Cloud] = ()
    edges: Sequence[np.ndarray] = ()  # of each sample, those that its cells make into this rank's rows


def start_groups(
    clouds: Clouds, indices: Sequence[int], slabs: Slabs, replica: Slabs, statistics: Statistics, on_cells: bool = False
) -> Callable[[], list[CloudGroup]]:
    """Start this replica's groups, which `replica` cuts. All get equally many, since a forward pass may send."""
    points = {index: clouds.at(index).points for index in indices}

    def by_size(share: Sequence[int]) -> list[list[int]]:
        return [[index for index in share if points[index] == n] for n in dict.fromkeys(map(points.get, share))]

    def start(group: Sequence[int], weight: float) -> Callable[[], CloudGroup]:
        finish, samples = start_batch(clouds, group, replica, statistics), [clouds.at(index) for index in group]
        distinct = {cloud.geometry: cloud for cloud in samples if on_cells}
        found = {geometry: read_edges(cloud, replica) for geometry, cloud in distinct.items()}
        edges = [found[cloud.geometry] for cloud in samples if on_cells]
        return lambda: CloudGroup(flattened(finish()), group, weight, samples, edges)

    groups = [by_size(indices[start:stop]) for start, stop in pairwise(slabs.cut(0, len(indices)))]
    own = [(group, len(group) * len(groups) / len(indices)) for group in groups[slabs.place(0)]]
    own += [([min(indices, key=points.__getitem__)], 0.0)] * (max(map(len, groups)) - len(own))
    started = [start(*group) for group in own]
    return lambda: [finish() for finish in started]


def check_cells(cloud: Cloud) -> None:
    if cloud.cells is None:
        raise UserError(
            f"the model's graph is made of the cells, but {cloud.name} in {cloud.path} has none. "
            "Give it its cells, or train with data.graph=neighbors."
        )


def read_edges(cloud: Cloud, replica: Slabs) -> np.ndarray:
    assert cloud.cells
    with reading(cloud.path):
        return cloud.cells.edges_into(*replica.region(cloud.examples.grid))
