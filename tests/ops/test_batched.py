"""Ops that take a cut dim for a batch, and those that are a line of others."""

import pytest
import torch
from harness import Input, assert_same, check, cut_up, mesh_of
from pool import on_ranks
from torch import linalg

import domain_parallel as dp
from domain_parallel.comm import traffic


def positive(a):
    return a @ a.mT + torch.eye(3)


TABLE = torch.tensor([-1.0, 0, 0.5, 2], dtype=torch.float64)
PROGRAMS = {
    "inverse": lambda a: (linalg.inv(positive(a)), linalg.pinv(a), linalg.matrix_exp(a / 4)),
    "determinant": lambda a: (linalg.det(a), *linalg.slogdet(a)),
    "solve": lambda a: (linalg.solve(positive(a), a[..., 0]), linalg.solve(positive(a), a[..., :2])),
    "solve for one matrix": lambda a: linalg.solve(positive(a[:, 0]), torch.arange(9.0).double().view(3, 3)),
    "cholesky": lambda a: torch.cholesky_solve(a, linalg.cholesky(positive(a))),
    "factors": lambda a: (*linalg.qr(a), *linalg.lu(a), linalg.solve_triangular(positive(a), a, upper=True)),
    "spectra": lambda a: (linalg.eigh(positive(a))[1].square(), linalg.eigvalsh(positive(a)), linalg.svdvals(a)),
    "searches": lambda a: (a * torch.bucketize(a, TABLE), torch.searchsorted(TABLE, a), torch.isin(a.round(), TABLE)),
    "selections": lambda a: (a.masked_select(a[..., :1] > 0), (a > 1).nonzero(), *torch.where(a[..., 0, 0] > 9)),
    "copies": lambda a: (
        torch.permute_copy(a, (1, 0, 3, 2)),
        a.slice_scatter(a[1:5] * 2, 0, 3, 7),
        2 - a.renorm(2, 1, 5),
    ),
    "diagonals": lambda a: (a[..., 0].diag_embed(), a[..., 0].diag_embed(-1, 0, 2), a[..., 0].diag_embed(2, -1, -2)),
}
ADJACENCY = (torch.arange(5 * 9).view(5, 9) % 4 == 0) * torch.arange(9.0).double()
OFFSETS = torch.tensor([1, 3, 3, 8])
PROGRAMS |= {
    "sort": lambda a: (*a.flatten().sort(), *a.flatten().round().sort(stable=True, descending=True)),
    "sort of ties": lambda a: (a > 9).flatten().argsort(stable=True),
    "unique": lambda a: (*a.detach().round().unique(True, True, True), a.long().unique()),
    "runs": lambda a: (a > 0).unique_consecutive(return_inverse=True, return_counts=True),
    "repeats": lambda a: a.repeat_interleave(a[:, 0, 0, 0].detach().abs().mul(2).long(), 0),
    "segments": lambda a: [torch.segment_reduce(a, name, offsets=OFFSETS) for name in ("sum", "mean")],
    "lengths": lambda a: torch.segment_reduce(a, "sum", lengths=torch.tensor([4, 0, 5])),
    "sparse": lambda a: (torch.sparse.mm(ADJACENCY.to_sparse(), a[..., 0, 0]), ADJACENCY.to_sparse_csr() @ a[:, 0, 0]),
}


@pytest.mark.parametrize("cut", ["thin", "grid"])
@on_ranks
def test_they_stay_split(cut):
    for name, program in PROGRAMS.items():
        try:
            check(program, [Input((9, 6, 3, 3), (0, 1))], cut)
        except Exception as error:
            error.add_note(name)
            raise


@on_ranks
def test_a_cut_through_the_matrices_moves_to_the_batch():
    check(PROGRAMS["determinant"], [Input((9, 6, 3, 3), (2, 3))], "grid")


@on_ranks
def test_a_bad_matrix_raises_on_every_rank():
    whole = torch.eye(3).repeat(9, 1, 1)
    whole[7] = 0
    with dp.strict():
        with pytest.raises(linalg.LinAlgError, match="Batch element 7"):
            linalg.inv(cut_up(whole, (0,), "thin"))
        with pytest.raises(linalg.LinAlgError, match="split batch"):
            linalg.svdvals(cut_up(whole / whole.amax((1, 2), keepdim=True), (0,), "thin"))
        assert_same(linalg.inv_ex(cut_up(whole, (0,), "thin")).info, linalg.inv_ex(whole).info)


@on_ranks
def test_a_sort_orders_nans_and_zeros_as_torch_does_and_sends_ties_nowhere():
    for values in (torch.tensor([0.0, torch.nan, -0.0, -torch.inf, 1, -torch.nan] * 9), torch.tensor([2.0, 1])):
        for descending in (False, True):
            found = cut_up(values, (0,), "thin").sort(stable=True, descending=descending)
            for got, expected in zip(found, values.sort(stable=True, descending=descending)):
                assert_same(got, expected)
    ties = dp.shard(torch.zeros(40_000), mesh_of(4), 0)
    with traffic() as sent:
        ties.sort()
    assert sent.received < 40_000


@on_ranks
def test_an_lstm_in_float32_stays_split():
    series = Input((9, 5, 3), (0,), dtype=torch.float32)
    check(torch.nn.LSTM(3, 4, batch_first=True), [series], "thin", rtol=1e-4, atol=1e-5)
