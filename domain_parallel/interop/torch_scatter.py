"""torch_scatter's ops in terms of torch's own.

They are C++ functions that read memory and bring their own derivatives, so no rule below autograd would ever see them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..autograd.torch_function import call, override
from ..errors import LayoutError
from .segments import against, combined, extremes, segments_of

Tensor = torch.Tensor


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    """By way of `call`, which knows how to write into a tensor of any kind."""
    return result if out is None else call(Tensor.copy_, (out, result), {})


def _reduced(reduce: str, out: Tensor | None, *operands: Any) -> Any:
    if reduce not in ("min", "max"):
        return _into(out, combined(reduce, *operands))
    values, rows = extremes(reduce, *operands)
    return _into(out, values), rows


def _require_dims(index: Tensor, src: Tensor) -> None:
    if not 0 < index.ndim <= src.ndim:
        raise LayoutError(f"torch_scatter: an index of shape {tuple(index.shape)} does not fit {tuple(src.shape)}.")


def _scatter(reduce: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Any:
    _require_dims(index, src)
    dim = range(src.ndim)[dim]
    index = against(index[(None,) * dim] if index.ndim == 1 and dim else index, src.ndim)
    if out is not None:
        size = out.shape[dim]
    elif size is None:
        size = int(index.max()) + 1 if index.numel() else 0
    return _reduced(reduce, out, src, index, dim, size, None if out is None else out.detach().clone())


def _segment_coo(reduce: str, src: Tensor, index: Tensor, out: Tensor | None, size: int | None) -> Any:
    return _scatter(reduce, src, index, index.ndim - 1, out, size)


def _segment_csr(reduce: str, src: Tensor, offsets: Tensor, out: Tensor | None) -> Any:
    _require_dims(offsets, src)
    dim = offsets.ndim - 1
    index, used = (against(tensor, src.ndim) for tensor in segments_of(offsets, src, src.shape[dim]))
    return _reduced(reduce, out, src, index, dim, max(offsets.shape[-1] - 1, 0), None, used)


def _gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    _require_dims(index, src)
    dim = index.ndim - 1
    shape = (*src.shape[:dim], index.shape[dim], *src.shape[dim + 1 :])
    return _into(out, src.gather(dim, against(index, src.ndim).expand(shape)))


def _gather_csr(src: Tensor, offsets: Tensor, out: Tensor | None) -> Tensor:
    _require_dims(offsets, src)
    rows = out.shape[offsets.ndim - 1] if out is not None else int(offsets[(-1,) * offsets.ndim]) if src.numel() else 0
    index, used = segments_of(offsets, src, rows)
    found = _gather_coo(src, index, None)
    return _into(out, torch.where(against(used, src.ndim), found, 0 if out is None else out.detach()))


_HANDLERS: dict[str, Callable[..., Any]] = {"gather_coo": _gather_coo, "gather_csr": _gather_csr}
for _reduce in ("sum", "mean", "min", "max"):
    _HANDLERS[f"scatter_{_reduce}"] = functools.partial(_scatter, _reduce)
    _HANDLERS[f"segment_{_reduce}_coo"] = functools.partial(_segment_coo, _reduce)
    _HANDLERS[f"segment_{_reduce}_csr"] = functools.partial(_segment_csr, _reduce)
_HANDLERS["scatter_mul"] = functools.partial(_scatter, "mul")

for _name, _handler in _HANDLERS.items():
    _op = getattr(torch.ops.torch_scatter, _name)
    override(_op, _op.default)(_handler)
