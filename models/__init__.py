"""Models in ordinary PyTorch. Each maps (batch, in_channels, *grid) to (batch, out_channels, *grid) in 1 to 3 dims."""

from .dit import DiT
from .fno import FNO
from .unet import UNet

MODELS = {"dit": DiT, "fno": FNO, "unet": UNet}

__all__ = ["FNO", "MODELS", "DiT", "UNet"]
