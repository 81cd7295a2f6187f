"""`split="auto"`, changes of basis, and the list of what stays whole."""

import copy
import functools
import logging
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import CUTS, Input, assert_same, check, cut_up, largest_tensor, mesh_of, whole
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import domain_parallel as dp

FIELD = Input((2, 4, 33, 24), (2, 3))


class Harmonics(nn.Module):
    """A spectral layer on the sphere, with made-up Legendre tables."""

    def __init__(self, modes):
        super().__init__()
        self.register_buffer("analysis", torch.randn(modes, modes, 33) / 33, persistent=False)
        self.register_buffer("synthesis", torch.randn(modes, 33, modes), persistent=False)
        self.weight = nn.Parameter(torch.randn(4, 4, modes, 2))
        self.mix = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        waves = torch.fft.rfft(x)[..., : len(self.analysis)]
        spectrum = torch.complex(*(torch.einsum("bckm,mlk->bclm", p, self.analysis) for p in (waves.real, waves.imag)))
        spectrum = torch.einsum("bilm,oil->bolm", spectrum, torch.view_as_complex(self.weight))
        parts = (torch.einsum("bclm,mkl->bckm", p, self.synthesis) for p in (spectrum.real, spectrum.imag))
        return self.mix(torch.fft.irfft(torch.complex(*parts), 24))


class Basis(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.basis = nn.Parameter(torch.randn(count, 33))

    def forward(self, x):
        return torch.einsum("bcmw,mh->bchw", torch.einsum("bchw,mh->bcmw", x, self.basis), self.basis)


def run_change_of_basis(kind, count, cut):
    found = check(kind(count), [FIELD], cut)
    assert found["output 0"].to_local().numel() < 0.6 * found["output 0"].numel()


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(("kind", "count"), [(Harmonics, 12), (Harmonics, 2), (Basis, 20), (Basis, 2)])
def test_a_change_of_basis_keeps_the_field_split(ranks, kind, count, cut):
    ranks.run(run_change_of_basis, kind, count, cut)


def run_no_whole_spectrum():
    x, table = cut_up(torch.randn(16, 8, 40), (2,), "uneven").requires_grad_(), torch.randn(16, 40, 40)
    with dp.strict(), largest_tensor() as largest:
        (x @ table @ table).sin().sum().backward()
    assert largest[0] <= max(table.nbytes, x.nbytes / 2)
    y = x @ table
    assert y.to_local().shape == (4, 8, 40)


def test_coefficients_are_cut_like_their_tables(ranks):
    ranks.run(run_no_whole_spectrum)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.rand(33, 24) > 0.3
        self.scales = [torch.rand(33, 24)]
        self.position = nn.Parameter(torch.randn(1, 40 * 24, 4))
        self.unused = nn.Parameter(torch.randn(50, 50))
        self.norm, self.wide, self.narrow = nn.BatchNorm2d(4), nn.Linear(4, 300), nn.Linear(300, 4)
        self.spectral, self.calls = Harmonics(12), 0

    def forward(self, x):
        self.calls += 1
        x = self.norm(x.mul_(self.mask.to(x.dtype))) * self.scales[0].to(x.dtype) * (self.calls + random.random())
        tokens = self.spectral(x).flatten(2).mT + (1 + self.position[:, : 33 * 24])
        return self.narrow(self.wide(tokens) * torch.rand(300, dtype=x.dtype))


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.randint(41, (2, 200)))
        self.register_buffer("lengths", torch.rand(200, 2))
        self.encode = nn.Linear(2, 3)

    def forward(self, x):
        senders, receivers = self.edges
        return torch.zeros_like(x).index_add(0, receivers, x[senders] * self.encode(self.lengths).tanh())


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 10, 7, dtype=torch.complex128))

    def forward(self, x):
        spectrum = torch.zeros(2, 4, 33, 13, dtype=torch.complex128)
        spectrum[:, :, :10, :7] = torch.einsum("bixy,ioxy->boxy", torch.fft.rfft2(x)[:, :, :10, :7], self.weight)
        return torch.fft.irfft2(spectrum, (33, 24))


TABLES = ["mask", "scales[0]", "position", "spectral.analysis", "spectral.synthesis"]
MODELS = {
    "tables": (Tables, FIELD, TABLES),
    "graph": (Graph, Input((41, 3), (0,)), ["edges", "lengths"]),
    "fourier": (Fourier, FIELD, ["weight"]),
}


def train(model, x, step=lambda function: function):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @step
    def passes(x):
        (loss := model(x.clone()).square().mean()).backward()
        return loss.detach()

    torch.manual_seed(1), random.seed(1)
    for _ in range(4):
        optimizer.zero_grad()
        loss = passes(x)
        optimizer.step()
    return loss


class Lines(logging.Handler):
    def emit(self, record):
        self.text = getattr(self, "text", "") + record.getMessage()


def run_training(name, cut, captured=False):
    kind, spec, names = MODELS[name]
    plain, value = kind().double(), spec.make()
    x, lines = cut_up(value, spec.dims, cut), Lines()
    model = dp.parallelize(copy.deepcopy(plain), x.device_mesh, split="auto")
    logging.getLogger("domain_parallel").addHandler(lines)
    with dp.strict():
        found = train(model, x, dp.capture) if captured else train(model, x)
    logging.getLogger("domain_parallel").removeHandler(lines)
    assert_same(found, train(plain, value))
    for key, tensor in plain.state_dict().items():
        assert_same(model.state_dict()[key], tensor, key, rtol=1e-6, atol=1e-6)
    for name in names:
        tensor = eval(f"model.{name}")
        assert tensor.to_local().numel() <= 0.7 * tensor.numel(), name
        assert (f"  {name}: " in getattr(lines, "text", "")) == (torch.distributed.get_rank() == 0)
    stay = [tensor for key, tensor in model.named_parameters() if key.startswith(("wide", "unused", "encode", "norm"))]
    assert all(type(tensor) is nn.Parameter for tensor in stay)


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("name", MODELS)
def test_large_tensors_take_the_cut_that_they_meet(ranks, name, cut):
    ranks.run(run_training, name, cut)


@pytest.mark.parametrize("name", ["graph", "fourier"])
def test_the_first_call_may_be_captured(ranks, name):
    ranks.run(run_training, name, "uneven", True)


class Unusual(nn.Module):
    """It has state that a second pass would change, and tensors that a cut could part from their other names."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 33, 24, dtype=torch.float64))
        self.table.scale = 2
        self.leaf = torch.randn(33, 24, dtype=torch.float64, requires_grad=True)
        self.tied, self.pair = nn.Parameter(torch.randn(33, 24, dtype=torch.float64)), torch.randn(2, 33, 24)
        self.twin, self.first = self.tied.data, self.pair[0]
        self.even, self.odd = torch.randn(33, 24, 2).unbind(-1)
        self.size, self.seen, self.draws = torch.Size([1, 2]), set(), np.random.RandomState(0)
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 1, dtype=torch.float64))
        self.handle = self.layers[0].register_forward_pre_hook(self.initialise)
        with warnings.catch_warnings(action="ignore"):
            self.scripted = torch.jit.script(nn.Tanh())

    def initialise(self, layer, args):
        layer.weight.data.mul_(3)
        self.handle.remove()

    def forward(self, batch):
        if not self.seen:
            self.seen.add("x")
            self.layers.append(nn.Softplus())
            self.shift = self.draws.rand()
        self.pair.mul_(1.5)
        x = batch.x * self.table * self.table.scale + self.leaf + self.tied * batch.x * self.twin + self.pair[1]
        x = x + self.first + self.even + self.odd + self.shift * self.size.numel() * batch.size.numel()
        return self.scripted(self.layers(x) / 9)


def run_unusual_model():
    value, found = FIELD.make(), []
    for x in (value, cut_up(value, (2,), "thin")):
        torch.manual_seed(1)
        model = Unusual() if x is value else dp.parallelize(Unusual(), x.device_mesh, split="auto")
        model.table.register_hook(lambda grad: grad * 2)
        model.table.register_post_accumulate_grad_hook(lambda table: table.grad.__setitem__(0, 1))
        optimizer = torch.optim.SGD([*model.parameters(), model.leaf], 0.1)
        for _ in range(2):
            with dp.strict():
                (y := model(types.SimpleNamespace(x=x, size=torch.Size([3]), lock=threading.Lock()))).sum().backward()
            optimizer.step()
        found.append([y, model.leaf, *model.parameters()])
    for ours, expected in zip(*reversed(found), strict=True):
        assert_same(ours, expected)
    assert all(isinstance(tensor, dp.ShardTensor) for tensor in (model.table, model.leaf, model.even, model.odd))


def test_hooks_aliases_and_state_survive_the_first_call(ranks):
    ranks.run(run_unusual_model)


def after_a_mistake(model, x):
    with pytest.raises(RuntimeError):
        model(x[:, :3])
    return model(x)


def after_functional_call(model, x):
    return torch.func.functional_call(model, {"weight": model.weight.detach() * 2}, x) + model(x)


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
FIRST_CALLS = {
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "selective checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False, context_fn=SELECTIVE),
    "mistake": after_a_mistake,
    "functional": after_functional_call,
}


def run_first_call(name):
    plain, value = Harmonics(12).double(), FIELD.make()
    x = cut_up(value, (2,), "uneven")
    model = dp.parallelize(copy.deepcopy(plain), x.device_mesh, split="auto")
    FIRST_CALLS[name](plain, value).square().sum().backward()
    FIRST_CALLS[name](model, x).square().sum().backward()
    assert_same(model.weight.grad, plain.weight.grad)
    assert isinstance(model.weight, dp.ShardTensor) and isinstance(model.analysis, dp.ShardTensor)


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_the_first_call_may_be_any(ranks, name):
    ranks.run(run_first_call, name)


class Solver(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Harmonics(12)

    def advance(self, x):
        return x + 0.1 * self.layer(x)


def run_other_first_calls():
    torch.compiler.reset()  # or it may have given up on these frames in other tests
    plain, value = Solver().double(), FIELD.make()
    x, expected = cut_up(value, (2,), "uneven"), plain.layer(value)
    solver = dp.parallelize(copy.deepcopy(plain), x.device_mesh, split="auto")
    assert_same(solver.layer(value), expected)
    assert type(solver.layer.analysis) is torch.Tensor
    twin = copy.deepcopy(solver)
    assert_same(torch.compile(copy.deepcopy(solver).layer, backend="eager")(x), expected)
    view = twin.layer.weight[0]
    with pytest.raises(dp.LayoutError, match="once before you compile it"):
        twin.layer(x)
    del view
    with torch.inference_mode():
        assert_same(solver.advance(x), plain.advance(value))
    for layer in (solver.layer, twin.layer, torch.compile(twin.layer, backend="eager")):
        assert_same(found := layer(x), expected)
        found.sum().backward()
        assert layer.analysis.to_local().shape == (3, 12, 33)
    assert_same(solver.layer.weight.grad, torch.autograd.grad(expected.sum(), plain.layer.weight)[0])


def test_a_copy_a_submodule_inference_and_compile(ranks):
    ranks.run(run_other_first_calls)


def run_with_data_axis(shard_parameters):
    plain, value, mesh = Harmonics(12).double(), FIELD.make(), mesh_of(2, data=2)
    model = dp.parallelize(copy.deepcopy(plain), mesh, split="auto", shard_parameters=shard_parameters)
    assert_same(train(model, dp.shard(value, mesh, 2)), train(plain, value))
    assert model.analysis.to_local().shape == (6, 12, 33)
    assert_same(whole(model.weight), plain.weight, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shard_parameters", [False, True])
def test_with_a_data_axis(ranks, shard_parameters):
    ranks.run(run_with_data_axis, shard_parameters)


def run_refusals():
    x = cut_up(FIELD.make(), (2,), "uneven")
    with pytest.raises(dp.LayoutError, match='must be "auto" or a dict'):
        dp.parallelize(Basis(20), x.device_mesh, split="basis")
    model = dp.parallelize(Harmonics(12).double(), x.device_mesh, split="auto")
    with pytest.raises(dp.LayoutError, match="Call the model once before you wrap it"):
        nn.parallel.DistributedDataParallel(model)(x)


def test_refusals(ranks):
    ranks.run(run_refusals)


class Companion(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("areas", torch.rand(400, 1))

    def forward(self, x, edges):
        return F.gelu(x[edges[0]] * self.areas[edges[0]]), x * self.areas


def test_explain_lists_what_stays_whole():
    x, edges = torch.randn(400, 8), torch.randint(400, (2, 900))
    report = dp.explain(Companion(), x, edges, domain=2, dim=0, quiet=True)
    assert {whole.name: whole.nbytes for whole in report.wholes} == {"input edges": edges.nbytes, "areas": 1600}
    assert "input edges: 2x900, 14.4 kB" in str(report)
    reports = [dp.explain(Harmonics(12), torch.empty(FIELD.shape), quiet=True, split=split) for split in (None, "auto")]
    assert {whole.name for whole in reports[0].wholes} == {"analysis", "synthesis", "weight"}
    assert not reports[1].wholes and "analysis: shape (12, 12, 33), dim 0 cut 6/6" in str(reports[1])
    assert reports[1].fullest.resting_bytes < 0.7 * reports[0].fullest.resting_bytes


def run_check():
    verdict = dp.check(Companion(), torch.randn(400, 8), torch.randint(400, (2, 900)), dim=0, split="auto", quiet=True)
    assert verdict and "input edges: 2x900" in repr(verdict) and "areas: shape (400, 1), dim 0 cut" in repr(verdict)


def test_check_lists_what_stays_whole(ranks):
    ranks.run(run_check)
