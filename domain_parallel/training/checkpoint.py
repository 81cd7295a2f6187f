"""What a checkpoint holds, and how it is written. docs/training.md describes the format."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from ..comm.job import UserError
from ..data.statistics import Statistics
from .schedule import Schedule

FORMAT_VERSION = 1


def state_of(
    step: int, model: nn.Module, optimizer: torch.optim.Optimizer, schedule: Schedule, statistics: Statistics
) -> dict[str, Any]:
    """Nothing but tensors, because torch.distributed.checkpoint would pickle any other value."""
    return {
        "format_version": torch.tensor(FORMAT_VERSION),
        "step": torch.tensor(step),
        "model": model.state_dict(),
        "optimizer": {name: optimizer.state[parameter] for name, parameter in model.named_parameters()},
        "schedule": {"peak": torch.tensor(schedule.peak, dtype=torch.float64), "steps": torch.tensor(schedule.steps)},
        "statistics": {
            name: {"mean": torch.tensor(scaler.mean), "std": torch.tensor(scaler.std)}
            for name, scaler in (("input", statistics.input), ("target", statistics.target))
        },
    }


def save(state: dict[str, Any], path: Path) -> None:
    """Writes from this process alone, since all ranks hold the same state. `path` appears complete or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # its remark on no_dist
            dcp.save(state, storage_writer=dcp.FileSystemWriter(partial, sync_files=True), no_dist=True)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"cannot write the checkpoint {path}: {cause}") from error
    os.rename(partial, path)
