"""Ops that work on the last dims of their operands, and take all dims before those for a batch.

A table gives the number of such core dims, as a signature does for NumPy's generalised ufuncs. One kernel then runs
on each rank's part of the batch. A cut of a core dim moves to a dim of the batch, if there is one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..comm.reductions import start_all_reduce
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.fallback import fallback
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, rule
from ..layout.propagation import Labels
from ..tensor.spec import Spec
from ..tensor.storage import ShardStorage
from .common import aten, broadcast, is_split, whole_of

Tensor = torch.Tensor


class Signature(NamedTuple):
    """The number of core dims of each tensor operand and of each result."""

    operands: tuple[int, ...]
    results: tuple[int, ...]
    may_raise: bool = False  # its kernel complains of some values by itself, and not through a result


def _of_solve(call: Call) -> Signature:
    a, b = call.specs
    right = 1 if b.ndim == 1 or b.shape == a.shape[:-1] else 2
    return Signature((2, right), (right, 2, 1, 0))


def _of_search(call: Call) -> Signature:
    table, values, *sorter = call.specs
    if table.ndim == 1:
        return Signature((1, 0, *[1] * len(sorter)), (0,), bool(sorter))
    return Signature((1,) * len(call.specs), (1,), bool(sorter))


SIGNATURES: dict[private.Op, Signature | Callable[[Call], Signature]] = {
    aten.linalg_cholesky_ex.default: Signature((2,), (2, 0)),
    aten.cholesky_inverse.default: Signature((2,), (2,), True),
    aten.cholesky_solve.default: Signature((2, 2), (2,)),
    aten.linalg_inv_ex.default: Signature((2,), (2, 0)),
    aten._linalg_det.default: Signature((2,), (0, 2, 1)),
    aten._linalg_slogdet.default: Signature((2,), (0, 0, 2, 1)),
    aten._linalg_solve_ex.default: _of_solve,
    aten.linalg_solve_triangular.default: Signature((2, 2), (2,)),
    aten.triangular_solve.default: Signature((2, 2), (2, 2)),
    aten.linalg_lu_factor_ex.default: Signature((2,), (2, 1, 0)),
    aten.linalg_lu.default: Signature((2,), (2, 2, 2)),
    aten.linalg_lu_solve.default: Signature((2, 1, 2), (2,), True),
    aten.lu_unpack.default: Signature((2, 1), (2, 2, 2), True),
    aten.linalg_ldl_factor_ex.default: Signature((2,), (2, 1, 0)),
    aten.linalg_ldl_solve.default: Signature((2, 1, 2), (2,), True),
    aten.linalg_qr.default: Signature((2,), (2, 2)),
    aten.linalg_householder_product.default: Signature((2, 1), (2,)),
    aten.ormqr.default: Signature((2, 1, 2), (2,)),
    aten._linalg_eigh.default: Signature((2,), (1, 2), True),
    aten.linalg_eig.default: Signature((2,), (1, 2), True),
    aten._linalg_eigvals.default: Signature((2,), (1,), True),
    aten._linalg_svd.default: Signature((2,), (2, 1, 2), True),
    aten.linalg_pinv.atol_rtol_tensor: lambda call: Signature((2, *[0] * (len(call.specs) - 1)), (2,), True),
    aten.linalg_matrix_exp.default: Signature((2,), (2,)),
    aten.searchsorted.Tensor: _of_search,
    aten.bucketize.Tensor: Signature((0, 1), (0,)),
    aten.isin.Tensor_Tensor: lambda call: Signature((0, call.specs[1].ndim), (0,)),
    aten.isin.Tensor_Scalar: Signature((0,), (0,)),
}
if hasattr(aten, "cholesky"):  # torch 2.14 has removed it
    SIGNATURES[aten.cholesky.default] = Signature((2,), (2,), True)


def _with_full_batch(op: private.Op, signature: Signature, batch_dims: int) -> private.Function:
    """`solve` takes a matrix for a batch of vectors if the shapes allow it, which a piece's may by chance."""
    if op is not aten._linalg_solve_ex.default or signature.operands[1] == 1:
        return op
    return lambda a, b, **options: op(a, b[(None,) * (batch_dims + 2 - b.ndim)], **options)


def _raising_everywhere(call: Call, plan_with: Callable[[private.Function], OpPlan], op: private.Function) -> OpPlan:
    """A kernel's error would leave the other ranks waiting. Torch's kernel waits for a GPU anyway, to look for one."""
    failures: list[RuntimeError] = []

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            failures.append(error)
            raise

    plan, mesh = plan_with(kernel), call.mesh

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        failures.clear()
        try:
            results = plan(args, kwargs, values)
        except RuntimeError:
            if not failures:
                raise
        failed = torch.full((), bool(failures), device=mesh.device)
        if not mesh.outside and start_all_reduce(mesh, failed, tuple(range(len(mesh.shape))), "max")():
            cause = failures.pop() if failures else "see the rank that holds it"
            raise torch.linalg.LinAlgError(f"{call.op} fails on a matrix of a split batch: {cause}")
        return results

    return run


@rule(*SIGNATURES)
def batched(call: Call, *args: Any, **kwargs: Any) -> OpPlan | None:
    if not is_split(call) or any(0 in spec.shape for spec in call.specs):
        return None
    entry = SIGNATURES[call.op]
    forms, signature = call.results, entry if isinstance(entry, Signature) else entry(call)
    batches = [spec.shape[: spec.ndim - core] for spec, core in zip(call.specs, signature.operands, strict=True)]
    batch = tuple(torch.broadcast_shapes(*batches))
    inputs = [(*broadcast(own, batch), *[None] * core) for own, core in zip(batches, signature.operands, strict=True)]
    outputs: list[Labels] = []
    for form, core in zip(forms, signature.results, strict=True):
        assert form is not None
        if form.shape == (0,):  # it was not asked for
            outputs.append((None,))
        elif form.shape[: len(form.shape) - core] == batch:
            outputs.append((*range(len(batch)), *[None] * core))
        else:  # the factors of one matrix for the whole batch
            return None
    kernel = _with_full_batch(call.op, signature, len(batch))

    def plan_with(kernel: private.Function) -> OpPlan:
        return einsum_rule(call, inputs, outputs, kernel=kernel)

    is_pending = any(spec.layout.partial for spec in call.specs)  # then the op is dispatched again
    if (signature.may_raise or kwargs.get("check_errors")) and not is_pending:
        return _raising_everywhere(call, plan_with, kernel)
    return plan_with(kernel)


@rule(aten._linalg_check_errors.default)
def check_errors(call: Call, info: Spec, *args: Any, **kwargs: Any) -> OpPlan:
    """Only a failure gathers the codes, so that torch's message can name the matrix."""
    if call.mesh.outside:
        return lambda *_: None

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> None:
        if whole_of(args[0].any(), call.mesh):
            call.op(whole_of(args[0], call.mesh), *args[1:], **kwargs)

    return run if is_split(call) else fallback(call)
