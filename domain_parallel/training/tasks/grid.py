"""Regression, downscaling and forecasts of fields on a grid."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ...data.batches import Batch, blank_batch, prefetch
from ...data.grid.examples import Examples
from ...data.inspection import UNNAMED_AXES, Row
from ...data.loading import load_examples, load_unlabelled
from ...data.outline import Outline, outline_of
from ...data.points.samples import Dataset
from ...data.rollout import Feedback, feed_back, roll_out
from ...data.statistics import evenly_spaced
from ...data.writing import PredictionWriter
from ...errors import UserError
from ..config.schema import Config, domain_shape
from ..model import build_model
from ..report.terminal import describe_cut
from ..trained import Trained
from .base import Criterion, MakeTensor, Results, Task
from .losses import sobolev_norm
from .scores import Scorer
from .views import grid_decomposition, grid_views

Predictor = Callable[[Tensor], Tensor]  # from a normalised input to its normalised target


def by_reach(test: Examples, leads: int, most: int | None) -> list[tuple[Examples, Sequence[int]]]:
    """Group the test examples, or `most` evenly spaced ones, by how many of `leads` steps the split holds."""
    ahead = {steps: replace(test, steps=steps) for steps in range(1, min(leads, len(test.times)) + 1)}
    # For each time: the most steps that the split holds from there, and its place among the times with so many.
    reach = {time: (steps, place) for steps, own in ahead.items() for place, time in enumerate(own.starts)}
    groups: dict[int, list[int]] = {}
    for index in evenly_spaced(len(test), most or len(test)):
        steps, place = reach[test.place(index)[1]]
        groups.setdefault(steps, []).append(index // len(test.starts) * len(ahead[steps].starts) + place)
    return [(ahead[steps], indices) for steps, indices in groups.items()]


class GridTask(Task[Batch]):
    examples: Examples
    test: Examples
    members: int | None = None  # of an ensemble

    def __init__(self, config: Config, mesh: DeviceMesh, trained: Trained | None = None) -> None:
        if trained:
            wanted = config.predict
            self.examples = self.test = load_unlabelled(
                config.data, config.task, trained.outline, wanted.steps, wanted.start == "all", wanted.coarse
            )
        else:
            train, self.test = load_examples(config.data, config.task)
            self.examples = train.ahead(config.task.steps)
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
        after = "every" if self.config.predict.start == "all" else "the last"
        targets = f"{frames} after {after} {self.history}" if self.history else ", ".join(map(str, examples.targets))
        rows = [("inputs", ", ".join(map(str, examples.inputs))), ("targets", targets)]
        if not examples.inputs[0].array.dims and self.config.data.axes is None:
            rows.append(UNNAMED_AXES)
        return rows, f"; grid {' x '.join(map(describe_cut, self.slabs.cuts(examples.grid)))}"

    def build_model(self, **facts: int) -> nn.Module:
        grid = self.trained.data["grid"] if self.trained else list(self.examples.grid)
        return build_model(self.config, self.examples, grid=grid, **facts)

    def read(self, batches: Iterable[Sequence[int]], examples: Dataset | None = None) -> Generator[Batch, None, None]:
        return prefetch(examples or self.examples, batches, self.slabs, self.statistics)

    def blank(self, size: int, tensor: MakeTensor) -> Batch:
        return blank_batch(self.examples, size, self.examples.grid, tensor)

    def criterion(self) -> Criterion[Batch]:
        weight, periodic = self.config.train.gradient_weight, tuple(self.examples.periodic)
        feedback = Feedback.of(self.history if self.examples.steps > 1 else 0, self.statistics)

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            first, *later = (
                sobolev_norm(output - step.target, weight, step.weight, periodic)
                for step, output in feed_back(model, batch, feedback)
            )
            return sum(later, first) / (1 + len(later)) if later else first

        return loss

    def predictor(self, model: nn.Module, batch: Batch, places: Sequence[tuple[int, int]], member: int) -> Predictor:
        """Return what is called for each step of one member, for a batch with these samples and times."""
        return model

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
        for examples, indices in groups:
            for own, batch in self.in_batches(examples, indices):
                members = [self._steps(model, examples, own, batch, member) for member in range(self.members or 1)]
                numbers = range(done, done + len(own))[self.slabs.rows(len(own))]
                for lead, (step, *values) in enumerate(zip([batch, *batch.later], *members)):
                    scorer.add(numbers, lead, step.slab, np.stack(values), area)
                    if not (done or lead):
                        views = grid_views(step.slab, values[0], len(own), self.test, self.slabs, bool(self.members))
                done += len(own)
        results, cut = scorer.results(), grid_decomposition(self.test, self.slabs, self.examples_at_once)
        return replace(results, sections=[views[0], *results.sections, *views[1:], cut])

    def predict(self, model: nn.Module, output: str, progress: Callable[[int], None]) -> None:
        with PredictionWriter(output, self.examples, self.slabs, self.members) as writer:
            for own, batch in self.in_batches(self.examples, range(len(self))):
                for member in range(self.members or 1):
                    for step, values in enumerate(self._steps(model, self.examples, own, batch, member)):
                        writer.write(own, values, member, step)
                progress(own[-1] + 1)
