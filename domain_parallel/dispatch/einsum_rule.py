"""Ops that are one local kernel on aligned pieces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._torch import private
from ..comm.reductions import identity
from ..layout.cut import Layout
from ..layout.propagation import Labels, Propagator, Strategy, lift, stranded
from ..tensor.base import wrap
from ..tensor.lazy import MAX_DEPTH, MOST_COPIES, GraphSize, LazyShard, Recipe
from ..tensor.partial import reduce_partials
from ..tensor.spec import Spec, TensorMeta, piece_dtype, spec_of
from ..tensor.storage import ShardStorage, toggled
from . import saved_specs
from .fallback import report
from .plans import decomposed
from .registry import Args, Call, Deferring, Kwargs, OpPlan, substitute
from .segments import segments_for
from .torch_dispatch import dispatch

SMALL = 1024  # elements of a lazy tensor, below which it is computed whole without a word
TOO_DEEP = "ends too long a chain of ops on tensors that have met no cut"


def einsum_rule(
    call: Call,
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    *,
    reduction: str | None = "sum",
    linear: Sequence[Sequence[int]] = (),
    kernel: private.Function | None = None,
    wide_kernel: private.Function | None = None,
    otherwise: private.Function | None = None,
    elementwise: bool = False,
) -> OpPlan:
    """Plan an op from a label for each dim of each tensor operand and result.

    reduction: how the results combine when a label that they lack is split; None if they do not.
    linear: groups of operands in which the op is linear, so that their sums may stay pending.
    kernel: what runs on the pieces, if not the op itself.
    wide_kernel: what gives a float32 share of a half-precision result, if not `kernel` on float32 copies.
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
        return problem, problem.keeping(0) if writes else problem.solve(call.hints, saved_specs.in_derivative())

    problem, plan = solve([spec.layout.complete for spec in specs])
    if otherwise is not None:
        pending = reduction is None and any(out.partial for out in plan.outputs)
        if pending or plan.gathered is not None or any(map(stranded, problem.layouts, inputs)):
            return decomposed(call, otherwise)
    if any(spec.layout.partial for spec in specs):
        if writes or not _may_stay_pending(call, linear, plan):
            return resolving(call.op, () if writes else plan.inputs)
        problem, plan = solve([spec.layout for spec in specs])
    kernel = kernel or private.kernel_of(call.op)
    if any(piece_dtype(form.dtype, layout) != form.dtype for (form, _), layout in zip(present, plan.outputs)):
        is_complete = not any(spec.layout.partial for spec in specs)
        kernel = wide_kernel if wide_kernel and is_complete else functools.partial(_in_float32, kernel)
    local = _Local(call, kernel, problem, plan, elementwise)
    if writes:
        return local.writer()
    defers = _should_defer(specs, problem, plan) and len(call.results) == 1
    return Deferring(local.deferring) if defers else local.runner()


def _in_float32(kernel: private.Function, *args: Any, **kwargs: Any) -> Any:
    def widened(piece: torch.Tensor) -> torch.Tensor:
        return piece.float() if piece.dtype in (torch.float16, torch.bfloat16) else piece

    args, kwargs = private.pytree.tree_map_only(torch.Tensor, widened, (args, kwargs))
    return kernel(*args, **kwargs)


def _may_stay_pending(call: Call, linear: Sequence[Sequence[int]], plan: Strategy) -> bool:
    """Whether the op may run on the shares of its pending operands, and be as exact as on their totals."""
    specs = call.specs
    pending = [index for index, spec in enumerate(specs) if spec.layout.partial]
    kinds = {(specs[index].layout.partial, specs[index].layout.reduction) for index in pending}
    (axes, reduction), *others = kinds
    if others or reduction != "sum" or pending not in map(list, linear):
        return False
    for operand in (specs[index] for index in pending):
        is_float = operand.dtype.is_floating_point or operand.dtype.is_complex
        # Shares of smaller integers may have wrapped round, and large ones lose their last digits as floats.
        if not (is_float or operand.dtype == call.result.dtype == torch.int64):
            return False
        # One process rounds a half-precision sum before it goes on. Gradients skip that, to reach their buckets.
        if operand.piece_dtype != operand.dtype and not saved_specs.in_derivative():
            return False
    if any(set(axes) & set(spec.layout.split_axes) for spec in specs):
        return False
    (out,) = plan.outputs
    if out.partial:
        return out.reduction == "sum"
    return out.numel <= sum(specs[index].form.stored for index in pending)


def resolving(op: private.Op, wanted: Sequence[Layout] = ()) -> OpPlan:
    """The plan that completes the operands' pending reductions, and dispatches the op again.

    An operand that is `wanted` with a cut over its pending axes is reduce-scattered.
    """

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        scattered = {at: cut for at, layout in enumerate(wanted) if (cut := values[at].scattered(layout))}
        reduce_partials(value for at, value in enumerate(values) if at not in scattered)
        if scattered:
            tensors = [leaf for leaf in private.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            operands = (wrap(scattered[at]) if at in scattered else tensor for at, tensor in enumerate(tensors))
            args, kwargs = substitute(args, kwargs, operands)
        return dispatch(op, args, kwargs)

    return run


def _should_defer(specs: list[Spec], problem: Propagator, plan: Strategy) -> bool:
    """Whether the result is replicated on some axis, and larger than what is stored for its operands."""
    out = plan.outputs[0]
    if out.partial or not out.has_free_axis or problem.cost(plan):
        return False
    return out.numel > max(1, sum(spec.form.stored for spec in specs if not spec.deferred))


@dataclass
class _Local:
    """The ways to run a kernel under one strategy: now, later, or in place."""

    call: Call
    kernel: private.Function
    problem: Propagator
    plan: Strategy
    elementwise: bool

    def __post_init__(self) -> None:
        call, layouts = self.call, iter(self.plan.outputs)
        self.specs = [form and spec_of(form, next(layouts), call.mesh, hints=call.hints) for form in call.results]
        self.is_empty = all(0 in spec.shape for spec in self.specs if spec)  # then it is replicated, unlike operands
        self.idle = self.is_empty or not self.plan.space.holds(call.mesh.me)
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
        value, dtype = identity(layout.reduction, form.dtype), piece_dtype(form.dtype, layout)
        return torch.full(layout.local_shape(self.call.mesh.me), value, dtype=dtype, device=form.device)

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
        dtype = only.piece_dtype

        def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
            pieces = list(args)
            for at, value in zip(places, values):
                pieces[at] = value.piece
            result = kernel(*pieces, **kwargs)
            return wrap(ShardStorage(only, result if result.dtype is dtype else result.to(dtype)))

        return run

    def run(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        pieces = [] if self.is_empty else self._read(values)
        results: list[Any]
        if self.idle:
            results = [spec and self._unworked(spec.form, spec.layout) for spec in self.specs]
        else:
            args, kwargs = substitute(args, kwargs, iter(pieces))
            result = self.kernel(*args, **kwargs)
            if self.only is not None and result.dtype == self.only.piece_dtype:
                return wrap(ShardStorage(self.only, result))
            pairs = zip(self.specs, [result] if isinstance(result, torch.Tensor) else result, strict=True)
            results = [spec and piece.to(spec.piece_dtype) for spec, piece in pairs]
        if not self.loose:
            results = [
                spec and wrap(ShardStorage(spec, piece)) for spec, piece in zip(self.specs, results, strict=True)
            ]
        return self.call.pack(results)

    def _recipe(self, plan: Strategy, args: Args, kwargs: Kwargs) -> Recipe:
        """The kernel under `plan`, for arguments in which specs stand for the tensors."""
        form, layout = self.call.result, plan.outputs[0]

        def run(*pieces: torch.Tensor) -> torch.Tensor:
            if not plan.space.holds(self.call.mesh.me):
                return self._unworked(form, layout)
            logical = (toggled(piece, spec.form) for piece, spec in zip(pieces, self.call.specs, strict=True))
            local_args, local_kwargs = substitute(args, kwargs, logical, Spec)
            return self.kernel(*local_args, **local_kwargs).to(form.dtype)

        return Recipe(plan.inputs, run, layout)

    def _is_too_large(self, operands: Sequence[LazyShard], result: Spec) -> bool:
        """Whether one more node would make the graph cost more than computing it whole."""
        size = GraphSize.after(operands, result.layout)
        if size.depth > MAX_DEPTH and result.layout.numel >= SMALL:
            report(self.call.op, result, TOO_DEEP)
        return size.depth > MAX_DEPTH or size.held > MOST_COPIES * max(size.largest, SMALL)

    def deferring(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        """The op becomes a node of its operands' lazy graph."""
        call, operands = self.call, [value.as_lazy() for value in values]
        spec = spec_of(call.result, self.plan.outputs[0], call.mesh, True, self.loose, call.hints)
        if self._is_too_large(operands, spec):
            return self.run(args, kwargs, values)
        args, kwargs = substitute(args, kwargs, iter(call.specs))  # so that the node keeps no tensor alive
        lazy = LazyShard(call.mesh, spec.layout, lambda to: self._recipe(self._refined(to), args, kwargs), operands)
        return wrap(ShardStorage(spec, None, lazy))

    def _defer_write(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> bool:
        """Defer a small write, such as a boundary value: it gives a tensor without storage no reason to take any."""
        (target, *sources), root = values, values[0].root or values[0]
        if sum(value.spec.form.stored for value in sources if not value.spec.deferred) >= root.spec.layout.numel:
            return False
        operands = [value.as_lazy() for value in sources]
        if root.lazy is None or self._is_too_large([root.lazy, *operands], root.spec):
            return False
        args, kwargs = substitute(args, kwargs, iter(self.call.specs))

        def recipe_for(layout: Layout) -> Recipe:
            plan = self.problem._replace(layouts=[layout, *self.problem.layouts[1:]]).keeping(0)

            def run(piece: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
                if plan.space.holds(self.call.mesh.me):
                    logical = (toggled(other, spec.form) for other, spec in zip(others, self.call.specs[1:]))
                    local_args, local_kwargs = substitute(args, kwargs, iter([piece, *logical]), Spec)
                    self.kernel(*local_args, **local_kwargs)
                return piece

            return Recipe(plan.inputs[1:], run, plan.inputs[0])

        target.defer_write(recipe_for, operands, self.loose)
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
        new_cut = wanted if target.deferred or wanted != target.layout else None

        def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
            value = values[0]
            if may_defer and self._defer_write(args, kwargs, values):
                return args[0]
            if value.begin_write(self.loose, new_cut, self.call.hints):
                return dispatch(self.call.op, args, kwargs)
            root = value.root or value
            if self.segments and not self.idle and all((other.root or other) is not root for other in values[1:]):
                self.segments.run(args, kwargs, values)
                value.end_write(value.piece)
                return args[0]
            pieces = self._read(values)
            if not self.idle:
                # A kernel that reads what it has written gives a result that the cut decides.
                for at in range(1, len(values)):
                    if values[at].overlaps(value):
                        pieces[at] = pieces[at].clone()
                local_args, local_kwargs = substitute(args, kwargs, iter(pieces))
                self.kernel(*local_args, **local_kwargs)
            value.end_write(pieces[0], self.plan.inputs[0])
            return args[0]

        return run
