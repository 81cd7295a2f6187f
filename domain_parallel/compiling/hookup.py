"""Telling dynamo about ShardTensors, once something has imported it."""

from __future__ import annotations

from pathlib import Path

import torch

from .. import compat, optimizers, parallel
from ..comm.grid import any_grids
from ..core.factories import Factories
from ..core.tensor import ShardTensor
from ..neighborhood import neighborhood_attention


def _hook_up() -> None:
    from .programs import Captured

    compat.treat_as_plain_in_dynamo(ShardTensor, Captured)
    compat.ignore_mode_in_dynamo(Factories)
    # Under dynamo a ShardTensor looks plain, so code that tells the two apart must run outside it.
    ours = [path for path in Path(parallel.__file__).parent.iterdir() if path.name != "models"]
    compat.hide_from_dynamo(ours, but=(*parallel.HOOKS, optimizers.get_total_norm, any_grids))
    torch.compiler.allow_in_graph(neighborhood_attention)


def install() -> None:
    compat.when_imported("torch._dynamo", _hook_up)
