"""Tensors cut into pieces of any sizes, one a rank, that behave as the whole."""

import importlib
import sys
from typing import TYPE_CHECKING

from . import ops as ops  # registers the rules
from .api import ddp as _ddp  # noqa: F401  (patches DistributedDataParallel)
from .api import optim as _optim  # noqa: F401  (patches torch's optimizers)
from .api.attention import neighborhood_attention
from .api.loader import data_loader
from .api.matmul import matmul
from .api.parallel import deferred, parallelize, sync_module_over_mesh
from .api.pytree import reduce_together, shard_alike
from .api.rules import register_rule
from .api.shard_tensor import ShardTensor
from .api.sharding import init_mesh, scatter_tensor, shard
from .api.state_dict import full_state_dict
from .errors import DivergenceError, GatherWarning, LayoutError, strict
from .interop import watch as _watch_for_other_packages
from .layout.balance import balanced_sizes
from .points import Partition, knn, partition, radius_search, signed_distance
from .replay import dynamo as _dynamo  # noqa: F401  (patches torch.compile)
from .replay.capture import capture
from .tools.check import check
from .tools.choice import choose_mesh
from .tools.debug import debug
from .tools.debug import follow_environment as _follow_environment
from .tools.explain import explain
from .tools.hardware import Hardware

if TYPE_CHECKING:
    from .training.exported import load_model
    from .training.from_python import train

_OF_THE_COMMAND = {"load_model": ".training.exported", "train": ".training.from_python"}  # imported when first used

__all__ = [
    "DivergenceError",
    "GatherWarning",
    "Hardware",
    "LayoutError",
    "Partition",
    "ShardTensor",
    "balanced_sizes",
    "capture",
    "check",
    "choose_mesh",
    "data_loader",
    "debug",
    "deferred",
    "explain",
    "full_state_dict",
    "init_mesh",
    "knn",
    "load_model",
    "matmul",
    "neighborhood_attention",
    "parallelize",
    "partition",
    "radius_search",
    "reduce_together",
    "register_rule",
    "scatter_tensor",
    "shard",
    "shard_alike",
    "signed_distance",
    "strict",
    "sync_module_over_mesh",
    "train",
]

_follow_environment()
_watch_for_other_packages()


def __getattr__(name: str) -> object:
    if name in _OF_THE_COMMAND:
        return getattr(importlib.import_module(_OF_THE_COMMAND[name], __name__), name)
    # opt_einsum takes the package of a tensor's class for its backend, and looks for these three there.
    if name in ("einsum", "tensordot", "transpose") and "opt_einsum" in sys.modules:
        return getattr(importlib.import_module("opt_einsum.backends.torch"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
