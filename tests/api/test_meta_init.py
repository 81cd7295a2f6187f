"""Models that are built on the meta device get the values that they would have got on the CPU."""

import contextlib
import copy
import math
import weakref

import machine
import numpy as np
import pytest
import torch
import torch.distributed as dist
from domain_parallel.models import FNO, GNO, DiT, Transolver, UNet
from harness import assert_same, mesh_of, whole
from pool import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import domain_parallel as dp
from domain_parallel.api import fsdp, meta_init, meta_recording


class Habits(nn.Module):
    """Initialises itself in many of the ways that people do."""

    def __init__(self):
        super().__init__()
        last = nn.Linear(6, 5)  # made first, registered last
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 9), 2, enable_nested_tensor=False)
        self.rnn, self.table = nn.GRU(3, 4), nn.Embedding(7, 6, padding_idx=2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        self.spectral = nn.utils.spectral_norm(nn.Conv1d(2, 3, 3))
        self.stem = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
        self.head = nn.Linear(self.stem(torch.ones(2, 2, 7)).shape[-1], 2)
        self.modes = nn.Parameter(torch.rand(3, 4, dtype=torch.cfloat) / 3)
        self.gain, self.tied, self.last = nn.Parameter(torch.tensor(0.3)), nn.Linear(6, 7), last
        self.tied.weight = self.table.weight
        waves = torch.zeros(5, 4)
        waves[:, ::2] = torch.sin(torch.arange(5)[:, None] * torch.tensor([1.0, math.pi]))
        self.register_buffer("waves", waves.T)
        self.register_buffer("ramp", torch.as_tensor(np.linspace(0, 1, 4)).mul_(2), persistent=False)
        self.register_buffer("given", torch.from_numpy(np.ones(3)))
        self.extras = {"row": [waves[1]], "copy": copy.deepcopy(waves), "noise": torch.randperm(9)}
        with torch.device("cpu"):
            levels = torch.linspace(0, 1, 5)
        self.last.bias.data.copy_(levels)
        nn.init.orthogonal_(self.rnn.weight_hh_l0)
        for module in self.layers.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.5, a=-0.6, b=0.6)
                module.bias.data.normal_().mul_(0.1)
        torch.manual_seed(torch.initial_seed())
        self.seeded = nn.Linear(2, 2)


MODELS = {
    "habits": Habits,
    "fno": lambda: FNO(2, 3, 2, modes=3, width=6, depth=2).double(),
    "dit": lambda: DiT(2, 3, 2, width=12, depth=2, heads=2, conditions=1),
    "unet": lambda: UNet(2, 3, 2, width=8),
    "gno": lambda: GNO(2, 3, 2),
    "transolver": lambda: Transolver(2, 3, 2),
}


def on_cpu_and_meta(build, seed=3):
    """The model, the draw that follows it, and the model on the meta device."""
    torch.manual_seed(seed)
    with torch.device("cpu"):
        expected, draw = build(), torch.rand(3)
    torch.manual_seed(seed)
    with torch.device("meta"):
        return expected, draw, build()


def assert_same_values(found, expected):
    tensors = (dict((*m.named_parameters(), *m.named_buffers())) for m in (found, expected))
    for (name, got), wanted in zip(next(tensors).items(), next(tensors).values(), strict=True):
        assert torch.equal(whole(got).cpu(), wanted) and got.requires_grad == wanted.requires_grad, name


def filled(module):
    meta_init.initialise(meta_init.meta_tensors(module), None, meta_init.fill)
    return module


@pytest.fixture
def in_a_job(monkeypatch):
    monkeypatch.setattr(meta_recording, "any_meshes", lambda: True)


def test_a_process_outside_a_job_records_nothing(monkeypatch):
    monkeypatch.setattr(meta_recording, "any_meshes", lambda: False)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
    with pytest.raises(dp.LayoutError, match="After init_mesh"):
        meta_init.meta_tensors(layer)


@pytest.mark.usefixtures("in_a_job")
@pytest.mark.parametrize("name", MODELS)
def test_the_values_and_the_next_draw_are_those_on_the_cpu(name):
    expected, draw, model = on_cpu_and_meta(MODELS[name])
    assert_same_values(filled(model), expected)
    assert torch.equal(torch.rand(3), draw)
    if name == "habits":
        torch.testing.assert_close(model.extras, expected.extras)
        model.waves.zero_()
        assert model.tied.weight is model.table.weight and not model.extras["row"][0].any()


@pytest.mark.usefixtures("in_a_job")
def test_modules_of_one_block_and_of_several_get_their_own_draws():
    def build():
        return nn.Linear(3, 4), nn.Linear(3, 4)

    expected, draw, models = on_cpu_and_meta(build)
    for at in (1, 0):
        assert_same_values(filled(models[at]), expected[at])
    assert torch.equal(torch.rand(3), draw)

    layers = nn.Sequential()
    for _ in range(2):
        with torch.device("meta"), torch.device("meta"):
            layers.append(nn.Linear(3, 4))
    with torch.device("meta"):
        layers[1].double()
    torch.manual_seed(3)
    assert_same_values(filled(layers), nn.Sequential(expected[0], expected[1].double()))


class Constructed(nn.Linear):
    def __init__(self, act):
        super().__init__(3, 3)
        act(self)


@pytest.mark.parametrize(
    ("within", "after", "words"),
    [
        (id, nn.Module.double, "nothing is known of how it was made"),
        (id, copy.deepcopy, "nothing is known of how it was made"),
        (id, lambda m: (nn.init.zeros_(m.bias), m)[1], "written after the `with` block"),
        (lambda m: m.weight.is_meta or m.weight.data.zero_(), None, "asks whether .*test_meta_init.py"),
        (lambda m: m.weight.device.type == "meta" or m.weight.data.zero_(), None, "asks whether"),
        (lambda m: torch.Tensor(3).normal_(), None, "draws random numbers on the CPU"),
        (lambda m: m.bias.data.normal_(generator=torch.Generator()), None, "passes a Generator"),
        (lambda m: torch.set_rng_state(torch.get_rng_state()), None, "as fork_rng does"),
        (lambda m: setattr(m, "place", m.bias.device), None, "kept the meta device"),
    ],
)
@pytest.mark.usefixtures("in_a_job")
def test_what_cannot_be_reproduced_is_refused(within, after, words):
    with torch.device("meta"):
        model = Constructed(within)
    with pytest.raises(dp.LayoutError, match=words):
        meta_init.meta_tensors(after(model) if after else model)


class Peak(TorchDispatchMode):
    """Finds the most bytes that the results of ops on plain tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self.storages = 0, weakref.WeakValueDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind in (dp.ShardTensor, DTensor) for kind in types):
            return NotImplemented
        results = op(*args, **kwargs or {})
        for tensor in tree_leaves(results):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.storages.values()))
        return results


@on_ranks
def test_no_rank_holds_the_whole_model_even_if_it_is_initialised_twice():
    def build():
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(32)))
        return model.apply(lambda layer: isinstance(layer, nn.Linear) and layer.weight.data.mul_(torch.rand(())))

    mesh = mesh_of(2, 2)
    expected, _, model = on_cpu_and_meta(build)
    with Peak() as peak:
        dp.parallelize(model, mesh, shard_parameters=True)
    assert 1 / 4 < peak.bytes / (32 * 128 * 129 * 4) < 0.45
    assert_same_values(model, expected)


def train_from_meta(domain, data, options):
    fsdp.UNIT_ELEMENTS, mesh = 1, mesh_of(domain, data)
    expected, draw, model = on_cpu_and_meta(MODELS["fno"])
    optimizers = [torch.optim.AdamW(module.parameters(), 0.01) for module in (expected, model)]
    torch.manual_seed(3 + dist.get_rank())  # the first rank's counts
    dp.parallelize(model, mesh, **options)
    assert_same_values(model, expected)
    assert torch.equal(torch.rand(3, device="cpu"), draw)
    expected.to(mesh.device_type)
    for _ in range(2):
        x = torch.randn(2, 2, 7, 5, dtype=torch.float64)
        pieces = dp.shard(x, mesh, (2, 3) if isinstance(domain, tuple) else 2)
        for module, sample, optimizer in zip((expected, model), (x, pieces), optimizers):
            optimizer.zero_grad()
            with dp.strict():
                module(sample).square().mean().backward()
                nn.utils.clip_grad_norm_(module.parameters(), 0.01)
                optimizer.step()
        for got, (name, wanted) in zip(model.parameters(), expected.named_parameters(), strict=True):
            assert_same(got.grad, wanted.grad, name)
            assert_same(got, wanted, name)


BY_MODE = {"*.spectral.weight": 0}


@pytest.mark.parametrize(
    ("domain", "data", "options"),
    [
        ((1, 2), 2, {"shard_parameters": "domain"}),
        ((2, 2), 1, {"split": BY_MODE}),
        (2, 2, {"split": BY_MODE, "shard_parameters": True}),
    ],
)
def test_a_model_from_the_meta_device_trains_as_in_one_process(ranks, domain, data, options):
    ranks.run(train_from_meta, domain, data, options)


@on_ranks
def test_each_block_starts_from_its_own_seed():
    def reseeding():
        first = nn.Linear(4, 4)
        torch.manual_seed(5)
        return nn.Sequential(first, nn.Linear(4, 4))

    def built(device):
        models = []
        for seed, build in ((1, reseeding), (2, Habits), (None, Habits), (2, Habits)):
            if seed:
                torch.manual_seed(seed)
            with torch.device(device):
                models.append(build())
        return models

    expected, models = built("cpu"), built("meta")
    torch.rand(1, device="cpu")
    for at in (3, 0, 1, 2):
        assert_same_values(dp.parallelize(models[at], mesh_of(2, 2), shard_parameters="data"), expected[at])
    with pytest.warns(UserWarning, match="in their order") if dist.get_rank() == 0 else contextlib.nullcontext():
        dp.parallelize(built("meta")[2], mesh_of(4))


@on_ranks
def test_a_mesh_whose_ranks_do_not_ascend_shards_over_one_axis():
    mesh = DeviceMesh(machine.device(), [[0, 2], [1, 3]], mesh_dim_names=("data", "domain"))
    expected, _, model = on_cpu_and_meta(lambda: nn.Linear(8, 8))
    assert_same_values(dp.parallelize(model, mesh, shard_parameters=True), expected)
