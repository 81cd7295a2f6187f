"""Regression, downscaling and forecasts of fields on a grid."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ...data.batches import Batch, blank_batch, prefetch
from ...data.grid.examples import Examples, channels
from ...data.inspection import UNNAMED_AXES, Row
from ...data.io.arrays import Attributes, Limit
from ...data.io.dates import text_of
from ...data.loading import load_labelled, load_splits, load_unlabelled
from ...data.outline import Outline, outline_of
from ...data.points.samples import Dataset
from ...data.rollout import Feedback, feed_back, roll_out
from ...data.statistics import evenly_spaced
from ...data.writing import PredictionWriter
from ...errors import UserError
from ..config.schema import Config, domain_shape, validates
from ..model import build_model
from ..report.terminal import describe_cut
from ..trained import Trained
from .anomalies import Anomalies
from .base import Criterion, MakeTensor, Results, Task
from .channels import Predictor
from .losses import LossFunction, loss_function
from .scores import Scorer
from .views import Maps, grid_decomposition, shown_channels


def by_reach(test: Examples, leads: int, most: int | None) -> list[tuple[Examples, Sequence[int]]]:
    """Group the test examples, or `most` evenly spaced ones, by how many of `leads` steps the split holds."""
    ahead = [replace(test, steps=steps) for steps in range(min(leads, len(test.times)), 0, -1)]
    groups: list[list[int]] = [[] for _ in ahead]
    for index in evenly_spaced(len(test), most or len(test)):
        row, column = test.position(index)
        places = ((group, own.find(row, test.starts[column])) for group, own in zip(groups, ahead))
        group, place = next((group, place) for group, place in places if place is not None)
        group.append(place)
    return [(own, group) for own, group in zip(ahead, groups) if group]


class GridTask(Task[Batch]):
    examples: Examples
    valid: Examples | None = None
    test: Examples
    members: int | None = None  # of an ensemble

    def __init__(
        self, config: Config, mesh: DeviceMesh, trained: Trained | None = None, like: Outline | None = None
    ) -> None:
        data, wanted = config.data, config.predict
        if not trained:
            train, valid, self.test = load_splits(data, config.task, validates(config), like)
            self.examples, self.valid = (
                train.ahead(config.task.steps),
                valid.ahead(config.task.steps) if valid else None,
            )
        elif wanted.scored == "test split":
            self.examples = self.test = load_splits(data, config.task, validates(config), trained.outline).test
        elif wanted.scored:
            self.examples = self.test = load_labelled(data, trained.outline, data.path, Limit(data.limit_gb))
        else:
            start = None if wanted.start in ("all", "last") else wanted.start
            self.examples = self.test = load_unlabelled(
                data, config.task, trained.outline, wanted.steps, wanted.start == "all", wanted.coarse, start
            )
        self.shown = shown_channels(config.report.channels, self.test)
        first, cut = self.examples.inputs[0], domain_shape(config)
        if len(cut) > len(first.grid):
            raise UserError(
                f"mesh.domain={list(cut)} cuts {len(cut)} axes, but the grid of {first} has "
                f"{len(first.grid)}. Use mesh.domain={math.prod(cut)}."
            )
        super().__init__(config, mesh, trained)

    def sizes(self) -> dict[str, int | list[int]]:
        channels = {"in_channels": self.examples.in_channels, "out_channels": self.examples.out_channels}
        return {"examples": len(self), "grid": list(self.examples.grid), **channels}

    def outline(self) -> Outline:
        return outline_of(self.examples)

    def fingerprint(self) -> str:
        return ", ".join(dict.fromkeys(map(str, [*self.examples.inputs, *self.examples.targets, *self.test.inputs])))

    def describe_examples(self) -> tuple[list[Row], str]:
        examples = self.examples
        frames = "the frame" if examples.steps == 1 else f"the {examples.steps} frames"
        after, time = "every" if self.config.predict.start == "all" else "the last", examples.targets[0].time
        until = (
            f", up to {text_of(time, time.values[examples.starts[0] - 1])}"
            if self.history and time and after != "every"
            else ""
        )
        targets = (
            f"{frames} after {after} {self.history}{until}" if self.history else ", ".join(map(str, examples.targets))
        )
        if examples.diagnostics:
            targets += f", with {', '.join(field.name for field in examples.targets[len(examples.state) :])}"
        rows = [("inputs", ", ".join(map(str, examples.inputs))), ("targets", targets)]
        if not examples.inputs[0].array.dims and self.config.data.axes is None:
            rows.append(UNNAMED_AXES)
        return rows, f"; grid {' x '.join(map(describe_cut, self.slabs.cuts(examples.grid)))}"

    def build_model(self) -> nn.Module:
        grid = self.trained.data["grid"] if self.trained else list(self.examples.grid)
        return build_model(self.config, self.examples, grid=grid)

    def build_loss(self) -> LossFunction:
        return loss_function(self.config, "sobolev", self.config.train.gradient_weight, self.examples.periodic)

    def read(self, batches: Iterable[Sequence[int]], examples: Dataset | None = None) -> Generator[Batch, None, None]:
        return prefetch(examples or self.examples, batches, self.slabs, self.statistics)

    def blank(self, size: int, tensor: MakeTensor) -> Batch:
        return blank_batch(self.examples, size, self.examples.grid, tensor)

    def criterion(self) -> Criterion[Batch]:
        function, wiring, width = self.loss(), self.wiring(), channels(self.examples.state)
        feedback = Feedback.of(self.history if self.examples.steps > 1 else 0, self.statistics, width)

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            first, *later = (
                function(output, step.target, step.weight, (batch.input, given), number)
                for number, (step, given, output) in enumerate(feed_back(wiring.around(model), batch, feedback))
            )
            return sum(later, first) / (1 + len(later)) if later else first

        return loss

    def predictor(self, model: nn.Module, batch: Batch, places: Sequence[tuple[int, int]], member: int) -> Predictor:
        """Return what is called for each step of one member, for a batch with these samples and times."""
        return self.wiring().around(model)

    def _steps(
        self, model: nn.Module, examples: Examples, indices: Sequence[int], batch: Batch, member: int
    ) -> Iterator[np.ndarray]:
        """Yield this rank's slab of each step of one member, in the data's units."""
        predictor = self.predictor(model, batch, [examples.place(index) for index in indices], member)
        for step, output in roll_out(predictor, batch, self.history, self.statistics):
            yield self.restored(output, step)

    def evaluate(self, model: nn.Module) -> Results:
        groups = by_reach(self.test, self.config.task.rollout if self.history else 1, self.config.task.test_examples)
        count, leads = sum(len(indices) for _, indices in groups), max(examples.steps for examples, _ in groups)
        scorer, done = Scorer(self.test, self.statistics, count, leads, self.members), 0
        area = self.test.weights(self.slabs.region(self.test.grid))
        anomalies = Anomalies(self.config, self.test, self.slabs, leads) if self.config.predict.scored else None
        maps = Maps(groups[0][0], groups[0][1][0], self.slabs, self.shown, self.config.report.leads, bool(self.members))
        for examples, indices in groups:
            for own, batch in self.in_batches(examples, indices):
                members = [self._steps(model, examples, own, batch, member) for member in range(self.members or 1)]
                numbers = range(done, done + len(own))[self.slabs.rows(len(own))]
                for lead, (step, *values) in enumerate(zip([batch, *batch.later], *members)):
                    scorer.add(numbers, lead, step.slab, ensemble := np.stack(values), area)
                    if anomalies:
                        times = [examples.place(index)[1] + lead for index in own]
                        anomalies.add(times, lead, step.slab, ensemble.mean(0), scorer.baseline(step.slab), area)
                    if not done:
                        maps.add(lead, step.slab, values[0], len(own))
                done += len(own)
        results = scorer.results(
            anomalies.scores() if anomalies else {}, self.shown if self.config.report.channels else None
        )
        cut = grid_decomposition(self.test, self.slabs, self.examples_at_once)
        return replace(results, sections=[*maps.sections(), *results.sections, *maps.spectra, cut])

    def predict(self, model: nn.Module, output: str, origin: Attributes, progress: Callable[[int], None]) -> None:
        with PredictionWriter(output, self.examples, self.slabs, self.members, attrs=origin) as writer:
            for own, batch in self.in_batches(self.examples, range(len(self))):
                for member in range(self.members or 1):
                    for step, values in enumerate(self._steps(model, self.examples, own, batch, member)):
                        writer.write(own, values, member, step)
                progress(own[-1] + 1)
