"""Regression of values at the points of clouds or meshes."""

import inspect
import json
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from domain_parallel.models import POINT_MODELS

from ... import ShardTensor, partition
from ...comm.mesh import mesh_info
from ...comm.reductions import start_all_reduce
from ...data.batches import CloudGroup, blank_batch, read_batch, start_groups
from ...data.grid.examples import Block
from ...data.inspection import Row, point_rows
from ...data.io.arrays import Attributes
from ...data.io.writers import LABELLED
from ...data.outline import Outline
from ...data.points.cloud_loading import FOR_POINTS, load_cloud_splits, load_unlabelled_clouds, outline_of_clouds
from ...data.points.cloud_writing import PointWriter
from ...data.points.samples import Clouds, Dataset
from ...data.prefetch import read_ahead
from ...data.slabs import Slabs
from ...data.writing import PredictionWriter
from ...errors import UserError
from ..config.schema import Config, validates
from ..model import FieldToField, model_for
from ..trained import Trained
from .base import Criterion, MakeTensor, Results, Task
from .losses import LossFunction, loss_function
from .scores import Scorer
from .views import point_views, shown_channels


class PointsToPoints(FieldToField):
    """Calls another's model with features and positions, and checks what comes back."""

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        y, expected = self.module(x, positions), (*x.shape[:2], self.out_channels)
        if not isinstance(y, Tensor) or y.shape != expected:
            found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise UserError(f"the model returned {found}, but the targets have shape {expected}. Change model.*.")
        return y


def build_point_model(config: Config, sizes: dict[str, int]) -> nn.Module:
    model = model_for(config, sizes)
    return PointsToPoints(model.module, model.out_channels, True) if isinstance(model, FieldToField) else model


def is_local(model: nn.Module) -> bool:
    """Whether points exchange values with their neighbours, which should then lie on the same rank."""
    model = inspect.unwrap(model)
    return getattr(model.module if isinstance(model, FieldToField) else model, "uses_neighbors", True)


def at_points(model: nn.Module, given: Tensor, features: int) -> Tensor:
    """Map (sample, channel, point) to the same, with the points in the order and the cut that they came in.

    The channels after the `features` are the positions.
    """
    given = given.mT
    orders = [partition(own[:, features:]) for own in given] if is_local(model) else []
    if orders:
        given = torch.stack([order.apply(own) for order, own in zip(orders, given)])
    output = model(given[..., :features], given[..., features:])
    return (torch.stack([order.restore(own) for order, own in zip(orders, output)]) if orders else output).mT


class PointTask(Task[list[CloudGroup]]):
    """The mesh axis `data` deals out whole samples, and `domain` cuts each."""

    examples: Clouds
    test: Clouds

    def __init__(
        self, config: Config, mesh: DeviceMesh, trained: Trained | None = None, like: Outline | None = None
    ) -> None:
        if config.model.name not in (*POINT_MODELS, "custom"):
            raise UserError(f"model={config.model.name} needs a grid. With data.positions, use {FOR_POINTS}.")
        if config.data.conditions:
            raise UserError("data.conditions is for a grid. At points, name the scalars in data.inputs.")
        if trained and config.predict.scored != "test split":
            if config.predict.steps > 1:
                raise UserError("steps is for a forecast, and this run is a regression at points.")
            self.examples = self.test = load_unlabelled_clouds(
                config.data, config.task, trained.outline, bool(config.predict.scored)
            )
        else:
            train, self.valid, self.test = load_cloud_splits(config.data, config.task, validates(config))
            self.examples, self.valid = (self.test, None) if trained else (train, self.valid)
        if like and like.get("points") != json.loads(json.dumps(self.outline()["points"])):
            raise UserError(
                "train.init_from has a model for other fields than this run's. Check data.inputs and data.targets."
            )
        super().__init__(config, mesh, trained)
        self.replica, self.dims, first = Slabs(mesh["domain"]), self.examples.schema.dims, self.examples.example(0)
        self.shown = shown_channels(config.report.channels, first)
        self.widths = {"in_channels": first.in_channels - self.dims, "out_channels": first.out_channels}

    def sizes(self) -> dict[str, int | list[int]]:
        points = sum(cloud.points for cloud in self.examples.samples)
        return {"examples": len(self), "points": points, **self.widths, "dims": self.dims}

    def outline(self) -> Outline:
        return outline_of_clouds(self.examples)

    def fingerprint(self) -> str:
        schema, counts = self.examples.schema, [cloud.points for cloud in (*self.examples.samples, *self.test.samples)]
        fields = ", ".join(f"{name} {tuple(shape)}" for name, shape in (schema.inputs | schema.targets).items())
        checksum = zlib.crc32(repr(counts).encode())
        return f"{fields} at {sum(counts)} points (checksum of the samples' counts: {checksum})"

    def describe_examples(self) -> tuple[list[Row], str]:
        pieces = self.replica.mesh.size()
        return point_rows(self.examples, self.test), f"; each sample's points cut in {pieces}" if pieces > 1 else ""

    def build_model(self) -> nn.Module:
        return build_point_model(self.config, {**self.widths, "dims": self.dims})

    def build_loss(self) -> LossFunction:
        return loss_function(self.config, "sobolev", 0, [False])

    def read(
        self, batches: Iterable[Sequence[int]], examples: Dataset | None = None
    ) -> Generator[list[CloudGroup], None, None]:
        clouds = examples or self.examples
        return read_ahead(lambda own: start_groups(clouds, own, self.slabs, self.replica, self.statistics), batches)

    def blank(self, size: int, tensor: MakeTensor) -> list[CloudGroup]:
        points = max(cloud.points for cloud in self.examples.samples)
        return [CloudGroup(blank_batch(self.examples.example(0), size, [points], tensor), [], 1.0)]

    def repeats(self, model: nn.Module) -> bool:
        clouds = *self.examples.samples, *self.test.samples
        return not is_local(model) and len({cloud.points for cloud in clouds}) == 1

    def for_criterion(self, batch: list[CloudGroup]) -> list[CloudGroup]:
        return super().for_criterion([group._replace(indices=[0] * len(group.indices)) for group in batch])

    def criterion(self) -> Criterion[list[CloudGroup]]:
        features, mesh, replicas = self.widths["in_channels"], mesh_info(self.slabs.mesh), self.config.mesh.replicas
        function, wiring = self.loss(), self.wiring()

        def loss(model: nn.Module, batch: list[CloudGroup]) -> Tensor:
            first, *others = (
                function(
                    wiring.bounded(at_points(model, own.input, features), own.input),
                    own.target,
                    own.weight,
                    [own.input],
                )
                * weight
                for own, _, weight in batch
            )
            total = sum(others, first)
            if mesh.data_axis is None or replicas == 1 or not batch[0].indices:
                return total
            # Gradients are averaged over the replicas later; the value that is logged, here.
            mine = (total.full_tensor() if isinstance(total, ShardTensor) else total).detach()
            return total + (start_all_reduce(mesh, mine, (mesh.data_axis,))() / replicas - mine)

        return loss

    def _predictions(self, model: nn.Module, groups: list[CloudGroup]) -> Iterator[tuple[int, Block, np.ndarray]]:
        """Yield the index of each of this replica's samples, with this rank's rows of it and of its prediction."""
        for batch, indices, weight in groups:
            values = self.restored(at_points(model, batch.input, self.widths["in_channels"]), batch)
            for row, index in enumerate(indices if weight else ()):
                yield index, batch.slab.example(row), values[row : row + 1]

    def _owners(self, model: nn.Module) -> np.ndarray:
        """Return the piece that the model computes each of this rank's rows of the first test sample in."""
        batch = read_batch(self.test, [0], self.replica, self.statistics)
        if not is_local(model):
            return np.full(batch.slab.input[0, 0].size, self.replica.place(2))
        order = partition(batch.input.flatten(2)[0, -self.dims :].mT)
        return np.digitize(cast(ShardTensor, order.inverse).to_local().cpu().numpy(), np.cumsum(order.sizes))

    def evaluate(self, model: nn.Module) -> Results:
        scorer, first = Scorer(self.test, self.statistics, len(self.test)), None
        for _, groups in self.in_batches(self.test, range(len(self.test))):
            for index, block, values in self._predictions(model, groups):
                scorer.add([index], 0, block, values[None])
                if index == 0:
                    shown = block.input[0, :1], (block.target + block.offset)[0, :1], values[0, :1]
                    first = np.concatenate([*shown, block.input[0, -self.dims :]]).reshape(3 + self.dims, -1)
        results = scorer.results({}, self.shown if self.config.report.channels else None)
        points, cut = point_views(first, self._owners(model), self.replica.mesh.size(), self.test, is_local(model))
        return replace(results, sections=[points, *results.sections, cut])

    def predict(self, model: nn.Module, output: str, origin: Attributes, progress: Callable[[int], None]) -> None:
        clouds, path = self.examples, Path(output)
        on_grid = clouds.grid if path.suffix.lower() in LABELLED and "*" not in path.name else None
        with (
            PredictionWriter(output, on_grid, self.slabs, attrs=origin)
            if on_grid
            else PointWriter(output, clouds) as writer
        ):
            for indices, groups in self.in_batches(clouds, range(len(self))):
                found = {
                    index: (block.input[0, -self.dims :], values[0])
                    for index, block, values in self._predictions(model, groups)
                }
                if isinstance(writer, PredictionWriter):
                    slabs = [values for _, values in found.values()]
                    writer.write(indices, np.reshape(slabs, (len(slabs), *groups[0].batch.slab.target.shape[1:])))
                else:
                    for index in indices:
                        writer.write(index, *found.get(index, np.empty((2, 0, 0))))
                progress(indices[-1] + 1)
