"""The run folder. Rank 0 writes it for the whole job; all ranks call every method, so that they fail together."""

import json
import os
import time
from collections.abc import Mapping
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
        with job.together():
            if job.rank() == 0:
                if self.path.exists() and not self.path.is_dir():
                    raise job.UserError(f"run.dir={self.path} is a file. Give a folder.")
                for name in (CONFIG, METRICS, SUMMARY, CHECKPOINTS, PICTURE):
                    if (self.path / name).exists():
                        raise job.UserError(
                            f"run.dir={self.path} already holds a run ({name}). Give another run.dir, or remove it."
                        )

    def create(self, config: DictConfig) -> None:
        with job.together():
            if job.rank() == 0:
                self.path.mkdir(parents=True, exist_ok=True)
                # Of two jobs that both found the folder free, one fails here.
                with open(self.path / CONFIG, "x", encoding="utf-8") as file:
                    file.write(OmegaConf.to_yaml(config))

    def log(self, metrics: Mapping[str, float]) -> None:
        with job.together():
            if job.rank() == 0:
                with open(self.path / METRICS, "a", encoding="utf-8") as file:
                    file.write(json.dumps(metrics) + "\n")

    def save(self, step: int, state: dict[str, Any]) -> None:
        with job.together():
            if job.rank() == 0:
                checkpoint.save(state, self.path / CHECKPOINTS / f"step-{step:08d}")

    def write(self, name: str, content: bytes) -> None:
        """Stores rank 0's `content`, whole or not at all."""
        with job.together():
            if job.rank() == 0:
                partial = self.path / f".{name}.partial"
                partial.write_bytes(content)
                os.replace(partial, self.path / name)
