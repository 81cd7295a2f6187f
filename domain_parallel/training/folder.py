"""The run folder. Rank 0 writes it, but for the ranks' pieces of checkpoints. All ranks call every method."""

import contextlib
import importlib.util
import itertools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError
from ..runtime import job
from . import disk, lock
from .checkpoint import store
from .config.compose import as_yaml
from .config.schema import Config

CONFIG, METRICS, CHECKPOINTS, PROFILE = "config.yaml", "metrics.jsonl", "checkpoints", "profile"
SUMMARY, PICTURE, REPORT = "summary.json", "prediction.png", "report.html"
WEIGHTS, STATISTICS, CASES = "weights.pt", "statistics.json", "case_scores.csv"
RESULTS = SUMMARY, PICTURE, REPORT, WEIGHTS, STATISTICS, CASES
NO_TENSORBOARD = "run.tensorboard needs the extra 'tensorboard': pip install \"domain-parallel[tensorboard]\""
HEADER = b"# The keys of this domain-parallel run. Each start writes this file again.\n"


def default_path(config: Config) -> str:
    """Name a new run's folder by the time, or by the job's id if torchrun may restart it and must find it again."""
    label = time.strftime("%Y%m%d-%H%M%S")
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        label = os.environ.get("TORCHELASTIC_RUN_ID", "none")
        if label == "none":
            raise UserError(
                "with --max-restarts, give run.dir, or torchrun's --rdzv-id: a restart could not find this run again."
            )
    return f"runs/{config.model.name}-{config.task.name}-{re.sub(r'[^A-Za-z0-9_.-]', '_', label)}"


def on_rank_0(method: Callable[..., None]) -> Callable[..., None]:
    """Run a method of `RunFolder` on rank 0 alone, and raise its failure on all."""

    def run(folder: "RunFolder", *args: object) -> None:
        with job.together(), disk.writing(f"to run.dir={folder.path}"):
            if job.rank() == 0:
                method(folder, *args)

    return run


class RunFolder:
    def __init__(self, config: Config) -> None:
        """`name` is `run.dir`, or else rank 0's default for it."""
        with job.together():
            self.name = config.run.dir or default_path(config)
            if config.run.tensorboard and job.rank() == 0 and not importlib.util.find_spec("tensorboard"):
                raise UserError(NO_TENSORBOARD)
        if not config.run.dir:
            self.name = job.collect(self.name)[0]
        self.path = Path(self.name).expanduser()
        self._cleanup, self._signature = contextlib.ExitStack(), ""
        self._add_scalar: Callable[[str, float, int], None] | None = None  # to TensorBoard

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. A run that cannot start leaves no trace."""
        with self._cleanup:
            self._claim()
            text = job.collect(self._signature)[0]
            with job.together():
                if job.rank() and not lock.is_visible(self.path, text):
                    raise UserError(
                        f"run.dir={self.path} is not the folder that rank 0 sees. Every rank writes and reads "
                        "checkpoints there, so put it on a file system that all nodes share."
                    )
            yield

    @on_rank_0
    def _claim(self) -> None:
        for folder in reversed([path for path in (self.path, *self.path.parents) if not path.exists()]):
            folder.mkdir(exist_ok=True)
            self._cleanup.callback(quietly, folder.rmdir)  # if it is still empty
        self._signature = self._cleanup.enter_context(lock.locked(self.path))
        self._check_ours()

    def _check_ours(self) -> None:
        if any((path / store.RECORD).exists() for path in store.all_in(self.path / CHECKPOINTS)):
            return
        config = self.path / CONFIG
        begun = config.is_file() and config.read_bytes().startswith(HEADER)
        if begun and store.all_in(self.path / CHECKPOINTS):
            return
        for name in RESULTS if begun else (CONFIG, METRICS, CHECKPOINTS, *RESULTS):
            if os.path.lexists(self.path / name):
                whose = "but no checkpoint to go on from" if begun else "which is not from a run that can be resumed"
                raise UserError(f"run.dir={self.path} holds {name}, {whose}. Give another run.dir, or move it.")

    @on_rank_0
    def begin(self, config: Config, step: int, damaged: Sequence[Path]) -> None:
        """Make the folder that of a run which has taken `step` steps, and drop what was logged later."""
        disk.replace(self.path / CONFIG, HEADER + as_yaml(config).encode())
        for path in damaged:  # their steps will be saved again
            suffixes = itertools.chain([".damaged"], (f".damaged-{n}" for n in itertools.count(2)))
            path.rename(next(name for name in map(path.with_suffix, suffixes) if not name.exists()))
        with open(self.path / METRICS, "ab") as file:
            file.truncate(max((end for end, line in self._logged() if line["step"] <= step), default=0))
        if config.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board = SummaryWriter(self.path / "tensorboard", purge_step=step + 1, flush_secs=10)
            self._cleanup.callback(quietly, board.close)
            self._add_scalar = board.add_scalar

    @on_rank_0
    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with open(self.path / METRICS, "a", encoding="utf-8") as file:
            file.write(
                json.dumps({"step": step} | {k: v if math.isfinite(v) else None for k, v in metrics.items()}) + "\n"
            )
        if self._add_scalar:
            for name, value in metrics.items():
                self._add_scalar(name, value, step)

    @on_rank_0
    def plot(self, step: int, metrics: Mapping[str, object]) -> None:
        """Give TensorBoard the single numbers among `metrics`, if the run asks for it."""
        for name, value in metrics.items():
            if self._add_scalar and isinstance(value, float):
                self._add_scalar(name, value, step)

    def _logged(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield where each whole line of the log ends, with what it holds."""
        with open(self.path / METRICS, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    if line.endswith(b"\n") and (metrics := json.loads(line)):
                        yield file.tell(), metrics | {"step": int(metrics["step"]), "loss": float(metrics["loss"])}

    def logged(self) -> list[dict[str, float]]:
        """Read the log. Only rank 0 calls this."""
        return [line for _, line in self._logged()]

    @on_rank_0
    def write(self, name: str, content: Callable[[BinaryIO], object]) -> None:
        """Store what `content` writes to a file, whole or not at all."""
        disk.replace(self.path / name, content)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, lambda file: file.write(json.dumps(value, indent=2).encode() + b"\n"))


def quietly(action: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        action()
