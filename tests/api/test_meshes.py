"""Tensors that go from one mesh to another: redistribute, matmul and shard_alike."""

import copy
import itertools

import machine
import pytest
import torch
import torch.distributed as dist
from harness import assert_same, assert_same_inside, kernels, largest_allocation, mesh_of, mesh_on, sizes_of
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import domain_parallel as dp
from domain_parallel.comm import traffic

MESHES = {
    "all": lambda: mesh_of(4),
    "grid": lambda: mesh_of((2, 2)),
    "slice": lambda: mesh_of(2, 2)["domain"],
    "low": lambda: mesh_on(0, 1),
    "high": lambda: mesh_on(2, 3),
    "three": lambda: mesh_on(3, 1, 2),
    "one": lambda: mesh_on(2),
}
SHARES = {1: (1,), 2: (0.7, 0.3), 3: (0.5, 0, 0.5), 4: (0.4, 0, 0.1, 0.5)}


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def unevenly(tensor, mesh, dim):
    return dp.shard(tensor, mesh, dim, sizes_of(tensor.shape[dim], SHARES[mesh.size()]))


def ranks_of(*names):
    return {
        rank for name in names for rank in (range(4) if name == "slice" else MESHES[name]().mesh.flatten().tolist())
    }


def placements_for(mesh, ndim):
    kinds = [Replicate(), Partial(), *map(Shard, range(ndim))]
    return [[kind] for kind in kinds] if mesh.ndim == 1 else [kinds[:2], kinds[-2:], [kinds[-1], kinds[0]]]


@pytest.mark.parametrize("source", MESHES)
@on_ranks
def test_redistribute_reaches_any_mesh(source):
    x, weight = randn(9, 7), randn(9, 7)
    starts = (
        lambda x: x,
        lambda x: x.mT.flatten().view(7, 9).mT,
        lambda x: x.sum(0).expand(9, 7),
        lambda x: x[4:5] * weight,
    )
    for target, start in itertools.product(MESHES, starts):
        for placements in placements_for(mesh := MESHES[target](), 2):
            leaf, plain = unevenly(x, MESHES[source](), 0).requires_grad_(), x.clone().requires_grad_()
            with dp.strict():
                moved = start(leaf).redistribute(mesh, placements)
                assert moved.device_mesh == mesh
                assert mesh.size() == 1 or list(moved.placements) == placements
                (moved.sin() * weight).sum().backward()
            (start(plain).sin() * weight).sum().backward()
            assert_same_inside(moved, start(plain), f"{target} {placements}")
            assert_same_inside(leaf.grad, plain.grad, f"{target} {placements}")
            assert leaf.grad.sharding_shapes() == leaf.sharding_shapes()


@on_ranks
def test_a_move_sends_only_what_changes_owner():
    x = dp.shard(randn(10, 3), mesh_of(4), 0, (1, 5, 0, 4))
    with traffic() as sent:
        moved = x.redistribute(mesh_on(0, 1))
    assert moved.placements == (Shard(0),)
    assert (sent.messages, sent.bytes) == [(0, 0), (1, 4 * 24), (0, 0), (1, 4 * 24)][dist.get_rank()]
    replica = moved.redistribute(placements=[Replicate()])
    with traffic() as sent:
        replica.redistribute(mesh_of(4), [Replicate()])
    assert (sent.messages, sent.bytes) == [(1, 240), (1, 240), (0, 0), (0, 0)][dist.get_rank()]
    moved.zero_()
    assert x.abs().min() > 0, "the result shares no memory with its source"


@on_ranks
def test_split_operands_on_two_meshes_are_refused_on_every_rank():
    a, b = dp.shard(randn(6), mesh_on(0, 1), 0), dp.shard(randn(6), mesh_of(4), 0)
    for call in (lambda: a + b, lambda: b.add_(a), lambda: torch._foreach_add([b, b], [b, a])):
        with pytest.raises(dp.LayoutError, match=r"add.*different meshes.*ranks \[0, 1\].*redistribute"):
            call()
    with pytest.raises(dp.LayoutError, match="2 placements"):
        b.redistribute(mesh_of((2, 2)))


PRODUCTS = [((5, 11), (11, 6)), ((2, 3, 11), (11, 6)), ((2, 1, 5, 11), (3, 11, 4)), ((11,), (11, 6)), ((5, 11), (11,))]


@pytest.mark.parametrize("source", MESHES)
@on_ranks
def test_matmul_between_any_meshes(source):
    for at, (target, shapes) in enumerate(itertools.product(MESHES, PRODUCTS), list(MESHES).index(source)):
        values = [randn(*shape, dtype=(torch.float64, torch.complex128)[at % 4 == 3]) for shape in shapes]
        plain = [value.clone().requires_grad_() for value in values]
        (expected := plain[0] @ plain[1]).abs().square().sum().backward()
        for kind, placements in list(enumerate(placements_for(mesh := MESHES[target](), expected.ndim)))[at % 3 :: 3]:
            kind += at // 3
            a, b = unevenly(values[0], MESHES[source](), -1), values[1].clone()
            b = [b, unevenly(b, mesh, -1), unevenly(b, MESHES[source](), max(b.ndim - 2, 0))][kind % 3]
            with dp.strict():
                found = dp.matmul(a.requires_grad_(), b.requires_grad_(), mesh, placements)
                assert found.device_mesh == mesh and (mesh.size() == 1 or list(found.placements) == placements)
                found.abs().square().sum().backward()
            assert_same_inside(found, expected)
            assert_same_inside(a.grad, plain[0].grad)
            assert_same_inside(
                b.grad, plain[1].grad if kind % 3 or dist.get_rank() in ranks_of(source, target) else None
            )


@on_ranks
def test_matmul_takes_periodic_cuts_dtensors_autocast_and_second_derivatives():
    x, w = randn(3, 5, 6).requires_grad_(), randn(30, 4).requires_grad_()

    def penalty(a, product):
        (slope,) = torch.autograd.grad(product(a.flatten(1)).tanh().sum(), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)[0]

    split = dp.shard(x, mesh_of((2, 2)), (1, 2))
    assert_same(penalty(split, lambda a: dp.matmul(a, w, mesh_on(3, 1), [Shard(1)])), penalty(x, lambda a: a @ w))
    a, b = x.detach().flatten(1).float(), w.detach().float()
    with torch.autocast(machine.device(), torch.bfloat16):
        found = dp.matmul(distribute_tensor(a, mesh_of(4), [Shard(1)]), b, mesh_on(3, 1), [Shard(0)])
        assert_same_inside(found, a @ b, atol=0.1, rtol=0.02)
    with pytest.raises(RuntimeError, match="30"):
        dp.matmul(a, b.T, mesh_on(3, 1), [Shard(0)])


@on_ranks
def test_in_matmul_each_rank_does_only_its_part():
    rank, a, b = dist.get_rank(), randn(64, 600), randn(600, 8)
    split = dp.shard(a, mesh_on(0, 1), 1, (400, 200)).requires_grad_()
    with traffic() as sent, kernels() as ran:
        found = dp.matmul(split, b, mesh_on(1, 2), [Shard(1)])
    assert (sent.messages, sent.bytes) == [(2, 2 * 64 * 400 * 8), (1, 64 * 200 * 8), (0, 0), (0, 0)][rank]
    assert ran.count("aten::mm") == [0, 2, 2, 0][rank]
    with traffic() as sent:
        found.sum().backward()
    assert rank in (1, 2) or sent.messages == 0

    split = dp.shard(a, mesh_of(4), 1)
    with largest_allocation() as peak:
        dp.matmul(split, b, mesh_on(1, 2), [Shard(1)])
    assert peak[0] <= a.nbytes / 4
    with traffic() as sent:
        alone = dp.shard(a, mesh_on(2), 1).requires_grad_()
        dp.matmul(alone, b.requires_grad_(), mesh_on(2), [Shard(0)]).sum().backward()
    assert sent.messages == 0


class FineAndCoarse(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv1d(2, 3, 3, padding=1), nn.Conv1d(3, 1, 3, padding=1)
        self.restriction = nn.Parameter(torch.randn(20, 6) / 5)

    def forward(self, x):
        fine = self.fine(x).tanh()
        if isinstance(x, dp.ShardTensor):
            coarse = dp.matmul(fine, self.restriction, mesh_on(3, 1), [Shard(2)])
        else:
            coarse = fine @ self.restriction
        return fine.square().mean(), self.coarse(coarse).square().mean()


@pytest.mark.parametrize("terms", [[0, 1], [1, 0], [1]])
@on_ranks
def test_a_model_on_two_meshes_trains_alike_on_all_ranks(terms):
    model, x = FineAndCoarse().double(), randn(2, 2, 20)
    parallel, losses = dp.parallelize(copy.deepcopy(model), mesh_of(4)), []
    for module, data in ((model, x), (parallel, unevenly(x, mesh_of(4), 2))):
        optimizer = torch.optim.Adam(module.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            outputs = module(data)
            (loss := sum(outputs[term] for term in terms)).backward()
            with traffic() as sent:
                losses.append(loss.item())
            assert sent.messages == 0
            nn.utils.clip_grad_norm_(module.parameters(), 0.01)
            optimizer.step()
    assert losses[:3] == pytest.approx(losses[3:])
    for found, expected in zip(parallel.parameters(), model.parameters()):
        assert_same(found, expected)


KINDS = {
    "plain": lambda x: x.clone(),
    "rows": lambda x: unevenly(x, mesh_of(4), 0),
    "columns": lambda x: unevenly(x, mesh_of(4), 1),
    "dtensor": lambda x: distribute_tensor(x, mesh_of(4), [Shard(1)]),
    "replica": lambda x: distribute_tensor(x, mesh_of(4), [Replicate()]),
    "grid": lambda x: dp.shard(x, mesh_of((2, 2)), (0, 1)),
    "low": lambda x: unevenly(x, mesh_on(0, 1), 0),
}


def assert_alike(a, b):
    assert (a.device_mesh, a.placements, a.sharding_shapes()) == (b.device_mesh, b.placements, b.sharding_shapes())


@on_ranks
def test_shard_alike_takes_any_mixture():
    x, y = randn(2, 9, 7)
    for first, second in itertools.product(KINDS, repeat=2):
        if first == second == "plain":
            continue
        leaves = KINDS[first](x).requires_grad_(), KINDS[second](y).requires_grad_()
        left, right = dp.shard_alike({"a": [leaves[0], 3], "b": None}, {"b": None, "a": [leaves[1], 4]})
        (a, three), (b, four) = left["a"], right["a"]
        assert (three, four, list(right)) == (3, 4, ["b", "a"])
        assert_alike(a, b)
        a.retain_grad(), b.retain_grad()
        (a.cumsum(0).flip(1).sum() + (b.roll(2, 0) * x).sum()).backward()
        assert_alike(a.grad, b.grad)
        for found, expected in ((a, x), (b, y), (b.grad, x.roll(-2, 0))):
            assert_same_inside(found, expected, f"{first} and {second}")
        assert leaves[1].grad is None or type(leaves[1].grad) is type(leaves[1])
        if leaves[1].grad is not None:
            assert_same_inside(leaves[1].grad, x.roll(-2, 0), f"{first} and {second}")


@on_ranks
def test_shard_alike_makes_the_cheaper_move():
    wide, narrow = dp.shard(randn(8, 4), mesh_of(4), 0, (5, 1, 1, 1)), dp.shard(torch.ones(8, 4).bool(), mesh_of(4), 0)
    for order in (1, -1):
        with traffic() as sent:
            assert dp.shard_alike(*(wide, narrow)[::order])[::order][0] is wide
        assert sent.bytes == [0, 8, 8, 4][dist.get_rank()]
    with traffic() as sent:
        dp.shard_alike([randn(8, 4), KINDS["replica"](randn(8, 4))], [narrow, narrow])
    assert sent.messages == 0


@on_ranks
def test_shard_alike_works_under_vmap():
    x, y = randn(3, 9, 7), randn(3, 9, 7)
    for kind, dims in (
        ("plain", (0, 0)),
        ("columns", (0, 0)),
        ("rows", (0, 0)),
        ("plain", (0, None)),
        ("rows", (None, 0)),
    ):
        plain = [(t if dim == 0 else t[0]).clone().requires_grad_() for t, dim in zip((x, y), dims)]
        a, b = (
            unevenly(plain[0].detach(), mesh_of(4), -1).requires_grad_(),
            KINDS[kind](plain[1].detach()).requires_grad_(),
        )
        found = torch.vmap(dp.shard_alike, dims)(a, b)
        assert_alike(*found)
        for results in (found, expected := torch.vmap(lambda *pair: pair, dims)(*plain)):
            (results[0] * results[1]).sin().sum().backward()
        for got, wanted in zip((*found, a.grad, b.grad), (*expected, plain[0].grad, plain[1].grad)):
            assert_same(got, wanted)
    nested = torch.vmap(torch.vmap(lambda a, b: torch.mul(*dp.shard_alike(a, b))), in_dims=1)
    assert_same(nested(unevenly(x, mesh_of(4), 2), y), (x * y).transpose(0, 1))


@on_ranks
def test_shard_alike_names_the_path_of_a_mismatch():
    x, split = randn(9, 7), unevenly(randn(9, 7), mesh_of(4), 0)
    mismatches = {
        "at ['a'][1], the first has a tensor of shape (9, 7) and the second a tensor of shape (7, 9)": (
            {"a": [split, x]},
            {"a": [x, x.T]},
        ),
        "at [1], the first has nothing": ([split], [x, x]),
        "at [0], the first has a list and the second a tuple": ([[split]], [(x,)]),
        "at ['b'], the first has a dict and the second nothing": ({"a": split, "b": {}}, {"a": x}),
        "at the root": (split, 3),
    }
    for words, pair in mismatches.items():
        with traffic() as sent, pytest.raises(dp.LayoutError) as error:
            dp.shard_alike(*pair)
        assert words in str(error.value) and sent.messages == 0
