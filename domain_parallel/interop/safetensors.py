"""safetensors knows a tensor by its address and its whole shape. Split weights can be loaded, and not saved."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ..autograd.functions import to_plain
from ..errors import LayoutError
from ..tensor.base import ShardTensorBase

# These private functions are looked up at each call, whatever names the program has imported, and whenever.
_theirs: Any = sys.modules["safetensors.torch"]
_FLATTEN = "_flatten_as_ptr" if hasattr(_theirs, "_flatten_as_ptr") else "_flatten"
_flatten, _find_shared = getattr(_theirs, _FLATTEN), _theirs._find_shared_tensors


def _savable(name: str, tensor: Any) -> Any:
    """It cannot gather, since one rank alone usually saves."""
    if not isinstance(tensor, ShardTensorBase):
        return tensor
    if (layout := tensor._value.peek().layout) != layout.whole:
        raise LayoutError(
            f"safetensors cannot save {name}, which is a ShardTensor ({layout}). Call "
            "domain_parallel.full_state_dict(model) on all ranks, and save what it gives the first."
        )
    return to_plain(tensor.detach())


@functools.wraps(_flatten)
def _flatten_plain(tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensors, dict):
        tensors = {name: _savable(name, tensor) for name, tensor in tensors.items()}
    return _flatten(tensors, *args, **kwargs)


@functools.wraps(_find_shared)
def _find_shared_plain(tensors: dict[str, Any]) -> Any:
    return _find_shared({name: tensor for name, tensor in tensors.items() if not isinstance(tensor, ShardTensorBase)})


setattr(_theirs, _FLATTEN, _flatten_plain)
_theirs._find_shared_tensors = _find_shared_plain
