"""The work that is timed: ordinary PyTorch, which knows nothing of ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_net() -> nn.Module:
    return nn.Sequential(
        *(layer for _ in range(6) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.GELU()))
    )


class PeriodicUNet(nn.Module):
    """Narrow, so that its kernels are short, with circular padding, batch norm and bilinear upsampling."""

    def __init__(self) -> None:
        super().__init__()
        self.enter, self.low, self.leave = (
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1, padding_mode="circular"), nn.BatchNorm2d(b), nn.SiLU())
            for a, b in ((3, 4), (4, 8), (12, 4))
        )

    def forward(self, x: Tensor) -> Tensor:
        skip = self.enter(x)
        low = self.low(F.max_pool2d(skip, 2))
        return self.leave(torch.cat([skip, F.interpolate(low, skip.shape[2:], mode="bilinear")], 1))


def transformer() -> nn.Module:
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, **options) for _ in range(2)))


class CausalBlock(nn.Module):
    def __init__(self, width: int = 96, heads: int = 3) -> None:
        """Three heads do not divide among two ranks."""
        super().__init__()
        self.heads, self.qkv, self.mix = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FourierLayer(nn.Module):
    """As most FNO code has it: a full FFT, and the kept modes written into a spectrum of zeros."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes, self.local = modes, nn.Conv2d(width, width, 1)
        self.weights = nn.Parameter(torch.randn(2, width, width, modes, modes, dtype=torch.cfloat) / width)

    def forward(self, x: Tensor) -> Tensor:
        spectrum, m = torch.fft.rfft2(x), self.modes
        out = torch.zeros(spectrum.shape, dtype=spectrum.dtype, device=x.device)
        out[:, :, :m, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :m, :m], self.weights[0])
        out[:, :, -m:, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -m:, :m], self.weights[1])
        return F.gelu(torch.fft.irfft2(out, s=x.shape[-2:]) + self.local(x))


def fft_fno() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 32, 1), *(FourierLayer(32, 12) for _ in range(4)), nn.Conv2d(32, 1, 1))


class Solver(nn.Module):
    """Ten explicit steps of the Allen-Cahn equation, with a five-point Laplacian."""

    def forward(self, u: Tensor) -> Tensor:
        for _ in range(10):
            laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            u = u + 0.1 * F.pad(laplacian, (1, 1, 1, 1)) + 0.01 * (u - u**3)
        return u


def ours(name: str, *args: int, **options: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        from domain_parallel import models  # late, so that a peer's ranks are without our library for as long as can be

        model = getattr(models, name)(*args, **options)
        for parameter in model.parameters():  # gates that start at zero would hide wrong gradients
            if not parameter.any():
                nn.init.normal_(parameter, std=0.02)
        return model

    return build


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of the input
    dim: int  # that is cut


STRETCH_ON_GPUS = 8  # of the dim that is cut

WORKLOADS = {
    "conv net, 64x64": Workload(conv_net, (1, 32, 64, 64), 2),
    "conv net, 256x256": Workload(conv_net, (1, 32, 256, 256), 2),
    "transformer, 4,096 tokens": Workload(transformer, (1, 4096, 128), 1),
    "causal attention, 8,192 tokens": Workload(CausalBlock, (1, 8192, 96), 1),
    "FFT-based FNO, 512x512": Workload(fft_fno, (1, 3, 512, 512), 2),
    "solver, 2048x2048": Workload(Solver, (2048, 2048), 0),
    "periodic UNet, 512x512": Workload(PeriodicUNet, (1, 3, 512, 512), 2),
    "UNet, 512x512": Workload(ours("UNet", 3, 3, 2, width=32), (1, 3, 512, 512), 2),
    "UNet, 96x64x64": Workload(ours("UNet", 3, 3, 3), (1, 3, 96, 64, 64), 2),
    "our DiT, 4,096 tokens": Workload(ours("DiT", 3, 3, 2, width=128), (1, 3, 256, 256), 2),
    "our FNO, 512x512": Workload(ours("FNO", 3, 1, 2, modes=12, width=32), (1, 3, 512, 512), 2),
}

# Each has messages of one kind only.
OVERLAPPING = {
    "halos: 12 convolutions": Workload(
        lambda: nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(12))), (1, 32, 256, 256), 2
    ),
    "ring: 4 attention layers": Workload(
        lambda: nn.Sequential(*(nn.TransformerEncoderLayer(128, 1, 128, 0.0, batch_first=True) for _ in range(4))),
        (1, 2048, 128),
        1,
    ),
    "buckets: 6 wide linear layers": Workload(
        lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))), (1024, 1024), 0
    ),
}
