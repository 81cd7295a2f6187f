"""Regression and forecasts of values at the points of clouds or meshes."""

import json
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from domain_parallel.models import POINT_MODELS

from ... import ShardTensor
from ...comm.mesh import is_playing, mesh_info
from ...comm.reductions import start_all_reduce
from ...data.batches import Batch, blank_batch
from ...data.grid.examples import Block, channels
from ...data.inspection import Row, point_rows
from ...data.io.arrays import Attributes, Region
from ...data.outline import Outline
from ...data.points.cloud_loading import FOR_POINTS, load_cloud_splits, load_unlabelled_clouds, outline_of_clouds
from ...data.points.cloud_writing import writer_for
from ...data.points.groups import CloudGroup, check_cells, read_edges, start_groups
from ...data.points.samples import Clouds, Dataset
from ...data.prefetch import read_ahead
from ...data.rollout import Feedback, feed_back, roll_out
from ...data.slabs import Slabs
from ...data.statistics import Statistics
from ...errors import UserError
from ...runtime import job
from ..config.schema import Config, validates
from ..trained import Trained
from .base import CaseTable, Criterion, MakeTensor, Results, Task, without_slabs
from .case_scores import CaseScores
from .channels import Predictor, Wiring
from .forces import forces_of
from .geometries import Arrangement, Geometries
from .grid import by_reach
from .losses import LossFunction, loss_function
from .point_models import build_point_model, edges_argument, is_local, own_module
from .point_views import PointViews
from .scores import Scorer
from .views import shown_channels


class Group(NamedTuple):
    """What the criterion needs of a `CloudGroup`."""

    batch: Batch
    weight: float
    arrangement: Arrangement | None


def _predictor(model: nn.Module, arrangement: Arrangement | None, wiring: Wiring, features: int) -> Predictor:
    return lambda x: wiring.bounded((arrangement or Arrangement()).call(model, x, features), x)


def _by_reach(test: Clouds, leads: int) -> list[tuple[Clouds, list[int], list[int]]]:
    """Group the examples by how many of `leads` steps their split holds, with their indices there and in `test`."""
    if not test.schema.history:
        return [(test, list(range(len(test))), list(range(len(test))))]
    groups: dict[int, tuple[list, list[int], list[int]]] = {}
    for cloud, first in zip(test.samples, test.firsts):
        for examples, numbers in by_reach(cloud.examples, leads, None):
            samples, indices, origins = groups.setdefault(examples.steps, ([], [], []))
            before = sum(len(own.examples) for own in samples)
            indices += [before + number for number in numbers]
            origins += [first + (cloud.examples.find(0, examples.place(number)[1]) or 0) for number in numbers]
            samples.append(cloud._replace(examples=examples))
    return [(replace(test, samples=groups[steps][0]), *groups[steps][1:]) for steps in sorted(groups, reverse=True)]


class PointTask(Task[list[Any]]):
    """The mesh axis `data` deals out whole samples, and `domain` cuts each.

    A batch is read as a list of `CloudGroup`, and reaches the criterion as a list of `Group`.
    """

    examples: Clouds
    valid: Clouds | None = None
    test: Clouds

    def __init__(
        self, config: Config, mesh: DeviceMesh, trained: Trained | None = None, like: Outline | None = None
    ) -> None:
        data, wanted = config.data, config.predict
        if config.model.name not in (*POINT_MODELS, "custom"):
            raise UserError(f"model={config.model.name} needs a grid. With data.positions, use {FOR_POINTS}.")
        if data.conditions:
            raise UserError("data.conditions is for a grid. At points, name the scalars in data.inputs.")
        if trained and wanted.scored != "test split":
            if wanted.steps > 1 and not config.task.history:
                raise UserError("steps is for a forecast, and this run is a regression at points.")
            start = None if wanted.start in ("all", "last") else wanted.start
            self.examples = self.test = load_unlabelled_clouds(
                data, config.task, trained.outline, bool(wanted.scored), wanted.steps, wanted.start == "all", start
            )
        else:
            train, valid, self.test = load_cloud_splits(data, config.task, validates(config))
            self.examples = self.test if trained else train.ahead(config.task.steps)
            self.valid = valid.ahead(config.task.steps) if valid and not trained else None
        if like and like.get("points") != json.loads(json.dumps(outline_of_clouds(self.examples)["points"])):
            raise UserError(
                "train.init_from has a model for other fields than this run's. Check data.inputs and data.targets."
            )
        super().__init__(config, mesh, trained)
        self.replica, self.dims, first = Slabs(mesh["domain"]), self.examples.schema.dims, self.examples.example(0)
        self.shown = shown_channels(config.report.channels, first)
        self.widths = {"in_channels": first.in_channels - self.dims, "out_channels": first.out_channels}
        self.forces, self.geometries = forces_of(config.forces, self.test), Geometries(self.replica, self.dims)
        if wanted.table and not (wanted.scored or self.forces):
            raise UserError("a prediction's table has the forces, and this run has none. Give forces.pressure.")
        if wanted.table and (not wanted.table.lower().endswith(".csv") or wanted.table == wanted.output):
            raise UserError(f"table={wanted.table} must end in .csv, and be another file than output.")
        self.on_cells = False  # which the model helps to settle

    def _parts(self) -> list[Clouds]:
        return [part for part in (self.examples, self.valid, self.test) if part]

    def compute_statistics(self) -> Statistics:
        self._check_geometries()
        return super().compute_statistics()

    def _check_geometries(self) -> None:
        """Find now what would spoil the scores after the last step: bad weights, cells or normals of a held-out case.

        A training case goes first, so that a format that is parsed whole knows all that is wanted of each file.
        """
        cases = [(self.examples, 0), *((part, index) for part in self._parts()[1:] for index in part.firsts[:-1])]
        if not (self.examples.is_weighted or self.on_cells or self.forces):
            return
        sums = np.zeros((len(cases), 1 + (self.forces.width if self.forces else 0)))
        with job.together():
            list(self.examples.parts(0, self._region(self.examples, 0)))
            for own, (part, index) in list(zip(sums, cases))[self.slabs.rows(len(cases))]:
                cloud, region = part.at(index), self._region(part, index)
                own[0] = 1 if (weights := part.weights_of([index], region)) is None else weights.sum()
                if self.on_cells:
                    read_edges(cloud, self.replica)
                if self.forces:
                    block = next(part.read_steps([index], region))
                    own[1:] = self.forces.sums(cloud, region, block.input[0, -self.dims :], block.target.repeat(2, 0))
        for own, (part, index) in zip(job.total(sums), cases):
            if not own[0]:
                raise UserError(f"{part.areas} of {part.at(index).name} in {part.path} is 0 at all points.")
            if self.forces:
                self.forces.finished(part.at(index), 0, own[1:])

    def sizes(self) -> dict[str, int | list[int]]:
        points = sum(cloud.points for cloud in self.examples.samples)
        return {"examples": len(self), "points": points, **self.widths, "dims": self.dims}

    def outline(self) -> Outline:
        cells = self.examples.samples[0].cells if self.on_cells else None
        return outline_of_clouds(self.examples) | ({"graph": "cells", "shared_corners": cells.shared} if cells else {})

    def fingerprint(self) -> str:
        schema, counts = self.examples.schema, [cloud.points for cloud in (*self.examples.samples, *self.test.samples)]
        fields = ", ".join(f"{name} {tuple(shape)}" for name, shape in (schema.inputs | schema.targets).items())
        checksum = zlib.crc32(repr([*counts, len(self.examples), len(self.test)]).encode())
        return f"{fields} at {sum(counts)} points (checksum of the samples' counts: {checksum})"

    def warnings(self) -> Iterator[str]:
        later = (text for part in self._parts() for cloud in part.samples for text in cloud.examples.warnings)
        yield from dict.fromkeys([*super().warnings(), *later, *self.examples.beside.warnings()])

    def describe_examples(self) -> tuple[list[Row], str]:
        pieces, rows = self.replica.mesh.size(), point_rows(self.examples, self.test)
        if self.on_cells:
            rows.append(("graph", "the cells of the mesh"))
        return rows, f"; each sample's points cut in {pieces}" if pieces > 1 else ""

    def build_model(self) -> nn.Module:
        self._model = model = build_point_model(self.config, {**self.widths, "dims": self.dims})
        argument, graph = edges_argument(model), self.config.data.graph
        if self.trained:
            graph = self.trained.outline.get("graph")
        elif argument and not graph:
            is_needed = argument.default is argument.empty and not hasattr(own_module(model), "find_edges")
            graph = "cells" if is_needed or (self.history and self.examples.samples[0].cells) else None
        if graph == "cells":
            if not argument:
                raise UserError("data.graph=cells needs model=gno, or a model whose forward has an argument `edges`.")
            for cloud in (cloud for part in self._parts() for cloud in part.samples):
                check_cells(cloud)
        self.on_cells = graph == "cells"
        return model

    def build_loss(self) -> LossFunction:
        return loss_function(self.config, "sobolev", 0, [False])

    def read(
        self, batches: Iterable[Sequence[int]], examples: Dataset | None = None
    ) -> Generator[list[CloudGroup], None, None]:
        clouds = cast(Clouds, examples or self.examples)
        return read_ahead(
            lambda own: start_groups(clouds, own, self.slabs, self.replica, self.statistics, self.on_cells), batches
        )

    def blank(self, size: int, tensor: MakeTensor) -> list[Group]:
        points = max(cloud.points for cloud in self.examples.samples)
        return [Group(blank_batch(self.examples.example(0), size, [points], tensor), 1.0, None)]

    def repeats(self, model: nn.Module) -> bool:
        clouds = *self.examples.samples, *self.test.samples
        return not (is_local(model) or self.on_cells) and len({cloud.points for cloud in clouds}) == 1

    def for_criterion(self, batch: list[CloudGroup]) -> list[Group]:
        arrangements = [self.geometries.arrange(self._model, group) for group in batch]
        return [
            Group(without_slabs(group.batch), group.weight, own if own.orders else None)
            for group, own in zip(batch, arrangements)
        ]

    def criterion(self) -> Criterion[list[Group]]:
        features, mesh, replicas = self.widths["in_channels"], mesh_info(self.slabs.mesh), self.config.mesh.replicas
        function, wiring, first = self.loss(), self.wiring(), self.examples.example(0)
        feedback = Feedback.of(self.history if first.steps > 1 else 0, self.statistics, channels(first.state))
        is_weighted = self.examples.is_weighted

        def terms(model: nn.Module, group: Group) -> Iterator[Tensor]:
            steps = feed_back(_predictor(model, group.arrangement, wiring, features), group.batch, feedback)
            for number, (step, given, output) in enumerate(steps):
                # Areas have any unit, and a loss expects weights of about 1.
                weight = step.weight / step.weight.mean((1, 2), True).clamp(min=1e-30) if is_weighted else step.weight
                value = function(output, step.target, weight, (group.batch.input, given), number)
                yield value * (group.weight / (1 + len(group.batch.later)))

        def loss(model: nn.Module, batch: list[Group]) -> Tensor:
            total, *others = (term for group in batch for term in terms(model, group))
            total = sum(others, total)
            if mesh.data_axis is None or replicas == 1 or is_playing():
                return total
            # Gradients are averaged over the replicas later; the value that is logged, here.
            mine = (total.full_tensor() if isinstance(total, ShardTensor) else total).detach()
            return total + (start_all_reduce(mesh, mine, (mesh.data_axis,))() / replicas - mine)

        return loss

    def _region(self, clouds: Clouds, index: int) -> Region:
        return self.replica.region(clouds.example(index).grid)

    def _steps(self, model: nn.Module, groups: list[CloudGroup]) -> Iterator[dict[int, tuple[Block, np.ndarray]]]:
        """For each step, yield this rank's rows of each of its replica's examples, and of their predictions."""
        wiring, rollouts = self.wiring(), []
        for group in groups:
            predictor = _predictor(model, self.geometries.arrange(model, group), wiring, self.widths["in_channels"])
            rollouts.append(roll_out(predictor, group.batch, self.history, self.statistics))
        for steps in zip(*rollouts):
            found = {}
            for group, (step, output) in zip(groups, steps):
                values = self.restored(output, step)
                for row, index in enumerate(group.indices if group.weight else ()):
                    found[index] = step.slab.example(row), values[row : row + 1]
            yield found

    def evaluate(self, model: nn.Module) -> Results:
        reaches = _by_reach(self.test, self.config.task.rollout)
        scorer = Scorer(self.test, self.statistics, len(self.test), reaches[0][0].example(0).steps)
        cases = CaseScores([(self.test.at(index), 0) for index in range(len(self.test))], self.forces, self.dims)
        views = PointViews(self.test, self.replica, self.shown, is_local(model) or self.on_cells)
        for clouds, indices, origins in reaches:
            origin = dict(zip(indices, origins))
            for _, groups in self.in_batches(clouds, indices):
                for lead, found in enumerate(self._steps(model, groups)):
                    with job.together():
                        for index, (block, values) in found.items():
                            area = clouds.weights_of([index], region := self._region(clouds, index))
                            scorer.add([origin[index]], lead, block, values[None], area)
                            if not lead:
                                cases.add(origin[index], region, block, values, area)
                    for group in groups if not lead else ():
                        if group.weight and origin[index := group.indices[0]] == 0:
                            views.add(*found[index], self.geometries.arrange(model, group).orders)
        results = scorer.results({}, self.shown if self.config.report.channels else None)
        summary, rows, sections = cases.results(table := cases.table())
        *fields, cut = views.sections()
        return replace(
            results,
            summary=results.summary | summary,
            rows=results.rows + rows,
            sections=[*fields, *sections[:-1], *results.sections, sections[-1], cut],
            cases=table,
        )

    def predict(
        self, model: nn.Module, output: str, origin: Attributes, progress: Callable[[int], None]
    ) -> CaseTable | None:
        clouds, steps = self.examples, self.examples.example(0).steps
        wanted = [(clouds.at(index), step) for index in range(len(clouds)) for step in range(steps)]
        cases = CaseScores(wanted, self.forces, self.dims)
        with writer_for(Path(output).expanduser(), clouds, self.slabs, origin) as write:
            for indices, groups in self.in_batches(clouds, range(len(self))):
                for step, found in enumerate(self._steps(model, groups)):
                    rows = {index: (block.input[0, -self.dims :], own[0]) for index, (block, own) in found.items()}
                    write(indices, step, rows)
                    with job.together():
                        for index, (block, values) in found.items() if self.forces else ():
                            cases.add(index * steps + step, self._region(clouds, index), block, values, None)
                progress(indices[-1] + 1)
        return cases.table() if self.forces else None
