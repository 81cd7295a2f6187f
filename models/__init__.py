"""Models in ordinary PyTorch.

Those for grids map (batch, in_channels, *grid) to (batch, out_channels, *grid) in 1 to 3 dims. Those for point clouds
map features (batch, points, in_channels) and positions (batch, points, dims) to (batch, points, out_channels).
"""

from .dit import DiT
from .fno import FNO
from .gno import GNO
from .sfno import SFNO
from .transolver import Transolver
from .unet import UNet

POINT_MODELS = {"gno": GNO, "transolver": Transolver}
MODELS = {"dit": DiT, "fno": FNO, "sfno": SFNO, "unet": UNet, **POINT_MODELS}

__all__ = ["FNO", "GNO", "MODELS", "POINT_MODELS", "SFNO", "DiT", "Transolver", "UNet"]
