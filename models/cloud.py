"""What the models for point clouds share."""

import math

import torch
from torch import Tensor, nn


def check_cloud(x: Tensor, positions: Tensor, channels: int, dims: int) -> None:
    if x.dim() not in (2, 3) or x.shape[-1] != channels or positions.shape != (*x.shape[:-1], dims):
        raise ValueError(
            f"expected features (batch, points, {channels}) and positions (batch, points, {dims}), with or without "
            f"the batch axis, but got the shapes {tuple(x.shape)} and {tuple(positions.shape)}"
        )


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Embedding(nn.Module):
    """Maps each point's features, its position, and waves of its position to `width` channels."""

    frequencies: Tensor

    def __init__(self, channels: int, dims: int, width: int, octaves: int = 4) -> None:
        super().__init__()
        frequencies = torch.kron(math.pi * 2.0 ** torch.arange(octaves), torch.eye(dims))
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.mlp = mlp(channels + dims * (1 + 2 * octaves), width, width)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # half precision cannot tell neighbours apart
            angles = positions @ self.frequencies.to(positions.dtype)
        return self.mlp(torch.cat([part.to(x.dtype) for part in (x, positions, angles.sin(), angles.cos())], dim=-1))
