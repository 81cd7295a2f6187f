"""Products with a sparse matrix, written as message passing: only the rows that are needed travel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..autograd.grad_reducer import plain_operand
from ..autograd.torch_function import override

Tensor = torch.Tensor

PRODUCTS = torch.sparse.mm, torch.spmm, torch.mm, torch.mv, torch.matmul
PRODUCTS += Tensor.mm, Tensor.mv, Tensor.matmul, Tensor.__matmul__  # type: ignore[assignment]
WITH_BIAS = torch.sparse.addmm, torch.addmm, torch.addmv, Tensor.addmm, Tensor.addmv


def _is_sparse(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.layout != torch.strided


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


def _product(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 2 or not (_is_sparse(args[0]) or _is_sparse(args[1])):
        return function(*args, **kwargs)
    return _times(args[0], args[1], False) if _is_sparse(args[0]) else _times(args[1], args[0], True)


def _with_bias(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 3 or not (_is_sparse(args[1]) or _is_sparse(args[2])) or {*kwargs} - {"alpha", "beta"}:
        return function(*args, **kwargs)
    product, beta = _product(torch.matmul, *args[1:]) * kwargs.get("alpha", 1), kwargs.get("beta", 1)
    return product if beta == 0 else torch.add(product, args[0], alpha=beta)


for _function in PRODUCTS:
    override(_function)(functools.partial(_product, _function))
for _function in WITH_BIAS:  # type: ignore[assignment]
    override(_function)(functools.partial(_with_bias, _function))
