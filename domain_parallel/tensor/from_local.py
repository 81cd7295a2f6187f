"""The layout of pieces that the ranks already hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement

from ..comm.collectives import all_gather_object
from ..comm.mesh import MeshInfo
from ..errors import LayoutError
from ..layout.cut import Coordinate, Layout, Shape, along
from .placements import ParsedPlacements


def _check_same(mesh: MeshInfo, what: str, notes: Mapping[Coordinate, Any], advice: str) -> None:
    first, *others = notes
    for other in others:
        if notes[other] != notes[first]:
            raise LayoutError(
                f"from_local: rank {mesh.ranks[other]} has {what} {notes[other]}, "
                f"but rank {mesh.ranks[first]} has {notes[first]}. {advice}"
            )


def inferred(
    mesh: MeshInfo, piece: torch.Tensor, placements: Sequence[Placement], global_shape: Shape | None
) -> Layout:
    """Exchange the shapes once. All ranks see the same notes, so all raise the same error."""
    notes = all_gather_object(
        mesh,
        [
            list(piece.shape),
            str(piece.dtype),
            repr(tuple(placements) if isinstance(placements, list) else placements),
            global_shape,
        ],
    )
    for at, what in ((1, "dtype"), (2, "placements"), (3, "global_shape")):
        _check_same(mesh, what, {c: note[at] for c, note in notes.items()}, "They must be the same on all ranks.")
    holders = mesh.whole(()).refined_by(c.split for c in ParsedPlacements.cuts_in(placements) if c.split.dim is None)
    shapes = {c: tuple(note[0]) for c, note in notes.items() if holders.holds(c)}
    _check_same(mesh, "a number of dims of", {c: len(s) for c, s in shapes.items()}, "Give all pieces the same dims.")

    origin, first = next(iter(shapes.items()))
    request = ParsedPlacements(mesh, placements, len(first))
    sizes: dict[int, Sequence[int]] = {
        dim: [shapes[c][dim] for c in along(mesh.shape, axes, origin)] for dim, axes in request.shards.items()
    }
    extents = {cut.split.dim: cut.extent for cut in request.cuts} | {dim: sum(sizes[dim]) for dim in sizes}
    layout = request.layout(tuple(extents.get(dim, size) for dim, size in enumerate(first)), sizes)
    for coordinate, shape in shapes.items():
        expected = layout.local_shape(coordinate)
        if shape != expected and layout.numel:
            dim = next(dim for dim in range(len(shape)) if shape[dim] != expected[dim])
            part = layout.part(request.shards.get(dim, ()), coordinate)
            other = list(along(mesh.shape, request.shards.get(dim, ()), origin))[part]
            raise LayoutError(
                f"from_local: the pieces do not fit together under {tuple(placements)}. Rank {mesh.ranks[coordinate]} "
                f"has shape {shape} and rank {mesh.ranks[other]} has {shapes[other]}, but both need size "
                f"{expected[dim]} in dim {dim}. Pieces may differ in a dim only along the mesh axis that splits it."
            )
    if global_shape is not None and global_shape != layout.shape:
        raise LayoutError(f"from_local: the pieces add up to shape {layout.shape}, not to global_shape {global_shape}.")
    return layout


def _stated(
    request: ParsedPlacements, piece: torch.Tensor, stated: Mapping[int, Any], global_shape: Shape | None
) -> Layout:
    mesh, sizes = request.mesh.shape, {}
    for dim, axes in request.shards.items():
        shapes = stated.get(axes[0])
        if len(axes) > 1:
            raise LayoutError(f'from_local: several mesh axes split dim {dim}; use sharding_shapes="infer" or "chunk".')
        if shapes is None or len(shapes) != mesh[axes[0]] or any(len(shape) != piece.ndim for shape in shapes):
            raise LayoutError(
                f"from_local: sharding_shapes[{axes[0]}] must list {mesh[axes[0]]} shapes of {piece.ndim} dims, "
                f"one for each coordinate of that mesh axis, but is {shapes}."
            )
        sizes[dim] = [int(shape[dim]) for shape in shapes]
    extents = {cut.split.dim: cut.extent for cut in request.cuts} | {dim: sum(sizes[dim]) for dim in sizes}
    shape = global_shape or tuple(extents.get(dim, size) for dim, size in enumerate(piece.shape))
    for dim in sizes:
        if sum(sizes[dim]) != shape[dim] or min(sizes[dim]) < 0:
            raise LayoutError(f"from_local: the sizes {sizes[dim]} do not cut dim {dim} of global_shape {shape}.")
    return request.layout(shape, dict(sizes))


def layout_of_pieces(
    mesh: MeshInfo, piece: torch.Tensor, placements: Sequence[Placement], shapes: Any, given: Sequence[int] | None
) -> Layout:
    global_shape = None if given is None else tuple(map(int, given))
    if shapes == "infer":
        return inferred(mesh, piece, placements, global_shape)
    request = ParsedPlacements(mesh, placements, piece.ndim if global_shape is None else len(global_shape))
    if isinstance(shapes, Mapping):
        layout = _stated(request, piece, shapes, global_shape)
    elif shapes != "chunk":
        raise LayoutError(f'from_local: sharding_shapes must be "infer", "chunk" or a dict, not {shapes!r}.')
    elif global_shape is None:
        raise LayoutError('from_local: sharding_shapes="chunk" needs global_shape.')
    else:
        layout = request.layout(global_shape, {})
    expected = layout.local_shape(mesh.me)
    if piece.shape != expected and (piece.numel() or 0 not in expected):
        raise LayoutError(
            f"from_local: mesh coordinate {mesh.me} has a piece of shape {tuple(piece.shape)}, but needs {expected} "
            f'for {layout}. Use sharding_shapes="infer" for pieces of any sizes.'
        )
    return layout
