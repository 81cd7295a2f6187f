"""Running a graph of whole tensors once, forward and backward, on pieces without data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..autograd.factories import Factories
from ..autograd.functions import to_plain
from ..autograd.grad_reducer import Reduction, reductions
from ..comm import transport
from ..comm.mesh import MeshInfo
from ..dispatch import saved_specs
from ..errors import Gather, listening
from ..tensor.base import ShardTensorBase, wrap
from ..tensor.spec import Spec, copy_form, dense_spec, spec_of
from ..tensor.storage import ShardStorage
from .effects import Recorder
from .graphs import Graphs, Untraceable, border, split

Tensor = torch.Tensor


class Slot(NamedTuple):
    """A tensor at the edge of a graph, which sees only its piece."""

    spec: Spec | None  # None for a plain tensor
    requires_grad: bool = False

    def around(self, piece: Tensor) -> Tensor:
        return piece if self.spec is None else wrap(ShardStorage(self.spec, piece))

    @property
    def gradient(self) -> Slot:
        spec = self.spec
        return Slot(spec and dense_spec(spec.layout, spec.dtype, spec.form.device, spec.mesh))


class Trace(NamedTuple):
    graphs: Graphs
    results: list[Any]  # a slot for each tensor, and other values as they are
    gradients: list[Slot | None]  # for each input
    watched: list[int]  # of the inputs and then the results, those that must not be written before the backward pass
    gathers: list[Gather]


def settled(tensor: Tensor) -> tuple[Tensor, Slot]:
    """A plain tensor, or a ShardTensor with storage and no pending reduction."""
    if isinstance(tensor, ShardTensorBase) and tensor._value.peek().loose:
        tensor = to_plain(tensor)
    if not isinstance(tensor, ShardTensorBase):
        return tensor, Slot(None, tensor.requires_grad)
    with private.below_autograd():
        value = tensor._value.fresh()
        value.reduce_partial()
        value.materialize()
        return tensor, Slot(value.spec, tensor.requires_grad)


def piece_in(tensor: Tensor) -> Tensor:
    return tensor._value.fresh().piece if isinstance(tensor, ShardTensorBase) else tensor.detach()


def _memory(tensor: Tensor) -> object:
    return (tensor._value.root or tensor._value) if isinstance(tensor, ShardTensorBase) else tensor.untyped_storage()


def _result(tensor: Tensor) -> tuple[Tensor, Slot]:
    """The piece of a tensor that shares its memory with no other."""
    if not isinstance(tensor, ShardTensorBase):
        return tensor.detach(), Slot(None, tensor.requires_grad)
    with private.below_autograd():
        spec = tensor._value.fresh().spec
        piece = tensor._value.read(spec.layout)
        piece = piece.clone() if 0 in piece.stride() else piece
        return piece, Slot(
            spec_of(copy_form(spec.form), spec.layout, spec.mesh, hints=spec.hints), tensor.requires_grad
        )


def trace(function: Callable[..., Sequence[Any]], pieces: list[Tensor], slots: list[Slot], mesh: MeshInfo) -> Trace:
    results: list[Any] = []
    gradients: list[Slot | None] = []
    edge: list[Tensor] = []

    def both_passes(*pieces: Tensor) -> list[Tensor]:
        pairs = zip(slots, pieces, strict=True)
        inputs = [slot.around(piece.detach()).requires_grad_(slot.requires_grad) for slot, piece in pairs]
        reductions.update((t, Reduction(True, equal_over=mesh)) for t in inputs if not isinstance(t, ShardTensorBase))
        tracked = torch.is_grad_enabled()
        with torch.set_grad_enabled(tracked), Factories(mesh) if len(mesh.ranks) > 1 else contextlib.nullcontext():
            returned = function(*inputs)
            if torch.is_grad_enabled() != tracked:
                raise Untraceable("it switches gradients on or off for good")
        outputs = [settled(output)[0] for output in returned if isinstance(output, Tensor)]
        if any(isinstance(tensor, ShardTensorBase) and tensor._value.version for tensor in inputs):
            raise Untraceable("it writes into a ShardTensor that it is given")
        if any(not isinstance(tensor, ShardTensorBase) and not tensor.is_leaf for tensor in inputs):
            raise Untraceable("it writes what needs a gradient into a tensor that it is given")
        memories = [_memory(tensor) for tensor in outputs]
        if len({*map(id, memories)} - {id(_memory(tensor)) for tensor in inputs}) < len(outputs):
            raise Untraceable("its results are views of its inputs or of each other")
        found = [_result(output) for output in outputs]
        edge.extend([*pieces, *(piece for piece, _ in found)])
        described = (slot for _, slot in found)
        results.extend(next(described) if isinstance(output, Tensor) else output for output in returned)

        roots = [(output, *pair) for output, pair in zip(outputs, found, strict=True) if output.requires_grad]
        given = border(edge[len(pieces) :], [piece for _, piece, _ in roots])
        if roots:
            with torch.autocast(mesh.device.type, enabled=False):
                grads = [slot.gradient.around(grad) for (_, _, slot), grad in zip(roots, given, strict=True)]
                torch.autograd.backward([output for output, _, _ in roots], grads)
        found = [(None, None) if t.grad is None else _result(settled(t.grad)[0]) for t in inputs]  # type: ignore[misc]
        gradients.extend(slot for _, slot in found)
        return [piece for piece, _ in found if piece is not None]

    gathers: list[Gather] = []
    ranks = saved_specs.state.ranks  # those of the latest real pass
    try:
        with (
            transport.using(Recorder()),
            listening(gathers.append),
            saved_specs.user_code(),
            private.without_saved_tensor_hooks(),  # those of a checkpoint round the graph are for its real runs
        ):
            graphs = split(private.trace_ops(both_passes, pieces))
    except private.data_dependent_errors() as error:
        raise Untraceable("what it sends or computes depends on the values of its tensors") from error
    except RuntimeError as error:
        if "leaf Variable" not in str(error):  # here all inputs are leaves
            raise
        raise Untraceable("it writes into a tensor that it is given") from error
    finally:
        saved_specs.state.ranks = ranks
    needed = [tensor.untyped_storage() for tensor in graphs.needed]
    watched = [at for at, piece in enumerate(edge) if any(piece.untyped_storage() is memory for memory in needed)]
    return Trace(graphs, results, gradients, watched, gathers)
