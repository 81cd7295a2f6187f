"""The report's views of the first test sample at points. Ranks exchange only the points that are drawn."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from ... import ShardTensor
from ...data.grid.examples import Block, channels, labels
from ...data.points.samples import Clouds
from ...data.slabs import Slabs
from ...points import Partition
from ...runtime import job
from ..report.point_pictures import Places, draw_partition, draw_points
from .base import Section
from .views import MOST_LISTED

MOST_DRAWN = 20_000  # points


class PointViews:
    def __init__(self, test: Clouds, replica: Slabs, shown: Sequence[int], partitioned: bool) -> None:
        self.cloud, self.dims, self.replica = test.at(0), test.schema.dims, replica
        self.shown, self.partitioned = shown, partitioned
        self._own: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None = None

    def _given(self, channel: int) -> int:
        """Choose the input to show beside an output: its latest frame, or else the first."""
        return channel if channel < channels(self.cloud.examples.state) else 0

    def add(self, block: Block, prediction: np.ndarray, orders: Sequence[Partition]) -> None:
        """Take this rank's rows of the sample, if its replica has computed it, in the first of these `orders`."""
        given, truth, values = (
            own[0].reshape(own.shape[1], own[0, 0].size)
            for own in (block.input, block.target + block.offset, prediction)
        )
        owners = np.full(given.shape[1], self.replica.place(2))
        if orders:
            inverse = cast(ShardTensor, orders[0].inverse).to_local().cpu().numpy()
            owners = np.digitize(inverse, np.cumsum(orders[0].sizes))
        # A stride would beat against the rows of a structured mesh.
        kept = np.random.default_rng(job.rank()).random(len(owners)) < MOST_DRAWN / self.cloud.points
        layers = np.array([[given[self._given(channel)], truth[channel], values[channel]] for channel in self.shown])
        counts = np.bincount(owners, minlength=self.replica.mesh.size())
        self._own = given[-self.dims :, kept], layers[..., kept], owners[kept], counts

    def sections(self) -> list[Section]:
        """Return the values of each shown channel, and last the decomposition. All ranks call this."""
        *shares, counts = zip(*filter(None, job.collect(self._own)))
        positions, layers, owners = (np.concatenate(own, -1) for own in shares)
        cloud, examples = self.cloud, self.cloud.examples
        places = Places(positions, cloud.cells.triangles if cloud.cells else None)
        part = f"{len(owners):,} of its " if len(owners) < cloud.points else ""
        when = f", frame {cloud.frame}, one step ahead" if examples.history else ""
        title, names = f"test sample {cloud.name}{when}, {part}{cloud.points:,} points", labels(examples.targets)
        sections = []
        for channel, own in zip(self.shown, layers):
            given = examples.input_labels[self._given(channel)] if examples.in_channels > self.dims else None
            draw = partial(draw_points, places, own, given, names[channel], title)
            sections.append(Section("Points" if len(self.shown) == 1 else f"Points: {names[channel]}", draw=draw))
        caption = (
            "The first test sample is cut evenly along a space-filling curve, so that neighbours share a rank."
            if self.partitioned
            else "The first test sample is cut in the order of its file, since this model needs no neighbours."
        )
        rows = ([str(rank), f"{count:,}"] for rank, count in enumerate(np.sum(counts, 0)[:MOST_LISTED]))
        table = [["rank of the domain", "points"], *rows]
        return [*sections, Section("Decomposition", caption, partial(draw_partition, places, owners), table)]
