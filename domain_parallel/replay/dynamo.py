"""Telling dynamo about ShardTensors, once something has imported it."""

from __future__ import annotations

from pathlib import Path

import torch

from .._torch import patches
from ..api import optim, parallel
from ..api.attention import neighborhood_attention
from ..api.shard_tensor import ShardTensor
from ..autograd.factories import Factories
from ..comm.mesh import any_meshes


def _hook_up() -> None:
    from .programs import Captured

    patches.treat_as_plain_in_dynamo(ShardTensor, Captured)
    patches.ignore_mode_in_dynamo(Factories)
    # Under dynamo a ShardTensor looks plain, so code that tells the two apart must run outside it.
    ours = [path for path in Path(__file__).parents[1].iterdir() if path.name != "models"]
    patches.hide_from_dynamo(ours, but=(*parallel.HOOKS, optim.get_total_norm, any_meshes))
    torch.compiler.allow_in_graph(neighborhood_attention)


patches.when_imported("torch._dynamo", _hook_up)
