"""The Fourier neural operator (Li et al. 2021), with the transform written as products with truncated DFT matrices.

Only the kept modes are ever computed. Where the grid is cut, each product sums over a rank's own points, so the kept
modes are all that the ranks have to add up, whatever the resolution.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from domain_parallel import ShardTensor, shard

from .grid import check_input, coordinates, periodic_flags


def transformed(z: Tensor, matrix: Tensor, dim: int) -> Tensor:
    """Applies a matrix along one dim. From the left, so that neither `z` nor the result has to be transposed."""
    return (matrix @ z.flatten(dim + 1)).unflatten(-1, z.shape[dim + 1 :])


class TruncatedDFT:
    """The wavenumbers below `modes` of real fields (batch, *grid, channels) that a share `padding` of zeros extends.

    A spectrum is complex, (batch, channels, modes, 2 * modes - 1, ...): the grid's axes in reverse, with ascending
    wavenumbers. The grid's last axis has no negative ones, since a real field makes them redundant. Coefficients are
    means over the domain, so a smooth field has the same spectrum at any resolution.
    """

    def __init__(self, like: Tensor, modes: int, padding: float, periodic: Sequence[bool] = ()) -> None:
        lengths = [1 if wraps else 1 + padding for wraps in periodic_flags(periodic, like.dim() - 2)]
        *leading, last = (position.view(-1, 1) for position in coordinates(like))
        numbers = torch.arange(1 - modes, modes, device=last.device, dtype=last.dtype)
        ks = [numbers * (2 * math.pi / length) for length in lengths]
        self.analysis = [torch.exp(position * k * -1j).T for position, k in zip(leading, ks)]
        self.synthesis = [torch.exp(position * k * 1j) for position, k in zip(leading, ks)]
        # cos and -sin in alternate columns, so that the one product that sees the whole field is real.
        quarter_turns = torch.arange(2 * modes, device=last.device, dtype=last.dtype) % 2 * (math.pi / 2)
        self.waves = torch.cos(last * ks[-1][modes - 1 :].repeat_interleave(2) + quarter_turns)
        self.mean_waves = self.waves / math.prod([n * length for n, length in zip(like.shape[1:-1], lengths)])

    def forward(self, x: Tensor) -> Tensor:
        z = torch.view_as_complex((x.transpose(-1, -2) @ self.mean_waves).unflatten(-1, (-1, 2)))
        for axis in reversed(range(len(self.analysis))):
            z = transformed(z, self.analysis[axis], 1 + axis)
        return z.permute(0, -2, -1, *range(z.dim() - 3, 0, -1))

    def inverse(self, z: Tensor) -> Tensor:
        """The real part of the sum of the waves in `z`."""
        z = z.permute(0, *range(z.dim() - 1, 2, -1), 1, 2)
        for axis, matrix in enumerate(self.synthesis):
            z = transformed(z, matrix, 1 + axis)
        return (torch.view_as_real(z).flatten(-2) @ self.waves.T).transpose(-1, -2)


class SpectralConv(nn.Module):
    """Mixes the channels of each kept mode with a complex matrix of its own."""

    def __init__(self, width: int, modes: int, dims: int) -> None:
        super().__init__()
        # Stored as real pairs: fused optimizers, FSDP and gradient scaling refuse complex parameters.
        kept = modes * (2 * modes - 1) ** (dims - 1)
        self.weight = nn.Parameter(torch.randn(kept, width, width, 2) / math.sqrt(2 * width))

    def mix(self, z: Tensor) -> Tensor:
        """Of a spectrum (batch, kept, channels, 2), in real pairs."""
        # One real product for both parts of the spectrum: the CPU's complex one loops over the modes.
        parts = z.permute(1, 0, 3, 2).flatten(1, 2).contiguous()
        mixed = torch.bmm(parts, self.weight.flatten(2)).unflatten(1, (-1, 2)).unflatten(-1, (-1, 2))
        of_real, of_imaginary = torch.view_as_complex(mixed).unbind(2)
        return torch.view_as_real(of_real + 1j * of_imaginary).transpose(0, 1)

    def forward(self, x: Tensor, dft: TruncatedDFT) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # there is no complex bfloat16
            z = dft.forward(x.to(self.weight.dtype))
            modes = torch.view_as_real(z).flatten(2, -2).transpose(1, 2).contiguous()
            if isinstance(self.weight, ShardTensor) and isinstance(modes, ShardTensor):
                # The sum over the pieces is reduce-scattered by mode, and each rank needs all modes for its points.
                mixed = self.mix(shard(modes, modes.device_mesh, 1))
                mixed = cast(ShardTensor, mixed).redistribute(placements=[Replicate()])
            else:
                mixed = self.mix(modes)
            return dft.inverse(torch.view_as_complex(mixed).transpose(1, 2).reshape(z.shape))


class Block(nn.Module):
    def __init__(self, width: int, modes: int, dims: int) -> None:
        super().__init__()
        self.spectral = SpectralConv(width, modes, dims)
        self.local = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)

    def forward(self, x: Tensor, dft: TruncatedDFT) -> Tensor:
        return x + self.mix(F.gelu(self.local(x) + self.spectral(x, dft)))


class FNO(nn.Module):
    """Maps (batch, in_channels, *grid) to (batch, out_channels, *grid), for any grid of `dims` axes.

    The grid is taken to be the points i / n of one fixed domain, so a model runs at any resolution. Along each axis it
    keeps the wavenumbers below `modes`. `padding` extends the domain with zeros by that share, which keeps opposite
    edges apart and costs nothing here. An axis that `periodic` flags has no padding, and no seam in its coordinate.
    """

    # For `parallelize(split=)`, as the command gives it: each rank then holds and mixes only its own modes.
    parameter_splits: ClassVar[dict[str, int]] = {"blocks.*.spectral.weight": 0}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        modes: int = 5,
        width: int = 28,
        depth: int = 4,
        padding: float = 0.25,
        periodic: Sequence[bool] = (),
    ) -> None:
        super().__init__()
        if min(modes, width, depth) < 1 or padding < 0:
            raise ValueError(
                "FNO needs modes, width and depth of at least 1 and no negative padding, "
                f"but got modes={modes}, width={width}, depth={depth}, padding={padding}"
            )
        self.in_channels, self.dims, self.modes, self.padding = in_channels, dims, modes, padding
        self.periodic = periodic_flags(periodic, dims)
        self.lift = nn.Linear(in_channels + dims, width)
        self.blocks = nn.ModuleList(Block(width, modes, dims) for _ in range(depth))
        self.project = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, out_channels))

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self.in_channels, self.dims)
        x = x.movedim(1, -1)
        places = [torch.cos(2 * math.pi * p) if wraps else 2 * p - 1 for p, wraps in zip(coordinates(x), self.periodic)]
        positions = [place.to(x.dtype).expand(*x.shape[:-1], 1) for place in places]
        x = self.lift(torch.cat([x, *positions], dim=-1))
        dft = TruncatedDFT(x, self.modes, self.padding, self.periodic)
        for block in self.blocks:
            x = block(x, dft)
        return self.project(x).movedim(-1, 1)
