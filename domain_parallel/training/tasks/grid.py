"""Regression, downscaling and forecasts of fields on a grid."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ...data.batches import Batch, blank_batch, prefetch
from ...data.grid.examples import Examples
from ...data.loading import load_examples, load_unlabelled
from ...data.outline import outline_of
from ...data.rollout import roll_out
from ...data.slabs import Slabs
from ...data.statistics import Statistics, compute_statistics
from ...data.writing import PredictionWriter
from ...errors import UserError
from ..config.compose import domain_shape
from ..model import build_model
from ..report.terminal import describe_cut
from ..trained import Trained
from .base import Results, Row, Task
from .losses import sobolev_norm
from .results import results_of
from .scores import Scorer, by_reach

Predictor = Callable[[Tensor], Tensor]  # from a normalised input to its normalised target


def slabs_of(config: DictConfig, mesh: DeviceMesh) -> Slabs:
    if (speeds := config.mesh.speeds) is not None and len(speeds) != mesh.size():
        raise UserError(f"mesh.speeds={list(speeds)} must have a number for each of the {mesh.size()} rank(s).")
    return Slabs(mesh, config.mesh.align, speeds)


class GridTask(Task[Batch]):
    members: int | None = None  # of an ensemble

    def __init__(self, config: DictConfig, mesh: DeviceMesh, trained: Trained | None = None) -> None:
        self.config, self.slabs, self.trained = config, slabs_of(config, mesh), trained
        if trained:
            wanted = config.predict
            self.examples = self.test = load_unlabelled(
                config.data, config.task, trained.outline, wanted.steps, wanted.start == "all", wanted.coarse
            )
        else:
            train, self.test = load_examples(config.data, config.task)
            self.examples = train.ahead(getattr(config.task, "steps", 1))
        self.history = self.examples.history
        first, cut = self.examples.inputs[0], domain_shape(config)
        if len(cut) > len(first.grid):
            raise UserError(
                f"mesh.domain={list(cut)} cuts {len(cut)} axes, but the grid of {first} has "
                f"{len(first.grid)}. Use mesh.domain={math.prod(cut)}."
            )
        self.statistics = trained.statistics if trained else Statistics.neutral(self.examples)
        self.examples_at_once = math.ceil(config.train.batch_size / config.train.accumulate)

    def __len__(self) -> int:
        return len(self.examples)

    def sizes(self) -> dict[str, Any]:
        sizes = {name: getattr(self.examples, name) for name in ("in_channels", "out_channels")}
        return {"examples": len(self), "grid": list(self.examples.grid), **sizes}

    def outline(self) -> dict[str, Any]:
        return outline_of(self.examples)

    def fingerprint(self) -> str:
        return ", ".join(dict.fromkeys(map(str, [*self.examples.inputs, *self.examples.targets, *self.test.inputs])))

    def describe(self) -> list[Row]:
        examples, mesh, missing = self.examples, self.slabs.mesh, self.statistics.missing
        frames = "the frame" if examples.steps == 1 else f"the {examples.steps} frames"
        after = "every" if not self.trained or self.config.predict.start == "all" else "the last"
        targets = f"{frames} after {after} {examples.history}"
        rows = [
            ("data", str(examples.inputs[0].path)),
            ("inputs", ", ".join(map(str, examples.inputs))),
            ("targets", targets if examples.history else ", ".join(map(str, examples.targets))),
        ]
        if not examples.inputs[0].array.dims and self.config.data.axes is None:
            rows.append(("", "(the file does not name its axes; if they mean something else, set data.axes)"))
        if missing and not self.trained:
            rows.append(("missing", f"{100 * missing:.3g}% of the values, left out of statistics, loss and scores"))
        counts = "to predict" if self.trained else f"to train on, {len(self.test):,} to test on"
        pieces = " x ".join(describe_cut(bounds) for bounds in self.slabs.cuts(examples.grid))
        batch = f"; batch cut in {self.config.mesh.data}" * (self.config.mesh.data > 1)
        return [
            *rows,
            ("examples", f"{len(self):,} {counts}"),
            ("ranks", f"{mesh.size()} on {mesh.device_type}; grid {pieces}{batch}"),
        ]

    def build_model(self, **facts: Any) -> nn.Module:
        grid = self.trained.data["grid"] if self.trained else list(self.examples.grid)
        return build_model(self.config, self.examples, grid=grid, **facts)

    def compute_statistics(self) -> Statistics:
        return compute_statistics(self.examples, self.slabs)

    def read(self, batches: Iterable[Sequence[int]]) -> Generator[Batch, None, None]:
        return prefetch(self.examples, batches, self.slabs, self.statistics)

    def blank(self, size: int, tensor: Callable[[tuple[int, ...]], Tensor]) -> Batch:
        return blank_batch(self.examples, size, tensor)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        weight, periodic = self.config.train.gradient_weight, self.examples.periodic
        first, *later = (
            sobolev_norm(output - step.target, weight, step.weight, periodic)
            for step, output in roll_out(model, batch, self.examples.history, self.statistics)
        )
        return sum(later, first) / (1 + len(later)) if later else first

    def predictor(self, model: nn.Module, batch: Batch, places: Sequence[tuple[int, int]], member: int) -> Predictor:
        """What is called for each step of one member, for a batch with these samples and times."""
        return model

    def _ensembles(
        self, model: nn.Module, examples: Examples, indices: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], Batch, list[Iterator[np.ndarray]]]]:
        """Each batch's indices, the batch, and for each member this rank's slabs of its steps, in the data's units."""

        def steps(batch: Batch, own: Sequence[int], member: int) -> Iterator[np.ndarray]:
            predictor = self.predictor(model, batch, [examples.place(index) for index in own], member)
            for step, output in roll_out(predictor, batch, examples.history, self.statistics):
                slab = torch.empty_like(step.target).copy_(output).to_local()  # type: ignore[attr-defined]
                yield self.statistics.target.restore(slab.cpu().double().numpy()) + step.slab.offset

        size = self.examples_at_once
        parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        with closing(prefetch(examples, parts, self.slabs, self.statistics)) as batches:
            for own, batch in zip(parts, batches):
                yield own, batch, [steps(batch, own, member) for member in range(self.members or 1)]

    def evaluate(self, model: nn.Module) -> Results:
        task = self.config.task
        groups = by_reach(self.test, getattr(task, "rollout", 1), getattr(task, "test_examples", None))
        scorer = Scorer(self.test, self.slabs, self.statistics, max(examples.steps for examples, _ in groups))
        for examples, indices in groups:
            for own, batch, members in self._ensembles(model, examples, indices):
                for lead, (step, *values) in enumerate(zip([batch, *batch.later], *members)):
                    scorer.add(len(own), lead, step.slab, np.stack(values))
        return results_of(scorer.scores(), self.test, self.slabs, self.members, self.examples_at_once)

    def predict(self, model: nn.Module, output: str, progress: Callable[[int], None]) -> None:
        with PredictionWriter(output, self.examples, self.slabs, self.members) as writer:
            for own, _, members in self._ensembles(model, self.examples, range(len(self))):
                for member, steps in enumerate(members):
                    for step, values in enumerate(steps):
                        writer.write(own, values, member, step)
                progress(own[-1] + 1)
