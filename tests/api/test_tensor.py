"""Making, inspecting and converting ShardTensors, and the errors for what does not fit."""

import copy
import re
import warnings

import machine
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import CASES
from harness import CUTS, Input, assert_same, check, cut_up, mesh_of
from pool import Pool
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import domain_parallel as dp
from domain_parallel import LayoutError, ShardTensor
from domain_parallel.comm import collectives, traffic

TESTS = []


def on_ranks(function):
    TESTS.append(function)
    return function


@on_ranks
def shard_keeps_the_stated_piece():
    mesh, x, rank = mesh_of(4), torch.randn(2, 7, 3), dist.get_rank()
    with traffic() as sent:
        pieces = dp.shard(x, mesh, -2, sizes=(3, 0, 4, 0))
    assert sent.messages == 0 and isinstance(pieces, torch.Tensor) and pieces.shape == x.shape
    assert pieces.placements == (Shard(1),) and pieces.offsets() == ([0, 3, 3, 7][rank],)
    assert pieces.sharding_shapes() == {0: ((2, 3, 3), (2, 0, 3), (2, 4, 3), (2, 0, 3))}
    assert torch.equal(pieces.to_local(), x.split((3, 0, 4, 0), 1)[rank])
    assert pieces.to_local().untyped_storage().nbytes() == pieces.to_local().nbytes
    assert dp.shard(x, mesh_of(4), 1, sizes=(0, 7, 0, 0)).placements == (Shard(1),)


@on_ranks
def shard_spans_the_axes_of_a_mesh():
    x = torch.randn(3, 7, 5, requires_grad=True)
    assert dp.shard(x, mesh_of(2, 2), 1).placements == (Shard(0), Shard(1))
    assert dp.shard(x, mesh_of((2, 2)), 1).placements == (Shard(1), Shard(1))
    assert dp.shard(x, mesh_of((2, 2)), 1).offsets() == [(0, 0), (0, 2), (4, 0), (4, 2)][dist.get_rank()]
    pieces = dp.shard(x, mesh_of((2, 2)), (2, 1), sizes=((1, 4), None))
    assert pieces.to_local().shape == (3, [4, 3][dist.get_rank() % 2], [1, 4][dist.get_rank() // 2])
    pieces.square().sum().backward()
    assert type(x.grad) is torch.Tensor and torch.equal(x.grad, 2 * x)


@on_ranks
def from_local_takes_shapes_in_three_ways():
    x, mesh = torch.randn(2, 5), mesh_of(4)
    piece = x.split((2, 2, 1, 0), 1)[dist.get_rank()].clone().requires_grad_()
    with traffic() as sent:
        chunks = ShardTensor.from_local(piece, mesh, [Shard(1)], "chunk", (2, 5))
        stated = ShardTensor.from_local(piece, mesh, [Shard(1)], {0: [(2, 2), (2, 2), (2, 1), (2, 0)]})
    assert sent.messages == 0
    total = chunks + stated + ShardTensor.from_local(piece, mesh, [Shard(-1)])
    assert_same(total, 3 * x)
    total.to_local().square().sum().backward()
    assert_same(piece.grad, 18 * piece)


@on_ranks
def from_local_takes_back_any_placement():
    x = torch.randn(2, 9, 7)
    pieces = cut_up(x, (1, 2), "grid")
    for view in (lambda t: t.flatten(), lambda t: t[:, 7], lambda t: t[0, 0, 6], lambda t: t.flatten(1)[:, 1:]):
        seen = view(pieces)
        assert_same(ShardTensor.from_local(seen.to_local() * 2, seen.device_mesh, seen.placements), view(x) * 2)
        assert_same(seen.to_dtensor(), view(x))
    assert not any(placement.is_shard() for placement in pieces.flatten().placements)


@on_ranks
def partial_pieces_are_reduced():
    mine = torch.tensor([dist.get_rank() + 1.0])
    for reduction, expected in {"sum": 10, "avg": 2.5, "max": 4, "min": 1, "product": 24}.items():
        assert ShardTensor.from_local(mine, mesh_of(4), [Partial(reduction)]).item() == expected
    assert mine == dist.get_rank() + 1


@on_ranks
def redistribute_keeps_values_and_gradients():
    x = torch.randn(5, 9, 7)
    pieces = cut_up(x, (1, 2), "grid").requires_grad_()
    targets = [[Shard(2), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(2)], [Partial(), Replicate()]]
    for placements in targets:
        moved = pieces.redistribute(placements=placements)
        assert list(moved.placements) == placements
        moved.square().sum().backward()
        assert_same(moved, x)
    assert_same(pieces.grad, 8 * x)
    assert pieces.redistribute(placements=[Shard(1), Replicate()]).offsets(0) == pieces.offsets(0)


@on_ranks
def rank_local_losses_add_up_with_grad_placements():
    pieces = cut_up(torch.ones(9), (0,), "thin").requires_grad_()
    (pieces.full_tensor(grad_placements=[Partial()]) * dist.get_rank()).sum().backward()
    assert_same(pieces.grad, torch.full((9,), 6.0))


@on_ranks
def scatter_needs_the_tensor_on_one_rank():
    x = torch.randn(5, 3, dtype=torch.complex64)
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)]):
        pieces = dp.scatter_tensor(
            x if dist.get_rank() == 2 else None, 2, mesh_of((2, 2)), placements, requires_grad=True
        )
        assert pieces.is_leaf and pieces.requires_grad and list(pieces.placements) == placements
        assert_same(pieces, x)


@on_ranks
def shard_alike_matches_trees():
    x, y = torch.randn(2, 9), torch.randn(2, 9)
    pieces = cut_up(x, (1,), "thin")
    other = distribute_tensor(y, pieces.device_mesh, [Shard(0)])
    left, right = dp.shard_alike({"a": pieces, "b": [y, pieces, 3]}, {"b": [pieces, other, 4], "a": y})
    for a, b, values in [(left["a"], right["a"], (x, y)), *zip(left["b"], right["b"], [(y, x), (x, y)])]:
        assert a.sharding_shapes() == b.sharding_shapes()
        assert_same(torch.stack([a, b]), torch.stack(values))
    assert left["a"] is pieces and (left["b"][2], right["b"][2]) == (3, 4)


@on_ranks
def bad_input_raises_on_every_rank():
    line, grid, rank, x = mesh_of(4), mesh_of((2, 2)), dist.get_rank(), torch.ones(8, 6)
    pieces, from_local = dp.shard(x, line, 0), ShardTensor.from_local
    mistakes = {
        "needs 3 ranks, but this job has 4": lambda: dp.init_mesh(domain=3),
        "positive integers": lambda: dp.init_mesh(domain=(4, 0)),
        "add up to 8": lambda: dp.shard(x, line, 0, sizes=(1, 2, 3, 4)),
        "distinct dims": lambda: dp.shard(x, line, 2),
        "has 1 domain axes": lambda: dp.shard(x, line, (0, 1)),
        "dim 0 is the batch": lambda: dp.shard(x, mesh_of(2, 2), 0),
        "Rank 3 has shape (2, 5) and rank 0 has (2, 6)": lambda: from_local(
            torch.ones(2, 6 - rank // 3), line, [Shard(0)]
        ),
        "size 1 in dim 0": lambda: from_local(torch.ones(1 + rank, 2), grid, [Shard(0), Shard(1)]),
        "has dtype torch.float64": lambda: from_local(x.double() if rank else x, line, [Shard(0)]),
        "number of dims": lambda: from_local(x[0] if rank else x, line, [Shard(0)]),
        "has placements": lambda: from_local(x, line, [Shard(rank % 2)]),
        "list of 2 placements": lambda: from_local(x, grid, [Shard(0)]),
        "not to global_shape": lambda: from_local(x, line, [Shard(0)], global_shape=(8, 6)),
        "needs global_shape": lambda: from_local(x, line, [Shard(0)], "chunk"),
        "has no plain tensor": lambda: dp.scatter_tensor(None, 0, line, [Shard(0)]),
        "different meshes": lambda: pieces + dp.shard(x, grid, (0, 1)),
        "same model on every rank": lambda: dp.parallelize(nn.Linear(2, 2 + rank // 3), line),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(LayoutError, match=re.escape(words)):
            mistake()
    with pytest.raises(RuntimeError):
        pieces @ x
    assert pieces.sum().item() == 48


@on_ranks
def other_ops_gather_and_warn_once():
    x = torch.randn(9, 4)
    pieces = cut_up(x, (0,), "thin")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [torch.linalg.qr(pieces).Q for _ in range(2)]
    (warning,) = caught
    assert warning.category is dp.GatherWarning and warning.filename == __file__
    assert re.search(
        r"aten\.linalg_qr.*dim 0 cut 4/0/1/4.*144 bytes.*test_tensor\.py:\d+.*full_tensor", str(warning.message)
    )
    assert results[0].sharding_shapes() == pieces.sharding_shapes()
    assert_same(results[0], torch.linalg.qr(x).Q)
    for gather in (lambda: torch.linalg.qr(pieces).Q, pieces.tolist, lambda: x.clone().add_(pieces)):
        with dp.strict(), pytest.raises(LayoutError, match="every rank needs the whole"):
            gather()


@on_ranks
def gathered_ops_keep_gradients_and_writes():
    def program(x, plain):
        y, written = x * 1, plain * 1
        y.index_fill_(1, torch.tensor([0, 5]), 3)
        y.diagonal(0, 1, 2).mul_(2)
        y.mT.as_strided((4,), (7,), 2).zero_()
        written[0] += x[1]
        return y.sort(1).values, torch.linalg.matrix_exp(y[:, :5] / 9), written, x[x > 0]

    with pytest.warns(dp.GatherWarning):
        check(program, [Input((2, 9, 5), (1, 2)), Input((2, 9, 5))], "grid", gathers=True)


@on_ranks
def one_rank_may_print_and_read_the_loss():
    pieces = cut_up(torch.ones(9, 2), (0,), "thin").requires_grad_()
    loss = pieces.mean()
    with traffic() as sent:
        assert "dim 0 cut 4/0/1/4" in repr(pieces) and "sum pending" in f"{loss}"
    loss.backward()
    with traffic() as later:
        assert f"{loss:.2f}" == "1.00"
    assert sent.messages == later.messages == 0


@on_ranks
def copies_are_independent():
    x = torch.randn(9, 2)
    parameter = nn.Parameter(cut_up(x, (0,), "thin"))
    twin = copy.deepcopy(parameter)
    parameter.square().sum().backward()
    torch.optim.SGD([parameter], lr=0.25).step()
    assert isinstance(twin, nn.Parameter)
    assert_same(twin, x)
    assert_same(parameter, x / 2)
    twin.data = parameter.data * 4
    assert_same(twin, x * 2)


@on_ranks
def random_draws_do_not_depend_on_the_cut():
    draws = []
    for cut in CUTS:
        x = cut_up(torch.ones(3, 50, 40), (1, 2), cut)
        torch.manual_seed(5)
        noise = [torch.randn_like(x), torch.rand_like(x.flatten()).view(x.shape), F.dropout(x, 0.25)]
        draws.append((torch.stack(noise).full_tensor(), torch.rand(1)))
    assert all(torch.equal(draw, draws[0][0]) and after == draws[0][1] for draw, after in draws)
    spread, mean = torch.std_mean(draws[0][0], (1, 2, 3))
    assert_same(torch.cat([mean, spread]), torch.tensor([0, 0.5, 1, 1, 12**-0.5, 3**-0.5]), atol=0.04, rtol=0)


@on_ranks
def parallelize_gives_all_ranks_one_state():
    torch.manual_seed(dist.get_rank())
    model = nn.Linear(3, 3)
    assert dp.parallelize(model, mesh_of((2, 2))) is model
    state = torch.cat([model.weight.detach().flatten(), torch.rand(1)])
    states = [torch.empty_like(state) for _ in range(4)]
    dist.all_gather(states, state)
    assert all(torch.equal(other, state) for other in states)


@on_ranks
def gradients_accumulate_with_hooks_and_tied_weights():
    layer, x = nn.Linear(4, 4).double(), torch.randn(3, 9, 4, dtype=torch.float64)
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.LayerNorm(4).double())
    parallel = dp.parallelize(copy.deepcopy(model), mesh_of(2, 2))
    for network, data in ((model, x), (parallel, dp.shard(x, mesh_of(2, 2), 1))):
        network[0].bias.register_hook(lambda grad: grad / grad.norm())
        for _ in range(2):
            (network(data).sin().mean() + network[0].weight.square().sum()).backward()
    for found, expected in zip(parallel.parameters(), model.parameters()):
        assert type(found.grad) is torch.Tensor
        assert_same(found.grad, expected.grad)


@on_ranks
def ddp_over_the_data_axis_gets_complete_gradients():
    mesh, model, x = mesh_of(2, 2), nn.Linear(4, 2).double(), torch.randn(2, 9, 4, dtype=torch.float64)
    parallel = dp.parallelize(copy.deepcopy(model), mesh["domain"])
    wrapped = nn.parallel.DistributedDataParallel(parallel, process_group=mesh.get_group("data"))
    wrapped(dp.shard(x[mesh.get_coordinate()[0]], mesh["domain"], 0)).square().mean().backward()
    model(x).square().mean().backward()
    assert_same(parallel.weight.grad, model.weight.grad)


@on_ranks
def half_precision_and_inference_mode():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.GroupNorm(2, 4), nn.Linear(35, 8), nn.LayerNorm(8))
    x = torch.randn(2, 4, 37)
    pieces = cut_up(x, (2,), "thin")
    with torch.inference_mode():
        assert_same(model(pieces[:, :, :]), model(x), atol=1e-4, rtol=1e-4)

    def program(x):
        with torch.autocast(machine.device(), torch.bfloat16):
            return F.scaled_dot_product_attention(*[F.layer_norm(x.mT @ torch.eye(4), (4,))] * 3).mean(1)

    check(program, [Input(x.shape, (2,), dtype=torch.float32)], "thin", atol=0.03, rtol=0.03)


@on_ranks
def collectives_of_large_meshes_agree_with_direct_exchanges():
    direct, collectives.DIRECT_RANKS = collectives.DIRECT_RANKS, 1
    try:
        for name in ("sums", "extremes", "complex moments", "group norm, cut in space"):
            for cut in ("thin", "grid"):
                check(CASES[name][0](), CASES[name][1], cut)
    finally:
        collectives.DIRECT_RANKS = direct


@pytest.mark.parametrize("test", TESTS)
def test_on_four_ranks(ranks, test):
    ranks.run(test)


def run_three_domain_axes():
    cut = ({"domain": (2, 2, 2), "data": 2}, [(0.7, 0.3), (0.6, 0.4), (0.2, 0.8), (0.5, 0.5)])

    def program(x, weight):
        y = F.group_norm(F.conv3d(x, weight, padding=1), 2)
        tokens = torch.fft.irfftn(torch.fft.rfftn(y, dim=(2, 3, 4)), dim=(2, 3, 4)).flatten(2).mT
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    check(program, [Input((3, 2, 5, 6, 4), (0, 2, 3, 4)), Input((4, 2, 3, 3, 3))], cut)


def test_three_domain_axes_and_a_data_axis():
    pool = Pool(16)
    try:
        pool.run(run_three_domain_axes)
    finally:
        pool.close()
