"""The run folder. Rank 0 writes it for the whole job; all ranks call every method, so that they fail together."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..comm import job
from . import checkpoint

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
CHECKPOINTS, PICTURE = "checkpoints", "prediction.png"


class RunFolder:
    def __init__(self, config: DictConfig) -> None:
        """Settles `run.dir` and checks that it is free, but writes nothing: a run that cannot start leaves no trace."""
        default = f"runs/{config.model.name}-{config.task.name}-{time.strftime('%Y%m%d-%H%M%S')}"
        if config.run.dir is None:
            config.run.dir = job.collect(default)[0]
        self.path = Path(config.run.dir).expanduser()
        self._on_rank_0(self._check_free)

    def _on_rank_0(self, action: Callable[[], object]) -> None:
        with job.together():
            try:
                if job.rank() == 0:
                    action()
            except OSError as error:
                raise job.UserError(f"cannot write to run.dir={self.path}: {error.strerror}.") from error

    def _check_free(self) -> None:
        for name in (CONFIG, METRICS, SUMMARY, CHECKPOINTS, PICTURE):
            if (self.path / name).exists():
                raise job.UserError(
                    f"run.dir={self.path} already holds a run ({name}). Give another run.dir, or remove this one."
                )

    def _put(self, name: str, mode: str, text: str) -> None:
        with open(self.path / name, mode, encoding="utf-8") as file:
            file.write(text)

    def create(self, config: DictConfig) -> None:
        self._on_rank_0(lambda: self.path.mkdir(parents=True, exist_ok=True))
        # Of two jobs that both found the folder free, one fails here.
        self._on_rank_0(lambda: self._put(CONFIG, "x", OmegaConf.to_yaml(config)))

    def log(self, metrics: Mapping[str, float]) -> None:
        self._on_rank_0(lambda: self._put(METRICS, "a", json.dumps(metrics) + "\n"))

    def save(self, step: int, state: dict[str, Any]) -> None:
        self._on_rank_0(lambda: checkpoint.save(state, self.path / CHECKPOINTS / f"step-{step:08d}"))

    def write(self, name: str, content: Callable[[], bytes]) -> None:
        """Stores what `content` returns on rank 0, whole or not at all."""
        partial = self.path / f".{name}.partial"
        self._on_rank_0(lambda: partial.write_bytes(content()))
        self._on_rank_0(lambda: partial.replace(self.path / name))
