"""Ranks that differ by mistake get an error that names the cause, correct programs none; replicas draw apart."""

import contextlib
import functools
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import cut_up, mesh_of, mesh_on, whole
from pool import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel.autograd import agreement
from domain_parallel.comm import traffic

SIZES = (4, 0, 1, 4)


class Conditioned(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.embed, self.dropout = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(1, 7), dropout

    def forward(self, x, t):
        return F.dropout(self.conv(x), 0.2) * F.dropout(self.embed(t), self.dropout)


def own(*shape):
    """Values that only the last rank has otherwise, and by little."""
    generator = torch.Generator("cpu").manual_seed(int(dist.get_rank() == 3))
    return (280 + torch.randn(shape, generator=generator, device="cpu")).to(mesh_of(4).device_type)


def field():
    return torch.linspace(-1, 1, 252).view(2, 2, 9, 7)


def cut(tensor):
    return dp.shard(tensor, mesh_of(4), 2, SIZES)


def train(model, x=lambda: cut(field()), y=lambda: cut(field()), t=lambda: torch.ones(1), steps=2, wrap=lambda f: f):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    passes = wrap(lambda x, y, t: F.l1_loss(model(x, t), y).backward())
    for _ in range(steps):
        optimizer.zero_grad()
        passes(x(), y(), t())
        optimizer.step()


def looked_at(x):
    x.to_local()
    return x


MISTAKES = {
    "input": ({"x": lambda: cut(own(2, 2, 9, 7))}, "given to shard.*rank 3: checksum.*different samples"),
    "prepared input": ({"x": lambda: (cut(own(2, 3, 9, 7))[:, 1:].clone() - 280) / 2}, "different samples"),
    "input scaled in place": ({"x": lambda: cut(own(2, 2, 9, 7)).sub_(280)}, "different samples"),
    "input that was looked at": ({"x": lambda: looked_at(cut(own(2, 2, 9, 7)))}, "different samples"),
    "counts": ({"x": lambda: cut(own(2, 2, 9, 7).to(torch.uint16)).float()}, "different samples"),
    "target": ({"y": lambda: cut(own(2, 2, 9, 7))}, "given to shard.*different samples"),
    "shape": ({"x": lambda: cut(torch.ones(1 + dist.get_rank() % 2, 2, 9, 7))}, r"ranks 1, 3: \(2, 2, 9, 7\)"),
    "plain input": ({"t": lambda: own(1) - 280}, "plain operand.*self.embed.*different samples"),
}


@pytest.mark.parametrize("name", MISTAKES)
@on_ranks
def test_different_samples_are_found_in_the_first_step(name):
    options, message = MISTAKES[name]
    with pytest.raises(dp.DivergenceError, match=f"(?s){message}"):
        train(dp.parallelize(Conditioned(), mesh_of(4)), steps=1, **options)


@pytest.mark.parametrize("way", ["not parallelized", "compiled", "checkpointed", "captured", "sharded"])
@on_ranks
def test_different_samples_are_found_however_the_model_runs(way):
    model, options = Conditioned().to(mesh_of(4).device_type), {}
    if way != "not parallelized":
        dp.parallelize(model, mesh_of(4), shard_parameters=way == "sharded")
    if way == "compiled":
        model = torch.compile(model, backend="eager")
    if way in ("checkpointed", "captured"):
        options["wrap"] = dp.capture if way == "captured" else lambda f: f
        model.forward = lambda *args, run=model.forward: checkpoint(run, *args, use_reentrant=False)
    with pytest.raises(dp.DivergenceError, match="different samples"):
        train(model, x=lambda: cut(own(2, 2, 9, 7)), steps=1, **options)


@on_ranks
def test_different_seeds_are_found_where_a_plain_draw_meets_the_domain():
    model = dp.parallelize(Conditioned(dropout=0.5), mesh_of(4))
    torch.manual_seed(dist.get_rank())
    with pytest.raises(dp.DivergenceError, match="(?s)plain operand.*likely cause is different seeds"), torch.no_grad():
        for _ in range(2):
            model(cut(field()), torch.ones(1))


@on_ranks
def test_different_seeds_are_found_where_all_ranks_draw_for_a_pooled_feature():
    model = dp.parallelize(nn.Sequential(nn.Dropout(), nn.Linear(2, 1)), mesh_of(4))
    torch.manual_seed(dist.get_rank())
    with pytest.raises(dp.DivergenceError, match="(?s)random draw.*likely cause is different seeds"):
        model(cut(field()).mean((2, 3))).sum().backward()


@pytest.mark.cpu_only
@pytest.mark.parametrize("replaying", [(), (0, 3), (0, 1, 2, 3)])
@on_ranks
def test_weights_that_drift_later_are_found_whichever_ranks_replay(replaying):
    model, steps = dp.parallelize(Conditioned(), mesh_of(4)), []

    def x():
        steps.append(None)
        if len(steps) == 6 and dist.get_rank() == 3:
            model.embed.bias.data[2] += 0.01
        return cut(field())

    with pytest.raises(dp.DivergenceError, match="(?s)the weight embed.bias.*drifted"), warnings.catch_warnings():
        warnings.filterwarnings("error", "capture runs")
        train(model, x, steps=9, wrap=dp.capture if dist.get_rank() in replaying else lambda f: f)
    assert len(steps) == 8


def with_lone_work(model):
    if dist.get_rank() == 0:
        next(iter(torch.utils.data.DataLoader([1, 2])))
        cut(own(2, 2, 9, 7) * 2).to_local()
        torch.autograd.grad(model(field(), torch.ones(1)).sum(), model.conv.weight)
    return cut(field())


def with_gaps():
    values = field().masked_fill(field() > 0.5, torch.nan).masked_fill(field() < -0.5, -torch.inf)
    return cut(values).nan_to_num(0, 0, 0)


def filled_piece_by_piece(model):
    (x := cut(own(2, 2, 9, 7))).to_local().copy_(cut(field()).to_local())
    return x


def filled_uncounted(model):
    (x := cut(own(2, 2, 9, 7))).to_local().data.copy_(cut(field()).to_local())
    return x


def with_own_edges(model):
    u, v = cut(field()), cut(field().cos())
    (u if dist.get_rank() else v).to_local().mul_(2)
    return u * v


CORRECT = {
    "filled": filled_piece_by_piece,
    "filled through data": filled_uncounted,
    "written on some ranks": with_own_edges,
    "rounding": lambda model: cut(field() * (1 + 1e-6 * dist.get_rank()) + 1e-7 * own(2, 2, 9, 7).frac()),
    "gaps": lambda model: with_gaps(),
    "lone work": with_lone_work,
    "never read": lambda model: torch.randn_like(cut(own(2, 2, 9, 7))) + cut(own(2, 2, 9, 7)).copy_(field()),
    "own pieces": lambda model: dp.ShardTensor.from_local(own(2, 2, SIZES[dist.get_rank()], 7), mesh_of(4), [Shard(2)]),
}


@pytest.mark.parametrize("name", CORRECT)
@on_ranks
def test_correct_programs_train_on(name):
    model = dp.parallelize(Conditioned(), mesh_of(4))
    train(model, lambda: CORRECT[name](model), steps=4)
    dist.all_gather_object(weights := [None] * 4, model.conv.weight.detach().cpu())
    assert all(torch.equal(weight, weights[0]) for weight in weights)


@on_ranks
def test_inputs_may_come_in_any_order():
    class Named(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["a"] * batch["b"] + batch["c"])

    def batch(c):
        values = {"a": field(), "b": field().cos(), "c": c}
        return {name: cut(values[name]) for name in ("abc" if dist.get_rank() else "cba")}

    model = dp.parallelize(Named(7, 1), mesh_of(4))
    model(batch(field()[:1])).sum().backward()
    with pytest.raises(dp.DivergenceError, match="different samples"):
        model(batch(own(1, 2, 9, 7)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("way", ["autocast", "grad", "jvp"])
@on_ranks
def test_ranks_compare_under_the_programs_modes(way):
    class Widens(nn.Linear):
        def forward(self, x):
            return super().forward(x.float()).sum()

    def run(x):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        call = functools.partial(torch.func.functional_call, model, args=x)
        if way == "autocast":
            return torch.autocast("cpu")(call)(weights)
        return torch.func.grad(call)(weights) if way == "grad" else torch.func.jvp(call, (weights,), (weights,))

    model = dp.parallelize(Widens(7, 1), mesh_of(4))
    run(cut(field().half()))
    with pytest.raises(dp.DivergenceError, match="different samples"):
        run(cut((own(2, 2, 9, 7) - 280).half()))


@on_ranks
def test_a_rank_without_a_piece_may_leave_out_its_own_network():
    net, size = nn.Linear(1, 1), SIZES[dist.get_rank()]
    piece = net(torch.ones(size, 1)) if size else torch.empty(0, 1, requires_grad=True)
    dp.ShardTensor.from_local(piece, mesh_of(4), [Shard(0)]).sum().backward()
    assert not size or net.bias.grad == size


@on_ranks
def test_one_batch_over_a_data_axis_may_have_several_seeds_and_must_be_one():
    mesh = mesh_of(2, 2)
    model, replica = dp.parallelize(nn.Sequential(nn.Dropout(), nn.Linear(2, 1)), mesh), mesh.get_local_rank("data")
    torch.manual_seed(replica)
    model(dp.shard(field(), mesh, 2).mean((2, 3))).sum().backward()
    with pytest.raises(dp.DivergenceError, match=r'own over mesh\["domain"\]'):
        model(dp.shard(field() + replica, mesh, 2).mean((2, 3)))


@pytest.mark.cpu_only
@on_ranks
def test_a_weight_may_be_each_ranks_own_piece():
    class Local(nn.Linear):
        def forward(self, x):
            return x * dp.ShardTensor.from_local(self.bias.tanh(), mesh_of(4), [Shard(0)])

    model = dp.parallelize(Local(1, 2), mesh_of(4))
    model.bias.data.fill_(dist.get_rank())
    model(dp.shard(torch.ones(8), mesh_of(4), 0)).sum().backward()
    torch.testing.assert_close(model.bias.grad, 1 - model.bias.tanh().square())


@pytest.mark.cpu_only
@on_ranks
def test_one_rank_may_break_a_compiled_graph():
    class Talks(Conditioned):
        def forward(self, x, t):
            if self.talks:
                torch._dynamo.graph_break()
            return self.conv(x)

    model = dp.parallelize(Talks(), mesh_of(4))
    model.talks = dist.get_rank() == 0
    train(torch.compile(model, backend="eager"))
    assert [watch.passes for watch in agreement._watches.values()] == [{"backward": 2}]


@pytest.mark.cpu_only
@on_ranks
def test_a_later_sample_is_found_in_inference_too():
    model = dp.parallelize(Conditioned(), mesh_of(4)).eval()
    with torch.inference_mode():
        for _ in range(3):
            model(cut(field()), torch.ones(1))
        with pytest.raises(dp.DivergenceError, match="different samples"):
            model(cut(own(2, 2, 9, 7)), torch.ones(1))


@on_ranks
def test_the_check_can_be_turned_off():
    with mock.patch.dict(os.environ, DOMAIN_PARALLEL_COMPARE="0"):
        train(model := dp.parallelize(Conditioned(), mesh_of(4)), x=lambda: cut(own(2, 2, 9, 7)))
    assert model.conv.weight.grad.isfinite().all()


@pytest.mark.cpu_only
@on_ranks
def test_the_check_dies_out_and_is_no_part_of_a_steps_traffic():
    model, sent, compared = dp.parallelize(Conditioned(), mesh_of(4)), [], []
    for step in range(1, 12):
        with traffic() as meter, mock.patch.object(agreement, "compare", wraps=agreement.compare) as compare:
            train(model, steps=1)
        sent.append((meter.messages, meter.bytes))
        compared += [step] * compare.call_count
    assert compared == [1, 1, 2, 2, 4, 4, 8, 8] and len(set(sent)) == 1 and not agreement.state.watches_ops


@on_ranks
def test_replicas_may_have_their_own_samples_and_numbers_of_calls():
    mesh = mesh_of(2, 2)
    model, replica = dp.parallelize(Conditioned(), mesh), mesh.get_local_rank("data")

    def x():
        return dp.shard(field()[: 1 + replica] + replica, mesh["domain"], 2, (2, 7))

    with torch.no_grad():
        for _ in range(3 * replica):
            model(x(), torch.ones(1))
    train(model, x, x, lambda: torch.ones(1) + replica, steps=4)
    with pytest.raises(dp.DivergenceError) if replica else contextlib.nullcontext():
        dp.parallelize(model, mesh)(dp.shard(own(2, 2, 9, 7), mesh["domain"], 2), torch.ones(1))


DRAWS = {
    "noise": torch.randn_like,
    "dropout": lambda x: F.dropout(x, 0.5),
    "whole samples": lambda x: x * x.new_empty(2, 2, 1, 7).bernoulli_(0.5),
    "channels": lambda x: F.dropout1d(x.transpose(2, 3).flatten(0, 1)),
    "fill": lambda x: x.clone().uniform_(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
@on_ranks
def test_replicas_draw_their_own_noise_for_any_cut(name):
    def drawn(x, draw=DRAWS[name]):
        torch.manual_seed(1)
        return whole(draw(x))

    domain = mesh_of(2, 2)["domain"]
    mine = drawn(dp.shard(field(), domain, 2))
    torch.testing.assert_close(drawn(dp.shard(field(), domain, 2, (0, 9))), mine)
    captured, x = dp.capture(DRAWS[name]), dp.shard(field(), domain, 2)
    for _ in range(3):
        torch.testing.assert_close(drawn(x, captured), mine)
    for first in (drawn(cut_up(field(), (2,), "thin")), drawn(dp.shard(field(), mesh_of(2, 2), 2))):
        assert torch.allclose(first, mine, atol=1e-5) == (dist.get_rank() < 2)


@on_ranks
def test_replicas_draw_alike_for_a_split_weight_and_apart_on_any_axis():
    domain = init_device_mesh(mesh_of(4).device_type, (2, 2), mesh_dim_names=("ddp", "domain"))["domain"]
    model = dp.parallelize(nn.Linear(5, 7), domain, split={"weight": 0})
    nn.init.normal_(model.weight)
    model.weight.data.add_(torch.randn_like(model.weight.data))
    x = dp.shard(field(), domain, 2)
    with pytest.warns(dp.GatherWarning):
        mine = model.weight, torch.rand_like(x), torch.poisson(x + 9), torch.normal(x, 1.0), torch.rand(3)
    dist.all_gather_object(found := [None] * 4, [whole(tensor).detach().cpu() for tensor in mine])
    assert list(map(torch.equal, found[0], found[2])) == [True, False, False, False, True]
    assert all(map(torch.equal, found[2], found[3]))


@pytest.mark.cpu_only
@on_ranks
def test_replicas_initialise_a_split_weight_alike():
    weight = dp.parallelize(nn.Linear(5, 7), mesh_of(2, 2)["domain"], split={"weight": 0}).weight
    weight.sum().backward()
    for draw in (
        nn.init.orthogonal_,
        functools.partial(nn.init.trunc_normal_, a=-0.5, b=0.5),
        lambda w: w.add_(torch.empty_like(w).normal_()),
        lambda w: w.add_(torch.randn_like(w.grad)),
        lambda w: w.copy_(nn.Parameter(dp.shard(torch.zeros(7, 5), w.device_mesh, 0)).data.normal_()),
    ):
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=dp.GatherWarning):
            draw(weight)
        dist.all_gather_object(found := [None] * 4, whole(weight).detach())
        assert torch.equal(found[0], found[2])


@on_ranks
def test_a_model_on_a_few_ranks_may_call_one_on_all():
    class Outer(nn.Sequential):
        def forward(self, x):
            return self[0](dp.shard(x, mesh_of(4), 2))

    model = dp.parallelize(Outer(dp.parallelize(nn.Conv2d(2, 2, 3), mesh_of(4))), mesh_of(4))
    model(dp.shard(field(), mesh_on(0, 1), 2)).sum().backward()
    torch.testing.assert_close(model[0].bias.grad, torch.full((2,), 70.0))
