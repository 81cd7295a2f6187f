"""The graph neural operator (Li et al. 2020): kernel integrals over each point's neighbours, by message passing."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from domain_parallel import knn, radius_search

from .cloud import Embedding, check_cloud, mlp


class Graph(NamedTuple):
    """Edges between the points of a batch, which are numbered through. Every point is its own neighbour too."""

    sources: Tensor
    targets: Tensor
    degrees: Tensor  # (points, 1)
    shapes: Tensor  # (edges, dims + 1): the offset over the neighbourhood's reach, and a measure of that reach


def _search(positions: Tensor, neighbors: int, radius: float | None) -> tuple[Tensor, Tensor]:
    """Return the sources and the targets of the edges, sorted by target."""
    (batch, count, _), positions = positions.shape, positions.detach()
    if radius is not None:
        sample, target, source = radius_search(positions, positions, radius).unbind()
        return sample * count + source, sample * count + target
    nearest, _ = knn(positions, positions, min(neighbors, count))
    numbers = torch.arange(batch * count, device=positions.device).view(batch, count, 1)
    starts = count * torch.arange(batch, device=positions.device).view(batch, 1, 1)
    return (nearest + starts).flatten(), (torch.zeros_like(nearest) + numbers).flatten()


def connect(positions: Tensor, neighbors: int, radius: float | None, edges: Tensor | None = None) -> Graph:
    """Measure the `edges`, or else those that a search finds. A point's reach is `radius`, or its longest edge."""
    sources, targets = _search(positions, neighbors, radius) if edges is None else edges.unbind()
    places = positions.flatten(0, 1)
    offsets, zeros = places[sources] - places[targets], torch.zeros_like(places[:, :1])
    lengths = offsets.norm(dim=-1, keepdim=True)
    if radius is None:
        reach = zeros.scatter_reduce(0, targets[:, None], lengths, "amax")[targets].clamp(min=1e-12)
    else:
        reach = torch.full_like(lengths, radius)
    degrees = zeros.index_add(0, targets, torch.ones_like(reach)).clamp(min=1)
    return Graph(sources, targets, degrees, torch.cat([offsets / reach, reach.log() / 4], dim=-1))


class Block(nn.Module):
    """A mean over the neighbours' values, each weighted channel by channel by a kernel of its edge, and an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.kernel = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width))

    def forward(self, x: Tensor, graph: Graph, edges: Tensor) -> Tensor:
        messages = self.kernel(edges) * self.values(x)[graph.sources]
        x = x + torch.zeros_like(x).index_add_(0, graph.targets, messages.to(x.dtype)) / graph.degrees.to(x.dtype)
        return x + self.mlp(x)


class GNO(nn.Module):
    """Maps features (batch, points, in_channels) at positions (batch, points, dims) to (batch, points, out_channels).

    The batch axis may be left out. Positions should fill about the unit cube. A point hears from its nearest
    `neighbors`, or with `radius` from all points within that distance. It hears along `edges` instead, if they are
    given: (2, E), as sources and targets, with the points of a batch numbered through.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dims: int,
        *,
        width: int = 32,
        depth: int = 4,
        neighbors: int = 12,
        radius: float | None = None,
    ) -> None:
        super().__init__()
        if min(width, depth, neighbors) < 1 or not (radius is None or 0 < radius < math.inf):
            raise ValueError(
                "GNO needs width, depth and neighbors of at least 1 and a radius above 0, or none, "
                f"but got width={width}, depth={depth}, neighbors={neighbors}, radius={radius}"
            )
        self.in_channels, self.dims, self.neighbors, self.radius = in_channels, dims, neighbors, radius
        self.embed = Embedding(in_channels, dims, width)
        self.edges = nn.Linear(dims + 1, width)
        nn.init.normal_(self.edges.weight, std=2)  # so that a new kernel tells directions apart
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, out_channels))

    def find_edges(self, positions: Tensor) -> Tensor:
        """Return the edges that `forward` would find for (points, dims), so that a fixed geometry is searched once."""
        return torch.stack(_search(positions[None], self.neighbors, self.radius))

    def forward(self, x: Tensor, positions: Tensor, edges: Tensor | None = None) -> Tensor:
        check_cloud(x, positions, self.in_channels, self.dims)
        if x.dim() == 2:
            return self.forward(x[None], positions[None], edges).squeeze(0)
        graph = connect(positions, self.neighbors, self.radius, edges)
        kernels = F.gelu(self.edges(graph.shapes.to(x.dtype)))
        hidden = self.embed(x, positions).flatten(0, 1)
        for block in self.blocks:
            hidden = block(hidden, graph, kernels)
        return self.project(hidden).unflatten(0, x.shape[:2])
