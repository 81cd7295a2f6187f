"""FSDP2 as a dry run plays it. The real one needs process groups, so this holds and sends what it would, and when.

A unit's weights are gathered before each of its passes and freed after it, and its gradients are reduce-scattered.
Those collectives run on streams of their own: each gather hides behind the unit before, each scatter behind the next.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._torch import private
from ..api import fsdp
from ..autograd.grad_reducer import mean_over, reduction_of
from ..comm.mesh import mesh_info
from ..comm.transport import ALL, Round, Work
from ..layout.cut import Layout, along
from ..tensor.base import wrap_piece
from ..tensor.spec import TensorMeta
from . import fake_tensor
from .dry_run import DryRun, running
from .timeline import Reading

PURPOSE = "sharded parameters"


class _Weight:
    """A parameter in its two states. The whole one holds no memory: its unit keeps a buffer for it."""

    def __init__(self, old: nn.Parameter, layout: Layout, sharding: fsdp.Sharding, places: list[tuple[nn.Module, str]]):
        self.layout, self.mesh, self.places = layout, sharding.mesh, places
        self.whole = nn.Parameter(fake_tensor.fake(TensorMeta.of(old)), old.requires_grad)
        self.sharded = nn.Parameter(self.piece_of(old.new_empty(self.padded)), old.requires_grad)
        reduction_of(self.whole).fsdp_mesh = sharding.mesh
        self.put(self.sharded)

    @functools.cached_property
    def padded(self) -> int:
        """The elements of the largest piece, to which all are padded."""
        return math.prod(self.layout.local_shape((0,) * len(self.mesh.shape)))

    def piece_of(self, flat: Tensor) -> Tensor:
        own = TensorMeta.contiguous(self.layout.local_shape(self.mesh.me), flat.dtype, flat.device)
        form = TensorMeta.contiguous(self.layout.shape, flat.dtype, flat.device)
        return wrap_piece(flat.detach().as_strided(own.shape, own.strides), self.layout, self.mesh, form)

    def put(self, parameter: nn.Parameter) -> None:
        for module, name in self.places:
            setattr(module, name, parameter)


class _Unit:
    def __init__(self, weights: list[_Weight]) -> None:
        self.weights = weights
        self.arriving: tuple[Tensor, float] | None = None  # the result of a gather, and when it is complete
        self.held: Tensor | None = None  # the memory of the whole weights
        self.is_in_backward = False
        self.calls: list[int] = []  # its places in the order of the forward pass


class _AfterBackward(torch.autograd.Function):
    """Passes a unit's inputs on, and so learns when its backward pass has ended."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *grads


class _PlayedFSDP:
    """Shards the parameters of a dry run's model, in place. The sharded ones are ShardTensors."""

    def __init__(self, model: nn.Module, sharding: fsdp.Sharding, dry_run: DryRun) -> None:
        self.mesh, self.others, self.dry_run, self.timeline = sharding.mesh, sharding.others, dry_run, dry_run.timeline
        self.group = [self.mesh.ranks[peer] for peer in along(self.mesh.shape, sharding.axes, self.mesh.me)]
        self._order: list[_Unit] = []
        self._gathered: tuple[Tensor, Reading] | None = None  # forward: the latest gather, and when it was unpacked
        self._scattered: tuple[Tensor, float] | None = None  # the latest reduce-scatter's input, and when it ends
        places: dict[Tensor, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                places.setdefault(parameter, []).append((module, name))
        self._units = []
        for path, names in sharding.units.items():
            olds = {name: model.get_parameter(name) for name in names}
            unit = _Unit([_Weight(p, sharding.layout(n, tuple(p.shape)), sharding, places[p]) for n, p in olds.items()])
            module = model.get_submodule(path)
            module.register_forward_hook(fsdp.guard_outputs)
            if unit.weights:
                self._units.append(unit)
                module.register_forward_pre_hook(functools.partial(self._enter, unit), prepend=True, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._leave, unit))

    def _collective(self, kind: str, sent: Tensor, result: Tensor) -> None:
        if len(self.group) > 1:
            with self.dry_run.sending_for(PURPOSE):
                Work(Round(kind, [(ALL, sent)], [(ALL, result)], self.group)).wait()

    def _copy(self, unit: _Unit, weights: list[_Weight], count: int) -> Tensor:
        """One kernel packs or unpacks all weights, of which there are `count` pieces each."""
        size = sum(weight.padded for weight in weights) * count
        self.timeline.on_host(len(weights) * self.timeline.hardware.plain_op)  # a view of each
        return fake_tensor.fake(TensorMeta.contiguous((size,), unit.weights[0].whole.dtype, fake_tensor.CPU)).clone()

    def _reorder(self, unit: _Unit, weights: list[_Weight]) -> None:
        """A weight that is not cut in dim 0 takes a copy of its own, between its order and that of the ranks."""
        for weight in weights:
            if len(self.group) > 1 and any(split.dim for split in weight.layout.splits):
                self._copy(unit, [weight], len(self.group))

    def _start_gather(self, unit: _Unit, since: Reading | None = None) -> None:
        if unit.arriving is None and unit.held is None:
            with self.timeline.aside(since):
                own = self._copy(unit, unit.weights, 1)
                self._collective("all_gather", own, result := own.new_empty(len(own) * len(self.group)))
                unit.arriving = result, self.timeline.device

    def _finish_gather(self, unit: _Unit) -> Tensor | None:
        if unit.arriving is None:
            return None
        (result, end), unit.arriving = unit.arriving, None
        self.timeline.wait(end)
        unit.held = self._copy(unit, unit.weights, len(self.group))
        self._reorder(unit, unit.weights)
        for weight in unit.weights:
            weight.put(weight.whole)
        return result

    def _free(self, unit: _Unit) -> None:
        unit.held = None
        for weight in unit.weights:
            weight.put(weight.sharded)

    def _enter(self, unit: _Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if unit.is_in_backward:  # a recomputation
            return None
        # The host is ahead, so the gather has been under way since the weights of the unit before were unpacked.
        self._start_gather(unit, self._gathered and self._gathered[1])
        self._gathered = None
        if (result := self._finish_gather(unit)) is not None:
            self._gathered = result, self.timeline.read()
        leaves, tree = private.pytree.tree_flatten((args, kwargs))
        tracked = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
        if not (tracked and torch.is_grad_enabled()):
            return None
        passed = _AfterBackward.apply(functools.partial(self._after_backward, unit), *(leaves[at] for at in tracked))
        for at, tensor in zip(tracked, passed, strict=True):
            leaves[at] = tensor
        return private.pytree.tree_unflatten(leaves, tree)

    def _leave(self, unit: _Unit, module: nn.Module, args: Any, output: Any) -> None:
        if unit.is_in_backward:
            return
        if private.graph_task() < 0:
            self._free(unit)
            unit.calls.append(len(self._order))
            self._order.append(unit)
        for leaf in private.pytree.tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(functools.partial(self._before_backward, unit))

    def _before_backward(self, unit: _Unit, grad: Tensor) -> None:
        if unit.is_in_backward:
            return
        private.at_end_of_backward(self._end_backward)
        unit.is_in_backward, self._gathered = True, None
        self._start_gather(unit)
        self._finish_gather(unit)
        if unit.calls and (place := unit.calls.pop()):
            self._start_gather(self._order[place - 1])

    def _after_backward(self, unit: _Unit) -> None:
        unit.is_in_backward = False
        self._free(unit)
        self._finish_scatter()
        if not (weights := [weight for weight in unit.weights if weight.whole.grad is not None]):
            return
        self._reorder(unit, weights)
        packed = self._copy(unit, weights, len(self.group))
        with self.timeline.aside(), torch.no_grad():
            self._collective("reduce_scatter", packed, own := packed.new_empty(len(packed) // len(self.group)))
            if self.others:
                with self.dry_run.sending_for(PURPOSE):
                    mean_over(self.mesh, self.others, own)
            for weight in weights:
                grad, weight.whole.grad = weight.piece_of(own), None
                weight.sharded.grad = grad if weight.sharded.grad is None else weight.sharded.grad.add_(grad)
            self._scattered = packed, self.timeline.device

    def _finish_scatter(self) -> None:
        if self._scattered:
            self.timeline.wait(self._scattered[1])
        self._scattered = None

    def _end_backward(self) -> None:
        if self._order:  # each unit has queued this
            for unit in self._units:
                self._after_backward(unit)
                unit.arriving, unit.calls = None, []
            self._finish_scatter()
            self._order.clear()


def play_fsdp(model: nn.Module, mesh: DeviceMesh, over: bool | str) -> nn.Module:
    """Inside a dry run, do for a parallelized model what `shard_parameters=over` would have done."""
    if sharding := fsdp.plan(model, mesh_info(mesh), over):
        _PlayedFSDP(model, sharding, running())  # the model's hooks keep it
    return model
