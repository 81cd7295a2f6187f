"""Views. Global strides alone decide what is one; see `layout.views` for when one must move data."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._torch import private
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import resolving
from ..dispatch.fallback import is_gather, report
from ..dispatch.plans import alias, direct, views
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, rule
from ..dispatch.torch_dispatch import dispatch
from ..errors import LayoutError
from ..layout.cut import Shape, Split, bounds_of
from ..layout.views import Diagonal, Lattice, Opaque, Reshape, as_lattice
from ..tensor.spec import Spec, TensorMeta
from ..tensor.storage import ShardStorage
from ..tensor.view_plan import View, ViewPlan, viewed
from .common import aten, labels, relaid, wrapped


def _lattice(
    x: Spec, shape: Shape, sources: Sequence[int | None], dim: int = 0, start: int = 0, step: int = 1
) -> Lattice:
    starts = tuple(start if d == dim else 0 for d in range(x.ndim))
    return Lattice(shape, tuple(sources), starts, tuple(step if d == dim else 1 for d in range(x.ndim)))


def _rearranged(call: Call, x: Spec, sources: Sequence[int | None], *window: int) -> OpPlan:
    return views(call, [_lattice(x, call.result.shape, sources, *window)])


@rule(aten.detach, aten.alias, aten.lift_fresh)
def same(call: Call, x: Spec) -> OpPlan:
    return lambda args, kwargs, values: alias(args[0], values[0])


@rule(aten.view.default, aten._unsafe_view, aten._reshape_alias)
def reshape(call: Call, x: Spec, *size: Any) -> OpPlan:
    return views(call, [Reshape(call.result.shape)])


@rule(aten._conj, aten._neg_view)
def lazy_bit(call: Call, x: Spec) -> OpPlan:
    return _rearranged(call, x, range(x.ndim))


@rule(aten.permute)
def permute(call: Call, x: Spec, dims: Sequence[int]) -> OpPlan:
    return _rearranged(call, x, wrapped(dims, x.ndim))


@rule(aten.transpose.int, aten.t)
def transpose(call: Call, x: Spec, a: int = 0, b: int = -1) -> OpPlan:
    swap = dict(zip(wrapped([a, b], x.ndim), wrapped([b, a], x.ndim), strict=True))
    return _rearranged(call, x, [swap.get(dim, dim) for dim in range(x.ndim)])


@rule(aten.unsqueeze)
def unsqueeze(call: Call, x: Spec, dim: int) -> OpPlan:
    dim %= x.ndim + 1
    return _rearranged(call, x, [*range(dim), None, *range(dim, x.ndim)])


@rule(aten.squeeze)
def squeeze(call: Call, x: Spec, dims: int | Sequence[int] | None = None) -> OpPlan:
    dims = () if dims == [] else wrapped(dims, x.ndim)
    return _rearranged(call, x, [dim for dim in range(x.ndim) if dim not in dims or x.shape[dim] != 1])


@rule(aten.select.int)
def select(call: Call, x: Spec, dim: int, index: int) -> OpPlan:
    shape, dim = call.result.shape, dim % x.ndim
    return views(call, [_lattice(x, shape, [d for d in range(x.ndim) if d != dim], dim, index % x.shape[dim])])


@rule(aten.unbind.int)
def unbind(call: Call, x: Spec, dim: int = 0) -> OpPlan:
    sources = [d for d in range(x.ndim) if d != dim % max(x.ndim, 1)]
    return views(call, [_lattice(x, f.shape, sources, dim % x.ndim, at) for at, f in enumerate(call.results) if f])


@rule(aten.slice.Tensor)
def slice_(
    call: Call, x: Spec, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> OpPlan:
    shape, dim = call.result.shape, dim % x.ndim
    rows = range(x.shape[dim])[start:end:step]
    return views(call, [_lattice(x, shape, range(x.ndim), dim, rows.start, step if len(rows) > 1 else 1)])


@rule(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def split(call: Call, x: Spec, sizes: Any, dim: int = 0) -> OpPlan:
    shapes = [form.shape for form in call.results if form]
    starts = bounds_of(shape[dim] for shape in shapes)
    return views(call, [_lattice(x, s, range(x.ndim), dim % x.ndim, at) for s, at in zip(shapes, starts, strict=False)])


@rule(aten.expand)
def expand(call: Call, x: Spec, size: Any, **implicit: bool) -> OpPlan:
    """In the backward pass of a reduction, the dims that come back are cut as they were."""
    shape = call.result.shape
    sources = [dim - len(shape) + x.ndim for dim in range(len(shape))]
    lattice = _lattice(
        x, shape, [d if d >= 0 and x.shape[d] == n else None for d, n in zip(sources, shape, strict=True)]
    )
    grows = call.result.shape != x.shape and None in lattice.sources
    # One rank alone may hold a row; repeated, it is work for all.
    shared = x.layout.complete.with_splits(
        s for s in x.layout.splits if not (s.sole and grows and _dropped(s, lattice))
    )

    @functools.lru_cache(maxsize=16)
    def runner(born: tuple[Split, ...]) -> OpPlan:
        return views(call, [lattice._replace(born=born)])

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        layout = saved_specs.forward_layout(shape, call.mesh) if grows else None
        if layout is None:
            return runner(())(args, kwargs, values)
        if x.layout != shared:  # nothing writes through this view of a gradient, so a copy serves
            return dispatch(call.op, (relaid(args[0], shared), *args[1:]), kwargs)
        born = tuple(split for split in layout.splits if split.dim is not None and lattice.sources[split.dim] is None)
        return runner(born)(args, kwargs, values)

    return run


def _dropped(split: Split, lattice: Lattice) -> bool:
    return split.dim is None or split.dim not in lattice.sources


def _opaque(call: Call, sources: Sequence[int | None]) -> OpPlan:
    rest = call.args[1:]
    return views(call, [Opaque(call.result.shape, tuple(sources))], lambda piece: call.op(piece, *rest))


@rule(aten.view_as_real)
def view_as_real(call: Call, x: Spec) -> OpPlan:
    return _opaque(call, [*range(x.ndim), None])


@rule(aten.view_as_complex)
def view_as_complex(call: Call, x: Spec) -> OpPlan:
    return _opaque(call, range(x.ndim - 1))


@rule(aten.view.dtype)
def reinterpret(call: Call, x: Spec, dtype: torch.dtype) -> OpPlan:
    if x.layout.partial:
        return resolving(call.op)
    return _opaque(call, labels(x.ndim, [] if dtype.itemsize == x.dtype.itemsize else [x.ndim - 1]))


@rule(aten.diagonal.default)
def diagonal(call: Call, x: Spec, offset: int = 0, dim1: int = 0, dim2: int = 1) -> OpPlan:
    shape = call.result.shape
    return views(call, [Diagonal(shape, (dim1 % x.ndim, dim2 % x.ndim), (max(-offset, 0), max(offset, 0)))])


@rule(aten.unfold)
def unfold(call: Call, x: Spec, dim: int, size: int, step: int) -> OpPlan:
    return _opaque(call, [*labels(x.ndim, wrapped(dim, x.ndim)), None])


def _plans(steps: Sequence[View], spec: Spec) -> Iterator[ViewPlan]:
    for view in steps:
        plan, spec = viewed(view, spec)
        yield plan


@rule(aten.as_strided)
def as_strided(call: Call, x: Spec, size: Any, stride: Any, offset: int | None = None) -> OpPlan:
    """Strides address the whole storage, so all of it is needed, unless they only slice some reshape of it."""
    offset = x.form.offset if offset is None else offset
    form = x.form._replace(shape=tuple(size), strides=tuple(stride), offset=offset)
    steps = zip(x.shape, x.form.strides, form.strides, strict=False)
    if (form.shape, form.offset) == (x.shape, x.form.offset) and all(n == 1 or old == new for n, old, new in steps):
        return _rearranged(call, x, range(x.ndim))

    def kernel(storage: torch.Tensor) -> torch.Tensor:
        if not storage.is_contiguous():
            raise RuntimeError("not in storage order")
        return storage.as_strided(size, stride, storage.storage_offset() + offset)

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        root = values[0].root or values[0]
        order = sorted(range(root.spec.ndim), key=lambda dim: -root.spec.form.strides[dim])
        stored = TensorMeta.of(root.spec.form.meta().permute(order), form.device)
        if stored.dtype != form.dtype or stored.offset or not stored.meta().is_contiguous():
            raise LayoutError(f"{call.op} cannot address the storage of this tensor ({x.layout}). Clone it first.")
        in_order = root.viewed(View(_lattice(root.spec, stored.shape, order), root.spec.form, stored))
        if found := as_lattice(root.spec.layout.numel, form.shape, form.strides, offset):
            nested = TensorMeta.of(stored.meta().view(found[0]), form.device)
            steps = View(Reshape(nested.shape), stored, nested), View(found[1], nested, form)
            if not any(step.before.is_spread and not step.after.is_spread for step in _plans(steps, in_order.spec)):
                return alias(args[0], in_order.viewed(steps[0]).viewed(steps[1]))
        if is_gather(root.spec):
            report(call.op, root.spec)
        return alias(args[0], in_order.viewed(View(Opaque(form.shape, (None,) * len(size)), stored, form, kernel)))

    return run


def rebind(tensor: Any, other: Any) -> torch.Tensor:
    """Make `tensor` an alias of `other`, with its sizes."""
    form = other._value.spec.form
    private.set_geometry(tensor, form.shape, form.strides, form.offset)
    tensor._value = other._value
    (tensor._value.root or tensor._value).reshaped = True
    if private.is_view(tensor):
        vars(private.base_of(tensor))["_has_reshaped_view"] = True
    if not (private.is_view(tensor) and tensor.requires_grad and torch.is_grad_enabled()):
        tensor._reshapes += 1  # of a view whose change autograd has not recorded, that now differs from its base's
    return tensor


@rule(aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_, aten.as_strided_)
def in_place(call: Call, *args: Any) -> OpPlan:
    functional = getattr(aten, call.op.overloadpacket.__name__[:-1])
    return direct(lambda x, *args: rebind(x, functional(x, *args)))
