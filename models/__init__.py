"""Models in ordinary PyTorch.

Those for grids map (batch, in_channels, *grid) to (batch, out_channels, *grid) in 1 to 3 dims. Those for point clouds
map features (batch, points, in_channels) and positions (batch, points, dims) to (batch, points, out_channels).
"""

from .dit import DiT
from .fno import FNO
from .transolver import Transolver
from .unet import UNet

MODELS = {"dit": DiT, "fno": FNO, "unet": UNet}

__all__ = ["FNO", "MODELS", "DiT", "Transolver", "UNet"]
