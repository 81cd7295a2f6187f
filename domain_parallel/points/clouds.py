"""What the functions on point clouds ask of their operands, and how they cut those and their results."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..autograd import functions
from ..comm.collectives import all_gather
from ..comm.mesh import MeshInfo
from ..layout.cut import Layout, Split, along, bounds_of
from ..layout.hints import Hints
from ..layout.indexing import covering
from ..layout.recut import to_intervals
from ..tensor.base import ShardTensorBase, wrap_piece


def adopted(function: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor, or a ShardTensor that does not merely stand for one."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{function}: {name} must be a tensor, not {type(tensor).__name__}.")
    is_loose = isinstance(tensor, ShardTensorBase) and tensor._value.peek().loose
    return functions.to_plain(tensor) if is_loose else functions.adopted(tensor)


def cloud(function: str, name: str, points: torch.Tensor) -> torch.Tensor:
    points = adopted(function, name, points)
    if points.ndim not in (2, 3) or not points.shape[-1] or points.is_complex():
        raise ValueError(
            f"{function}: {name} must be real, of shape (points, coordinates) or (batch, points, coordinates), "
            f"but are {points.dtype} of shape {tuple(points.shape)}."
        )
    outside = isinstance(points, ShardTensorBase) and points._value.spec.mesh.outside
    if not outside and not bool(points.detach().isfinite().all()):
        raise ValueError(f"{function}: some coordinates of {name} are NaN or infinite. Drop those points first.")
    return points


def search_layouts(points: Layout, queries: Layout, hints: Hints) -> tuple[Layout, Layout]:
    """For two clouds (batch, points, coordinates), the cuts under which a rank has queries of its own to search for."""
    held, asking = (to_intervals(layout.complete, [0, 1]) for layout in (points, queries))
    asking = asking.with_splits(split for split in asking.splits if split.dim != 2)
    if held.shape[0] > 1:
        asking = asking.refined_by(held.splits_on(0))
    asking = covering(asking, held.split_axes, [1], hints)
    aligned = held.whole.with_splits(asking.splits_on(0)).refined_by(held.splits_on(1))
    return covering(aligned, held.split_axes, [1], hints, sole=False), asking


def as_pairs(
    mesh: MeshInfo, asking: Layout, counts: torch.Tensor, pieces: Sequence[tuple[torch.Tensor, int]]
) -> list[torch.Tensor]:
    """Join what the ranks have found for their queries: pieces, each with the dim that counts its pairs.

    `counts` has this rank's number of pairs in each sample of the batch.
    """
    mesh.require_member("radius_search without max_points")
    axes = tuple(axis for split in sorted(asking.splits, key=lambda split: split.dim or 0) for axis in split.axes)
    table = all_gather(mesh, counts.to(mesh.device), axes)
    bounds = bounds_of(table.sum(1).tolist())

    def joined(piece: torch.Tensor, dim: int) -> torch.Tensor:
        layout = mesh.whole((*piece.shape[:dim], bounds[-1], *piece.shape[dim + 1 :]))
        return wrap_piece(piece.to(mesh.device), layout.with_splits([Split(axes, dim, bounds)] if axes else []), mesh)

    results = [joined(piece, dim) for piece, dim in pieces]
    if len(counts) == 1 or not axes or not bounds[-1]:
        return results
    # The ranks' pairs follow each other rank by rank, and are wanted sample by sample.
    ends = table.T.flatten().cumsum(0).view(len(counts), -1)
    ends = ends[:, list(along(mesh.shape, axes, mesh.me)).index(mesh.me)].cpu()
    places = joined((ends - counts.cumsum(0)).repeat_interleave(counts) + torch.arange(int(counts.sum())), 0)
    return [result.index_copy(dim, places, result) for result, (_, dim) in zip(results, pieces)]
