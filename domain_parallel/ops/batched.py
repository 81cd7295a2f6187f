"""Ops that work on the last dims of their operands, and take all dims before those for a batch.

A table gives the number of such core dims, as a signature does for NumPy's generalised ufuncs. One kernel then runs
on each rank's part of the batch. A cut of a core dim moves to a dim of the batch, if there is one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._torch import private
from ..comm.mesh import is_playing
from ..comm.reductions import start_all_reduce
from ..devices import is_cpu
from ..dispatch import saved_specs
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.fallback import fallback
from ..dispatch.plans import decomposed
from ..dispatch.registry import Args, Call, Kwargs, OpPlan, rule, substitute
from ..layout.cut import Shape
from ..layout.propagation import Labels
from ..tensor.spec import Spec, TensorMeta
from ..tensor.storage import ShardStorage
from .common import aten, broadcast, is_split, labels, whole_of

Tensor = torch.Tensor


class Signature(NamedTuple):
    """What a table says of an op. The batch of its results is that of all operands together."""

    cores: tuple[int, ...]  # the number of core dims of each tensor operand
    raises: str = ""  # where its kernel complains of some values by itself, and not through a result
    columns: int | None = None  # the operand whose columns are right-hand sides, and so a batch too


ALWAYS, ON_CPU = "always", "on the CPU"


def _of_solve(call: Call) -> Signature:
    a, b = call.specs
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return Signature((2, 1 if is_vector else 2), ALWAYS if call.op is aten.linalg_lstsq.default else "")


def _of_search(call: Call) -> Signature:
    table, values, *sorter = call.specs
    return Signature((1, int(table.ndim > 1), *[1] * len(sorter)), ALWAYS if sorter else "")


SIGNATURES: dict[private.Op, Signature | Callable[[Call], Signature]] = {
    aten.linalg_cholesky_ex.default: Signature((2,)),
    aten.cholesky_inverse.default: Signature((2,), ALWAYS),
    aten.cholesky_solve.default: Signature((2, 2), columns=0),
    aten.linalg_inv_ex.default: Signature((2,)),
    aten._linalg_det.default: Signature((2,)),
    aten._linalg_slogdet.default: Signature((2,)),
    aten._linalg_solve_ex.default: _of_solve,
    aten.linalg_lstsq.default: _of_solve,
    aten.linalg_solve_triangular.default: Signature((2, 2), columns=1),
    aten.triangular_solve.default: Signature((2, 2)),
    aten.linalg_lu_factor_ex.default: Signature((2,)),
    aten.linalg_lu.default: Signature((2,)),
    aten.linalg_lu_solve.default: Signature((2, 1, 2), ON_CPU, columns=2),
    aten.lu_unpack.default: Signature((2, 1), ON_CPU),
    aten.linalg_ldl_factor_ex.default: Signature((2,)),
    aten.linalg_ldl_solve.default: Signature((2, 1, 2), ON_CPU, columns=2),
    aten.linalg_qr.default: Signature((2,)),
    aten.geqrf.default: Signature((2,)),
    aten.linalg_householder_product.default: Signature((2, 1)),
    aten.ormqr.default: Signature((2, 1, 2), columns=2),
    aten._linalg_eigh.default: Signature((2,), ALWAYS),
    aten.linalg_eig.default: Signature((2,), ALWAYS),
    aten._linalg_eigvals.default: Signature((2,), ALWAYS),
    aten._linalg_svd.default: Signature((2,), ALWAYS),
    aten.linalg_pinv.atol_rtol_tensor: lambda call: Signature((2, *[0] * (len(call.specs) - 1)), ALWAYS),
    aten.linalg_matrix_exp.default: Signature((2,)),
    aten.searchsorted.Tensor: _of_search,
    aten.bucketize.Tensor: Signature((0, 1)),
    aten.isin.Tensor_Tensor: lambda call: Signature((0, call.specs[1].ndim)),
    aten.isin.Tensor_Scalar: Signature((0,)),
}
if hasattr(aten, "cholesky"):  # torch 2.14 has removed it
    SIGNATURES[aten.cholesky.default] = Signature((2,), ALWAYS)
WITHOUT_META_KERNEL = aten.geqrf.default, aten.linalg_lstsq.default
SEARCHES = {aten.searchsorted.Tensor: 0, aten.bucketize.Tensor: 1, aten.isin.Tensor_Tensor: 1}  # where the table is


def _forms_by_example(call: Call, cores: tuple[int, ...], batch: Shape) -> list[TensorMeta | None]:
    """The forms of the results, from the real kernel's on a batch of one matrix of full rank."""

    def example(spec: Spec, core: int) -> Tensor:
        shape = spec.shape[spec.ndim - core :]
        matrix = torch.eye(shape[0], math.prod(shape[1:]), dtype=spec.dtype, device=spec.form.device)
        return matrix.view(*[1] * (spec.ndim - core), *shape)

    args, kwargs = substitute(call.args, call.kwargs, map(example, call.specs, cores), Spec)
    results = call.op(*args, **kwargs)
    shapes = ((*batch, *result.shape[len(batch) :]) if result.numel() else (0,) for result in results)
    return [TensorMeta.contiguous(shape, result.dtype, result.device) for shape, result in zip(shapes, results)]


def _solve_with_shared_factors(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    """Where one matrix serves many right-hand sides, its factors are not cut as the solution is."""
    lu, pivots, info = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    return torch.linalg.lu_solve(lu, pivots, b, left=left), lu, pivots, info


def _in_split_table(call: Call) -> OpPlan | None:
    """A search for a few values in a long table: each rank searches its own part."""
    at = SEARCHES[call.op]
    (table, values), is_test = (call.specs[at], call.specs[1 - at]), call.op is aten.isin.Tensor_Tensor
    is_vector = is_test or (table.ndim == 1 and len(call.specs) == 2)
    if not (is_vector and table.layout.is_spread and table.layout.numel > values.layout.numel):
        return None
    names, others = labels(values.ndim), tuple(range(values.ndim, values.ndim + table.ndim))
    reduction = "sum" if not is_test else "min" if call.kwargs.get("invert") else "max"
    return einsum_rule(call, [names, others] if at else [others, names], [names], reduction=reduction)


def _with_full_batch(op: private.Op, signature: Signature, batch_dims: int) -> private.Function:
    """`solve` takes a matrix for a batch of vectors if the shapes allow it, which a piece's may by chance."""
    if op is not aten._linalg_solve_ex.default or signature.cores[1] == 1:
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
        anywhere = failed if mesh.outside else start_all_reduce(mesh, failed, tuple(range(len(mesh.shape))), "max")()
        if not is_playing() and anywhere:
            cause = failures.pop() if failures else "see the rank that holds it"
            raise torch.linalg.LinAlgError(f"{call.op} fails on a matrix of a split batch: {cause}")
        return results

    return run


@rule(*SIGNATURES)
def batched(call: Call, *args: Any, **kwargs: Any) -> OpPlan | None:
    if not is_split(call) or any(0 in spec.shape for spec in call.specs):
        return None
    entry = SIGNATURES[call.op]
    signature = entry if isinstance(entry, Signature) else entry(call)
    if any(spec.ndim < core for spec, core in zip(call.specs, signature.cores, strict=True)):
        return None
    if call.op in SEARCHES and (search := _in_split_table(call)):
        return search
    batches = [spec.shape[: spec.ndim - core] for spec, core in zip(call.specs, signature.cores, strict=True)]
    batch = tuple(torch.broadcast_shapes(*batches))
    if call.op in WITHOUT_META_KERNEL:
        has_residuals_by_rank = kwargs.get("driver") in ("gelsd", "gelss") and args[0].shape[-2] > args[0].shape[-1]
        # Ranks and singular values have the batch of the matrices, and a piece may pass for vectors by chance.
        is_broadcast = batches[0] != batch or len(batches[-1]) != len(batch)
        if not batch or has_residuals_by_rank or is_broadcast:
            return None
        call.assume(_forms_by_example(call, signature.cores, batch))
    if call.op is aten._linalg_solve_ex.default and signature.cores[1] == 2 and (batches[0] != batch or not batch):
        return decomposed(call, _solve_with_shared_factors)
    if not batch and signature.columns is None:
        return None
    inputs = [(*broadcast(own, batch), *[None] * core) for own, core in zip(batches, signature.cores, strict=True)]
    outputs: list[Labels] = []
    for form in call.results:
        assert form is not None  # an empty one was not asked for
        outputs.append((None,) if form.shape == (0,) else labels(len(form.shape), range(len(batch), len(form.shape))))
    if (at := signature.columns) is not None:
        columns = (None, len(batch))[:: 1 if private.bind(call.op, args, kwargs).get("left", True) else -1]
        inputs[at], outputs[0] = (*inputs[at][:-2], *columns), (*outputs[0][:-2], *columns)
    kernel = _with_full_batch(call.op, signature, len(batch))

    def plan_with(kernel: private.Function) -> OpPlan:
        return einsum_rule(call, inputs, outputs, kernel=kernel)

    is_pending = any(spec.layout.partial for spec in call.specs)  # then the op is dispatched again
    checks_pivots = is_cpu(call.mesh.device) and not saved_specs.in_derivative()  # there they are torch's own
    raises = signature.raises == ALWAYS or (signature.raises == ON_CPU and checks_pivots)
    if (raises or kwargs.get("check_errors")) and not is_pending:
        return _raising_everywhere(call, plan_with, kernel)
    return plan_with(kernel)


@rule(aten._linalg_check_errors.default)
def check_errors(call: Call, info: Spec, *args: Any, **kwargs: Any) -> OpPlan:
    """Only a failure gathers the codes, so that torch's message can name the matrix."""
    if call.mesh.outside:
        return lambda *_: None

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> None:
        anywhere = whole_of(args[0].any(), call.mesh)
        if not is_playing() and anywhere:
            call.op(whole_of(args[0], call.mesh), *args[1:], **kwargs)

    return run if is_split(call) else fallback(call)


@rule(aten._trilinear.default)
def trilinear(call: Call, *args: Any) -> OpPlan | None:
    """The product behind `bilinear` and its derivatives. Each operand lacks some dims, and some are summed over."""
    *lacking, summed = args[3:7]
    count = call.specs[0].ndim + len(lacking[0])
    *inputs, output = (
        tuple(d for d in range(count) if d not in {n % count for n in dims}) for dims in (*lacking, summed)
    )
    sizes = {
        pair for names, spec in zip(inputs, call.specs, strict=True) for pair in zip(names, spec.shape, strict=True)
    }
    return einsum_rule(call, inputs, [output]) if len(sizes) == len(dict(sizes)) else None
