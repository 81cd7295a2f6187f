"""Attention in two levels: heads within groups of ranks, and a ring between the groups."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import Input, assert_same, check, cut_up, mesh_of
from pool import on_ranks

import domain_parallel as dp
from domain_parallel.comm import transport
from domain_parallel.dispatch import torch_dispatch
from domain_parallel.layout.ring_schedule import group_size
from domain_parallel.ops.attention import split

attend = F.scaled_dot_product_attention

ROW = {"domain": 9}, [(0.1, 0.2, 0, 0.05, 0.15, 0.01, 0, 0.3, 0.19)]
SQUARE = {"domain": (3, 3)}, [(0.5, 0.2, 0.3), (0.4, 0, 0.6)]


@pytest.mark.parametrize(
    ("heads", "ranks", "size"),
    [(16, 1024, 16), (16, 8, 8), (12, 16, 4), (7, 1024, 7), (7, 16, 1), (11, 4, 4), (1, 9, 1)],
)
def test_groups_are_as_large_as_the_balance_allows(heads, ranks, size):
    assert group_size(heads, ranks) == size


def every_kind(x, bias):
    """Of (batch, heads, width, rows, columns), so that a mesh of two axes cuts the tokens periodically."""
    q = x.flatten(3).mT
    k, v, tokens = q.sin(), q.cos(), q.shape[2]
    return (
        attend(q, k, v),
        attend(q, k, v, is_causal=True),
        attend(q, k[:, :, 3:], v[:, :, 3:], is_causal=True),
        attend(q, k, v, torch.ones(tokens, tokens).triu(4).bool()),
        attend(q, k, v, bias),
        attend(q, k, v, bias[0]),
        attend(q, k, v, q[..., :1].mT),
        attend(q, k, v, q @ k.mT),
    )


def run_every_kind(heads, cut):
    check(every_kind, [Input((2, heads, 4, 7, 5), (3, 4)), Input((heads, 35, 35))], cut)


@pytest.mark.parametrize(
    ("heads", "cut"),
    [(3, SQUARE), (2, ROW), (17, SQUARE)],
    ids=["three groups", "an idle rank", "uneven shares"],
)
def test_two_levels_on_nine_ranks(nine_ranks, heads, cut):
    nine_ranks.run(run_every_kind, heads, cut)


def run_other_cuts():
    for dims in ((1, 2), (2, 0)):
        operands = [Input((2, 7, 11, 4), dims, reverse) for reverse in (False, True, False)]
        check(lambda q, k, v: (attend(q, k, v), attend(q, k, v, is_causal=True)), operands, SQUARE)


def test_the_other_axis_may_cut_heads_or_samples(nine_ranks):
    nine_ranks.run(run_other_cuts)


def run_dropout(heads):
    x, found = torch.randn(1, heads, 21, 4, dtype=torch.float64), []
    for q in (cut_up(x, (2,), ROW), dp.shard(x, mesh_of(9), 3, [4] + [0] * 8)):
        torch.manual_seed(1)
        out = attend(q.requires_grad_(), q.sin(), q.cos(), dropout_p=0.3, is_causal=True)
        found.append([out, *torch.autograd.grad(out.square().sum(), q)])
    for got, expected in zip(*found):
        assert_same(got, expected.full_tensor())


@pytest.mark.parametrize("heads", [2, 3])
def test_dropout_is_that_of_a_single_holder(nine_ranks, heads):
    nine_ranks.run(run_dropout, heads)


@pytest.mark.parametrize("heads", [1, 2])
@on_ranks
def test_large_operands_go_one_at_a_time_and_in_laps(heads):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in itertools.product(("LARGE_ON_", "FEWEST_KEYS_ON_"), ("CPU", "GPU")):
            patch.setattr(split, name + value, 3)
        split._planned.cache_clear()
        torch_dispatch.forget_plans()
        check(every_kind, [Input((1, heads, 4, 9, 4), (3,)), Input((heads, 36, 36))], "thin")
    split._planned.cache_clear()
    torch_dispatch.forget_plans()


class Peers(transport.CommHook):
    def __init__(self):
        self.rounds = []

    def start(self, round):
        self.rounds.append([peer for peer, _ in round.sends])
        return self.inner.start(round)


def run_peers():
    q, k, v = (dp.shard(torch.randn(1, 3, 36, 8), mesh_of(9), 2).requires_grad_() for _ in range(3))
    with transport.using(peers := Peers()):
        attend(q, k, v).backward(q.detach())
    return peers.rounds


def test_a_rank_talks_to_its_group_and_to_the_next_in_the_ring(nine_ranks):
    for rank, rounds in enumerate(nine_ranks.run(run_peers)):
        trade, step = [peer for peer in range(9) if peer // 3 == rank // 3 and peer != rank], [(rank + 3) % 9]
        assert rounds == [trade, step, step, trade] + [trade, step, step, step, step, trade]


@on_ranks
def test_operands_may_be_written_once_they_are_traded():
    x = torch.randn(1, 4, 9, 4, dtype=torch.float64)
    for causal, sizes in itertools.product((False, True), ([9, 0, 0, 0], [2, 3, 0, 4])):
        q, whole = dp.shard(x, mesh_of(4), 2, sizes).requires_grad_(), x.clone().requires_grad_()
        k = q[:, :, 1:] * 2
        out = attend(q, k, k, is_causal=causal)
        k.zero_()
        (expected,) = torch.autograd.grad(attend(whole, *[whole[:, :, 1:] * 2] * 2, is_causal=causal).sum(), whole)
        assert_same(torch.autograd.grad(out.sum(), q)[0], expected)


@pytest.mark.parametrize("heads", [1, 4], ids=["ring", "trade"])
@on_ranks
def test_a_second_call_takes_its_own_scale(heads):
    for scale in (0.3, 0.7):
        attend = functools.partial(F.scaled_dot_product_attention, scale=scale)
        check(attend, [Input((1, heads, 9, 4), (2,))] * 3, "uneven")
