"""torch.compile on uneven cuts, against eager PyTorch on the whole tensors."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import Input, assert_same, check, cut_up, mesh_of
from pool import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel import models
from domain_parallel.comm import traffic

FIELD = Input((2, 2, 14, 10), (2, 3))
MODELS = {
    "dit": lambda: models.DiT(2, 2, 2, patch=2, width=8, depth=1, heads=2),
    "fno": lambda: models.FNO(2, 2, 2, modes=2, width=4, depth=1),
    "unet": lambda: models.UNet(2, 2, 2, width=4, depth=1),
}


class Compiled(nn.Module):
    """Compiles its module for ShardTensors only, so that the checker's reference stays eager."""

    def __init__(self, module, backend="aot_eager", fullgraph=True):
        super().__init__()
        self.module, self.options = module, {"backend": backend, "fullgraph": fullgraph}
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        if not isinstance(x, dp.ShardTensor):
            return self.module(x)
        return torch.compile(dp.parallelize(self.module, x.device_mesh), **self.options)(x)


def check_compiled(module, cut, field=FIELD, falls_back=False, **options):
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(Compiled(module, **options), [field], cut, relative=1e-7 if field.dtype == torch.float64 else 1e-4)
    reasons = [str(warning.message) for warning in caught if "op by op" in str(warning.message)]
    assert bool(reasons) == falls_back, reasons


@pytest.mark.parametrize("name, cut", [("dit", "thin"), ("fno", "grid"), ("unet", "uneven")])
@on_ranks
def test_our_models_compile_as_one_graph(name, cut):
    check_compiled(MODELS[name](), cut)


@on_ranks
def test_neighbourhood_attention_compiles():
    check_compiled(models.DiT(2, 2, 2, patch=2, width=8, depth=1, heads=2, window=3), "grid")


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv, self.norm = function, nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)

    def forward(self, x):
        return self.function(self, x)


def broken(self, x):
    whole = self.conv(x)
    first = whole[:, :, 3:]
    torch._dynamo.graph_break()
    first.mul_(2)
    return self.norm(whole)


PROGRAMS = {
    "buffers and a loss": (lambda m, x: (m.norm(m.conv(x)).square().mean(), m.conv.weight.sum()), {}),
    "recomputation": (lambda m, x: checkpoint(lambda x: m.conv(x).tanh(), x, use_reentrant=False) * x, {}),
    "views across a break": (broken, {"fullgraph": False, "falls_back": True}),
}


@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks
def test_programs(name):
    function, options = PROGRAMS[name]
    check_compiled(Program(function), "thin", **options)


@on_ranks
def test_each_cut_gets_a_program_of_its_own_and_sends_what_eager_mode_does():
    torch.compiler.reset()
    graphs, whole = [], nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.GroupNorm(1, 2)).double()
    model = dp.parallelize(copy.deepcopy(whole), mesh_of(4))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    for cut, rows, count in [("uneven", 14, 1), ("thin", 14, 2), ("uneven", 14, 2), ("uneven", 9, 3)]:
        value = torch.randn(2, 2, rows, 5, dtype=torch.float64)
        x = cut_up(value, (2,), cut)
        with traffic() as sent:
            y = compiled(x)
        with traffic() as expected:
            model(x)
        assert_same(y, whole(value))
        assert len(graphs) == count and (sent.messages, sent.bytes) == (expected.messages, expected.bytes)


@on_ranks
def test_random_draws_are_those_of_eager_mode():
    def noisy(x):
        return F.dropout(x, 0.3) + torch.randn(2, 1, 1, 1, device=x.device)

    x, compiled = cut_up(FIELD.make(), (2,), "thin"), torch.compile(noisy, backend="aot_eager", fullgraph=True)
    torch.manual_seed(1)
    expected = [noisy(x).full_tensor() for _ in range(2)]
    torch.manual_seed(1)
    for draw in expected:
        assert_same(compiled(x), draw)


@on_ranks
def test_what_depends_on_values_runs_op_by_op():
    table, index = torch.randn(12, 3), torch.randint(12, (20,))
    with pytest.warns(UserWarning, match="depends on the values"):
        found = torch.compile(lambda t, i: t[i] * 2, backend="eager")(
            *(cut_up(t, (0,), "thin") for t in (table, index))
        )
    assert_same(found, table[index] * 2)


@on_ranks
def test_a_write_to_what_the_backward_pass_needs_is_refused():
    y = torch.compile(lambda x: x.tanh(), backend="eager")(cut_up(FIELD.make(), (2,), "uneven").requires_grad_())
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@on_ranks
def test_a_gather_in_a_compiled_graph_is_still_reported():
    x, compiled = cut_up(torch.eye(6), (0,), "uneven"), torch.compile(lambda x: x.det() * x, backend="eager")
    with pytest.warns(dp.GatherWarning):
        compiled(x)
    with dp.strict(), pytest.raises(dp.LayoutError, match="whole tensor"):
        compiled(x)


@on_ranks
def test_samples_on_the_domain_mesh_are_averaged_over_the_data_axis():
    mesh, whole, samples = mesh_of(2, 2), nn.Linear(3, 3).double(), torch.randn(2, 6, 3, dtype=torch.float64)
    model = copy.deepcopy(dp.parallelize(copy.deepcopy(whole), mesh))
    x = dp.shard(samples[mesh.get_local_rank("data")], mesh["domain"], 0)
    torch.compile(model, backend="eager", fullgraph=True)(x).square().mean().backward()
    whole(samples).square().mean().backward()
    assert_same(model.weight.grad, whole.weight.grad)


@on_ranks
def test_a_second_derivative_is_refused_and_not_dropped():
    x = cut_up(FIELD.make(), (2,), "uneven").requires_grad_()
    y = x.sin() + torch.compile(lambda x: x.cos(), backend="eager")(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_same(slope, (x.cos() - x.sin()).full_tensor())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(slope.sum(), x)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks
def test_a_checkpoint_round_compiled_code(reentrant):
    torch.compiler.reset()
    helper = torch.compile(lambda x, w: (x * w).sin().cumsum(2), backend="aot_eager")

    def program(x, w):
        x = checkpoint(lambda x, w: helper(helper(x * 2, w).sin(), w), x, w, use_reentrant=reentrant)
        return checkpoint(lambda x, w: helper(x, w).max(1).values, x, w, use_reentrant=reentrant)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*op by op")
        check(program, [FIELD, Input((10,))], "thin")
