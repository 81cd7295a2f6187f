"""Messages whose sizes depend on the data: a parcel from each rank to each other one along some mesh axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from ..layout.cut import Axes, Coordinate, along
from .collectives import all_gather
from .mesh import MeshInfo
from .transport import Exchange

Parcels = dict[Coordinate, torch.Tensor]


def start_all_to_all_v(
    mesh: MeshInfo, parcels: Parcels, lengths: Mapping[Coordinate, int], like: torch.Tensor, dim: int = 0
) -> Callable[[], Parcels]:
    """Send `parcels`, and receive tensors like `like` with the given `lengths` in `dim`. The function waits for them.

    Both ends know each size, so an empty parcel is no message. Neither is a rank's parcel to itself.
    """
    before, after = like.shape[:dim], like.shape[dim + 1 :]
    received = {
        peer: parcels[peer] if peer == mesh.me else like.new_empty(*before, length, *after)
        for peer, length in lengths.items()
    }
    sends, receives = ([(p, t) for p, t in side.items() if p != mesh.me and t.numel()] for side in (parcels, received))
    exchange = Exchange(mesh, sends, receives)

    def finish() -> Parcels:
        exchange.wait()
        return received

    return finish


def all_to_all_v(
    mesh: MeshInfo, axes: Axes, parcels: Sequence[torch.Tensor], lengths: Sequence[int] | None = None
) -> list[torch.Tensor]:
    """One parcel to and from each part of `axes`. Unless given, the `lengths` of those to come travel first."""
    peers = list(along(mesh.shape, axes, mesh.me))
    if lengths is None:
        table = all_gather(mesh, torch.tensor([len(parcel) for parcel in parcels], device=mesh.device), axes)
        lengths = table[:, peers.index(mesh.me)].tolist()
    return list(start_all_to_all_v(mesh, dict(zip(peers, parcels)), dict(zip(peers, lengths)), parcels[0])().values())
