"""The short-time Fourier transform. Torch takes its frames by `as_strided`, which would need the whole signal."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..autograd.torch_function import override
from ..tensor.base import ShardTensorBase

Tensor = torch.Tensor


def _frames(x: Tensor, size: int, hop: int) -> Tensor:
    """A copy of `x.unfold(-1, size, hop)`, as shifted slices of the signal in rows of one hop."""
    count, hops = (x.shape[-1] - size) // hop + 1, -(-size // hop)
    rows = F.pad(x, (0, (count + hops - 1) * hop - x.shape[-1])).unflatten(-1, (-1, hop))
    return torch.cat([rows[..., at : at + count, :] for at in range(hops)], -1)[..., :size]


@override(torch.stft, Tensor.stft)
def stft(x: Tensor, n_fft: int, **options: Any) -> Tensor:
    """Torch's own function names all the options when it offers a call to a subclass."""
    if not isinstance(x, ShardTensorBase) or options.get("align_to_window"):
        return torch.stft(x, n_fft, **options)
    window = options["window"]
    on_meta = {
        **options,
        "window": None if window is None else torch.empty(window.shape, dtype=window.dtype, device="meta"),
    }
    form = torch.stft(torch.empty(x.shape, dtype=x.dtype, device="meta"), n_fft, **on_meta)  # it raises torch's errors
    if options["center"]:
        x = F.pad(x.unsqueeze(-2), (n_fft // 2,) * 2, options["pad_mode"]).squeeze(-2)
    frames, width = _frames(x, n_fft, options["hop_length"] or n_fft // 4), options["win_length"] or n_fft
    if window is not None or width < n_fft:
        window = torch.ones(width, dtype=x.dtype, device=x.device) if window is None else window
        frames = frames * F.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    transform = torch.fft.fft if frames.is_complex() or options["onesided"] is False else torch.fft.rfft
    spectrum = transform(frames, norm="ortho" if options["normalized"] else None).mT
    return spectrum if form.is_complex() else torch.view_as_real(spectrum)
