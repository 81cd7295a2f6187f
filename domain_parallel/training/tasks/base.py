"""What the loop, the scoring, `predict` and the report know of a task and its data."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..._torch.private import pytree
from ...data.alignment import unusual_values
from ...data.batches import Batch, LazySlab
from ...data.inspection import Row
from ...data.io.arrays import Attributes, AxisValues
from ...data.outline import Outline
from ...data.points.samples import Dataset
from ...data.slabs import Slabs
from ...data.statistics import Statistics, compute_statistics
from ...errors import UserError
from ...runtime import job
from ..config.schema import Config
from ..trained import Trained
from .channels import Wiring, bounds_of
from .losses import Loss, LossFunction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AnyBatch = TypeVar("AnyBatch")
MakeTensor = Callable[[tuple[int, ...]], Tensor]  # from a global shape
Criterion = Callable[[nn.Module, AnyBatch], Tensor]
Summary = dict[str, float | list[float | None] | None]
CaseTable = dict[str, list[str | float]]  # by column, a value for each case


def without_slabs(batch: AnyBatch) -> AnyBatch:
    return pytree.tree_map_only((np.ndarray, LazySlab), lambda _: None, batch)


@dataclass(frozen=True)
class Section:
    """A part of the report. Only rank 0 calls `draw`, so it must not communicate."""

    title: str
    caption: str = ""
    draw: Callable[["Figure"], None] | None = None
    table: Sequence[Sequence[str]] = ()  # with the headings first
    printed: bool = False  # whether the terminal shows the table too


@dataclass(frozen=True)
class Results:
    summary: Summary  # for summary.json
    rows: list[Row]
    sections: list[Section]  # the first one's drawing is also the run's picture
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # each as (lead time, channel), or with a further axis
    leads: AxisValues | None = None
    cases: CaseTable | None = None  # at points


class Task(ABC, Generic[AnyBatch]):
    """A task on the training and test examples, or on a new file for a trained run. `build.open_task` makes one.

    Only `compute_statistics`, `warnings`, `read`, `for_criterion`, the criterion, `evaluate` and `predict` may
    communicate, on all ranks alike.
    """

    examples: Dataset  # to train on, or to predict for
    valid: Dataset | None = None
    test: Dataset

    def __init__(self, config: Config, mesh: DeviceMesh, trained: Trained | None) -> None:
        """Finish a task whose `examples` and `test` are open."""
        if (speeds := config.mesh.speeds) is not None and len(speeds) != mesh.size():
            raise UserError(f"mesh.speeds={list(speeds)} must have a number for each of the {mesh.size()} rank(s).")
        self.config, self.trained, self.slabs = config, trained, Slabs(mesh, config.mesh.align, speeds)
        self.history = self.examples.example(0).history  # which the data settles where `task.history` is null
        self.statistics = trained.statistics if trained else Statistics.neutral(self.examples.example(0))
        self.examples_at_once = math.ceil(config.train.batch_size / config.train.accumulate)
        self._bounds, self._not_finite = bounds_of(config.data.bounds, self.examples.example(0)), 0

    def __len__(self) -> int:
        return len(self.examples)

    def compute_statistics(self) -> Statistics:
        return compute_statistics(self.examples, self.slabs)

    def warnings(self) -> Iterator[str]:
        """Object to the data, once the statistics are known. All ranks call this."""
        parts = {id(part): part for part in (self.examples, self.valid, self.test) if part}.values()
        yield from dict.fromkeys(text for part in parts for text in part.example(0).warnings)
        for part in parts:
            is_foreign = self.trained or (self.config.train.init_from and part is self.examples)
            if is_foreign or part.path != self.examples.path:
                yield from unusual_values(part, self.slabs, self.statistics)

    @functools.cached_property
    def loss_function(self) -> LossFunction:
        """Built only for training, which alone runs the code that `loss._target_` names."""
        return self.build_loss()

    def loss(self) -> Loss:
        return Loss.of(self.loss_function, self.config, self.examples.example(0), self.statistics)

    def wiring(self) -> Wiring:
        return Wiring.of(self.config.data.bounds, self.examples.example(0), self.statistics)

    def describe(self) -> list[Row]:
        """Say how the data was understood and is cut."""
        (fields, cuts), mesh = self.describe_examples(), self.slabs.mesh
        rows = [("data", str(self.examples.path)), *fields]
        if (missing := self.statistics.missing) and not self.trained:
            rows.append(("missing", f"{100 * missing:.3g}% of the values, left out of statistics, loss and scores"))
        counts = (
            f"to train on, {f'{len(self.valid):,} to validate on, ' if self.valid else ''}{len(self.test):,} to test on"
        )
        counts = ("to score" if self.config.predict.scored else "to predict") if self.trained else counts
        if self.config.mesh.replicas > 1:
            cuts += f"; batch cut in {self.config.mesh.replicas}"
        return [*rows, ("examples", f"{len(self):,} {counts}"), ("ranks", f"{mesh.size()} on {mesh.device_type}{cuts}")]

    def in_batches(self, examples: Dataset, indices: Sequence[int]) -> Iterator[tuple[Sequence[int], AnyBatch]]:
        """Yield these examples as many at a time as training takes, with their indices."""
        size = self.examples_at_once
        parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        with closing(self.read(parts, examples)) as batches:
            yield from zip(parts, batches)

    def restored(self, output: Tensor, batch: Batch) -> np.ndarray:
        """Return this rank's slab of a prediction for `batch`, in the data's units. A model may return another cut."""
        slab = torch.empty_like(batch.target).copy_(output).to_local()  # type: ignore[attr-defined]
        values = slab.cpu().double().numpy().reshape(batch.slab.target.shape)
        with np.errstate(all="ignore"):
            values = self.statistics.target.restore(values) + batch.slab.offset
            self._not_finite += int((~np.isfinite(values.astype(np.float32)) & ~np.isnan(batch.slab.offset)).sum())
        if self.config.data.bounds:  # the clamp in float32 leaves a trace of rain where there should be none
            last, (low, high), slack = values.swapaxes(1, -1), self._bounds, 1e-6 * self.statistics.target.std
            values = np.where(last < low + slack, low, np.where(last > high - slack, high, last)).swapaxes(1, -1)
        return values

    def not_finite(self) -> int:
        """Count the values of all predictions so far that float32 does not hold. All ranks call this."""
        return int(job.total(np.array([self._not_finite])).item())

    def repeats(self, model: nn.Module) -> bool:
        """Whether one batch takes the kernels and messages of another, so that capturing the model can pay."""
        return True

    def for_criterion(self, batch: AnyBatch) -> AnyBatch:
        """Leave out what the criterion does not read, and what would make each batch a new kind of call."""
        return without_slabs(batch)

    @abstractmethod
    def sizes(self) -> dict[str, int | list[int]]:
        """Return the facts of the data that a run's checkpoints record, and that may not change."""

    @abstractmethod
    def outline(self) -> Outline:
        """Return what `predict` must know of the training data. It comes back as `Trained.outline`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Name the fields and their sizes. All ranks must find the same."""

    @abstractmethod
    def describe_examples(self) -> tuple[list[Row], str]:
        """Return rows on the fields, and a clause on how an example is cut."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build a plain model, with the initial weights of the run's seed."""

    @abstractmethod
    def build_loss(self) -> LossFunction:
        """Build the function that the `loss` keys name."""

    @abstractmethod
    def read(
        self, batches: Iterable[Sequence[int]], examples: Dataset | None = None
    ) -> Generator[AnyBatch, None, None]:
        """Yield a batch for each list of indices into `examples`. It may read ahead, so it draws no random numbers."""

    @abstractmethod
    def blank(self, size: int, tensor: MakeTensor) -> AnyBatch:
        """Make a batch that the criterion accepts, with nothing read."""

    @abstractmethod
    def criterion(self) -> Criterion[AnyBatch]:
        """Return the loss of a model, as a mean over a batch's examples.

        It holds neither the task nor its files and arrays, so that a step can be captured.
        """

    @abstractmethod
    def evaluate(self, model: nn.Module) -> Results:
        """Score the test examples. The caller has turned training and gradients off, here and for `predict`."""

    @abstractmethod
    def predict(
        self, model: nn.Module, output: str, origin: Attributes, progress: Callable[[int], None]
    ) -> CaseTable | None:
        """Write the predictions for all examples with their `origin`, and tell `progress` how many are done.

        Return the forces on each case, if the run has any.
        """
