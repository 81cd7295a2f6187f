"""Collectives over mesh axes. After a gather or a broadcast, every rank has the same bits.

Among a few ranks each sends to each, which takes one round. Among more, torch.distributed's collectives keep a rank's
messages and launches from growing with their number.
"""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._torch import private
from ..devices import table_on
from ..layout.cut import Axes, Coordinate, along
from .mesh import Group, MeshInfo, world_size
from .packing import unexpanded
from .transport import ALL, Exchange, Round, Work, as_bytes

# Up to these sizes a direct exchange beats a collective.
DIRECT_RANKS, DIRECT_BYTES = 8, 1 << 16

Pending = Callable[[], torch.Tensor]  # waits, and gives the result
ByPeer = dict[Coordinate, torch.Tensor]


@functools.lru_cache(maxsize=256)
def peers_along(mesh: MeshInfo, axes: Axes) -> list[Coordinate]:
    """The ranks along `axes`, this one included, in the order of their parts."""
    return list(along(mesh.shape, axes, mesh.me))


def are_few(mesh: MeshInfo, axes: Axes) -> bool:
    """Whether the ranks along `axes` exchange directly."""
    return math.prod(mesh.shape[axis] for axis in axes) <= DIRECT_RANKS or mesh.outside


def _start_direct(mesh: MeshInfo, sent: ByPeer, buffers: ByPeer) -> Callable[[], ByPeer]:
    """Begin to send to peers and to fill their buffers. An empty tensor is no message, and nor is this rank's own."""
    sends, receives = ([(p, t) for p, t in side.items() if p != mesh.me and t.numel()] for side in (sent, buffers))
    exchange = Exchange(mesh, sends, receives)

    def finish() -> ByPeer:
        exchange.wait()
        return buffers

    return finish


def start_direct_gather(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes) -> Callable[[], ByPeer]:
    tensor = tensor.contiguous()
    buffers = {peer: tensor if peer == mesh.me else torch.empty_like(tensor) for peer in peers_along(mesh, axes)}
    return _start_direct(mesh, dict.fromkeys(buffers, tensor), buffers)


def start(
    group: Group,
    kind: str,
    sent: torch.Tensor | None,
    result: torch.Tensor,
    in_background: bool = False,
    **options: Any,
) -> Work:
    """torch.distributed's collective `kind`, with its `options`. It keeps no tensor, so it can be launched again."""

    def launch(round: Round) -> dist.Work | None:
        given = {"group": group.process_group(in_background), "async_op": True, **options}
        ((_, result),) = round.receives
        sent = round.sends[0][1] if round.sends else result
        if kind in ("broadcast", "all_reduce"):  # in place
            result = result if result is sent else result.copy_(sent)
            return (
                dist.broadcast(as_bytes(result), **given) if kind == "broadcast" else dist.all_reduce(result, **given)
            )
        if kind == "reduce_scatter":
            return private.reduce_scatter(result.view(-1), sent.view(-1), **given)
        collective = private.all_gather if kind == "all_gather" else dist.all_to_all_single
        return collective(as_bytes(result), as_bytes(sent), **given)

    sends, stream = [] if sent is None else [(ALL, sent)], (group, in_background and len(group.ranks) == world_size())
    return Work(Round(kind, sends, [(ALL, result)], group.ranks, launch, stream))


def by_member(group: Group, stack: torch.Tensor) -> torch.Tensor:
    """A row for each part, as a contiguous tensor in the order of the process group."""
    return stack.contiguous() if group.parts is None else stack[table_on(stack.device, group.parts, torch.int64)]


def by_part(group: Group, stack: torch.Tensor) -> torch.Tensor:
    """The reverse of `by_member`."""
    if group.parts is None:
        return stack
    return stack[table_on(stack.device, group.parts, torch.int64).argsort()]


def all_gather(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Equally shaped tensors of the ranks along `axes`, stacked in the order of their parts."""
    if are_few(mesh, axes):
        return torch.stack(list(start_direct_gather(mesh, tensor, axes)().values()))
    stack, groups = tensor.contiguous(), mesh.groups_by_axis(axes)
    for group in groups:  # the outermost first, so that the links between nodes carry the least
        share, stack = stack, stack.new_empty(len(group.ranks), *stack.shape)
        start(group, "all_gather", share, stack).wait()
        stack = by_part(group, stack)
    return reversed_dims(stack, len(groups)).reshape(len(peers_along(mesh, axes)), *tensor.shape)


def reversed_dims(stack: torch.Tensor, count: int) -> torch.Tensor:
    """With its first `count` dims in reverse."""
    return stack.permute(*reversed(range(count)), *range(count, stack.ndim))


def all_to_all(mesh: MeshInfo, stack: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Send a row to each rank along `axes`. Gives the row that each has sent to this one."""
    if are_few(mesh, axes):
        sent = dict(zip(peers_along(mesh, axes), stack.contiguous().unbind(), strict=True))
        buffers = {peer: row if peer == mesh.me else torch.empty_like(row) for peer, row in sent.items()}
        return torch.stack(list(_start_direct(mesh, sent, buffers)().values()))
    groups = mesh.groups(axes)
    rows = stack.reshape(*(len(group.ranks) for group in groups), *stack.shape[1:])
    for at, group in enumerate(groups):
        leaving = by_member(group, rows.movedim(at, 0))
        start(group, "all_to_all", leaving, arrived := torch.empty_like(leaving)).wait()
        rows = by_part(group, arrived).movedim(0, at)
    return rows.reshape(stack.shape)


def start_all_to_all_v(
    mesh: MeshInfo, sent: ByPeer, lengths: Mapping[Coordinate, int], like: torch.Tensor, dim: int = 0
) -> Callable[[], ByPeer]:
    """Begin to send, and to receive tensors like `like` with the given `lengths` in `dim`. The function waits."""
    before, after = like.shape[:dim], like.shape[dim + 1 :]
    buffers = {p: sent[p] if p == mesh.me else like.new_empty(*before, n, *after) for p, n in lengths.items()}
    return _start_direct(mesh, sent, buffers)


def all_to_all_v(
    mesh: MeshInfo, axes: Axes, tensors: Sequence[torch.Tensor], lengths: Sequence[int] | None = None
) -> list[torch.Tensor]:
    """One tensor to and from each part of `axes`. Unless given, the `lengths` of those to come travel first."""
    peers = peers_along(mesh, axes)
    if lengths is None:
        lengths = all_to_all(mesh, torch.tensor([len(tensor) for tensor in tensors], device=mesh.device), axes).tolist()
    return list(start_all_to_all_v(mesh, dict(zip(peers, tensors)), dict(zip(peers, lengths)), tensors[0])().values())


def broadcast_along(mesh: MeshInfo, buffer: torch.Tensor, axes: Axes, source: Coordinate) -> None:
    """Overwrite a contiguous tensor with that of the rank whose coordinates on `axes` are those of `source`."""
    for group in mesh.groups(axes):
        root = tuple((source if axis in group.axes else mesh.me)[axis] for axis in range(len(mesh.shape)))
        start(group, "broadcast", buffer if root == mesh.me else None, buffer, src=mesh.ranks[root]).wait()


def broadcast(mesh: MeshInfo, tensors: Sequence[torch.Tensor], source: Coordinate | None = None) -> None:
    """Overwrite `tensors` with those of one rank, the mesh's first by default."""
    for tensor in tensors:
        if tensor.numel() == 0 or len(mesh.ranks) == 1 or mesh.outside:
            continue
        for part in map(unexpanded, private.dense_parts(tensor.detach())):
            buffer = part.to(mesh.device).contiguous()
            broadcast_along(mesh, buffer, tuple(range(len(mesh.shape))), source or (0,) * len(mesh.shape))
            if buffer.data_ptr() != part.data_ptr():
                part.copy_(buffer)


def all_gather_object(mesh: MeshInfo, note: object) -> dict[Coordinate, Any]:
    """Every rank's JSON-like `note`, by coordinate. Short notes take one round."""
    mesh.require_member("inferring shapes from other ranks")
    axes, text, room = tuple(range(len(mesh.shape))), json.dumps(note).encode(), 248
    while True:
        packet = bytearray(len(text).to_bytes(8, "little") + text[:room].ljust(room))
        stack = all_gather(mesh, torch.frombuffer(packet, dtype=torch.uint8).to(mesh.device), axes)
        rows = [bytes(row) for row in stack.tolist()]
        longest = max(int.from_bytes(row[:8], "little") for row in rows)
        if longest <= room:
            return {coordinate: json.loads(row[8:]) for coordinate, row in zip(mesh.ranks, rows, strict=True)}
        room = longest


def is_same_on_all(mesh: MeshInfo, note: object) -> bool:
    return len(set(all_gather_object(mesh, zlib.crc32(repr(note).encode())).values())) == 1


def synchronise_generators(mesh: MeshInfo) -> None:
    """Give all ranks the first rank's random state, so that plain draws are replicas too."""
    broadcast(mesh, [state := torch.get_rng_state()])
    torch.set_rng_state(state)
    if mesh.device.type == "cuda":
        broadcast(mesh, [state := torch.cuda.get_rng_state()])
        torch.cuda.set_rng_state(state)
