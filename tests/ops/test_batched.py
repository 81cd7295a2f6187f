"""Ops that take a cut dim for a batch, and those that are a line of others."""

import pytest
import torch
import torch.nn.functional as F
from harness import Input, assert_same, check, cut_up, largest_tensor, mesh_of, whole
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

MATRIX = torch.tensor([[2.0, 1, 0], [-1, 3, 0.5], [0.3, 0, 1]], dtype=torch.float64)
EDGES = torch.tensor([[0, 0, 3, 4, 4], [8, 2, 2, 0, 5]])


def with_nans(a):
    return a.masked_fill(a > 2, torch.nan)


def bags(a):
    index, table = a[:, :, 0, 0].detach().abs().mul(3).long() % 9, a[:, :, 1, 1]
    options = {"offsets": OFFSETS - 1, "padding_idx": 2}
    return (
        [F.embedding_bag(index, table, mode=mode) for mode in ("sum", "mean", "max")],
        [F.embedding_bag(index.flatten(), table.round() + table / 9, mode=mode, **options) for mode in ("mean", "max")],
        F.embedding_bag(index, MATRIX.repeat(3, 1), mode="sum", per_sample_weights=table),
    )


def learned_edges(a):
    weights = whole(a.sum((0, 2, 3)))[:5]
    return torch.sparse.mm(torch.sparse_coo_tensor(EDGES, weights, (5, 9), check_invariants=True), a[..., 0, 0])


def written(a):
    a = a.clone().cumprod_(0).clone()
    a[..., 0, 0].triu_(1).diagonal(-2).mul_(3)
    return a.masked_scatter_(a[..., :1] > 0, (a * 1).cos())


PROGRAMS |= {
    "one matrix for all": lambda a: (linalg.solve(MATRIX, a), linalg.solve(positive(a.mean(0)), a, left=False)),
    "right-hand sides": lambda a: (
        linalg.solve(MATRIX + a.mean(), a.reshape(-1, 3).T),
        linalg.solve_triangular(MATRIX, a.reshape(-1, 3), upper=True, left=False),
        torch.cholesky_solve(a.reshape(-1, 3).T, MATRIX),
    ),
    "least squares": lambda a: (
        linalg.lstsq(a[..., :2], a.sin(), driver="gels")[:2],
        linalg.lstsq(a[..., :2], a[..., 2]).solution,
        torch.geqrf(a.detach()),
    ),
    "bilinear": lambda a: F.bilinear(a[..., 0], a[..., 1], MATRIX[:2, None] * MATRIX * whole(a.mean())),
    "searches in a split table": lambda a: (
        torch.searchsorted(a.detach().flatten().sort().values, TABLE, right=True),
        [torch.isin(TABLE, a.round(), invert=invert) for invert in (False, True)],
    ),
    "histograms": lambda a: (
        torch.histc(a.detach(), 7),
        torch.histc(a.detach() * 0 + 5, 4),
        torch.histc(a.detach(), 5, -1, 1),
        torch.histogram(a.detach(), 6, weight=a.detach().abs(), density=True),
        torch.histogram(a.detach(), TABLE),
        torch.histogramdd(a.detach(), [2, 3, 4], density=True),
    ),
    "medians": lambda a: (a.median(), with_nans(a).nanmedian(), with_nans(a).detach().flatten().median(0)),
    "order statistics": lambda a: (
        with_nans(a).view(1, -1).nanmedian(1, True),
        a.flatten().kthvalue(40),
        a[:, 0, 0, 0].topk(7),
        a.view(-1, 1).sort(0),
    ),
    "distinct rows": lambda a: (
        a.detach().view(-1, 3).round().unique(True, True, True, 0),
        (a[:, :, 0, :2] > 0).flatten(0, 1).T.unique_consecutive(True, True, 1),
    ),
    "diagonals of one matrix": lambda a: (
        [a[..., 0, 0].diagonal(offset) for offset in (-3, 0, 2, 7)],
        a.diagonal(1, 3, 0),
        a[:, 0, 0, 0].diag(1),
        a.view(-1, 9).diagonal(-20),
    ),
    "writes": written,
    "distances": lambda a: (F.pairwise_distance(a, a.cos()), F.pdist(a.reshape(-1, 9))),
    "a fixed number of nonzeros": lambda a: [torch.nonzero_static(a > 2, size=size) for size in (3, 99)],
    "stft": lambda a: (
        torch.stft(a.flatten(), 16, 5, 12, torch.hann_window(12).double(), return_complex=True),
        torch.stft(a.view(9, -1), 8, window=TABLE.repeat(2), center=False, onesided=False, return_complex=True),
    ),
    "extremes of segments": lambda a: (
        [torch.segment_reduce(a, name, offsets=OFFSETS, initial=0.5) for name in ("max", "mean")],
        torch.segment_reduce(a, "min", lengths=torch.tensor([[2, 4], [5, 1], [3, 3]] * 3), axis=1),
        torch.segment_reduce(a, "prod", lengths=torch.tensor([4, 0, 5])),
    ),
    "bags": bags,
    "sparse on the right": lambda a: (
        a[..., 0, 0].T @ ADJACENCY.T.to_sparse(),
        torch.addmm(a[:5, :, 1, 1], ADJACENCY.to_sparse(), a[..., 0, 0], beta=2, alpha=3),
    ),
    "sparse with a gradient": learned_edges,
    "histograms of one value": lambda a: (
        torch.histc(a.detach().float() * 0 + 1e9, 4),
        torch.histogram(a.detach()[0, 0, 0, 0], 3),
    ),
    "a tie with the initial value": lambda a: torch.segment_reduce(a - a.detach(), "amax", offsets=OFFSETS, initial=0),
    "stft as a method": lambda a: a.flatten().stft(16, return_complex=True),
    "scatters into a plain tensor": lambda a: torch.zeros(12, 6).double().slice_scatter(a[..., 0, 0], 0, 1, 10),
}


def run_one(name, cut):
    check(PROGRAMS[name], [Input((9, 6, 3, 3), (0, 1))], cut)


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
def test_other_ops_with_a_sparse_operand_gather():
    def program(x):
        return x[:5] + ADJACENCY.to_sparse(), F.linear(x, ADJACENCY.to_sparse())

    with pytest.warns(dp.GatherWarning):
        check(program, [Input((9, 9), (0,))], "thin", gathers=True)


def test_explain_plays_ops_that_check_their_matrices():
    class Solver(torch.nn.Module):
        def forward(self, a):
            return linalg.solve(a, linalg.eigvalsh(a))

    report = dp.explain(Solver(), torch.empty(9, 3, 3, requires_grad=True), domain=2, dim=0, quiet=True)
    assert not report.gathers


@on_ranks
def test_a_cut_through_the_matrices_moves_to_the_batch():
    check(PROGRAMS["determinant"], [Input((9, 6, 3, 3), (2, 3))], "grid")


@on_ranks
def test_a_bad_matrix_raises_on_every_rank():
    batch = torch.eye(3).repeat(9, 1, 1)
    batch[7] = 0
    with dp.strict():
        with pytest.raises(linalg.LinAlgError, match="Batch element 7"):
            linalg.inv(cut_up(batch, (0,), "thin"))
        with pytest.raises(linalg.LinAlgError, match="split batch"):
            linalg.svdvals(cut_up(batch / batch.amax((1, 2), keepdim=True), (0,), "thin"))
        assert_same(linalg.inv_ex(cut_up(batch, (0,), "thin")).info, linalg.inv_ex(batch).info)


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


@on_ranks
def test_random_fills_have_their_distributions_and_do_not_depend_on_the_cut():
    levels = torch.tensor([0.1, 0.45, 0.8])
    fills = {"cauchy_": (1, 2), "log_normal_": (0.5, 0.3), "geometric_": (0.3,), "random_": (2, 5)}
    for name, options in fills.items():
        drawn = []
        for cut in ("thin", "grid"):
            torch.manual_seed(0)
            with dp.strict():
                drawn.append(whole(getattr(cut_up(torch.empty(200, 100), (0, 1), cut), name)(*options)))
        assert_same(*drawn, name)
        expected = getattr(torch.empty(200_000), name)(*options).quantile(levels)
        assert_same(drawn[0].flatten().quantile(levels), expected, name, rtol=0.1, atol=0.03)


@on_ranks
def test_multinomial_draws_in_proportion():
    rates = torch.tensor([0.0, 1, 3, 0]).repeat(5000)
    with dp.strict():
        for p, count, replacement in ((rates, 999, False), (rates, 4000, True), (rates.view(-1, 4), 2, True)):
            drawn = whole(torch.multinomial(cut_up(p, (0,), "thin"), count, replacement)).flatten()
            assert replacement or len(drawn.unique()) == count
            assert_same((drawn % 4).bincount(minlength=4) / len(drawn), rates[:4] / 4, rtol=0.2, atol=0)
        with pytest.raises(RuntimeError, match="not negative"):
            torch.multinomial(cut_up(torch.arange(9.0) - 1, (0,), "thin"), 2)


@on_ranks
def test_least_squares_with_one_matrix_and_the_norms_of_a_vector_gather():
    def program(a):
        v = a[:, 0, 0]
        return linalg.lstsq(MATRIX[None], a.detach(), driver="gelsd"), torch._weight_norm(v, v.cos(), 0)

    with pytest.warns(dp.GatherWarning):
        check(program, [Input((9, 3, 3), (0,))], "thin", gathers=True)


@pytest.mark.cpu_only
@on_ranks
def test_sparse_products_follow_autocast():
    matrix, x = ADJACENCY.float().to_sparse(), torch.randn(9, 4).round()

    def program(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return matrix @ x, torch.sparse.mm(matrix, x.bfloat16()), torch.addmm(x[:5], matrix, x)

    for found, expected in zip(program(cut_up(x, (0,), "thin")), program(x), strict=True):
        assert_same(found, expected)


@on_ranks
def test_the_gradient_of_a_trace_is_never_whole():
    x = cut_up(torch.randn(40, 40), (0,), "uneven").requires_grad_()
    with largest_tensor() as largest:
        x.trace().backward()
    assert largest[0] < 40 * 40 * 4 / 2
    assert_same(x.grad, torch.eye(40))
