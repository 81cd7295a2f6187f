"""The spherical Fourier neural operator (Bonev et al. 2023), as torch-harmonics has it."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from .grid import check_input


class SFNO(nn.Module):
    """For a global grid of evenly spaced latitudes, from pole to pole, by longitudes.

    Its blocks work on a Gaussian grid that is `scale` times coarser, with all the spherical harmonics of that grid.
    """

    # The Legendre tables by order, and the spectral weights by degree.
    parameter_splits: ClassVar = {"*trans*.weights": 0, "*trans*.pct": 0, "*.global_conv.weight": 2}

    def __init__(
        self, in_channels: int, out_channels: int, grid: Sequence[int], width: int = 32, depth: int = 4, scale: int = 3
    ) -> None:
        super().__init__()
        try:
            from torch_harmonics.examples.models import SphericalFourierNeuralOperator
        except ImportError as error:
            raise ValueError(
                f'SFNO needs torch-harmonics ({error}). Install it with `pip install ".[sphere]"`'
            ) from error
        if len(grid) != 2 or min(grid) < 4 * scale:
            raise ValueError(f"SFNO with scale={scale} needs at least {4 * scale} latitudes by longitudes, not {grid}")
        self.in_channels, self.grid = in_channels, tuple(grid)
        self.operator = SphericalFourierNeuralOperator(
            img_size=self.grid,
            scale_factor=scale,
            in_chans=in_channels,
            out_chans=out_channels,
            embed_dim=width,
            num_layers=depth,
            normalization_layer="instance_norm",
        )

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, self.in_channels, 2)
        if x.shape[2:] != self.grid:
            raise ValueError(f"this SFNO has the transforms of a grid of {self.grid}, but got {tuple(x.shape[2:])}")
        return self.operator(x)
