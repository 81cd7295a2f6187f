"""Reductions and scans over mesh axes. All ranks that get a total get the same bits.

Beyond a few ranks, what a rank receives, holds and launches does not grow with their number, or, for a scan or a fold
that no backend has, with its logarithm.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..devices import is_cpu
from ..layout.cut import Axes, Coordinate
from . import collectives
from .collectives import Pending, are_few, peers_along
from .mesh import MeshInfo
from .transport import Exchange, as_bytes

Fold = Callable[[Tensor, Tensor], Tensor]
Tensors = Sequence[Tensor]

FOLDS: dict[str, Fold] = {"sum": torch.add, "product": torch.mul, "max": torch.maximum, "min": torch.minimum}
OPS = {"sum": ReduceOp.SUM, "product": ReduceOp.PRODUCT, "max": ReduceOp.MAX, "min": ReduceOp.MIN}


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


def fold(shares: Tensors, reduction: str) -> Tensor:
    """Reduce the shares in their order, half types in float32."""
    if (dtype := shares[0].dtype) is accumulating(dtype):
        return functools.reduce(FOLDS[reduction], shares)
    return functools.reduce(FOLDS[reduction], (share.to(accumulating(dtype)) for share in shares)).to(dtype)


def _reducible(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a collective reduces `dtype`. Backends disagree on the small integer types."""
    is_small_integer = not (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize < 4
    return torch.int32 if is_small_integer else accumulating(dtype)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Turn the bits of floats into integers of the same order, or back."""
    return bits ^ (bits >> (8 * bits.itemsize - 1)).bitwise_and_(torch.iinfo(bits.dtype).max)


def ordered_integers(floats: Tensor, reduction: str) -> Tensor:
    """Backends disagree on a NaN in a maximum. As the outermost integer, it wins on all."""
    bits = floats.view(torch.int32 if floats.itemsize == 4 else torch.int64)
    limits = torch.iinfo(bits.dtype)
    return _flip_negatives(bits).masked_fill_(floats.isnan(), limits.max if reduction == "max" else limits.min)


def start_all_reduce(
    mesh: MeshInfo,
    tensor: Tensor,
    axes: Axes,
    reduction: str = "sum",
    *,
    may_overwrite: bool = False,
    in_background: bool = False,
) -> Pending:
    """Begin to reduce, into a new tensor unless it `may_overwrite` this one. Half types are summed in float32.

    `in_background` is for a total that is not needed soon.
    """
    if tensor.numel() == 0:  # then it is empty on all ranks along `axes`, which hold the same indices
        return tensor.clone
    dtype, size = tensor.dtype, len(peers_along(mesh, axes))
    is_small = are_few(mesh, axes) and tensor.nbytes <= collectives.DIRECT_BYTES
    if is_small or size <= (2 if is_cpu(tensor.device) else 1):
        shares = collectives.start_direct_gather(mesh, tensor, axes)
        return lambda: fold(list(shares().values()), reduction)
    if dtype.is_complex and reduction != "sum":
        (total,) = all_reduce_with(mesh, [tensor], axes, lambda a, b: [FOLDS[reduction](*a, *b)])
        return lambda: total
    is_ordered = dtype.is_floating_point and reduction in ("max", "min")
    total = tensor.to(_reducible(dtype), memory_format=torch.contiguous_format, copy=not (may_overwrite or is_ordered))
    total = total.contiguous()
    wire = ordered_integers(total, reduction) if is_ordered else total
    wire = torch.view_as_real(wire) if dtype.is_complex else wire
    first, *others = mesh.groups(axes)
    work = collectives.start(first, "all_reduce", wire, wire, in_background, op=OPS[reduction])

    def finish() -> Tensor:
        work.wait()
        for group in others:
            collectives.start(group, "all_reduce", wire, wire, op=OPS[reduction]).wait()
        return (_flip_negatives(wire).view(total.dtype) if is_ordered else total).to(dtype)

    return finish


def reduce_scatter(mesh: MeshInfo, stack: Tensor, axes: Axes) -> Tensor:
    """Of a row for each rank along `axes`, the sum of those that are for this one."""
    rows = stack.to(_reducible(stack.dtype))
    rows = torch.view_as_real(rows) if stack.is_complex() else rows
    groups = mesh.groups_by_axis(axes)
    rows = collectives.reversed_dims(rows.unflatten(0, [len(group.ranks) for group in groups]), len(groups))
    for group in reversed(groups):  # the innermost first, so that the links between nodes carry the least
        leaving = collectives.by_member(group, rows)
        collectives.start(group, "reduce_scatter", leaving, rows := leaving.new_empty(leaving.shape[1:])).wait()
    return (torch.view_as_complex(rows) if stack.is_complex() else rows).to(stack.dtype)


class Share(NamedTuple):
    """This rank's tensor. The ranks along `axes` have one of the same shape."""

    mesh: MeshInfo
    axes: Axes
    tensor: Tensor
    reduction: str = "sum"


def _are_alike(tensors: Tensors) -> bool:
    return all(tensor.dtype == tensors[0].dtype for tensor in tensors) and tensors[0].is_floating_point()


def _packed(tensors: Tensors, device: torch.device) -> Tensor:
    """Tensors end to end, as bytes if their dtypes differ. With the widest elements first, none needs any padding."""
    flat = torch.flatten if _are_alike(tensors) else as_bytes
    parts = [flat(tensor.contiguous()).to(device) for tensor in sorted(tensors, key=lambda t: -t.itemsize)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _unpacked(buffer: Tensor, like: Tensors) -> list[Tensor]:
    order = sorted(range(len(like)), key=lambda at: -like[at].itemsize)
    parts = dict(zip(order, buffer.split([like[at].nbytes // buffer.itemsize for at in order]), strict=True))
    return [parts[at].view(tensor.dtype).view(tensor.shape).to(tensor.device) for at, tensor in enumerate(like)]


def gather_directly(shares: Sequence[Share]) -> list[list[Tensor]]:
    """For each share, those of the few ranks along its axes, in the order of their parts. A peer gets one message."""
    peers = [[share.mesh.ranks[peer] for peer in peers_along(share.mesh, share.axes)] for share in shares]
    found = [{share.mesh.ranks[share.mesh.me]: share.tensor} for share in shares]
    members: dict[int, tuple[int, ...]] = {}  # the shares in each peer's message
    for at, ranks in enumerate(peers):
        for peer in set(ranks) - found[at].keys():
            members[peer] = (*members.get(peer, ()), at)
    buffers = {
        ats: _packed([shares[at].tensor for at in ats], shares[ats[0]].mesh.device) for ats in {*members.values()}
    }
    sends = [((peer,), buffers[ats]) for peer, ats in members.items()]
    receives = [(peer, torch.empty_like(buffer)) for peer, buffer in sends]
    Exchange(None, sends, receives).wait()
    for (peer,), buffer in receives:
        for at, tensor in zip(members[peer], _unpacked(buffer, [shares[at].tensor for at in members[peer]])):
            found[at][peer] = tensor
    return [[by_rank[peer] for peer in ranks] for by_rank, ranks in zip(found, peers, strict=True)]


def gather_each(mesh: MeshInfo, tensors: Tensors, axes: Axes) -> Tensors:
    """`all_gather` of each of some equally shaped tensors among a few ranks, in one message."""
    if all(tensor.dtype == tensors[0].dtype for tensor in tensors):
        return collectives.all_gather(mesh, torch.stack(list(tensors)), axes).unbind(1)
    return [torch.stack(shares) for shares in gather_directly([Share(mesh, axes, tensor) for tensor in tensors])]


def all_reduce_coalesced(shares: Sequence[Share]) -> list[Tensor]:
    """The totals of several shares: in one message among a few ranks, and else in an all-reduce for each kind."""
    direct = [at for at, share in enumerate(shares) if are_few(share.mesh, share.axes)]
    gathered = zip(direct, gather_directly([shares[at] for at in direct]), strict=True)
    totals = {at: fold(tensors, shares[at].reduction) for at, tensors in gathered}
    kinds: dict[tuple[MeshInfo, Axes, str, torch.dtype, torch.device], list[int]] = {}
    for at, (mesh, axes, tensor, reduction) in enumerate(shares):
        if at not in totals:
            kinds.setdefault((mesh, axes, reduction, _reducible(tensor.dtype), tensor.device), []).append(at)
    for (mesh, axes, reduction, dtype, _), members in kinds.items():
        tensors = [shares[at].tensor for at in members]
        flat = torch.cat([tensor.to(dtype).reshape(-1) for tensor in tensors])
        flat = start_all_reduce(mesh, flat, axes, reduction, may_overwrite=True)()
        parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
        for at, tensor, part in zip(members, tensors, parts, strict=True):
            totals[at] = part.view(tensor.shape).to(tensor.dtype, copy=True)  # so that no two count each other's writes
    return [totals[at] for at in range(len(shares))]


def _pass(mesh: MeshInfo, tensors: Tensors, to: Coordinate | None, source: Coordinate | None) -> Tensors:
    """Send tensors in one message, and receive their like. Without a `source`, gives the tensors themselves."""
    leaving = _packed(tensors, tensors[0].device)
    arriving = torch.empty_like(leaving)
    Exchange(mesh, [(to, leaving)] if to else [], [(source, arriving)] if source else []).wait()
    return _unpacked(arriving, tensors) if source else tensors


def all_reduce_with(
    mesh: MeshInfo, tensors: Tensors, axes: Axes, combine: Callable[[Tensors, Tensors], Tensors]
) -> Tensors:
    """An all-reduce by recursive doubling, for an associative and commutative `combine` that keeps the shapes."""
    peers = peers_along(mesh, axes)
    me, paired = peers.index(mesh.me), 1 << (len(peers).bit_length() - 1)
    if me >= paired:  # the ranks beyond a power of two leave their part to others
        _pass(mesh, tensors, peers[me - paired], None)
        return _pass(mesh, tensors, None, peers[me - paired])
    guest = peers[me + paired] if me + paired < len(peers) else None
    if guest:
        tensors = combine(tensors, _pass(mesh, tensors, None, guest))
    for partner in (me ^ (1 << step) for step in range(paired.bit_length() - 1)):
        theirs = _pass(mesh, tensors, peers[partner], peers[partner])
        tensors = combine(tensors, theirs) if me < partner else combine(theirs, tensors)
    return _pass(mesh, tensors, guest, None) if guest else tensors


def exclusive_scan(mesh: MeshInfo, tensor: Tensor, peers: Sequence[Coordinate], combine: Fold) -> Tensor | None:
    """The fold of the tensors of the `peers` before this rank, by recursive doubling. The first gets None."""
    me = peers.index(mesh.me)

    def shifted(tensor: Tensor, step: int, first: int) -> Tensor | None:
        """The tensor of the rank `step` before this one, among those from `first` on."""
        source = peers[me - step] if me - step >= first else None
        (arrived,) = _pass(mesh, [tensor], peers[me + step] if me + step < len(peers) else None, source)
        return arrived if source else None

    if (total := shifted(tensor, 1, 0)) is None:
        return None
    for step in (1 << power for power in range((len(peers) - 2).bit_length())):
        if (earlier := shifted(total, step, 1)) is not None:
            total = combine(earlier, total)
    return total
