"""Products with a sparse matrix, written as message passing: only the rows that are needed travel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..autograd.grad_reducer import plain_operand
from ..autograd.torch_function import override
from ..devices import is_cpu

Tensor = torch.Tensor

PRODUCTS = torch.sparse.mm, torch.spmm, torch.mm, torch.mv, torch.matmul
PRODUCTS += Tensor.mm, Tensor.mv, Tensor.matmul, Tensor.__matmul__  # type: ignore[assignment]
WITH_BIAS = torch.sparse.addmm, torch.addmm, torch.addmv, Tensor.addmm, Tensor.addmv


def _is_sparse(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.layout != torch.strided


def _autocast(function: Callable[..., Tensor], operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The operands in the dtype that autocast would give them for `function`."""
    device = operands[0].device
    if not torch.is_autocast_enabled(device.type) or (is_cpu(device) and function.__name__.endswith("mv")):
        return operands
    dtype = torch.get_autocast_dtype(device.type)
    return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in operands]


def _times(matrix: Tensor, x: Tensor, from_right: bool) -> Tensor:
    """`matrix @ x`, or `x @ matrix`. A matrix that is learned gets its gradient where it has entries."""
    dim, shape = -1 if from_right or x.ndim == 1 else -2, matrix.shape[:: -1 if from_right else 1]
    if matrix.ndim != 2 or matrix.dense_dim() or not x.ndim or x.shape[dim] != shape[1]:
        raise RuntimeError(f"a sparse {tuple(matrix.shape)} cannot multiply a ShardTensor of shape {tuple(x.shape)}")
    if matrix.dtype != x.dtype:
        raise RuntimeError(f"a sparse matrix of {matrix.dtype} cannot multiply a ShardTensor of {x.dtype}")
    matrix = matrix.to_sparse_coo().coalesce()
    (targets, sources), weights = matrix.indices().unbind()[:: -1 if from_right else 1], matrix.values()
    weights = plain_operand(weights) if weights.requires_grad else weights
    sizes = list(x.shape)
    sizes[dim] = shape[0]
    messages = x.index_select(dim, sources) * weights.view(-1, *[1] * (-1 - dim))
    return x.new_zeros(sizes).index_add(dim, targets, messages)


def _either_way(a: Tensor, b: Tensor) -> Tensor:
    return _times(a, b, False) if _is_sparse(a) else _times(b, a, True)


def _product(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 2 or not (_is_sparse(args[0]) or _is_sparse(args[1])):
        return function(*args, **kwargs)
    return _either_way(*_autocast(function, args))


def _with_bias(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 3 or not (_is_sparse(args[1]) or _is_sparse(args[2])) or {*kwargs} - {"alpha", "beta"}:
        return function(*args, **kwargs)
    bias, a, b = _autocast(function, args)
    product, beta = _either_way(a, b) * kwargs.get("alpha", 1), kwargs.get("beta", 1)
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


for _function in PRODUCTS:
    override(_function)(functools.partial(_product, _function))
for _function in WITH_BIAS:  # type: ignore[assignment]
    override(_function)(functools.partial(_with_bias, _function))
