"""Regression of values at the points of clouds or meshes."""

import math
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from domain_parallel.models import POINT_MODELS

from ... import ShardTensor, partition
from ...comm.collectives import start_all_reduce
from ...comm.mesh import mesh_info
from ...data.grid.examples import Block
from ...data.inspection import understood
from ...data.io.arrays import Limit
from ...data.io.writers import STORES
from ...data.points.cloud_loading import FOR_POINTS, load_clouds, load_unlabelled_clouds, outline_of_clouds
from ...data.points.cloud_writing import PointWriter
from ...data.points.samples import Clouds
from ...data.points.shares import CloudGroup, Shares
from ...data.statistics import Scaler, Statistics
from ...data.writing import PredictionWriter
from ...errors import UserError
from ...runtime import job
from ..model import FieldToField, model_for
from ..trained import Trained
from .base import Results, Row, Task
from .losses import sobolev_norm
from .point_results import PointScorer

Predicted = dict[int, tuple[Block, np.ndarray]]  # by index: this rank's rows of a sample, and of its prediction


class PointsToPoints(FieldToField):
    """Calls another's model with features and positions, and checks what comes back."""

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        y, expected = self.module(x, positions), (*x.shape[:2], self.out_channels)
        if not isinstance(y, Tensor) or y.shape != expected:
            found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise UserError(f"the model returned {found}, but the targets have shape {expected}. Change model.*.")
        return y


def is_local(model: nn.Module) -> bool:
    """Whether points exchange values with their neighbours, which should then lie on the same rank."""
    return getattr(model.module if isinstance(model, FieldToField) else model, "uses_neighbors", True)


class PointTask(Task[list[CloudGroup]]):
    def __init__(self, config: DictConfig, mesh: DeviceMesh, trained: Trained | None = None) -> None:
        self.config, self.trained, self.shares = config, trained, Shares(mesh, Limit(config.data.limit_gb))
        if config.model.name not in (*POINT_MODELS, "custom"):
            raise UserError(f"model={config.model.name} needs a grid. With data.positions, use {FOR_POINTS}.")
        if trained:
            if config.predict.steps > 1:
                raise UserError("steps is for a forecast, and this run is a regression at points.")
            self.clouds = self.test = load_unlabelled_clouds(config.data, config.task, trained.outline)
        else:
            self.clouds, self.test = load_clouds(config.data, config.task)
        self.schema = schema = self.clouds.schema
        self.widths = schema.in_channels + schema.dims, schema.out_channels
        given, wanted = (Scaler(np.zeros(n), np.ones(n)) for n in self.widths)
        self.statistics = trained.statistics if trained else Statistics(given, wanted, 0)

    def __len__(self) -> int:
        return len(self.clouds)

    def sizes(self) -> dict[str, Any]:
        sizes = {name: getattr(self.schema, name) for name in ("in_channels", "out_channels", "dims")}
        return {"examples": len(self), "points": sum(cloud.points for cloud in self.clouds.samples), **sizes}

    def outline(self) -> dict[str, Any]:
        return outline_of_clouds(self.clouds)

    def fingerprint(self) -> str:
        counts = [cloud.points for clouds in (self.clouds, self.test) for cloud in clouds.samples]
        fields = ", ".join(
            f"{name} {tuple(shape)}" for name, shape in (self.schema.inputs | self.schema.targets).items()
        )
        return (
            f"{fields} at {sum(counts)} points (checksum of the samples' counts: {zlib.crc32(repr(counts).encode())})"
        )

    def describe(self) -> list[Row]:
        mesh, missing = self.shares.slabs.mesh, self.statistics.missing
        rows = [("data", str(self.clouds.path)), *understood(self.clouds, self.test)]
        if missing and not self.trained:
            rows.append(("missing", f"{100 * missing:.3g}% of the values, left out of statistics, loss and scores"))
        counts = "to predict" if self.trained else f"to train on, {len(self.test):,} to test on"
        cuts = f"; each sample's points cut in {self.shares.pieces}" * (self.shares.pieces > 1)
        cuts += f"; batch cut in {self.shares.replicas}" * (self.shares.replicas > 1)
        return [*rows, ("examples", f"{len(self):,} {counts}"), ("ranks", f"{mesh.size()} on {mesh.device_type}{cuts}")]

    def build_model(self) -> nn.Module:
        facts = {name: getattr(self.schema, name) for name in ("in_channels", "out_channels", "dims")}
        model = model_for(self.config, facts)
        return PointsToPoints(model.module, model.out_channels, True) if isinstance(model, FieldToField) else model

    def compute_statistics(self) -> Statistics:
        return self.shares.statistics(self.clouds)

    def read(self, batches: Iterable[Sequence[int]]) -> Generator[list[CloudGroup], None, None]:
        return self.shares.prefetch(self.clouds, batches, self.statistics)

    def blank(self, size: int, tensor: Callable[[tuple[int, ...]], Tensor]) -> list[CloudGroup]:
        points = max(cloud.points for cloud in self.clouds.samples)
        given, target, known = (tensor((size, width, points)) for width in (*self.widths, self.widths[1]))
        return [CloudGroup(given, target, known, 1.0)]

    def _apply(self, model: nn.Module, given: Tensor) -> Tensor:
        """From (sample, channel, point) to the same, with the points in the order and the cut that they came in."""
        given, split = given.mT, self.schema.in_channels
        orders = [partition(own[:, split:]) for own in given] if is_local(model) else []
        if orders:
            given = torch.stack([order.apply(own) for order, own in zip(orders, given)])
        output = model(given[..., :split], given[..., split:])
        return (torch.stack([order.restore(own) for order, own in zip(orders, output)]) if orders else output).mT

    def loss(self, model: nn.Module, batch: list[CloudGroup]) -> Tensor:
        first, *others = (
            sobolev_norm(self._apply(model, group.input) - group.target, 0, group.known, [False]) * group.weight
            for group in batch
        )
        loss = sum(others, first)
        if self.shares.replicas == 1 or not any(group.blocks for group in batch):
            return loss
        # Gradients are averaged over the replicas later; the value that is logged, here.
        own = (loss.full_tensor() if isinstance(loss, ShardTensor) else loss).detach()
        grid = mesh_info(self.shares.slabs.mesh)
        assert grid.data_axis is not None
        return loss + (start_all_reduce(grid, own, (grid.data_axis,))() / self.shares.replicas - own)

    def _predictions(self, model: nn.Module, clouds: Clouds) -> Iterator[tuple[Sequence[int], Predicted]]:
        """Each batch's indices, and this replica's part of it, in the data's units."""
        size = math.ceil(self.config.train.batch_size / self.config.train.accumulate)
        parts = [range(len(clouds))[start : start + size] for start in range(0, len(clouds), size)]
        with closing(self.shares.prefetch(clouds, parts, self.statistics)) as batches:
            for indices, batch in zip(parts, batches):
                found: Predicted = {}
                for group in batch:
                    output = self._apply(model, group.input)
                    like = torch.empty_like(group.input[:, :1].expand_as(output))  # a model may return another cut
                    rows = like.copy_(output).to_local().cpu().double().numpy()  # type: ignore[attr-defined]
                    found.update(zip(group.indices, zip(group.blocks, self.statistics.target.restore(rows))))
                yield indices, found

    def _owners(self, model: nn.Module) -> np.ndarray:
        """For this rank's rows of the first test sample, the pieces that the model computes them in."""
        cloud, split = self.test.samples[0], self.schema.in_channels
        with job.together():
            given = self.statistics.input.for_model(self.shares.read(self.test, 0).input)
        if not is_local(model):
            return np.full(given.shape[2], self.shares.domain.get_local_rank())
        order: Any = partition(self.shares.join(given, cloud)[0, split:].mT)
        return np.searchsorted(np.cumsum(order.sizes), order.inverse.to_local().cpu().numpy(), "right")

    def evaluate(self, model: nn.Module) -> Results:
        scorer = PointScorer(self.test, self.statistics)
        for _, found in self._predictions(model, self.test):
            for index, (block, values) in found.items():
                scorer.add(index, block, values)
        return scorer.results(self._owners(model), self.shares.pieces, is_local(model))

    def predict(self, model: nn.Module, output: str, progress: Callable[[int], None]) -> None:
        grid, slabs = self.clouds.grid, self.shares.slabs
        if grid is not None and Path(output).suffix.lower() in STORES and "*" not in Path(output).name:
            shape = [self.widths[1], *(part.stop - part.start for part in slabs.region(grid.grid))]
            with PredictionWriter(output, grid, slabs) as on_grid:
                for indices, found in self._predictions(model, self.clouds):
                    on_grid.write(indices, np.reshape([found[i][1] for i in sorted(found)], (len(found), *shape)))
                    progress(indices[-1] + 1)
            return
        with PointWriter(output, self.clouds) as writer:
            for indices, found in self._predictions(model, self.clouds):
                for index in indices:
                    writer.write(index, found[index][1] if index in found else None)
                progress(indices[-1] + 1)
