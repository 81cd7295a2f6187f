"""What a run has learned, for use outside it."""

import os
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from ..data.statistics import Statistics
from ..errors import UserError
from .checkpoint import resume
from .checkpoint.store import Record, State
from .folder import CHECKPOINTS


@dataclass(frozen=True)
class Trained:
    config: DictConfig
    step: int
    weights: State  # the model's whole state_dict on the CPU, with the averaged parameters if the run kept them
    statistics: Statistics
    data: Record  # the training set's `examples`, `grid`, `in_channels` and `out_channels`
    outline: Record  # its fields' names, axes and attributes


def load_run(folder: str | os.PathLike[str]) -> Trained:
    """Read the newest intact checkpoint of a run, finished or not. It needs no process group and changes nothing."""
    saved, _ = resume.newest(Path(folder).expanduser() / CHECKPOINTS, alone=True)
    if saved is None:
        raise UserError(f"{folder} holds no checkpoint. Give the run.dir of a run that has saved one.")
    weights = saved.read_whole("model.")
    weights.update(saved.read_whole("ema."))
    config = OmegaConf.create(dict(saved.record["config"]))
    return Trained(
        config, saved.step, weights, resume.statistics_of(saved), saved.record["data"], saved.record["outline"]
    )
