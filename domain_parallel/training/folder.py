"""The run folder. Rank 0 writes it, but for the ranks' pieces of checkpoints. All ranks call every method."""

import contextlib
import itertools
import json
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
WEIGHTS, STATISTICS = "weights.pt", "statistics.json"
RESULTS = SUMMARY, PICTURE, REPORT, WEIGHTS, STATISTICS
HEADER = b"# The keys of this domain-parallel run. Each start writes this file again.\n"


def default_path(config: Config) -> str:
    """A restart by torchrun must arrive at the same folder, so there the job's id stands in for the time."""
    label = time.strftime("%Y%m%d-%H%M%S")
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        label = os.environ.get("TORCHELASTIC_RUN_ID", "none")
        if label == "none":
            raise UserError(
                "with --max-restarts, give run.dir, or torchrun's --rdzv-id: a restart could not find this run again."
            )
    return f"runs/{config.model.name}-{config.task.name}-{re.sub(r'[^A-Za-z0-9_.-]', '_', label)}"


class RunFolder:
    def __init__(self, config: Config) -> None:
        """`name` is `run.dir`, or else rank 0's default for it."""
        with job.together():
            self.name = config.run.dir or default_path(config)
        if not config.run.dir:
            self.name = job.collect(self.name)[0]
        self.path = Path(self.name).expanduser()

    def _on_rank_0(self, action: Callable[[], object]) -> None:
        with job.together(), disk.writing(f"to run.dir={self.path}"):
            if job.rank() == 0:
                action()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. A run that cannot start leaves no trace."""
        with contextlib.ExitStack() as stack:
            text = ""

            def claim() -> None:
                nonlocal text
                for folder in reversed([path for path in (self.path, *self.path.parents) if not path.exists()]):
                    folder.mkdir(exist_ok=True)
                    stack.callback(remove_if_empty, folder)
                text = stack.enter_context(lock.locked(self.path))
                self._check_ours()

            self._on_rank_0(claim)
            text = job.collect(text)[0]
            with job.together():
                if job.rank() and not lock.is_visible(self.path, text):
                    raise UserError(
                        f"run.dir={self.path} is not the folder that rank 0 sees. Every rank writes and reads "
                        "checkpoints there, so put it on a file system that all nodes share."
                    )
            yield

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

    def begin(self, config: Config, step: int, damaged: Sequence[Path]) -> None:
        """Makes the folder that of a run which has taken `step` steps."""

        def rewind() -> None:
            disk.replace(self.path / CONFIG, HEADER + as_yaml(config).encode())
            for path in damaged:  # their steps will be saved again
                names = (path.with_name(f"{path.name}.damaged{f'-{n}' * (n > 1)}") for n in itertools.count(1))
                path.rename(next(name for name in names if not name.exists()))
            with open(self.path / METRICS, "a+b") as file:
                file.truncate(length_up_to(step, file))

        self._on_rank_0(rewind)

    def log(self, metrics: Mapping[str, float]) -> None:
        def append() -> None:
            with open(self.path / METRICS, "a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")

        self._on_rank_0(append)

    def losses(self) -> dict[int, float]:
        """By step. Only rank 0 calls this."""
        losses = {}
        with open(self.path / METRICS, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    metrics = json.loads(line)
                    losses[int(metrics["step"])] = float(metrics["loss"])
        return losses

    def write(self, name: str, content: Callable[[BinaryIO], object]) -> None:
        """Stores what `content` writes to a file on rank 0, whole or not at all."""
        self._on_rank_0(lambda: disk.replace(self.path / name, content))

    def write_json(self, name: str, value: object) -> None:
        self.write(name, lambda file: file.write(json.dumps(value, indent=2).encode() + b"\n"))


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def length_up_to(step: int, metrics: BinaryIO) -> int:
    """Where the last whole line of the steps up to `step` ends."""
    metrics.seek(0)
    length = position = 0
    for line in metrics:
        position += len(line)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                length = position
    return length
