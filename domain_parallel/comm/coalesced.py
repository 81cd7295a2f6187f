"""Tensors of several dtypes, and for several groups of ranks, in one message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..layout.cut import Axes, along
from . import collectives
from .mesh import MeshInfo
from .transport import Exchange, as_bytes


class Share(NamedTuple):
    """This rank's tensor. The ranks along `axes` have one of the same shape."""

    mesh: MeshInfo
    axes: Axes
    tensor: torch.Tensor


def _order(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The widest elements first, so that each tensor is aligned without any padding."""
    return sorted(range(len(tensors)), key=lambda at: -tensors[at].itemsize)


def pack(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.cat([as_bytes(tensors[at].contiguous()).to(device) for at in _order(tensors)])


def unpack(buffer: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    order = _order(like)
    parts = dict(zip(order, buffer.split([like[at].nbytes for at in order]), strict=True))
    return [parts[at].view(tensor.dtype).view(tensor.shape).to(tensor.device) for at, tensor in enumerate(like)]


def all_gather_coalesced(shares: Sequence[Share]) -> list[list[torch.Tensor]]:
    """For each share, those of all ranks along its axes, in the order of their parts. A peer gets one message."""
    peers = [[mesh.ranks[c] for c in along(mesh.shape, axes, mesh.me)] for mesh, axes, _ in shares]
    found = [{mesh.ranks[mesh.me]: tensor} for mesh, _, tensor in shares]
    direct: dict[int, list[int]] = {}
    large: dict[tuple[MeshInfo, Axes], list[int]] = {}
    for at, (mesh, axes, _) in enumerate(shares):
        if len(peers[at]) > collectives.DIRECT_RANKS:
            large.setdefault((mesh, axes), []).append(at)
        else:
            for peer in set(peers[at]) - found[at].keys():
                direct.setdefault(peer, []).append(at)

    def packed(members: Sequence[int]) -> torch.Tensor:
        return pack([shares[at].tensor for at in members], shares[members[0]].mesh.device)

    def deliver(peer: int, members: Sequence[int], buffer: torch.Tensor) -> None:
        for at, tensor in zip(members, unpack(buffer, [shares[at].tensor for at in members]), strict=True):
            found[at][peer] = tensor

    buffers = {members: packed(members) for members in set(map(tuple, direct.values()))}
    sends = [((peer,), buffers[tuple(members)]) for peer, members in direct.items()]
    receives = [(peer, torch.empty_like(buffer)) for peer, buffer in sends]
    Exchange(None, sends, receives).wait()
    for (peer,), buffer in receives:
        deliver(peer, direct[peer], buffer)
    for (mesh, axes), members in large.items():
        for peer, row in zip(peers[members[0]], collectives.all_gather(mesh, packed(members), axes), strict=True):
            deliver(peer, members, row.clone())  # a row of the stack may be out of alignment
    return [[by_rank[peer] for peer in ranks] for by_rank, ranks in zip(found, peers, strict=True)]


def all_gather_each(mesh: MeshInfo, tensors: Sequence[torch.Tensor], axes: Axes) -> list[torch.Tensor]:
    """`all_gather` of each tensor, in one message."""
    return [torch.stack(shares) for shares in all_gather_coalesced([Share(mesh, axes, tensor) for tensor in tensors])]
