"""Reductions of several dtypes in one message."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import CUTS, assert_same, assert_same_inside, cut_up, mesh_of, mesh_on
from pool import on_ranks
from torch.distributed.tensor import DTensor, Partial, Replicate

import domain_parallel as dp
from domain_parallel.comm import collectives, traffic


def shares_of(rank):
    """Odd sizes, so that a careless order would leave a wide type out of alignment."""
    return {
        "flags": (torch.tensor([rank == 1, False, True]), "max", torch.Tensor.any),
        "count": (torch.tensor(2**55 + rank), "sum", torch.Tensor.sum),
        "half": (torch.tensor([0.5, rank, -3], dtype=torch.bfloat16), "sum", torch.Tensor.sum),
        "wave": (torch.tensor([1j * rank + 1e-30], dtype=torch.complex128), "sum", torch.Tensor.sum),
        "bytes": (torch.tensor([rank + 7], dtype=torch.uint8), "min", torch.Tensor.amin),
        "peak": (torch.tensor([rank, math.nan if rank == 2 else 0.0, 1]), "max", torch.Tensor.amax),
        "none": (torch.zeros(0, 3), "sum", torch.Tensor.sum),
    }


@pytest.mark.parametrize("direct_ranks", [8, 1])
@on_ranks
def test_reduce_together_is_exact_and_one_message_among_few(direct_ranks):
    shares = shares_of(dist.get_rank())
    tree = {
        name: dp.ShardTensor.from_local(share.clone(), mesh_of(4), [Partial(reduction)])
        for name, (share, reduction, _) in shares.items()
    }
    saved, collectives.DIRECT_RANKS = collectives.DIRECT_RANKS, direct_ranks
    try:
        with traffic() as sent:
            found, again, word = dp.reduce_together([tree, tree["half"][1:], "word"])
    finally:
        collectives.DIRECT_RANKS = saved
    nbytes = sum(share.nbytes for share, *_ in shares.values()) + shares["half"][0].nbytes  # it travels as float32
    if direct_ranks > 1:
        assert (sent.messages, sent.bytes) == (3, 3 * nbytes)
    else:  # an all-reduce for each kind
        assert sent.messages == 6
    assert word == "word" and again.placements == (Replicate(),)
    for name, (_, _, fold) in shares.items():
        assert found[name].placements == (Replicate(),)
        expected = fold(torch.stack([shares_of(rank)[name][0] for rank in range(4)]), 0)
        assert_same(found[name].to_local(), expected, name, rtol=0, atol=0)


@on_ranks
def test_reduce_together_spans_axes_meshes_and_dtensors():
    x = torch.randn(7, 9, dtype=torch.float64, requires_grad=True)
    grid, few = cut_up(x, (0, 1), "grid").requires_grad_(), dp.shard(x.detach(), mesh_on(0, 1), 0)
    dtensor = DTensor.from_local(torch.ones(2), mesh_of(4), [Partial("avg")])
    tree = grid.sum(0), grid.mean(1), (grid > 0).sum(), few.amax(), dtensor, x
    with traffic() as sent:
        found = dp.reduce_together(tree)
    assert sent.messages == 3 and found[4].placements == (Replicate(),) and found[5] is x
    for got, expected in zip(found, (x.sum(0), x.mean(1), (x > 0).sum(), x.amax(), torch.ones(2))):
        assert_same_inside(got, expected)
    assert_same(*(torch.autograd.grad(s.square().sum(), t)[0] for s, t in ((found[0], grid), (x.sum(0), x))))


@on_ranks
def test_values_travel_with_indices_and_moments_together():
    x = cut_up(torch.randn(5, 40).bfloat16(), (1,), "uneven")
    calls = {  # each with the bytes of a row
        lambda: x.max(1): 2 + 8,
        lambda: x.argmin(1): 2 + 8,
        lambda: x.topk(3, 1): 3 * (2 + 8),
        lambda: torch.var_mean(x, 1): 4 + 4,
        lambda: x.to(torch.complex64).var(1): 8 + 4,
        lambda: F.layer_norm(x, (40,)): 4 + 4,
        lambda: x.float().sum(1) / (x > 0).sum(1): 4 + 8,
    }
    for call, row in calls.items():
        with traffic() as sent:
            call()
        assert (sent.messages, sent.bytes) == (3, 3 * 5 * row)


def extremes(x):
    return *x.flatten(1).max(1), *x.flatten(1).min(1), *x.max(2), *x.min(2), x.argmax(), x.argmin()


@pytest.mark.parametrize("cut", CUTS)
@on_ranks
def test_ties_and_nans_resolve_as_in_one_process(cut):
    x = torch.randint(3, (6, 5, 8)).double()
    x[1, 3, 2] = x[1, 4, 1] = x[2, 0, 7] = math.nan
    x[3], x[4] = -math.inf, math.inf
    for whole in (x, x.nan_to_num(2, 0, 0).long() + 2**60, x.bfloat16()):
        split = cut_up(whole, (2, 1), cut)
        for got, expected in zip(extremes(split), extremes(whole)):
            assert_same(got, expected, rtol=0, atol=0)
        for largest in (True, False):
            values, index = split.flatten(1).topk(17, 1, largest)
            assert_same(values, whole.flatten(1).topk(17, 1, largest).values, rtol=0, atol=0)
            assert_same(index, whole.flatten(1).sort(dim=1, descending=largest, stable=True).indices[:, :17])
