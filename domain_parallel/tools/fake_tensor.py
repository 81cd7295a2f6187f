"""Meta tensors that pass for CPU tensors, so that autocast, factories and rules treat them as they treat real ones."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from .._torch import private
from ..callsite import call_site
from ..dispatch.registry import Args, Kwargs, substitute
from ..errors import LayoutError
from ..tensor.spec import TensorMeta
from .hardware import flops_of

CPU, META = torch.device("cpu"), torch.device("meta")
REAL_ELEMENTS = 1 << 20  # up to this size, what depends on no data, such as a table of indices, is computed

aten = torch.ops.aten
# These touch only the rows of a table that an index names, so many times.
_ROWS_BY_INDEX = {aten.index_select.default: 2, aten.index_copy_.default: 2, aten.index_add_.default: 3}
_ROWS_BY_INDEX |= {aten.index.Tensor: 2, aten.index_put_.default: 2}
_READING_ROWS = (aten.index_select, aten.index)
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_OVERWRITING = (aten.copy_, aten.zero_, aten.fill_, aten._foreach_copy_, aten._foreach_zero_)
_ALLOCATIONS = ("aten::empty", "aten::new_empty")


class NeedsData(LayoutError):
    pass


def needs_data(what: str) -> NoReturn:
    raise NeedsData(
        f"explain has shapes but no values, and {what} needs them, in {call_site()}\n"
        "To measure such a model, run it on a small input under domain_parallel.comm.traffic(). "
        "For from_local, pass sharding_shapes."
    )


class FakeTensor(torch.Tensor):
    """Has a storage of the right size, which views share, but no memory."""

    __torch_function__ = private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} got a tensor that explain made, which has no values. Clear the cache that kept it.")

    def data_ptr(self) -> int:
        return (id(self.untyped_storage()) << 16) + int(self.storage_offset()) * self.itemsize

    def item(self) -> Any:  # torch.tensor([x]) would otherwise read memory with Python dispatch switched off
        return guess(self.dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


guesses: dict[str, None] = {}  # the lines of the user's code that have read a value


def guess(dtype: torch.dtype) -> Any:
    """A value that lets the program go on. A rule reads a flag only to check its operands, and a number to plan."""
    where = call_site()
    if where.op.startswith("aten.") and not where.op.startswith(("aten._local_scalar", "aten.is_nonzero", "aten.item")):
        return True if dtype == torch.bool else needs_data("a rule")
    guesses[where.place] = None
    return False if dtype == torch.bool else 1.0 if dtype.is_floating_point or dtype.is_complex else 1


def fake(form: TensorMeta) -> torch.Tensor:
    return private.make_wrapper(FakeTensor, form.shape, form.strides, form.offset, dtype=form.dtype, device=CPU)


def describe(args: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """A key that stands for all arguments but the tensors, which are collected."""
    key: list[Any] = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            tensors.append(arg)
            key.append(...)
        elif type(arg) in (list, tuple):
            key.append(describe(arg, tensors))
        else:
            key.append((type(arg), arg.start, arg.stop, arg.step) if type(arg) is slice else (type(arg), arg))
    return tuple(key)


class Cost(NamedTuple):
    """The work of one launch."""

    flops: int = 0
    touched: int = 0  # bytes read and written


class _Outline(NamedTuple):
    """What a kernel does, as its meta kernel tells."""

    results: list[Any]  # a form, the position of the operand that is returned, or a constant in a tuple
    tree: Any
    cost: Cost | None  # None if it launches nothing
    small: bool


_outlines: dict[Any, _Outline] = {}


def _named(op: private.Op, args: Args, kwargs: Kwargs, names: Sequence[str]) -> list[torch.Tensor]:
    """The tensors in some of an op's arguments."""
    named = private.bind(op, args, kwargs) if names else {}
    return [t for t in private.pytree.tree_leaves([named[name] for name in names]) if t is not None]


def _touched(op: private.Op, args: Args, kwargs: Kwargs, operands: list[Any], results: list[torch.Tensor]) -> int:
    """The bytes that a kernel reads and writes."""
    if passes := _ROWS_BY_INDEX.get(op):
        *indices, rows = (*operands[1:], results[0]) if op.overloadpacket in _READING_ROWS else operands[1:]
        if all(index.dtype != torch.bool for index in indices):
            return passes * rows.nbytes + sum(index.nbytes for index in indices)
    unread = _named(op, args, kwargs, ("self",) if op.overloadpacket in _OVERWRITING else private.out_arguments(op))
    if op.name().startswith("aten::new_") or op.name().endswith("_like"):
        unread = operands
    skipped = set(map(id, unread))
    read = [operand for operand in operands if id(operand) not in skipped]
    written = results or _named(op, args, kwargs, private.written_arguments(op))
    return sum(TensorMeta.of(tensor).stored * tensor.itemsize for tensor in (*read, *written))


def _outline(op: private.Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], metas: list[Any]) -> _Outline:
    args, kwargs = substitute(args, kwargs, iter(metas))
    if "device" in private.argument_names(op):
        kwargs = {**kwargs, "device": META, **({"pin_memory": None} if "pin_memory" in kwargs else {})}
    if op is aten.mkldnn_convolution.default:  # it has no meta kernel
        x, weight, bias, padding, stride, dilation, groups = args
        op, args = aten.convolution.default, (x, weight, bias, stride, padding, dilation, False, [0], groups)
    outcome = private.run_on_meta(op, args, kwargs)
    leaves, tree = private.pytree.tree_flatten(outcome)
    given = {id(meta): at for at, meta in enumerate(metas)}
    results = [given.get(id(r), TensorMeta.of(r, CPU)) if isinstance(r, torch.Tensor) else (r,) for r in leaves]
    made = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for at in results:
        if type(at) is int and metas[at].shape != tensors[at].shape:  # an `out=` that the kernel resizes
            if type(tensors[at]) is not FakeTensor:
                raise NotImplementedError(f"only the real kernel of {op} can resize a real tensor")
            private.resize_wrapper(tensors[at], metas[at].shape)
    touched = _touched(op, args, kwargs, metas, made)
    small = all(tensor.numel() <= REAL_ELEMENTS for tensor in made)
    cost = None if op.name().startswith(_ALLOCATIONS) else Cost(flops_of(op, args, kwargs, outcome), touched)
    return _Outline(results, tree, cost, small)


class Kernels:
    """Runs ops on plain and fake tensors, and keeps count of the memory that they would hold."""

    def __init__(self, charge: Callable[[Cost | None], str]) -> None:
        """`charge` takes an op's cost, or None if it launches nothing, and names the owner of its results."""
        self._charge = charge
        self._storages: dict[int, tuple[Any, int, str]] = {}  # by id: a weak reference, the size and the owner
        self._unknown: weakref.WeakSet[Any] = weakref.WeakSet()  # real storages into which fake values were written
        self.live = self.peak = self.count = 0

    def track(self, tensor: torch.Tensor, owner: str) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._storages:
            self._storages[key] = weakref.ref(storage, lambda _: self._free(key)), storage.nbytes(), owner
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
        return tensor

    def _free(self, key: int) -> None:
        self.live -= self._storages.pop(key)[1]

    def holdings(self) -> Iterator[tuple[str, int]]:
        return ((owner, size) for _, size, owner in list(self._storages.values()))

    def is_known(self, tensor: torch.Tensor) -> bool:
        return type(tensor) is not FakeTensor and tensor.untyped_storage() not in self._unknown

    def forget(self, tensor: torch.Tensor) -> None:
        if type(tensor) is not FakeTensor:
            self._unknown.add(tensor.untyped_storage())

    @contextlib.contextmanager
    def guarding_reads(self) -> Iterator[None]:
        """These methods read memory without asking the dispatcher."""

        def guarded(name: str, read: Callable[..., Any]) -> Callable[..., Any]:
            def method(tensor: torch.Tensor, **options: Any) -> Any:
                return read(tensor, **options) if self.is_known(tensor) else needs_data(f"{name}()")

            return method

        with contextlib.ExitStack() as stack:
            for name in ("tolist", "numpy"):
                setattr(torch.Tensor, name, guarded(name, getattr(torch.Tensor, name)))
                stack.callback(delattr, torch.Tensor, name)
            yield

    def run(self, op: private.Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], scalars: Any) -> Any:
        self.count += 1
        if op.is_view or op in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags:
            return self._view(op, args, kwargs, tensors)
        known = all(map(self.is_known, tensors))
        if op is aten._local_scalar_dense.default or op is aten.equal.default:
            return op(*args) if known else guess(tensors[0].dtype if len(args) == 1 else torch.bool)
        outline = self._outline(op, args, kwargs, tensors, scalars, known)
        owner = self._charge(outline.cost if outline else Cost())
        written = _named(op, args, kwargs, names) if (names := private.written_arguments(op)) else []
        # A tensor from before the dry run is the user's, and is never written.
        if outline is None or (
            known and outline.small and all(id(t.untyped_storage()) in self._storages for t in written)
        ):
            results = op(*args, **kwargs)
            given = {id(tensor.untyped_storage()) for tensor in tensors}
            for leaf in private.pytree.tree_leaves(results):
                if isinstance(leaf, torch.Tensor) and id(leaf.untyped_storage()) not in given:
                    self.track(leaf, owner)
            return results
        for tensor in written:
            self.forget(tensor)
        leaves = [
            self.track(fake(r), owner) if type(r) is TensorMeta else tensors[r] if type(r) is int else r[0]
            for r in outline.results
        ]
        return leaves[0] if outline.tree.is_leaf() else private.pytree.tree_unflatten(leaves, outline.tree)

    def _view(self, op: private.Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> Any:
        owner = self._charge(None)
        if op is aten.lift_fresh.default:  # the result of torch.tensor([...])
            return self.track(args[0], owner)
        if op is aten.resize_.default and type(args[0]) is FakeTensor:
            return private.resize_wrapper(args[0], args[1])
        with private.no_dispatch():
            views = op(*args, **kwargs)
        if type(args[0]) is not FakeTensor or views is args[0]:  # it may be a number, as in the derivative of `1j * x`
            return views
        if isinstance(views, torch.Tensor):
            return private.as_subclass(FakeTensor, views)
        return [private.as_subclass(FakeTensor, view) for view in views]

    def _outline(
        self, op: private.Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], scalars: Any, known: bool
    ) -> _Outline | None:
        """None if only the real kernel can tell, and it can run."""
        key = op, scalars, torch.get_default_dtype(), *((t.shape, t.stride(), t.dtype) for t in tensors)
        if (outline := _outlines.get(key)) is not None:
            return outline
        metas = [TensorMeta(tuple(t.shape), t.stride(), 0, t.dtype, CPU).meta() for t in tensors]
        try:
            outline = _outline(op, args, kwargs, tensors, metas)
        except RuntimeError as error:
            if known:
                return None
            if not isinstance(error, NotImplementedError) and torch.Tag.dynamic_output_shape not in op.tags:
                raise
            with contextlib.suppress(RuntimeError):  # a mask that is known gives the shape
                pairs = zip(tensors, metas, strict=True)
                return _outline(op, args, kwargs, tensors, [t if self.is_known(t) else meta for t, meta in pairs])
            needs_data(f"the shape of the result of {op}")
        if not private.out_arguments(op):
            if len(_outlines) > 1 << 15:
                _outlines.clear()
            _outlines[key] = outline
        return outline
