"""neuraloperator's sum over each point's neighbours, as GINO calls it where torch_scatter is absent.

Its own is a Python loop, which on split tensors would send messages for every point.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any

import torch

from ..tensor.base import ShardTensorBase
from .segments import against, combined, segments_of

_transforms: Any = sys.modules["neuralop.layers.integral_transform"]
_usual = _transforms.segment_csr


@functools.wraps(_usual)
def segment_csr(src: torch.Tensor, indptr: torch.Tensor, reduction: str, use_scatter: bool = True) -> torch.Tensor:
    is_ours = isinstance(src, ShardTensorBase) and src.ndim in (2, 3) and reduction in ("sum", "mean")
    if not is_ours or indptr.ndim != src.ndim - 1 or (use_scatter and importlib.util.find_spec("torch_scatter")):
        return _usual(src, indptr, reduction, use_scatter)
    dim, offsets = src.ndim - 2, indptr if src.ndim == 2 else indptr[0]  # the samples of a batch share their geometry
    index, used = (against(tensor, 2)[(None,) * dim] for tensor in segments_of(offsets, src, src.shape[dim]))
    return combined(reduction, src, index, dim, len(offsets) - 1, None, used).to(torch.get_default_dtype())


_transforms.segment_csr = segment_csr
