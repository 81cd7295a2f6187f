"""torch_scatter's functions on split tensors against its own kernels. It has no wheel, so they skip without it."""

import importlib.util

import pytest
import torch
from harness import CUTS, Input, assert_same, check, cut_up, mesh_of

import domain_parallel as dp

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_scatter"), reason="torch_scatter is not installed")

ROWS = 23
GROUPS = torch.tensor([(7 * row + row // 5) % 6 * 2 for row in range(ROWS)])  # the odd groups are empty
OFFSETS = torch.tensor([2, 2, 5, 6, 6, 14, 19, 21])  # the first rows and the last lie in no segment


def rough(x):
    """With ties and zeros."""
    return x + (x.round() - x).detach() * (x > 0)


def run_reductions(reduce, cut, is_index_split):
    import torch_scatter as ts

    def program(x):
        def index(values, dim=0):
            return cut_up(values, (dim,), cut) if is_index_split and isinstance(x, dp.ShardTensor) else values

        scatter, x = getattr(ts, f"scatter_{reduce}"), rough(x)
        results = [scatter(x, index(GROUPS), 1), scatter(x, index(GROUPS), -2, dim_size=14)]
        results.append(scatter(x, index(torch.stack([GROUPS, GROUPS.flip(0)]), 1), 1))
        results.append(scatter(x, index(GROUPS), 1, x.new_ones(2, 11, 3).detach()))
        if reduce != "mul":
            coo, csr = getattr(ts, f"segment_{reduce}_coo"), getattr(ts, f"segment_{reduce}_csr")
            ordered, offsets = GROUPS.sort().values, torch.stack([OFFSETS, OFFSETS.flip(0).neg() + ROWS])
            results += [coo(x[0], index(ordered)), coo(x, index(ordered.repeat(2, 1), 1), dim_size=12)]
            # Their gradient of a row outside all segments is uninitialised.
            if reduce in ("sum", "mean"):
                offsets[:, 0], offsets[:, -1] = 0, ROWS
            results += [csr(x[0], index(offsets[0])), csr(x, index(offsets, 1)), csr(x.detach()[1], index(OFFSETS))]
        return results

    with dp.deferred(mesh_of(**CUTS[cut][0])):  # their sums start from torch.zeros
        check(program, [Input((2, ROWS, 3), (1, 0))], cut)


@pytest.mark.parametrize("is_index_split", [False, True])
@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "mul", "min", "max"])
def test_reductions(ranks, reduce, cut, is_index_split):
    ranks.run(run_reductions, reduce, cut, is_index_split)


def run_others(cut):
    import torch_scatter as ts

    def program(x, table):
        composites = ts.scatter_softmax, ts.scatter_log_softmax, ts.scatter_std
        offsets = torch.tensor([0, 0, 4, 9, 9, 10, 16, 20, 20, 21, 22, 23])
        gathered = ts.gather_coo(table, GROUPS.sort().values), ts.gather_csr(table, offsets)
        return [function(x, GROUPS // 2, 0) for function in composites], gathered

    with dp.deferred(mesh_of(**CUTS[cut][0])):
        check(program, [Input((ROWS, 4), (0, 1)), Input((11, 4), (0, 1))], cut)
    values = torch.randn(ROWS).index_fill(0, torch.tensor([0, 3, 4]), torch.nan)
    for found, expected in zip(ts.scatter_max(cut_up(values, (0,), cut), GROUPS), ts.scatter_max(values, GROUPS)):
        assert_same(found, expected)


@pytest.mark.parametrize("cut", ["thin", "grid"])
def test_gathers_composites_and_nans(ranks, cut):
    ranks.run(run_others, cut)
