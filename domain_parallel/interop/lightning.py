"""Lightning's Trainer and Fabric, under both their names: logging ShardTensors, and checkpoints with split weights."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .._torch import patches, private
from ..api.state_dict import joined
from ..tensor.base import ShardTensorBase

Method = Callable[..., Any]


def _logging_plain(log: Method) -> Method:
    """Rank 0 alone reads what is logged, so all ranks complete it here. A sum counts it once for its mesh."""
    signature = inspect.signature(log)

    def method(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        value, options = given.arguments["value"], given.arguments
        if isinstance(value, ShardTensorBase) and value._value.spec.is_scalar:
            spec, reduction = value._value.spec, options.get("reduce_fx")
            if options.get("enable_graph"):
                options["value"] = value.full_tensor()  # type: ignore[attr-defined]
            else:
                with private.below_autograd():
                    options["value"] = value._value.scalar().clone()
            is_summed = options.get("sync_dist") and getattr(reduction, "__name__", reduction) == "sum"
            if is_summed and not (spec.loose or options.get("sync_dist_group") or options.get("rank_zero_only")):
                options["value"] = options["value"] / len(spec.mesh.ranks)
        return log(*given.args, **given.kwargs)

    return method


def _saving_whole(save: Method) -> Method:
    """All ranks call it, and the first writes."""

    def method(strategy: object, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        return save(strategy, joined(checkpoint), *args, **kwargs)

    return method


def _giving_whole(convert: Method) -> Method:
    return lambda *args, **kwargs: joined(convert(*args, **kwargs))


def _wrap(module: str, owner: str, name: str, wrapper: Callable[[Method], Method]) -> None:
    if method := getattr(kind := getattr(sys.modules[module], owner, None), name, None):
        setattr(kind, name, functools.wraps(method)(wrapper(method)))


for _module, *_rest in (
    ("lightning.pytorch.core.module", "LightningModule", "log", _logging_plain),
    ("pytorch_lightning.core.module", "LightningModule", "log", _logging_plain),
    ("lightning.pytorch.strategies.strategy", "Strategy", "save_checkpoint", _saving_whole),
    ("pytorch_lightning.strategies.strategy", "Strategy", "save_checkpoint", _saving_whole),
    ("lightning.fabric.strategies.strategy", "Strategy", "_convert_stateful_objects_in_state", _giving_whole),
    ("lightning_fabric.strategies.strategy", "Strategy", "_convert_stateful_objects_in_state", _giving_whole),
):
    patches.when_imported(_module, functools.partial(_wrap, _module, *_rest))  # type: ignore[arg-type]
