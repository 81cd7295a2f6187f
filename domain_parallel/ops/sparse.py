"""A sparse matrix times split rows, written as message passing: only the rows that are needed travel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..autograd.torch_function import override

Tensor = torch.Tensor

PRODUCTS = torch.sparse.mm, torch.spmm, torch.mm, torch.mv, torch.matmul
PRODUCTS += Tensor.mm, Tensor.mv, Tensor.matmul, Tensor.__matmul__  # type: ignore[assignment]


def _product(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 2 or not isinstance(args[0], Tensor) or args[0].layout == torch.strided:
        return function(*args, **kwargs)
    matrix, x = args[0].to_sparse_coo().coalesce(), args[1]
    if matrix.ndim != 2 or matrix.dense_dim() or x.ndim not in (1, 2) or len(x) != matrix.shape[1]:
        raise RuntimeError(f"a sparse {tuple(matrix.shape)} cannot multiply a ShardTensor of shape {tuple(x.shape)}")
    if matrix.dtype != x.dtype:
        raise RuntimeError(f"a sparse matrix of {matrix.dtype} cannot multiply a ShardTensor of {x.dtype}")
    (rows, columns), weights = matrix.indices(), matrix.values().view(-1, *[1] * (x.ndim - 1))
    return x.new_zeros(len(matrix), *x.shape[1:]).index_add(0, rows, x.index_select(0, columns) * weights)


for _function in PRODUCTS:
    override(_function)(functools.partial(_product, _function))
