"""Reductions, gathers and broadcasts over mesh axes. Every rank ends with the same bits."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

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


def identity(reduction: str, dtype: torch.dtype) -> float:
    """What a rank without data contributes."""
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -math.inf if reduction == "max" else math.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def fold(shares: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """Half types are summed in float32."""
    if (dtype := shares[0].dtype) is _widened(dtype):
        return functools.reduce(FOLDS[reduction], shares)
    return functools.reduce(FOLDS[reduction], (share.to(_widened(dtype)) for share in shares)).to(dtype)


def _size(mesh: MeshInfo, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


@functools.lru_cache(maxsize=256)
def _line(mesh: MeshInfo, axes: Axes) -> list[Coordinate]:
    return list(along(mesh.shape, axes, mesh.me))


def _start_direct(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes) -> Callable[[], list[torch.Tensor]]:
    tensor = tensor.contiguous()
    shares = {peer: tensor if peer == mesh.me else torch.empty_like(tensor) for peer in _line(mesh, axes)}
    others = [(peer, share) for peer, share in shares.items() if peer != mesh.me]
    exchange = Exchange(mesh, [(peer, tensor) for peer, _ in others], others)

    def finish() -> list[torch.Tensor]:
        exchange.wait()
        return list(shares.values())

    return finish


def _start(
    mesh: MeshInfo, axis: int, kind: str, sent: torch.Tensor | None, result: torch.Tensor, root: int = 0
) -> Work:
    """torch.distributed's collective `kind` over one mesh axis. It keeps no tensor, so it can be launched again."""

    def launch(round: Round) -> Any:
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
    if _size(mesh, axes) <= DIRECT_RANKS:
        return torch.stack(_start_direct(mesh, tensor, axes)())
    stack = tensor.contiguous()
    for axis in reversed(axes):
        share, stack = stack, stack.new_empty(mesh.shape[axis], *stack.shape)
        _start(mesh, axis, "all_gather", share, stack).wait()
    return stack.view(-1, *tensor.shape)


def start_all_reduce(mesh: MeshInfo, tensor: torch.Tensor, axes: Axes, reduction: str = "sum") -> Pending:
    """Begin to reduce into a new tensor. Half types are summed in float32."""
    if tensor.numel() == 0:  # then it is empty on all ranks along `axes`, which hold the same indices
        return tensor.clone
    size, dtype = _size(mesh, axes), tensor.dtype
    if (size == 2 and tensor.is_cpu) or (size <= DIRECT_RANKS and tensor.nbytes <= DIRECT_BYTES):
        shares = _start_direct(mesh, tensor, axes)
        return lambda: fold(shares(), reduction)
    if reduction != "sum" or not (dtype.is_floating_point or dtype.is_complex or dtype == torch.int64):
        # Backends disagree on NaN in a maximum, and on the small integer types.
        for axis in axes:
            tensor = fold(all_gather(mesh, tensor, (axis,)).unbind(), reduction)
        return lambda: tensor
    total = tensor.to(_widened(dtype), memory_format=torch.contiguous_format, copy=True)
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


def all_gather_object(mesh: MeshInfo, note: Any) -> dict[Coordinate, Any]:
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
