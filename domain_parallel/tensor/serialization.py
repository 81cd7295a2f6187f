"""A rank's piece in a pickle, such as `torch.save` writes. The same rank of the same mesh loads it."""

from __future__ import annotations

from typing import Any

import torch

from ..comm.mesh import known_meshes
from ..errors import LayoutError
from ..layout.cut import Layout, Split
from .base import wrap_piece
from .spec import Spec

FORMAT = 1


def reduced(piece: torch.Tensor, spec: Spec, requires_grad: bool) -> tuple[Any, ...]:
    layout = spec.layout
    note = {
        "format": FORMAT,
        "ranks": list(spec.mesh.ranks.values()),
        "axes": spec.mesh.device_mesh.mesh_dim_names,
        "coordinate": spec.mesh.me,
        "mesh": layout.mesh,
        "shape": layout.shape,
        "splits": [tuple(split) for split in layout.splits],
        "partial": layout.partial,
        "reduction": layout.reduction,
        "requires_grad": requires_grad,
        "dtype": spec.dtype,  # a share of a half-precision sum is wider. Files without it have the piece's.
    }
    return restored, (piece.detach(), note)


def restored(piece: torch.Tensor, note: dict[str, Any]) -> torch.Tensor:
    """Rebuild a ShardTensor from what `reduced` saved. Files name this function, so it must keep its name."""
    if note["format"] != FORMAT:
        raise LayoutError(f"this ShardTensor was saved in format {note['format']}. Upgrade domain-parallel to load it.")
    splits = tuple(Split(*split) for split in note["splits"])
    layout = Layout(note["mesh"], note["shape"], splits, note["partial"], note["reduction"])
    for mesh in known_meshes():
        found = list(mesh.ranks.values()), mesh.device_mesh.mesh_dim_names, mesh.me, mesh.shape
        if found == (note["ranks"], note["axes"], note["coordinate"], layout.mesh):
            if piece.shape != layout.local_shape(mesh.me):
                raise LayoutError(f"the saved piece of shape {tuple(piece.shape)} does not fit its layout ({layout}).")
            tensor = wrap_piece(piece.to(mesh.device, copy=True), layout, mesh, dtype=note.get("dtype"))
            return tensor.requires_grad_(note["requires_grad"])
    raise LayoutError(
        f"this is one piece of a ShardTensor ({layout}), saved at coordinate {note['coordinate']} of a mesh of shape "
        f"{layout.mesh}. Load it on that rank, after init_mesh. To load it anywhere, use torch.distributed.checkpoint."
    )


restored.__module__ = "domain_parallel.core.saving"  # the name in saved files
torch.serialization.add_safe_globals([restored])
