"""Torch's own op database on uneven cuts. `python tests/op_database.py` runs all of it and writes docs/op-table.md.

The tests read that page back: an op that it lists under "stays split" must still do so.
"""

import collections
import functools
import itertools
import re
import warnings
from pathlib import Path

import machine
import torch
from harness import cut_up, whole
from pool import Pool
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import domain_parallel as dp
from domain_parallel import errors

SPLIT, GATHERS, REFUSED, WRONG, UNTESTED = "stays split", "gathers", "refused", "wrong", "not comparable"
BATCH = "needs a batch"
ORDER = [UNTESTED, SPLIT, BATCH, GATHERS, REFUSED, WRONG]
TABLE = Path(__file__).parents[1] / "docs" / "op-table.md"
SAMPLES = 4  # of each op, for the table
COPIES = 8  # of a sample that is enlarged
# Their values are random or undefined, so only shapes and dtypes are compared.
UNDEFINED = re.compile("empty|rand|dropout|bernoulli|uniform|normal\\b|cauchy|exponential|geometric|multinomial|rrelu")


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supported_dtypes("cpu") and "jiterator" not in op.name}


def _evaluate(op, args, kwargs):
    leaves = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    torch.manual_seed(0)
    outputs = tree_leaves(op(*args, **kwargs))
    tracked = [o for o in outputs if isinstance(o, torch.Tensor) and o.requires_grad]
    real = [torch.view_as_real(o.resolve_conj()) if o.is_complex() else o for o in tracked]
    if real:
        sum((o * (o.detach() + 0.3).cos()).sum() for o in real).backward()
    return [*outputs, *(leaf.grad for leaf in leaves)]


def _copy(tensor, dim=None, cut=None):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    if cut and copy.ndim:
        copy = cut_up(copy, (dim % copy.ndim, (dim + 1) % copy.ndim)[: copy.ndim], cut)
    return copy.requires_grad_(tensor.requires_grad)


def _tensors(sample):
    return [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]


def _samples(op):
    """The table's samples with their numbers, the largest first."""
    dtypes = op.supported_dtypes("cpu")
    dtype = next(
        dtype for dtype in (torch.float64, torch.complex128, torch.int64, *sorted(dtypes, key=str)) if dtype in dtypes
    )
    tracked = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs(machine.device(), dtype, requires_grad=tracked), 200))
    chosen = [((s.input, *s.args), s.kwargs) for s in samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES]]
    return sorted(enumerate(chosen), key=lambda entry: -sum(tensor.numel() for tensor in _tensors(entry[1])))


def _differs(got, expected, values):
    try:
        if not isinstance(expected, torch.Tensor):
            assert got == expected or not values or expected != expected
        elif values:
            tolerance = 0 if expected.element_size() == 1 else 1e-5
            torch.testing.assert_close(got, expected, equal_nan=True, rtol=tolerance, atol=tolerance)
        else:
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:200] or "differs"
    return None


def _expected(op, sample):
    """One process's results, or None if it fails too or gives a sparse result."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _evaluate(op, *tree_map(_copy, sample))
        except (RuntimeError, TypeError, AssertionError, ValueError, IndexError):
            return None


def _on_all_cuts(name, number, sample, expected):
    """The verdict on one sample, cut along each dim of its first operand in turn."""
    # Attention's dropout is the last positional scalar of multi_head_attention_forward.
    random = UNDEFINED.search(name) or sample[1].get("dropout_p") or ("multi_head" in name and sample[0][10])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        errors._warned.clear()
        for dim in range(max(_tensors(sample)[0].ndim, 1)):
            cut = ("thin", "grid")[(number + dim) % 2]
            try:
                found = _evaluate(database()[name], *tree_map(functools.partial(_copy, dim=dim, cut=cut), sample))
            except (ValueError, RuntimeError, TypeError, IndexError, AssertionError) as error:
                return REFUSED, " ".join(str(error).split())[:200]
            for got, reference in zip([whole(result) for result in found], expected, strict=True):
                if problem := _differs(got, reference, not random):
                    return WRONG, f"sample {number}, dim {dim}, cut {cut}: {problem}"
    return GATHERS if any(warning.category is dp.GatherWarning for warning in caught) else SPLIT, ""


def _repeated(tensor, dim):
    """Copies along `dim`, or along a new first dim if that is None. They differ, unless they are integers or bytes."""
    inexact = (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1
    copies = [tensor.detach() * (1 + at / COPIES) if inexact else tensor for at in range(COPIES)]
    return (torch.stack(copies) if dim is None else torch.cat(copies, dim)).requires_grad_(tensor.requires_grad)


def _enlarged(sample):
    """The sample with a new first dim on all operands, or on the first; or with one dim of the first longer."""
    first, *others = _tensors(sample)
    if others:
        yield tree_map_only(torch.Tensor, lambda tensor: _repeated(tensor, None), sample)
    for dim in (None, *range(first.ndim)):
        yield tree_map(lambda leaf, dim=dim: _repeated(leaf, dim) if leaf is first else leaf, sample)


def _is_valid(op, sample):
    """Whether the meta kernel, if any, takes these shapes. Some real kernels check none, and write out of bounds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("meta"), sample)
        try:
            op(*args, **kwargs)
        except (RuntimeError, TypeError, AssertionError, ValueError, IndexError) as error:
            return isinstance(error, NotImplementedError)
    return True


def _with_batch(name, number, sample, small):
    """The verdict on a sample that gathers, from those enlargements that the op takes for a batch.

    It does if its first result grows as the sample did. A wrong value counts; a refusal only leaves it at "gathers".
    """
    for larger in _enlarged(sample):
        expected = _is_valid(database()[name], larger) and _expected(database()[name], larger)
        if expected and torch.is_tensor(small[0]) and expected[0].numel() == COPIES * small[0].numel() > 0:
            verdict, detail = _on_all_cuts(name, number, larger, expected)
            if verdict in (SPLIT, WRONG):
                return (BATCH, "") if verdict == SPLIT else (WRONG, f"enlarged {detail}")
    return GATHERS, ""


def judge(name, count):
    """On the ranks: the worst verdict on one op, from `count` samples."""
    op, verdict = database()[name], UNTESTED
    for number, sample in _samples(op):
        tensors = _tensors(sample)
        if not tensors or any(tensor.layout != torch.strided for tensor in tensors):
            continue
        if (expected := _expected(op, sample)) is None:
            continue
        found, detail = _on_all_cuts(name, number, sample, expected)
        if found == GATHERS and verdict != GATHERS:
            found, detail = _with_batch(name, number, sample, expected)
        if detail:
            return found, detail
        verdict = max(verdict, found, key=ORDER.index)
        if not (count := count - 1):
            break
    return verdict, ""


def names():
    return list(database())


def listed_as_split():
    row = next(line for line in TABLE.read_text().splitlines() if line.startswith(f"| {SPLIT} |"))
    return re.findall("`([^`]+)`", row)


def sweep(ranks, chosen, count):
    for name in chosen:
        yield name, *max(ranks.run(judge, name, count), key=lambda result: ORDER.index(result[0]))


def main():
    ranks, by_verdict = Pool(4), collections.defaultdict(list)
    for name, verdict, detail in sweep(ranks, ranks.run(names)[0], SAMPLES):
        by_verdict[verdict].append(name)
        if detail:
            print(verdict, name, detail, flush=True)
    ranks.close()
    verdicts = ORDER[1:]
    lines = [
        "# Which ops stay split",
        "",
        f"`make op-table` writes this page. It runs torch {torch.__version__}'s op database on four CPU ranks:",
        f"up to {SAMPLES} samples of each op, with all operands cut unevenly along each dim in turn, on a line with an",
        "empty rank and on 2 x 2 ranks. Values and gradients are compared with one process; for random ops, shapes",
        f"and dtypes. Left out: {len(by_verdict[UNTESTED])} entries without a dense sample to compare.",
        "",
        "A sample that gathers, in either pass, may only be too small: a single matrix has no other dim to move a cut",
        f"to. So it is repeated {COPIES} times, along a new or an existing dim for which the result grows alike, and",
        f'run again on all cuts. An op counts under "{BATCH}" if every such sample then stays split, with the right',
        'values and gradients, and under "gathers" if one does not. An op that needs a batch still gathers a single',
        "matrix, however large.",
        "",
        '`make test-slow` fails if an op under "stays split" gathers on one of its two largest samples.',
        "",
        "| Verdict | Ops | Names |",
        "|---|---|---|",
        *(f"| {v} | {len(by_verdict[v])} | {', '.join(f'`{n}`' for n in sorted(by_verdict[v]))} |" for v in verdicts),
    ]
    TABLE.write_text("\n".join(lines) + "\n")
    return bool(by_verdict[WRONG])


if __name__ == "__main__":
    import op_database  # so that the ranks find `judge` under a module's name

    raise SystemExit(op_database.main())
