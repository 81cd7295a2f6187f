"""What the loop, the scoring, `predict` and the report know of a task and its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor, nn

from ...data.statistics import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AnyBatch = TypeVar("AnyBatch")
Row = tuple[str, str]  # a label and plain text, for the terminal and the report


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
    summary: dict[str, Any]  # for summary.json
    rows: list[Row]
    sections: list[Section]  # the first one's drawing is also the run's picture


class Task(ABC, Generic[AnyBatch]):
    """A task on the training and test examples, or on a new file for a trained run. `opening.open_task` makes one.

    Only `compute_statistics`, `read`, `loss`, `evaluate` and `predict` may communicate, and all ranks call them alike.
    """

    statistics: Statistics  # neutral, until the trainer sets them
    history: int = 0  # the value of `task.history`, which the data settles where the configuration has null

    @abstractmethod
    def __len__(self) -> int:
        """The number of examples to train on, or to predict for."""

    @abstractmethod
    def sizes(self) -> dict[str, Any]:
        """Facts of the data, in JSON's types, that a run's checkpoints record and that may not change."""

    @abstractmethod
    def outline(self) -> dict[str, Any]:
        """What `predict` must know of the training data, in JSON's types. It comes back as `Trained.outline`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Names the fields and their sizes. All ranks must find the same."""

    @abstractmethod
    def describe(self) -> list[Row]:
        """How the data was understood and is cut."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A plain model, with the initial weights of the run's seed."""

    @abstractmethod
    def compute_statistics(self) -> Statistics: ...

    @abstractmethod
    def read(self, batches: Iterable[Sequence[int]]) -> Generator[AnyBatch, None, None]:
        """A batch for each list of indices. It may read ahead, so it draws no random numbers."""

    @abstractmethod
    def blank(self, size: int, tensor: Callable[[tuple[int, ...]], Tensor]) -> AnyBatch:
        """A batch that `loss` accepts, with nothing read: `tensor` makes each of its tensors from a global shape."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: AnyBatch) -> Tensor:
        """The mean over the batch's examples."""

    @abstractmethod
    def evaluate(self, model: nn.Module) -> Results:
        """Scores the test examples. The caller has turned training and gradients off, here and for `predict`."""

    @abstractmethod
    def predict(self, model: nn.Module, output: str, progress: Callable[[int], None]) -> None:
        """Writes the predictions for all examples, and tells `progress` how many are done."""
