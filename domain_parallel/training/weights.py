"""How the command keeps a model's weights from lying whole on a rank: its own splits, and the meta device."""

import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..api import meta_init
from ..api.meta_recording import placeholder_of
from ..comm.mesh import mesh_info
from ..errors import LayoutError, UserError
from ..instantiation import imported
from ..runtime import job
from .config.schema import Config


def own_splits(model: nn.Module, mesh: DeviceMesh) -> dict[str, Any]:
    """Gather the `parameter_splits` of the model and its modules, as the `split` of `parallelize`."""
    info = mesh_info(mesh)
    if all(info.shape[axis] == 1 for axis in info.domain_axes):
        return {}
    return {
        f"{path}.{pattern}" if path else pattern: cut
        for path, module in model.named_modules()
        for pattern, cut in getattr(module, "parameter_splits", {}).items()
    }


def _recorded() -> list[Tensor]:
    gc.collect()
    tensors = (found for found in gc.get_objects() if type(found) in (Tensor, nn.Parameter))
    return [tensor for tensor in tensors if tensor.is_meta and placeholder_of(tensor)]


def _fill_strays(known: list[Tensor]) -> None:
    """Give values to what a constructor has left elsewhere, as in a cache of its module."""
    ids = set(map(id, known))
    holder = nn.Module()
    for number, tensor in enumerate(tensor for tensor in _recorded() if id(tensor) not in ids):
        holder.register_buffer(f"tensor{number}", tensor)
    try:
        meta_init.initialise(meta_init.meta_tensors(holder), None, meta_init.fill)
    except LayoutError as error:
        raise UserError(
            f"the model keeps tensors outside itself, and {error} Or set train.shard_parameters=false."
        ) from error


def build_on_meta(config: Config, build: Callable[[], nn.Module]) -> nn.Module:
    """Build the model without values, for `parallelize` to initialise. One that needs them is built whole."""
    if not (target := config.model.as_dict().get("_target_")):
        with torch.device("meta"):
            return build()
    imported("model", target)  # what its modules compute when they are imported needs values
    known, model, reason = _recorded(), None, None
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # which is recorded all the same
            model = build()
        known += meta_init.meta_tensors(model)
    except Exception as error:  # if the meta device is not the cause, it comes again
        model, reason = None, str(error.__cause__ or error).partition(". ")[0]
    _fill_strays(known)
    if model is None:
        model = build()
        if job.rank() == 0:
            print(f"warning: each rank builds the whole model, since on the meta device: {reason}", file=sys.stderr)
    return model
