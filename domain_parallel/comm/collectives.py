"""Collectives over mesh axes. After a reduction, a gather or a broadcast, every rank has the same bits."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..devices import is_cpu
from ..layout.cut import Axes, Coordinate, along
from .mesh import MeshInfo
from .transport import ALL, Exchange, Round, Work, as_bytes

# Up to these sizes a direct exchange, which takes one round, beats a collective.
DIRECT_RANKS, DIRECT_BYTES = 8, 1 << 16

FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}

Pending = Callable[[], torch.Tensor]  # waits, and gives the result
ByPeer = dict[Coordinate, torch.Tensor]


def identity(reduction: str, dtype: torch.dtype) -> float:
    """The value that leaves a reduction unchanged, which a rank without data contributes."""
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def accumulating(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` are taken."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def fold(shares: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """Reduce the shares in their order, half types in float32."""
    if (dtype := shares[0].dtype) is accumulating(dtype):
        return functools.reduce(FOLDS[reduction], shares)
    return functools.reduce(FOLDS[reduction], (share.to(accumulating(dtype)) for share in shares)).to(dtype)


@functools.lru_cache(maxsize=256)
def _peers(mesh: MeshInfo, axes: Axes) -> list[Coordinate]:
    """The ranks along `axes`, this one included, in the order of their parts."""
    return list(along(mesh.shape, axes, mesh.me))


def _start_direct(mesh: MeshInfo, sent: ByPeer, buffers: ByPeer) -> Callable[[], ByPeer]:
    """Begin to send to peers and to fill their buffers. An empty tensor is no message, and nor is this rank's own."""
    sends, receives = ([(p, t) for p, t in side.items() if p != mesh.me and t.numel()] for side in (sent, buffers))
    exchange = Exchange(mesh, sends, receives)

    def finish() -> ByPeer:
        exchange.wait()
        return buffers

    return finish


def _start_direct_gather(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes) -> Callable[[], ByPeer]:
    tensor = tensor.contiguous()
    buffers = {peer: tensor if peer == mesh.me else torch.empty_like(tensor) for peer in _peers(mesh, axes)}
    return _start_direct(mesh, dict.fromkeys(buffers, tensor), buffers)


def _start(
    mesh: MeshInfo, axis: int, kind: str, sent: torch.Tensor | None, result: torch.Tensor, root: int = 0
) -> Work:
    """torch.distributed's collective `kind` over one mesh axis. It keeps no tensor, so it can be launched again."""

    def launch(round: Round) -> dist.Work | None:
        options: dict[str, Any] = {"group": mesh.device_mesh.get_group(axis), "async_op": True}
        ((_, result),) = round.receives
        if kind == "broadcast":
            return dist.broadcast(as_bytes(result), root, **options)
        ((_, sent),) = round.sends
        if kind == "all_reduce":
            return dist.all_reduce(result if result is sent else result.copy_(sent), **options)
        rows = as_bytes(result).view(len(result), sent.nbytes).unbind()
        return dist.all_gather([rows[at] for at in mesh.order(axis)], as_bytes(sent), **options)

    return Work(Round(kind, [] if sent is None else [(ALL, sent)], [(ALL, result)], mesh.lines[axis], launch))


def all_gather(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
    """Equally shaped tensors of the ranks along `axes`, stacked in the order of their parts."""
    if len(_peers(mesh, axes)) <= DIRECT_RANKS:
        return torch.stack(list(_start_direct_gather(mesh, tensor, axes)().values()))
    stack = tensor.contiguous()
    for axis in reversed(axes):
        share, stack = stack, stack.new_empty(mesh.shape[axis], *stack.shape)
        _start(mesh, axis, "all_gather", share, stack).wait()
    return stack.view(-1, *tensor.shape)


class Share(NamedTuple):
    """This rank's tensor. The ranks along `axes` have one of the same shape."""

    mesh: MeshInfo
    axes: Axes
    tensor: torch.Tensor


def all_gather_coalesced(shares: Sequence[Share]) -> list[list[torch.Tensor]]:
    """For each share, those of all ranks along its axes, in the order of their parts. A peer gets one message."""
    peers = [[mesh.ranks[peer] for peer in _peers(mesh, axes)] for mesh, axes, _ in shares]
    found = [{mesh.ranks[mesh.me]: tensor} for mesh, _, tensor in shares]
    direct: dict[int, list[int]] = {}  # the shares in each peer's message
    large: dict[tuple[MeshInfo, Axes], list[int]] = {}  # and in each collective
    # With the widest elements first, each tensor is aligned without any padding.
    for at, (mesh, axes, _) in sorted(enumerate(shares), key=lambda entry: -entry[1].tensor.itemsize):
        if len(peers[at]) > DIRECT_RANKS:
            large.setdefault((mesh, axes), []).append(at)
        else:
            for peer in set(peers[at]) - found[at].keys():
                direct.setdefault(peer, []).append(at)

    def pack(members: Sequence[int]) -> torch.Tensor:
        device = shares[members[0]].mesh.device
        return torch.cat([as_bytes(shares[at].tensor.contiguous()).to(device) for at in members])

    def unpack(peer: int, members: Sequence[int], buffer: torch.Tensor) -> None:
        for at, part in zip(members, buffer.split([shares[at].tensor.nbytes for at in members]), strict=True):
            like = shares[at].tensor
            found[at][peer] = part.view(like.dtype).view(like.shape).to(like.device)

    buffers = {members: pack(members) for members in set(map(tuple, direct.values()))}
    sends = [((peer,), buffers[tuple(members)]) for peer, members in direct.items()]
    receives = [(peer, torch.empty_like(buffer)) for peer, buffer in sends]
    Exchange(None, sends, receives).wait()
    for (peer,), buffer in receives:
        unpack(peer, direct[peer], buffer)
    for (mesh, axes), members in large.items():
        for peer, row in zip(peers[members[0]], all_gather(mesh, pack(members), axes), strict=True):
            unpack(peer, members, row.clone())  # a row of the stack may be out of alignment
    return [[by_rank[peer] for peer in ranks] for by_rank, ranks in zip(found, peers, strict=True)]


def all_gather_each(mesh: MeshInfo, tensors: Sequence[torch.Tensor], axes: Axes) -> Sequence[torch.Tensor]:
    """`all_gather` of each of some equally shaped tensors, in one message."""
    if all(tensor.dtype == tensors[0].dtype for tensor in tensors):
        return all_gather(mesh, torch.stack(list(tensors)), axes).unbind(1)
    return [torch.stack(shares) for shares in all_gather_coalesced([Share(mesh, axes, tensor) for tensor in tensors])]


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
    peers = _peers(mesh, axes)
    if lengths is None:
        table = all_gather(mesh, torch.tensor([len(tensor) for tensor in tensors], device=mesh.device), axes)
        lengths = table[:, peers.index(mesh.me)].tolist()
    return list(start_all_to_all_v(mesh, dict(zip(peers, tensors)), dict(zip(peers, lengths)), tensors[0])().values())


def start_all_reduce(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes, reduction: str = "sum") -> Pending:
    """Begin to reduce into a new tensor. Half types are summed in float32."""
    if tensor.numel() == 0:  # then it is empty on all ranks along `axes`, which hold the same indices
        return tensor.clone
    size, dtype = len(_peers(mesh, axes)), tensor.dtype
    if (size == 2 and is_cpu(tensor.device)) or (size <= DIRECT_RANKS and tensor.nbytes <= DIRECT_BYTES):
        shares = _start_direct_gather(mesh, tensor, axes)
        return lambda: fold(list(shares().values()), reduction)
    if reduction != "sum" or not (dtype.is_floating_point or dtype.is_complex or dtype == torch.int64):
        # Backends disagree on NaN in a maximum, and on the small integer types.
        for axis in axes:
            tensor = fold(all_gather(mesh, tensor, (axis,)).unbind(), reduction)
        return lambda: tensor
    total = tensor.to(accumulating(dtype), memory_format=torch.contiguous_format, copy=True)
    real = torch.view_as_real(total) if dtype.is_complex else total

    def start(axis: int) -> Work:
        return _start(mesh, axis, "all_reduce", real, real)

    first = start(axes[0])

    def finish() -> torch.Tensor:
        first.wait()
        for axis in axes[1:]:
            start(axis).wait()
        return total.to(dtype)

    return finish


def broadcast(mesh: MeshInfo, tensors: Sequence[torch.Tensor], source: Coordinate | None = None) -> None:
    """Overwrite `tensors` with those of one rank, the mesh's first by default."""
    source = source or (0,) * len(mesh.shape)
    for tensor in tensors:
        if tensor.numel() == 0 or len(mesh.ranks) == 1 or mesh.outside:
            continue
        buffer = tensor.detach().to(mesh.device).contiguous()
        for axis in range(len(mesh.shape)):
            root = (*mesh.me[:axis], source[axis], *mesh.me[axis + 1 :])
            _start(mesh, axis, "broadcast", None, buffer, mesh.ranks[root]).wait()
        if buffer.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(buffer)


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


def synchronise_generators(mesh: MeshInfo) -> None:
    """Give all ranks the first rank's random state, so that plain draws are replicas too."""
    broadcast(mesh, [state := torch.get_rng_state()])
    torch.set_rng_state(state)
    if mesh.device.type == "cuda":
        broadcast(mesh, [state := torch.cuda.get_rng_state()])
        torch.cuda.set_rng_state(state)
