"""`flex_attention` on the ring. Dynamo has made graphs of the user's functions, and lists what they capture."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from ..._torch import private
from ...autograd.first_order import without_derivative
from ...autograd.torch_function import override
from ...comm.mesh import MeshInfo
from ...dispatch.fallback import is_gather, report
from ...layout.ring_schedule import HEADS, TOKENS, WIDTH
from ...tensor.base import ShardTensorBase, mesh_of_op, value_of, wrap_piece
from ...tensor.spec import TensorMeta, copy_form
from ..common import accumulating, piece_of, whole_of
from .modified import Blocks, Modified
from .split import SplitAttention

Tensor = torch.Tensor

BY_BLOCKS = "domain_parallel.by_blocks"  # a kernel option: follow the lists of blocks, as torch does only if compiled
NO_SECOND_DERIVATIVE = "flex_attention has no second derivative."


def _plain(buffers: Any, mesh: MeshInfo) -> list[Any]:
    with private.below_autograd():
        return [whole_of(buffer, mesh).detach() if isinstance(buffer, Tensor) else buffer for buffer in buffers]


class _Flex(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: SplitAttention, kernel: Modified, q: Tensor, k: Tensor, v: Tensor, *buffers: Any
    ) -> Any:
        mesh, rows = attention.mesh, attention.ring.rows
        ctx.mesh, ctx.attention, ctx.kernel, kernel.buffers = mesh, attention, kernel, _plain(buffers, mesh)
        with private.below_autograd():
            kernel.peaks = torch.full(
                rows.local_shape(mesh.me), -math.inf, dtype=accumulating(q.dtype), device=q.device
            )
            out, lse = attention.forward(q, k, v, None)
            peaks = wrap_piece(kernel.peaks, rows, mesh)
        ctx.mark_non_differentiable(peaks)
        ctx.save_for_backward(q, k, v, out, lse, *(buffer for buffer in buffers if isinstance(buffer, Tensor)))
        return out, lse, peaks

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor, _: Tensor) -> Any:  # type: ignore[override]
        attention, kernel, mesh, saved = ctx.attention, ctx.kernel, ctx.mesh, ctx.saved_tensors
        learned = {at: kernel.buffers[at] for at, needed in enumerate(ctx.needs_input_grad[5:]) if needed}
        # The kernel takes the derivative of the user's function, so autograd stays on.
        with torch.no_grad(), private.no_torch_function(), torch.autocast(mesh.device.type, enabled=False):
            kernel.grads = {at: torch.zeros_like(b, dtype=accumulating(b.dtype)) for at, b in learned.items()}
            kernel.grad_lse = piece_of(grad_lse, attention.ring.rows, mesh)
            grads: list[Any] = [*attention.backward([grad, *saved[:5]], None), *[None] * len(kernel.buffers)]
            for at, share in kernel.grads.items():
                layout = mesh.whole(share.shape).with_partial(attention.ring.rows.split_axes)
                grads[3 + at] = wrap_piece(
                    share if layout.partial else share.to(learned[at].dtype), layout, mesh, dtype=learned[at].dtype
                )
        return None, None, *without_derivative(grads, (grad, grad_lse, *saved), NO_SECOND_DERIVATIVE)


@override(private.flex_attention)
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: private.Function,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each query's log-sum-exp and highest score, which torch counts in bits."""
    lists, sizes, mask_mod = private.parts_of_block_mask(block_mask)
    captured = [tensor for tensor in (*buffers, *mask_buffers, *lists) if isinstance(tensor, ShardTensorBase)]
    mesh, device, width = mesh_of_op([q, k, v, *captured]), q.device.type, v.shape[WIDTH]
    mesh.require_member("flex_attention")
    if recorder := private.recording():  # no recording would be kept, and each call would pay for a compilation
        recorder.refuse("it calls flex_attention, whose functions torch compiles anew for each recording")
    for spec in (tensor._value.peek() for tensor in captured):
        if is_gather(spec) and spec.layout.numel >= max(q.numel(), k.numel()):
            report("flex_attention", spec, "reads any element of what its score_mod and mask_mod capture")
    if torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        q, k, v = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (q, k, v))
    if k.shape[:TOKENS] != q.shape[:TOKENS]:
        repeats = q.shape[HEADS] // k.shape[HEADS]
        k, v = (t.unsqueeze(TOKENS).expand(len(q), -1, repeats, -1, -1).flatten(HEADS, TOKENS) for t in (k, v))
    common = max(q.shape[WIDTH], width)
    q, k, v = (t if t.shape[WIDTH] == common else F.pad(t, (0, common - t.shape[WIDTH])) for t in (q, k, v))
    with private.below_autograd():
        specs = [value_of(tensor, mesh).spec for tensor in (q, k, v)]
        blocks = None
        if options.get(BY_BLOCKS):
            blocks = Blocks([whole_of(tensor, mesh) for tensor in lists], sizes, k.shape[TOKENS])
    form = copy_form(specs[0].form)
    form = form if form.strides[WIDTH] == 1 else TensorMeta.contiguous(form.shape, form.dtype, form.device)
    kernel = Modified(score_mod, mask_mod, _plain(mask_buffers, mesh), blocks)
    attention = SplitAttention(mesh, specs, form, False, scale, kernel, may_trade=False)
    out, lse, peaks = _Flex.apply(attention, kernel, q, k, v, *buffers)
    return out if width == common else out[..., :width].clone(), lse / math.log(2), peaks / math.log(2)
