"""Ops that are one local kernel on aligned pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._torch import private
from ..comm.collectives import identity
from ..layout.cut import Layout
from ..layout.propagation import Labels, Propagator, Strategy, lift, stranded
from ..tensor.base import wrap
from ..tensor.lazy import MAX_DEPTH, LazyShard
from ..tensor.partial import reduce_partials
from ..tensor.spec import Spec, TensorMeta, spec_of
from ..tensor.storage import ShardStorage, toggled
from . import saved_specs
from .fallback import report
from .plans import decomposed
from .registry import Args, Call, Kwargs, OpPlan, substitute
from .segments import segments_for
from .torch_dispatch import dispatch


def einsum_rule(
    call: Call,
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    *,
    reduction: str | None = "sum",
    linear: Sequence[Sequence[int]] = (),
    kernel: Callable[..., Any] | None = None,
    otherwise: Callable[..., Any] | None = None,
    elementwise: bool = False,
) -> OpPlan:
    """Plan an op from a label for each dim of each tensor operand and result.

    reduction: how the results combine when a label that they lack is split; None if they do not.
    linear: groups of operands in which the op is linear, so that their sums may stay pending.
    kernel: what runs on the pieces, if not the op itself.
    otherwise: the op in terms of others, for cuts that the labels do not allow. Without it such cuts are moved.
    elementwise: whether the op may be run on a few rows at a time.
    """
    specs = call.specs
    present = [(form, labels) for form, labels in zip(call.results, outputs, strict=True) if form]
    shapes, labels = [form.shape for form, _ in present], [labels for _, labels in present]
    writes = bool(private.written_arguments(call.op))

    def solve(layouts: list[Layout]) -> tuple[Propagator, Strategy]:
        problem = Propagator(layouts, inputs, shapes, labels, reduction or "sum")
        # Going back, the gradient comes first and the saved tensors, which have the forward cut, last.
        return problem, problem.keeping(0) if writes else problem.solve(call.mesh.habits, saved_specs.in_derivative())

    problem, plan = solve([spec.layout.complete for spec in specs])
    if otherwise is not None:
        pending = reduction is None and any(out.partial for out in plan.outputs)
        if pending or plan.gathered is not None or any(map(stranded, problem.layouts, inputs)):
            return decomposed(call, otherwise)
    if any(spec.layout.partial for spec in specs):
        if writes or not _may_stay_pending(specs, linear, plan):
            return resolving(call.op)
        problem, plan = solve([spec.layout for spec in specs])
    local = _Local(call, kernel or private.kernel_of(call.op), problem, plan, elementwise)
    if writes:
        return local.writer()
    return local.deferring if _should_defer(specs, problem, plan) and len(call.results) == 1 else local.runner()


def _may_stay_pending(specs: list[Spec], linear: Sequence[Sequence[int]], plan: Strategy) -> bool:
    pending = [index for index, spec in enumerate(specs) if spec.layout.partial]
    kinds = {(specs[index].layout.partial, specs[index].layout.reduction) for index in pending}
    (axes, reduction), *others = kinds
    if others or reduction != "sum" or pending not in map(list, linear):
        return False
    dtype = specs[pending[0]].dtype
    if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.int64):  # its shares may have wrapped round
        return False
    if any(set(axes) & set(spec.layout.split_axes) for spec in specs):
        return False
    (out,) = plan.outputs
    if out.partial:
        return out.reduction == "sum"
    return out.numel <= sum(specs[index].form.stored for index in pending)


def resolving(op: private.Op) -> OpPlan:
    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        reduce_partials(values)
        return dispatch(op, args, kwargs)

    return run


def _should_defer(specs: list[Spec], problem: Propagator, plan: Strategy) -> bool:
    """Whether the result is replicated on some axis, and larger than what is stored for its operands."""
    out = plan.outputs[0]
    if out.partial or not out.has_free_axis or problem.cost(plan):
        return False
    return out.numel > max(1, sum(spec.form.stored for spec in specs if not spec.deferred))


def _depth(values: list[ShardStorage]) -> int:
    return 1 + max((value.lazy.depth for value in values if value.lazy), default=0)


@dataclass
class _Local:
    call: Call
    kernel: Callable[..., Any]
    problem: Propagator
    plan: Strategy
    elementwise: bool

    def __post_init__(self) -> None:
        call, layouts = self.call, iter(self.plan.outputs)
        self.specs = [form and spec_of(form, next(layouts), call.mesh) for form in call.results]
        self.idle = not self.plan.space.holds(call.mesh.me)
        self._refinements: dict[Layout, Strategy] = {}
        self.loose = all(spec.loose for spec in call.specs)
        self.only = self.specs[0] if call.returns_one and not self.loose else None
        self.segments = segments_for(call, self.plan) if self.elementwise else None

    def _refined(self, wanted: Layout) -> Strategy:
        if wanted not in self._refinements:
            space = self.plan.space.refined_by(lift(wanted, self.problem.outputs[0]))
            self._refinements[wanted] = self.problem.arrange(space)
        return self._refinements[wanted]

    def _unworked(self, form: TensorMeta, layout: Layout) -> torch.Tensor:
        """The result of a rank that has no part in the op. Kernels are never called on empty pieces."""
        value = identity(layout.reduction, form.dtype)
        return torch.full(layout.local_shape(self.call.mesh.me), value, dtype=form.dtype, device=form.device)

    def _read(self, values: list[ShardStorage]) -> list[torch.Tensor]:
        if self.plan.gathered is not None:
            report(self.call.op, self.call.specs[self.plan.gathered])
        return [value.read(layout) for value, layout in zip(values, self.plan.inputs, strict=True)]

    def runner(self) -> OpPlan:
        """The usual op has one result, and finds its operands' pieces as it needs them."""
        call, kernel, only = self.call, self.kernel, self.only
        if only is None or self.idle or self.plan.gathered is not None:
            return self.run
        if segments := self.segments:
            return lambda args, kwargs, values: wrap(ShardStorage(only, segments.run(args, kwargs, values)))
        places = [at for at, arg in enumerate(call.args) if isinstance(arg, Spec)]
        ready = (
            spec.layout == layout and not (spec.deferred or spec.form.conj or spec.form.neg)
            for spec, layout in zip(call.specs, self.plan.inputs, strict=True)
        )
        if len(places) < len(call.specs) or not all(ready):
            return self.run
        dtype = only.dtype

        def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
            pieces = list(args)
            for at, value in zip(places, values):
                pieces[at] = value.piece
            result = kernel(*pieces, **kwargs)
            return wrap(ShardStorage(only, result if result.dtype is dtype else result.to(dtype)))

        return run

    def run(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        pieces = self._read(values)
        results: list[Any]
        if self.idle:
            results = [spec and self._unworked(spec.form, spec.layout) for spec in self.specs]
        else:
            args, kwargs = substitute(args, kwargs, iter(pieces))
            result = self.kernel(*args, **kwargs)
            if self.only is not None and result.dtype == self.only.form.dtype:
                return wrap(ShardStorage(self.only, result))
            pairs = zip(self.specs, [result] if isinstance(result, torch.Tensor) else result, strict=True)
            results = [spec and (piece if piece.dtype == spec.dtype else piece.to(spec.dtype)) for spec, piece in pairs]
        if not self.loose:
            results = [
                spec and wrap(ShardStorage(spec, piece)) for spec, piece in zip(self.specs, results, strict=True)
            ]
        return self.call.pack(results)

    def deferring(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        if (depth := _depth(values)) > MAX_DEPTH:
            return self.run(args, kwargs, values)
        mesh, form, layout = self.call.mesh, self.call.result, self.plan.outputs[0]
        operands = [(value.as_lazy(), value.spec.form) for value in values]
        args, kwargs = substitute(args, kwargs, iter(self.call.specs))  # so that the recipe keeps no tensor alive

        def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
            plan = self._refined(wanted)
            pieces = [toggled(lazy.piece(to), of) for (lazy, of), to in zip(operands, plan.inputs, strict=True)]
            if not plan.space.holds(mesh.me):
                return self._unworked(form, plan.outputs[0]), plan.outputs[0]
            local_args, local_kwargs = substitute(args, kwargs, iter(pieces), Spec)
            return self.kernel(*local_args, **local_kwargs).to(form.dtype), plan.outputs[0]

        return wrap(
            ShardStorage(spec_of(form, layout, mesh, True, self.loose), None, LazyShard(mesh, layout, compute, depth))
        )

    def _defer_write(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> bool:
        """A small write, such as a boundary value, gives a tensor without storage no reason to take any."""
        (target, *sources), depth = values, _depth(values)
        stored = sum(value.spec.form.stored for value in sources if not value.spec.deferred)
        if depth > MAX_DEPTH or stored >= (target.root or target).spec.layout.numel:
            return False
        frozen = [(spec_of(v.spec.form, v.spec.layout, v.spec.mesh, True), v.as_lazy()) for v in sources]
        args, kwargs = substitute(args, kwargs, iter(self.call.specs))

        def write(view: ShardStorage) -> None:
            operands = [view, *(ShardStorage(spec, None, lazy) for spec, lazy in frozen)]
            dispatch(self.call.op, *substitute(args, kwargs, map(wrap, operands), Spec))

        target.defer_write(write, depth, self.loose)
        return True

    def writer(self) -> OpPlan:
        """In place: the first operand keeps its cut. Only where it has none may it take that of the others."""
        target, *sources = self.call.specs
        wanted = target.layout
        for source, labels in zip(sources, self.problem.inputs[1:], strict=True):
            own = self.problem.inputs[0]
            splits = (split for split in lift(source.layout, labels) if split.dim is not None and split.dim in own)
            wanted = wanted.refined_by(split.on(own.index(split.dim)) for split in splits)
        may_defer = target.deferred and not any(source.layout.splits for source in sources)
        may_materialize = target.deferred or wanted != target.layout

        def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
            value = values[0]
            if may_defer and self._defer_write(args, kwargs, values):
                return args[0]
            if may_materialize and value.materialize(wanted):
                return dispatch(self.call.op, args, kwargs)
            value.prepare_write(self.loose)
            if self.segments and not self.idle and not any(map(value.shares_memory_with, values[1:])):
                self.segments.run(args, kwargs, values)
                value.written()
                return args[0]
            pieces = self._read(values)
            if not self.idle:
                local_args, local_kwargs = substitute(args, kwargs, iter(pieces))
                self.kernel(*local_args, **local_kwargs)
            if pieces[0] is value.piece or self.idle:
                value.written()
            else:
                value.write(pieces[0])
            return args[0]

        return run
