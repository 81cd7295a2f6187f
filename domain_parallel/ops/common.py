"""What rules share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from .._torch import private
from ..autograd.torch_function import override
from ..comm.mesh import MeshInfo
from ..comm.packing import unexpanded as unexpanded
from ..comm.redistribute import indices
from ..comm.reductions import accumulating
from ..devices import is_cpu
from ..dispatch.registry import Call
from ..layout.cut import Layout, Shape
from ..layout.propagation import Labels
from ..tensor.base import ShardTensorBase, spec, value_of, wrap, wrap_piece
from ..tensor.spec import Spec, TensorMeta, with_hints

aten: Any = torch.ops.aten


def wrapped(dims: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    """Dims as non-negative numbers. None, or an empty list, means all."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(ndim))
    return tuple(dim % ndim for dim in dims) if ndim else ()


def labels(ndim: int, whole: Collection[int] = ()) -> Labels:
    return tuple(None if dim in whole else dim for dim in range(ndim))


def broadcast(shape: Shape, to: Shape, names: Sequence[int | None] | None = None) -> Labels:
    """The labels of an operand that broadcasts against a result whose dims are `names`."""
    names, skipped = range(len(to)) if names is None else names, len(to) - len(shape)
    return tuple(names[skipped + d] if skipped + d >= 0 and n == to[skipped + d] else None for d, n in enumerate(shape))


def in_float32(args: Iterable[Any]) -> list[Any]:
    """An op's arguments, with those of half types widened."""
    return [arg.to(accumulating(arg.dtype)) if isinstance(arg, torch.Tensor) else arg for arg in args]


def summing(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a kernel should make a rank's share of a sum, where a wider one costs a copy of a field.

    In bfloat16 no share can overflow, and a GPU would pay for the last bits with twice the time.
    """
    return accumulating(tensor.dtype) if is_cpu(tensor.device) or tensor.dtype == torch.float16 else tensor.dtype


def cast(piece: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Spares the call, which on a hot path costs as much as a small kernel."""
    return piece if piece.dtype is dtype else piece.to(dtype)


def piece_of(tensor: torch.Tensor, layout: Layout, mesh: MeshInfo) -> torch.Tensor:
    return value_of(tensor, mesh).read(layout)


def whole_of(tensor: torch.Tensor, mesh: MeshInfo) -> torch.Tensor:
    """A weight or the like, as a plain tensor that must not be written."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_conj() or tensor.is_neg())
    return tensor if is_plain else piece_of(tensor, mesh.whole(tensor.shape), mesh)


def relaid(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The same values under `layout`, perhaps in the same memory."""
    present = spec(tensor)
    if present.layout == layout and not present.deferred:
        return tensor
    moved = wrap_piece(piece_of(tensor, layout, present.mesh), layout, present.mesh)
    moved._value.spec = with_hints(moved._value.spec, present.hints)
    return moved


def positions(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The index along `dim`, cut like `tensor` and shaped to broadcast against it."""
    of = spec(tensor)
    shape = tuple(size if d == dim else 1 for d, size in enumerate(of.shape))
    layout = of.mesh.whole(shape).with_splits(of.layout.splits_on(dim))
    piece = indices(layout.runs(dim, of.mesh.me), of.form.device)
    return wrap_piece(piece.view([len(piece) if d == dim else 1 for d in range(of.ndim)]), layout, of.mesh)


def like_kernel(form: TensorMeta | None, *operands: Spec) -> TensorMeta | None:
    """Real kernels answer channels-last operands in kind; the meta kernel does not."""
    order = {4: torch.channels_last, 5: torch.channels_last_3d}.get(operands[0].ndim)
    metas = [operand.form.meta() for operand in operands]
    if form and order and any(m.is_contiguous(memory_format=order) and not m.is_contiguous() for m in metas):
        return TensorMeta.of(form.meta().contiguous(memory_format=order), form.device)
    return form


def per_dim(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    """An option of a window, of which one value may stand for all dims."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * (count // len(values))


def is_split(call: Call) -> bool:
    """If not, a rule may answer None: the op then runs on the replicas, which is no gather."""
    return any(operand.layout.splits for operand in call.specs)


def sharded(tensor: torch.Tensor, mesh: MeshInfo) -> torch.Tensor:
    return tensor if isinstance(tensor, ShardTensorBase) else wrap(value_of(tensor, mesh))


def require(condition: torch.Tensor, mesh: MeshInfo, error: Exception) -> None:
    """Raise on every rank, not only on the one that holds the bad value.

    A GPU asserts it in a kernel, as torch's own index checks do, so that the host need not wait for the answer.
    """
    if mesh.outside:
        return
    holds = whole_of(condition.all(), mesh)
    if is_cpu(holds.device):
        if not bool(holds):
            raise error
        return
    try:
        aten._assert_async.msg(holds, str(error))
    except RuntimeError as failure:
        raise error from failure


def without_cudnn(*functions: Callable[..., Any]) -> None:
    """Make these functions of torch, when given a ShardTensor, use torch's own ops instead of cuDNN's."""

    def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with private.without_cudnn():
            return function(*args, **kwargs)

    for function in functions:
        override(function)(functools.partial(run, function))


def spatial_dims(call: Call, x: Spec) -> range:
    """The last dims, as many as the op's name says."""
    return range(x.ndim - int(next(letter for letter in call.op.name() if letter.isdigit())), x.ndim)
