"""Data-parallel replicas draw apart also in a random op that has no rule, and so takes torch's own generators."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator, Sequence

import torch

from .._torch import private
from ..comm.mesh import MeshInfo
from ..tensor.storage import ShardStorage


def is_initialising() -> bool:
    """Whether a function of `torch.nn.init` draws. Some do so for temporaries, which end up in a weight."""
    return any(frame.f_globals is vars(torch.nn.init) for frame, _ in traceback.walk_stack(sys._getframe()))


@contextlib.contextmanager
def replica_draws(op: private.Op, mesh: MeshInfo, operands: Sequence[ShardStorage]) -> Iterator[None]:
    """All replicas take one seed from the generator, which thus stays the same on them, and add their number to it."""
    is_own = not all(value.spec.loose for value in operands) and not any(value.holds_weight for value in operands)
    if not (is_own and torch.Tag.nondeterministic_seeded in op.tags and mesh.replicas > 1) or is_initialising():
        yield
        return
    seed, gpus = int(torch.randint(1 << 62, (), device="cpu")) + mesh.replica, mesh.device.type == "cuda"
    with torch.random.fork_rng([mesh.device] if gpus else []):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
