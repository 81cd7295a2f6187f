"""What a run has learned, for use outside it."""

import os
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from ..data.statistics import Statistics
from ..errors import UserError
from .checkpoint import resume
from .checkpoint.store import Checkpoint, Record, State
from .folder import CHECKPOINTS


@dataclass(frozen=True)
class Trained:
    config: DictConfig
    step: int
    weights: State  # the model's whole state_dict on the CPU, with the averaged parameters if the run kept them
    statistics: Statistics
    data: Record  # the training set's `examples`, `grid`, `in_channels` and `out_channels`
    outline: Record  # its fields' names, roles, axes, attributes, coordinates and times


def checkpoint_of(folder: str | os.PathLike[str], best: bool = True, alone: bool = True) -> Checkpoint:
    """Open a run's best or newest checkpoint. Unless `alone`, all ranks call this and share the checking."""
    saved, _ = resume.newest(Path(folder).expanduser() / CHECKPOINTS, alone)
    if saved is None:
        raise UserError(f"{folder} holds no checkpoint. Give the run.dir of a run that has saved one.")
    return resume.best(saved, alone) if best else saved


def load_run(folder: str | os.PathLike[str], best: bool = True) -> Trained:
    """Read the newest intact checkpoint of a run, finished or not; or the `best` one, if the run validates.

    It needs no process group and changes nothing.
    """
    saved = checkpoint_of(folder, best)
    weights = saved.read_whole("model.")
    weights.update(saved.read_whole("ema."))
    config = OmegaConf.create(dict(saved.record["config"]))
    return Trained(
        config, saved.step, weights, resume.statistics_of(saved), saved.record["data"], saved.record["outline"]
    )
