"""The paths that begin beyond eight ranks, on nine: their values, and costs that do not grow with the ranks."""

import copy
import math
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from domain_parallel.models import DiT
from harness import Input, assert_same, check, cut_up, largest_tensor, mesh_of, mesh_on
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import domain_parallel as dp
from domain_parallel.comm import transport

CUTS = {
    "line": ({"domain": 9}, [(0.2, 0, 0.1, 0.01, 0.15, 0.1, 0.14, 0.3, 0)]),
    "grid": ({"domain": (3, 3)}, [(0.5, 0.1, 0.4), (0.3, 0.4, 0.3)]),
}


class Rounds(transport.CommHook):
    """Lists the kinds of the rounds."""

    def __init__(self):
        self.kinds = []

    def start(self, round):
        self.kinds.append(round.kind)
        return self.inner.start(round)


def kinds_of(function, *args):
    with transport.using(rounds := Rounds()):
        function(*args)
    return rounds.kinds


def statistics(x):
    flat = x.flatten(2)
    return (
        *(x.softmax(2), flat.logsumexp(2), *torch.var_mean(x, (2, 3)), F.group_norm(x, 2), x.amin((2, 3))),
        *(x.cumsum(2), flat.logcumsumexp(2), (x.tanh() / 9 + 1).cumprod(2), (x.tanh() / 9 + 1).prod(2), (x > 1).any(2)),
        *(*flat.max(2), *x.min(2), *flat.topk(7), *x.topk(3, 2, largest=False), (x * 1j + 0.5).flatten(2).var(2)),
        (flat.tanh() * 0.01j + 1).prod(2),
    )


def moves(x):
    rows = x[:, :, 5] * x.mean(2).sum(-1, keepdim=True)
    return torch.fft.rfft2(x), x.sort(2).values, x.flip(2, 3), rows.tanh(), x.roll((3, -2), (2, 3)), x @ x.mT, x.mT @ x


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(4, 6, 3, padding=1, groups=2),
            nn.Conv2d(6, 4, (5, 3), stride=2, padding=(1, 2), dilation=(1, 2)),
            nn.ConvTranspose2d(4, 3, 4, stride=2, padding=1),
            nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular", bias=False),
        )

    def forward(self, x):
        return self.layers(x)


PROGRAMS = {"statistics": lambda: statistics, "moves": lambda: moves, "convolutions": Convolutions}


def run_program(name, cut):
    check(PROGRAMS[name](), [Input((2, 4, 23, 19), (2, 3))], CUTS[cut])


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(nine_ranks, name, cut):
    nine_ranks.run(run_program, name, cut)


def run_hard_values():
    x = torch.randint(3, (5, 23)).float()
    x[1, 3] = x[1, 20] = math.nan
    x[2], x[3], x[4, :22] = -math.inf, math.inf, math.nan
    for whole in (x, x.double() - 1, x.bfloat16(), x.nan_to_num(2, 0, 0).to(torch.int8) - 1):
        split = cut_up(whole, (1,), CUTS["line"])
        for function in (torch.amax, torch.amin, torch.argmax, torch.argmin, torch.sum):
            assert_same(function(split, 1), function(whole, 1), function.__name__, rtol=0, atol=0)
        for largest in (True, False):
            assert_same(split.topk(5, 1, largest).indices, whole.sort(dim=1, descending=largest, stable=True)[1][:, :5])
    for dtype, offset, tolerance in ((torch.float32, 1e4, 1e-3), (torch.float64, 1e11, 1e-4)):
        x = torch.randn(3, 400, dtype=dtype) + offset
        assert_same(cut_up(x, (1,), CUTS["line"]).var(1), x.double().var(1).to(dtype), rtol=tolerance, atol=0)
    assert cut_up(torch.full((64,), 98304.0), (0,), CUTS["line"]).var().item() == 0


def test_ties_nans_and_large_offsets(nine_ranks):
    nine_ranks.run(run_hard_values)


def run_layout_changes(order):
    mesh, x = mesh_on(*order), torch.randn(130, 3, 110, dtype=torch.float64)
    split = dp.shard(x, mesh, 0, (20, 0, 1, 30, 9, 10, 10, 50, 0))
    pending = dp.ShardTensor.from_local(x * dist.get_rank(), mesh, [Partial()])
    for kind, move, expected in (
        ("all_gather", lambda: split.redistribute(mesh, [Replicate()]), x),
        ("all_to_all", lambda: split.redistribute(mesh, [Shard(2)]), x),
        ("broadcast", lambda: split[25].redistribute(mesh, [Replicate()]), x[25]),
        ("reduce_scatter", lambda: pending.redistribute(mesh, [Shard(2)]), 36 * x),
        ("reduce_scatter", lambda: pending.permute(2, 1, 0) * split.permute(2, 1, 0), (36 * x * x).permute(2, 1, 0)),
    ):
        assert kinds_of(move) == [kind]
        assert_same(move(), expected, kind)
    counts = x.abs().to(torch.uint16)
    assert torch.equal(dp.shard(dp.shard(counts, mesh, 0), mesh, 2).full_tensor(), counts)


@pytest.mark.parametrize("order", [range(9), (3, 1, 4, 0, 5, 8, 2, 6, 7)], ids=["in order", "shuffled"])
def test_layouts_change_by_one_collective(nine_ranks, order):
    nine_ranks.run(run_layout_changes, tuple(order))


def rings_by_axis():
    whole, mesh = torch.randn(130, 330, dtype=torch.float64), mesh_of((3, 3))
    share = (whole * (dist.get_rank() + 1)).requires_grad_()
    with transport.using(rounds := Rounds()):
        total = dp.ShardTensor.from_local(share, mesh, [Partial()] * 2, "chunk", whole.shape)
        gathered = total.redistribute(mesh, [Shard(0)] * 2).full_tensor()
        gathered.square().sum().backward()
    assert rounds.kinds[:4] == ["reduce_scatter"] * 2 + ["all_gather"] * 2, rounds.kinds
    torch.testing.assert_close((gathered, share.grad), (45 * whole, 90 * whole))


def test_a_long_ring_of_small_shares_goes_axis_by_axis(nine_ranks):
    nine_ranks.run(rings_by_axis)


@pytest.mark.parametrize("cut", ["thin", "grid"])
@on_ranks
def test_a_large_sum_is_scattered_once_for_both_passes(cut):
    def program(x, y):
        return x.sum((0, 1)).mT * y

    inputs = [Input((3, 4, 150, 140), (0, 1)), Input((140, 150), (0, 1))]
    check(program, inputs, cut)
    x, y = (cut_up(spec.make(), spec.dims, cut).requires_grad_() for spec in inputs)
    z = program(x, y)
    assert kinds_of(torch.autograd.grad, z, y, z.detach()) == []


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["x @ x.mT", "x.mT @ x"])
@on_ranks
def test_no_product_is_pending_at_the_size_of_the_domain(name):
    x = dp.shard(torch.randn(128, 128), mesh_of(4), 1).requires_grad_()
    with dp.strict(), largest_tensor() as largest:
        (x @ x.mT if name == "x @ x.mT" else x.mT @ x).square().sum().backward()
    assert largest[0] <= x.nbytes / 4


@on_ranks
def test_the_modulations_of_a_block_travel_together():
    rounds = []
    for depth in (1, 3):
        model = dp.parallelize(DiT(2, 2, 2, width=16, depth=depth, heads=1, window=1), mesh_of(4))
        y = model(dp.shard(torch.randn(1, 2, 16, 8), mesh_of(4), 2))
        rounds.append(len(kinds_of(y.backward, y.detach())))
    assert rounds[1] - rounds[0] == 2


FLAT = {
    "softmax": lambda x: x.softmax(2),
    "variance": lambda x: x.var(2),
    "group norm": lambda x: F.group_norm(x, 2),
    "maximum": lambda x: x.max(2).values,
    "several": lambda x: x.sum(2) * x.amax(2) / x.mean(),
    "one row": lambda x: x * x[:, :, 3:4],
}


@pytest.mark.parametrize("name", [*FLAT, "cumsum", "topk"])
def test_costs_do_not_grow_with_the_ranks(name):
    """Scans and top-k double their reach in each round."""
    function = FLAT.get(name) or {"cumsum": lambda x: x.cumsum(2), "topk": lambda x: x.topk(2, 2).values}[name]
    few, many = (
        dp.explain(function, torch.empty(1, 8, 4 * n, 512, device="meta"), domain=n, dim=2, ranks=[1], quiet=True)
        for n in (16, 256)
    )
    assert many.peak_bytes <= 1.05 * few.peak_bytes
    assert many.messages <= few.messages * (1 if name in FLAT else 2)


class Conditioned(nn.Module):
    """Its frozen layer has one operand that needs a gradient, and a weight that FSDP2 frees."""

    def __init__(self):
        super().__init__()
        self.modulation, self.mix = nn.Linear(512, 512).requires_grad_(False), nn.Linear(512, 4)

    def forward(self, x, context):
        return self.mix(x * self.modulation(context.embedding))


class TwoConditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Parameter(torch.randn(1, 512)), nn.ModuleList(Conditioned() for _ in range(2))

    def forward(self, x):
        context = types.SimpleNamespace(embedding=self.embedding.sin())
        for block in self.blocks:
            x = block(x[:, :1], context)
        return x


@on_ranks
def test_gradients_are_not_held_back_beyond_the_life_of_a_sharded_weight():
    model, x = TwoConditioned().double(), torch.randn(8, 4, dtype=torch.float64)
    sharded = dp.parallelize(copy.deepcopy(model), mesh_of(4), shard_parameters=True)
    model(x).square().sum().backward()
    sharded(dp.shard(x, mesh_of(4), 0)).square().sum().backward()
    assert_same(sharded.embedding.grad, model.embedding.grad)


def one_rank_has_another_sample():
    mesh = mesh_of((3, 3))
    model, sample = dp.parallelize(torch.nn.Conv2d(1, 1, 3), mesh), torch.randn(1, 1, 9, 9)
    model(dp.shard(sample, mesh, (2, 3))).sum().backward()
    with pytest.raises(dp.DivergenceError, match="(?s)ranks 0-6, 8: .*rank 7: .*different samples"):
        model(dp.shard(sample + (mesh.get_rank() == 7), mesh, (2, 3)))


def test_different_samples_are_found_by_all_reduces(nine_ranks):
    nine_ranks.run(one_rank_has_another_sample)
