"""Tensors cut into pieces of any sizes, one a rank, that behave as the whole."""

from . import ops as ops  # registers the rules
from .core.tensor import ShardTensor
from .errors import GatherWarning, LayoutError, strict
from .parallel import parallelize
from .sharding import init_mesh, scatter_tensor, shard, shard_alike

__all__ = [
    "GatherWarning",
    "LayoutError",
    "ShardTensor",
    "init_mesh",
    "parallelize",
    "scatter_tensor",
    "shard",
    "shard_alike",
    "strict",
]
