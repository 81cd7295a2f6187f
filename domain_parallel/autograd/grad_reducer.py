"""The gradients of plain parameters: summed over the ranks in buckets, and averaged over data-parallel replicas."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import private
from ..comm.collectives import Pending
from ..comm.mesh import MeshInfo
from ..comm.reductions import start_all_reduce
from ..devices import is_cpu
from ..dispatch import saved_specs
from ..layout.cut import Axes
from ..tensor.base import ShardTensorBase, value_of, wrap_piece
from .functions import plain_gradient, to_local, to_plain
from .siblings import REDUCES as REDUCES
from .siblings import completed

BUCKET_BYTES, BUCKET_BYTES_ON_GPUS = 4 << 20, 25 << 20  # the second, like DDP's, pays for a collective's latency

SUMS_REPEATS = "domain_parallel.sums_repeats"  # a key in a node's metadata: it completes the gradient that it returns


@dataclass
class Reduction:
    """What is to be done with one parameter's gradient, beyond completing it."""

    bucketed: bool = False  # it may wait for a bucket
    fsdp_mesh: MeshInfo | None = None  # FSDP2 will average it over this mesh
    equal_over: MeshInfo | None = None  # it lies on GPUs, whose ranks must keep equal copies of it
    replicas: Replicas | None = None  # as the latest forward pass found them
    synchronised: tuple[str, frozenset[int]] | None = None  # its name, and the ranks that were given the same values


reductions = WeakIdKeyDictionary()  # by parameter
_NOTHING = Reduction()


def reduction_of(parameter: Tensor) -> Reduction:
    """The parameter's entry, for changing it."""
    return reductions.setdefault(parameter, Reduction())


def mean_over(mesh: MeshInfo, axes: Axes, flat: Tensor) -> None:
    """Average a tensor in place over some mesh axes."""
    flat /= math.prod(mesh.shape[axis] for axis in axes)
    flat.copy_(start_all_reduce(mesh, flat, axes, may_overwrite=True)())


class Replicas:
    """The parameters of a model whose samples lie on `mesh["domain"]`, and so form no global batch."""

    _numbers = itertools.count()

    def __init__(self, mesh: MeshInfo, parameters: Sequence[Tensor]) -> None:
        assert mesh.data_axis is not None
        self.number = next(self._numbers)  # an order that all replicas agree on, whatever their graphs
        self.mesh, self.axes, self.parameters = mesh, (mesh.data_axis,), [weakref.ref(p) for p in parameters]

    @torch.no_grad()
    def average(self) -> None:
        """Average `.grad` over the data axis, after the pass, since replicas may use different parameters."""
        parameters = [p for p in (ref() for ref in self.parameters) if p is not None and p.requires_grad]
        used = torch.tensor([parameter.grad is not None for parameter in parameters], device="cpu")
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter, anywhere in zip(parameters, start_all_reduce(self.mesh, used, self.axes, "max")().tolist()):
            if anywhere:
                grad = parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                by_dtype.setdefault(grad.dtype, []).append(
                    to_local(grad) if isinstance(grad, ShardTensorBase) else grad
                )
        for grads in by_dtype.values():
            mean_over(self.mesh, self.axes, flat := torch.cat([grad.reshape(-1) for grad in grads]))
            torch.ops.aten._foreach_copy_.default(grads, _unflattened(flat, grads))


class _Kind(NamedTuple):
    """Contributions of one kind can share a bucket."""

    mesh: MeshInfo
    axes: Axes
    dtype: torch.dtype
    device: torch.device


class GradReducer:
    """Reduces the gradients of one backward pass.

    Contributions wait for their bucket outside `.grad`, where gradient accumulation would count them twice.
    """

    running: GradReducer | None = None

    def __init__(self, mesh: MeshInfo, is_collective: bool, may_wait: bool) -> None:
        """The pass `is_collective` if all ranks of `mesh` run it. Its gradients `may_wait` if they go to `.grad`."""
        self.outer, self.mesh, self.may_wait = GradReducer.running, mesh, may_wait  # checkpointing nests passes
        self.is_collective: bool = is_collective or (self.outer is not None and self.outer.is_collective)
        self._open: dict[_Kind, list[tuple[Tensor, Tensor]]] = {}
        self._bytes: dict[_Kind, int] = {}
        self._sent: list[tuple[list[Tensor], Pending]] = []
        self._replicas: set[Replicas] = self.outer._replicas if self.outer else set()

    def __enter__(self) -> GradReducer:
        GradReducer.running = self
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        GradReducer.running = self.outer
        if error is None and self.outer is None:
            for replicas in sorted(self._replicas, key=lambda replicas: replicas.number):
                replicas.average()

    def expect(self, leaves: Iterable[Tensor]) -> None:
        """Note leaves whose `.grad` the pass adds to. Their replicas are averaged when the outermost pass ends."""
        self._replicas.update(filter(None, (reductions.get(leaf, _NOTHING).replicas for leaf in leaves)))

    def may_drift(self, leaf: Tensor) -> bool:
        """Whether what each rank computes of this gradient for itself must be averaged.

        A GPU's kernels add by atomics, and are chosen by timing, so those ranks' results differ in their last bits.
        An optimizer amplifies that, and their copies of the parameter would drift apart.
        """
        is_kept_equal = reductions.get(leaf, _NOTHING).equal_over is not None
        return is_kept_equal and not is_cpu(leaf.device) and not torch.is_grad_enabled()

    def reduce(self, leaf: Tensor, grad: Tensor | None) -> Tensor | None:
        """A contribution to a plain leaf's gradient as a complete plain tensor, or None if it went into a bucket."""
        if grad is None:
            return None
        reduction, complete = reductions.get(leaf, _NOTHING), plain_gradient
        if self.may_drift(leaf):
            if isinstance(grad, ShardTensorBase) and not grad._value.spec.loose:
                grad = _as_mean_of_ranks(grad, grad._value.spec.mesh)
            elif self.is_collective and grad.layout == torch.strided:
                mesh = self.mesh if _is_within(self.mesh, reduction.equal_over) else reduction.equal_over
                if not mesh.outside:
                    grad, complete = _as_mean_of_ranks(grad, mesh), to_plain  # type: ignore[assignment]
        if not (self.may_wait and isinstance(grad, ShardTensorBase)):
            return complete(grad)
        is_bucketed = reduction.bucketed and not private.has_gradient_hooks(leaf)
        if is_bucketed and (not leaf.requires_grad or self._add_to_bucket(leaf, grad)):  # it may be frozen by now
            return None
        share = reduction.fsdp_mesh and _share_to_average(grad, reduction.fsdp_mesh)
        return complete(grad) if share is None else share

    def _add_to_bucket(self, parameter: Tensor, grad: ShardTensorBase) -> bool:
        with private.below_autograd():
            value = grad._value.fresh()
            layout, mesh = value.spec.layout, value.spec.mesh
            if layout.splits or not layout.partial or layout.reduction != "sum" or mesh.outside:
                return False
            if not saved_specs.state.ranks <= mesh.reach:  # others wait for it
                return False
            kind, piece = _Kind(mesh, layout.partial, value.spec.dtype, grad.device), value.read(layout)
            self._open.setdefault(kind, []).append((parameter, piece))
            self._bytes[kind] = self._bytes.get(kind, 0) + piece.nbytes
            if self._bytes[kind] >= (BUCKET_BYTES if is_cpu(piece.device) else BUCKET_BYTES_ON_GPUS):
                self._send(kind)
        return True

    def _send(self, kind: _Kind) -> None:
        sums: dict[Tensor, Tensor] = {}
        for parameter, piece in self._open.pop(kind):
            sums[parameter] = sums[parameter] + piece if parameter in sums else piece
        del self._bytes[kind]
        flat = torch.cat([piece.reshape(-1) for piece in sums.values()])
        pending = start_all_reduce(kind.mesh, flat, kind.axes, may_overwrite=True, in_background=True)
        self._sent.append((list(sums), pending))

    def finish_buckets(self) -> None:
        """Send what is left, and add all buckets to `.grad`."""
        with private.below_autograd():
            for kind in list(self._open):
                self._send(kind)
        with torch.no_grad():
            while self._sent:
                parameters, pending = self._sent.pop(0)
                _accumulate(parameters, _unflattened(pending().to(parameters[0].dtype), parameters))


def _is_within(inner: MeshInfo, outer: MeshInfo) -> bool:
    return {*inner.ranks.values()} <= {*outer.ranks.values()}


def _unflattened(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(tensor.shape) for tensor, part in zip(like, flat.split([tensor.numel() for tensor in like]))]


def _accumulate(parameters: list[Tensor], grads: list[Tensor]) -> None:
    """Add to the parameters' gradients, in a kernel for all that have one and a kernel for the others."""
    old = [(p.grad, grad) for p, grad in zip(parameters, grads) if p.grad is not None]
    new = [(p, grad) for p, grad in zip(parameters, grads) if p.grad is None]
    if old:
        torch.ops.aten._foreach_add_.List(*map(list, zip(*old)))
    for parameter, _ in new:
        parameter.grad = torch.empty_like(parameter)
    if new:
        torch.ops.aten._foreach_copy_.default([p.grad for p, _ in new], [grad for _, grad in new])


def _as_mean_of_ranks(grad: Tensor, mesh: MeshInfo) -> Tensor:
    """The gradient as a pending mean over the mesh axes along which each rank has computed it for itself."""
    with private.below_autograd():
        value = value_of(grad, mesh)
        layout = value.spec.layout
        free = [axis for axis, size in enumerate(mesh.shape) if size > 1 and axis not in layout.used_axes]
        if not free or layout.reduction != "sum":
            return grad
        share = value.read(layout) / math.prod(mesh.shape[axis] for axis in free)
        return wrap_piece(share, layout.with_partial((*layout.partial, *free)), mesh, dtype=grad.dtype)


def _share_to_average(grad: ShardTensorBase, mesh: MeshInfo) -> Tensor | None:
    """This rank's share of a pending sum, scaled so that the mean that FSDP2 takes over `mesh` completes it."""
    with private.below_autograd():
        value = grad._value.fresh()
        layout, own = value.spec.layout, value.spec.mesh
        is_part = private.root_of(own.device_mesh) == private.root_of(mesh.device_mesh) and _is_within(own, mesh)
        if layout.splits or layout.reduction != "sum" or not is_part:
            return None
        return (value.read(layout) * math.prod(layout.mesh[axis] for axis in layout.partial)).to(grad.dtype)


def reduce_hook(leaf: Tensor, grads: Sequence[Tensor | None]) -> tuple[Tensor | None]:
    """A node's pre-hook that completes the gradient of a plain leaf."""
    reducer = GradReducer.running
    return (plain_gradient(grads[0]) if reducer is None else reducer.reduce(leaf, grads[0]),)


def plain_operand(tensor: Tensor) -> Tensor:
    """Prepare a plain tensor that requires a gradient to meet a ShardTensor: its gradient comes back plain."""
    node = private.node_of(tensor)
    if node is not None and private.repeats_values(node) and not tensor.retains_grad:
        # It may be as large as the domain, so its gradient stays split until this node has summed it.
        if not node.metadata.get(SUMS_REPEATS):
            node.metadata[SUMS_REPEATS] = True
            node.register_hook(lambda grads, _: tuple(map(plain_gradient, grads)))
        return tensor
    if node is not None:
        return completed(tensor)
    if private.inside_ddp() and tensor in reductions:  # its hooks need each gradient in time
        reductions[tensor].bucketed = False
    alias = tensor[...]  # torch's own view: it may be returned, and its base written, which no Function's may
    if (node := private.node_of(alias)) is not None:
        node.metadata[REDUCES] = True
        node.register_prehook(functools.partial(reduce_hook, tensor))
    return alias
