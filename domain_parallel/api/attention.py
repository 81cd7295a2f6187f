"""Attention within a window around each point of a grid."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import is_cpu
from ..ops.attention.neighborhood import attend


def _per_axis(name: str, value: Any, dims: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * dims
    if name == "periodic":
        kind, fits = "True or False", all(isinstance(v, bool) for v in values)
    else:
        kind, fits = "a whole number above 0", all(hasattr(v, "__index__") and v > 0 for v in values)
    if not fits or len(values) != dims:
        raise ValueError(
            f"neighborhood_attention: {name} must be {kind}, or one for each of the {dims} grid axes, not {value!r}."
        )
    return values if name == "periodic" else [operator.index(v) for v in values]


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
    periodic: bool | Sequence[bool] = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """Each query attends to `kernel_size` keys along each axis, `dilation` apart and centred on it.

    The operands and the result are (batch, *grid, heads, width), with 1 to 3 grid axes; `v` may have another width.
    At an edge the window shifts inward, or wraps round if the axis is `periodic`. An even window has one key more
    before the query than after it. `scale` multiplies the scores, and is by default one over the root of the width.
    """
    if not 4 <= q.ndim <= 6 or k.shape != q.shape or v.shape[:-1] != q.shape[:-1] or not q.shape[-1]:
        raise ValueError(
            "neighborhood_attention: q, k and v must all be (batch, *grid, heads, width), with 1 to 3 grid axes, "
            f"but have the shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    grid, device = q.shape[1:-2], q.device.type
    options = {"kernel_size": kernel_size, "dilation": dilation, "periodic": periodic}
    sizes, dilations, wraps = (_per_axis(name, value, len(grid)) for name, value in options.items())
    for axis, (extent, size, step) in enumerate(zip(grid, sizes, dilations)):
        if size * step > extent:
            raise ValueError(
                f"neighborhood_attention: a kernel_size of {size} with a dilation of {step} needs {size * step} points "
                f"along grid axis {axis}, but the grid is {tuple(grid)}. Choose a smaller window."
            )
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            f"neighborhood_attention: q, k and v need one floating dtype, but have {q.dtype}, {k.dtype} and {v.dtype}."
        )
    if not v.numel():
        return v + (q * k).sum(-1, keepdim=True)
    scale, width = q.shape[-1] ** -0.5 if scale is None else float(scale), v.shape[-1]
    common = max(q.shape[-1], width)
    common += 0 if is_cpu(q.device) else -common % 8  # the kernels take one width, which on a GPU is aligned
    q, k, v = (t if t.shape[-1] == common else F.pad(t, (0, common - t.shape[-1])) for t in (q, k, v))
    out, _ = attend(q, k, v, sizes, dilations, wraps, scale)
    return out if width == common else out[..., :width]
