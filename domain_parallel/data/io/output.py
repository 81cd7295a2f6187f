"""Hands the ranks' arrays to rank 0, which holds only one of them at a time."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ...errors import UserError
from ...runtime import job

T = TypeVar("T")


def funnel(values: np.ndarray, note: T, consume: Callable[[np.ndarray, T], None]) -> None:
    """On rank 0, calls `consume` with each rank's values, as float32, and its note. Empty arrays are left out.

    A `UserError` from `consume` is raised on all ranks, once no rank is left waiting to send.
    """
    own = torch.from_numpy(np.require(values, np.float32, ["C", "W"]))  # `join` keeps gloo beside NCCL for the CPU
    entries = job.collect((values.shape, note))
    problem = None
    if job.rank() and own.numel():
        dist.send(own, 0)
    for rank, (shape, its_note) in enumerate(entries if job.rank() == 0 else ()):
        if 0 in shape:
            continue
        piece = np.empty(shape, np.float32) if rank else own.numpy()
        if rank:
            dist.recv(torch.from_numpy(piece), rank)
        try:
            if problem is None:
                consume(piece, its_note)
        except UserError as error:
            problem = error
        del piece  # before the next one is made
    with job.together():
        if problem:
            raise problem
