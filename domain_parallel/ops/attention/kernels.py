"""Torch's fused attention kernels behind one interface, and the choice among them.

Operands are (batch, heads, tokens, width). A bias broadcasts against the scores. Each kernel gives the log-sum-exp of a
row's scores, with shape (batch, heads, queries), so that blocks of keys can be merged.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from ..._torch import private
from ...devices import is_cpu, is_played_gpu
from ...layout.ring_schedule import HEADS, TOKENS
from ..common import aten

Tensor = torch.Tensor
Attended = tuple[Tensor, Tensor]  # the result and the log-sum-exp

ALIGNMENT = 8  # elements; a GPU's kernels load rows 16 bytes at a time
BIAS_ALIGNMENT, LSE_ALIGNMENT = 16, 32
NO_WEIGHT = 1e30  # as a log-sum-exp, it takes its row out of a backward pass
NO_SECOND_DERIVATIVE = (
    "scaled_dot_product_attention: the second derivative is not implemented for this kernel. "
    "Run the forward pass under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
)


def by_token(tensor: Tensor) -> Tensor:
    """The same values, stored as (batch, tokens, heads, width)."""
    return tensor.transpose(HEADS, TOKENS).contiguous().transpose(HEADS, TOKENS)


def _aligned(tensor: Tensor) -> Tensor:
    *strides, last = tensor.stride()
    if last == 1 and all(strides) and not any(n % ALIGNMENT for n in (*strides, tensor.storage_offset())):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _aligned_bias(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """With aligned rows. A copy is expanded afterwards, so a padding mask stays as small as it was."""
    if bias is None:
        return None
    keys, (*strides, last) = k.shape[TOKENS], bias.stride()
    if (bias.shape[-1], last) == (keys, 1) and not any(n % BIAS_ALIGNMENT for n in (*strides, bias.storage_offset())):
        return bias.expand(*q.shape[:3], keys)
    rows = bias.new_empty(*bias.shape[:-1], keys + -keys % BIAS_ALIGNMENT)
    return rows[..., :keys].copy_(bias).expand(*q.shape[:3], keys)


class Kernel:
    """The CPU's flash attention. Subclasses are the GPU's."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Attended:
        """Attend to one block of keys. With `causal`, there are as many queries as keys."""
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)

    def backward(self, grad: Tensor, *saved: Tensor, bias: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
        """The gradients of q, k and v. `saved` has those three, and the results of the whole row."""
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return list(backward(grad, *saved, 0.0, causal, attn_mask=bias, scale=scale))


class Efficient(Kernel):
    """The memory-efficient kernel, which takes float32 and any bias."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Attended:
        operands = *map(_aligned, (q, k, v)), _aligned_bias(bias, q, k)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(*operands, True, 0.0, causal, scale=scale)
        return out, lse[..., : q.shape[TOKENS]]

    def backward(self, grad: Tensor, *saved: Tensor, bias: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
        q, k, v, out, lse = saved
        lse = F.pad(lse, (0, -lse.shape[TOKENS] % LSE_ALIGNMENT), value=torch.inf).contiguous()
        unused_seed = torch.empty((), dtype=torch.int64, device="cpu")
        operands = *map(_aligned, (by_token(grad), q, k, v)), _aligned_bias(bias, q, k), by_token(out), lse
        grads = aten._scaled_dot_product_efficient_attention_backward(
            *operands, unused_seed, unused_seed, 0.0, [True, True, True, False], causal, scale=scale
        )
        return list(grads[:3])


class Flash(Kernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Attended:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*map(_aligned, (q, k, v)), 0.0, causal, scale=scale)
        return out, lse

    def backward(self, grad: Tensor, *saved: Tensor, bias: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
        q, k, v, out, lse = saved
        operands = *map(_aligned, (grad, q, k, v, out)), lse.contiguous()
        lengths, unused_seed = (None, None, q.shape[TOKENS], k.shape[TOKENS]), q.new_empty(2, dtype=torch.uint64)
        backward = aten._scaled_dot_product_flash_attention_backward
        return list(backward(*operands, *lengths, 0.0, causal, unused_seed, unused_seed, scale=scale))


class Cudnn(Efficient):
    """cuDNN's kernel. It takes no sequence of one token, as a thin piece may be: the memory-efficient one does."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Attended:
        if 1 in (q.shape[TOKENS], k.shape[TOKENS]):
            return super().forward(q, k, v, bias, causal, scale)
        operands = *map(_aligned, (q, k, v)), _aligned_bias(bias, q, k)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*operands, True, 0.0, causal, scale=scale)
        return out, lse.view(q.shape[:3])

    def backward(self, grad: Tensor, *saved: Tensor, bias: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
        q, k, v, out, lse = saved
        if 1 in (q.shape[TOKENS], k.shape[TOKENS]):
            return super().backward(grad, *saved, bias=bias, causal=causal, scale=scale)
        # Torch keys cuDNN's plans by the strides of q, k and v alone, so the other operands must be stored like q.
        grad, q, out = (_aligned(by_token(tensor)) for tensor in (grad, q, out))
        operands = grad, q, _aligned(k), _aligned(v), out, lse.contiguous()[..., None]
        lengths, unused_seed = (None, None, q.shape[TOKENS], k.shape[TOKENS]), q.new_empty((), dtype=torch.int64)
        backward = aten._scaled_dot_product_cudnn_attention_backward
        return list(
            backward(*operands, unused_seed, unused_seed, _aligned_bias(bias, q, k), *lengths, 0.0, causal, scale=scale)
        )


ON_CPU, EFFICIENT, FLASH, CUDNN = Kernel(), Efficient(), Flash(), Cudnn()


def has_fused_kernels(q: Tensor) -> bool:
    """Whether this GPU has any for the dtype. None takes float64, and bfloat16 needs Ampere or later."""
    if q.dtype == torch.bfloat16 and q.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return q.dtype != torch.float64


def is_fused_in_torch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, grouped: bool) -> bool:
    """Whether one device is sure to fuse this call. Only then does torch save the operands and the result."""
    alike = 1 if grouped else 2  # of the dims of batch and heads
    if any(t.ndim != 4 or t.shape[:alike] != q.shape[:alike] or t.stride(-1) != 1 for t in (q, k, v)):
        return False
    if is_cpu(q.device):
        takes_mask = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
        return takes_mask and not dropout and q.shape[-1] == v.shape[-1]
    if grouped and (mask is not None or q.dtype == torch.float32):
        return False
    return has_fused_kernels(q) and q.shape[-1] % ALIGNMENT == v.shape[-1] % ALIGNMENT == 0


def wants_math() -> bool:
    """Whether `sdpa_kernel` asks for the unfused form, which alone has a second derivative."""
    flags = torch.backends.cuda
    any_fused = flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    return flags.math_sdp_enabled() and (not any_fused or private.first_attention_backend() == SDPBackend.MATH)


def kernel_for(q: Tensor, k: Tensor, masked: bool, causal: bool) -> Kernel | None:
    """The GPU kernel that torch would take for whole operands like these, or None if it would take the unfused form.

    Where torch would raise, because `sdpa_kernel` leaves it nothing that fits, this is the memory-efficient kernel.
    """
    flags, width = torch.backends.cuda, q.shape[-1]
    if is_played_gpu():  # there is no device to ask
        return FLASH if q.itemsize == 2 and not masked else EFFICIENT
    with private.no_torch_function():
        row = torch.empty(width, dtype=q.dtype, device=q.device, requires_grad=q.requires_grad or k.requires_grad)
        q, k = row.expand(q.shape), row.expand(k.shape)
        mask = row.new_empty(k.shape[TOKENS]).expand(*q.shape[:3], -1) if masked else None
        operands = flags.SDPAParams(q, k, k, mask, 0.0, causal, False)
        if flags.can_use_flash_attention(operands) or flags.can_use_cudnn_attention(operands):
            choice = private.attention_backend(q, k, k, mask, causal)
            if kernel := {SDPBackend.FLASH_ATTENTION: FLASH, SDPBackend.CUDNN_ATTENTION: CUDNN}.get(choice):
                return kernel
    return None if flags.math_sdp_enabled() and not flags.mem_efficient_sdp_enabled() else EFFICIENT
