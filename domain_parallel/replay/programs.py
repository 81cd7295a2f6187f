"""What runs in the place of a graph that dynamo has captured: a compiled program for each cut of its inputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from .._torch import private
from ..api import parallel
from ..autograd import agreement
from ..autograd.factories import Factories
from ..autograd.first_order import without_derivative
from ..autograd.functions import plain_gradient, redistributed
from ..comm.mesh import MeshInfo
from ..errors import ON_PURPOSE, report_gather
from ..ops.attention.flex import BY_BLOCKS
from ..tensor.base import ShardTensorBase
from .graphs import Untraceable
from .tracing import Slot, Trace, piece_in, settled, trace

Tensor = torch.Tensor
Backend = Callable[[fx.GraphModule, list[Tensor]], Callable[..., Any]]

MOST_PROGRAMS = 16  # for one graph; further cuts and shapes run op by op


class _Lazy:
    """Compiled at its first call, when the strides of its inputs are known."""

    def __init__(self, graph: fx.GraphModule, backend: Backend | None) -> None:
        self.graph, self.backend, self.function = graph, backend, None if backend else graph.forward

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        with private.as_written():
            if self.function is None and self.backend:
                with private.in_traced_order():
                    self.function = self.backend(self.graph, tensors)
            return list(self.function(*tensors))[:-1]  # type: ignore[misc]


class _Program:
    def __init__(self, found: Trace, backend: Backend, mesh: MeshInfo) -> None:
        self.trace, self.mesh = found, mesh
        self.slots = [slot for slot in found.results if isinstance(slot, Slot)]
        self.forward = _Lazy(found.graphs.forward, backend)
        self.backward = _Lazy(found.graphs.backward, backend if private.is_inductor(backend) else None)

    def __call__(self, tensors: list[Tensor]) -> tuple[Any, ...]:
        for gather in self.trace.gathers:
            if gather.reason != ON_PURPOSE:
                report_gather(gather.op, gather.layout, gather.nbytes, gather.reason)
        results = iter(_Run.apply(self, *tensors))
        return tuple(next(results) if isinstance(result, Slot) else result for result in self.trace.results)


NO_SECOND_DERIVATIVE = "torch.compile has no second derivative. Leave the part that is differentiated twice uncompiled."


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: private.Context, program: _Program, *inputs: Tensor) -> Any:
        with private.no_torch_function():
            pieces = list(map(piece_in, inputs))
            made, count = program.forward(pieces), len(program.slots)
            outputs = [slot.around(piece.detach()) for slot, piece in zip(program.slots, made, strict=False)]
        ctx.program, ctx.mesh, ctx.like = program, program.mesh, [(t.shape, t.dtype, t.device) for t in made[:count]]
        ctx.set_materialize_grads(False)
        ctx.takes_none = True  # so the zeros that its backward pass makes are pieces, which must not be deferred
        ctx.mark_non_differentiable(*(out for out, slot in zip(outputs, program.slots) if not slot.requires_grad))
        saved = [*(pieces[at] for at in program.trace.graphs.kept_inputs), *made[count:]]
        # Autograd counts the writes to a ShardTensor, and not those to its piece.
        ctx.count = len(saved)
        link = torch.empty(0, device="cpu")  # a last output, through which the gradients depend on all inputs
        ctx.save_for_backward(*saved, *([*inputs, *outputs][at] for at in program.trace.watched), link)
        return *outputs, link

    @staticmethod
    def backward(ctx: private.Context, *grads: Tensor | None) -> Any:  # type: ignore[override]
        *saved, link = ctx.saved_tensors
        with torch.no_grad():
            results = _Run._gradients(ctx, saved[: ctx.count], grads[:-1])
        return None, *without_derivative(results, [link, *grads], NO_SECOND_DERIVATIVE)

    @staticmethod
    def _gradients(ctx: private.Context, saved: list[Tensor], grads: Sequence[Tensor | None]) -> list[Any]:
        program, given = ctx.program, []
        for grad, slot, (shape, dtype, device) in zip(grads, program.slots, ctx.like, strict=True):
            if slot.requires_grad:
                grad = (
                    redistributed(grad, slot.spec.layout, ctx.mesh)
                    if slot.spec and grad is not None
                    else plain_gradient(grad)
                )
                with private.below_autograd():
                    piece = grad._value.fresh().read(slot.spec.layout) if isinstance(grad, ShardTensorBase) else grad
                    piece = torch.zeros(shape, dtype=dtype, device=device) if piece is None else piece
                    given.append(piece.detach().resolve_conj().contiguous())
        pieces = iter(program.backward([*saved, *given]))
        return [slot and slot.around(next(pieces)) for slot in program.trace.gradients]


def _checkpoint(body: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=not private.is_tracing())


class Captured:
    def __init__(self, graph: fx.GraphModule, backend: Backend) -> None:
        self.has_flex_attention = False
        for module in graph.modules():
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                    node.target = _checkpoint
                elif node.target is private.flex_attention:
                    self.has_flex_attention = True
                    node.update_arg(6, {**node.args[6], BY_BLOCKS: private.is_inductor(backend)})
            if isinstance(module, fx.GraphModule):
                module.recompile()
        self.graph, self.backend = graph, backend
        self.programs: dict[Any, _Program | None] = {}
        # Dynamo passes a float that may change as a tensor.
        self.floats = [
            bool(node.users) and all(user.target == "item" for user in node.users) and private.stands_for_float(node)
            for node in graph.graph.find_nodes(op="placeholder")
        ]

    def __call__(self, *args: Any) -> Any:
        with private.no_subclass_torch_function():
            args = tuple(np.float64(arg.item()) if is_float else arg for arg, is_float in zip(args, self.floats))
            agreement.note_read(args)
            found = [settled(arg) for arg in args if isinstance(arg, Tensor)]
            tensors, slots = [tensor for tensor, _ in found], [slot for _, slot in found]
            meshes = list(dict.fromkeys(slot.spec.mesh for slot in slots if slot.spec))
            pieces = [t._value.fresh().piece if isinstance(t, ShardTensorBase) else t for t in tensors]
            key = *slots, *((t.shape, t.stride()) for t in pieces), *(a for a in args if not isinstance(a, Tensor))
        if len(meshes) == 1 and torch.is_grad_enabled():
            parallel.note_replicas_of(tensors, meshes[0])
        if key not in self.programs and len(self.programs) < MOST_PROGRAMS:
            self.programs[key] = self._compile(args, tensors, slots, meshes)
        if program := self.programs.get(key):
            return program(tensors)
        if len(meshes) != 1 or len(meshes[0].ranks) == 1 or meshes[0].outside:
            return self._run(args, tensors)
        with Factories(meshes[0]):
            return self._run(args, tensors)

    def _run(self, args: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        return self.graph.forward(*(next(given) if isinstance(arg, Tensor) else arg for arg in args))

    def _compile(self, args: Any, tensors: list[Tensor], slots: list[Slot], meshes: list[MeshInfo]) -> _Program | None:
        if not meshes or meshes[0].outside:
            return None
        if self.has_flex_attention and not private.is_inductor(self.backend):  # torch makes a graph of each eager call
            return None
        try:
            if self.has_flex_attention:
                raise Untraceable("flex_attention has no fused kernel for them")
            if len(meshes) > 1 or any(isinstance(tensor, DTensor) for tensor in tensors):
                raise Untraceable("its tensors lie on several meshes, or are DTensors")
            if self.graph.state_dict():
                raise Untraceable("it holds tensors of its own")
            with private.no_torch_function():
                pieces = list(map(piece_in, tensors))
            found = trace(lambda *inputs: self._run(args, inputs), pieces, slots, meshes[0])
        except Untraceable as reason:
            warnings.warn(f"torch.compile runs a graph of ShardTensors op by op, because {reason}.", stacklevel=1)
            return None
        return _Program(found, self.backend, meshes[0])
