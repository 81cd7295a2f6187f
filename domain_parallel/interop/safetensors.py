"""safetensors writes a tensor from its address and its whole shape, which would read past the end of a piece."""

from __future__ import annotations

import functools
from typing import Any

import safetensors.torch

from ..errors import LayoutError
from ..tensor.base import ShardTensorBase

# Every way of saving passes this function, whatever name the program has imported.
_NAME = "_evaluate_tensors_for_save" if hasattr(safetensors.torch, "_evaluate_tensors_for_save") else "_flatten"
_theirs = getattr(safetensors.torch, _NAME)


@functools.wraps(_theirs)
def _refusing(tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """It cannot gather: one rank alone usually saves."""
    for name, tensor in tensors.items() if isinstance(tensors, dict) else ():
        if isinstance(tensor, ShardTensorBase) and (layout := tensor._value.peek().layout) != layout.whole:
            raise LayoutError(
                f"safetensors cannot save {name}, which is a ShardTensor ({layout}). Call "
                "domain_parallel.full_state_dict(model) on all ranks, and save what it gives the first."
            )
    return _theirs(tensors, *args, **kwargs)


setattr(safetensors.torch, _NAME, _refusing)
