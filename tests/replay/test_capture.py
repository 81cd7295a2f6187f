"""`capture`: a replay gives eager mode's bits, and never a stale value."""

import contextlib
import copy
import gc
import io
import random
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from domain_parallel.models import FNO, DiT, UNet
from harness import assert_same, cut_up, mesh_of
from pool import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel.comm import traffic
from domain_parallel.replay import capture as capturing


@contextlib.contextmanager
def replays():
    """Gives a list that gains an entry for each replay. Warnings are errors."""
    found, replay = [], capturing._Recording.replay
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "capture runs")
        patch.setattr(capturing._Recording, "replay", lambda *args: found.append(1) or replay(*args))
        yield found


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(1, 2, 20, 12))
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Dropout(0.3), nn.GELU())
        self.norm, self.out = nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        x = checkpoint(self.layers, x + self.position, use_reentrant=False)
        return self.out(self.norm(x)) * F.dropout(torch.ones(12), 0.2, self.training) + torch.tensor([0.5])


MODELS = {
    "noisy": Noisy,
    "unet": lambda: UNet(2, 2, 2, width=4, depth=1),
    "fno": lambda: FNO(2, 2, 2, width=4, modes=3, depth=1),
    "dit": lambda: DiT(2, 2, 2, width=16, depth=1, heads=4, patch=2),
}


def trained(model, wrap, cut, half):
    """Steps of two micro-batches each, and then predictions."""
    torch.manual_seed(1)
    optimizer, found = torch.optim.AdamW(model.parameters(), 0.01), []

    @wrap
    def passes(x, y):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
            loss = F.mse_loss(model(x).float(), y)
        loss.backward()
        return {"loss": loss.detach(), "worst": y.abs().amax(), "name": "train"}

    def batch():
        return cut_up(torch.randn(2, 2, 20, 12), (2, 3), cut)

    with traffic() as sent:
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                metrics = passes(batch(), batch())
                found += [metrics["loss"], metrics["worst"].clone(), *(p.grad.clone() for p in model.parameters())]
            optimizer.step()
        predict = wrap(model.eval())
        with torch.no_grad():
            found += [predict(batch()) for _ in range(3)]
    return [*found, *model.state_dict().values(), torch.rand(1)], (sent.bytes, sent.messages)


@pytest.mark.parametrize(
    ("name", "cut", "half"),
    [
        pytest.param("noisy", "thin", False, marks=pytest.mark.cpu_only),
        ("unet", "grid", True),
        ("fno", "uneven", False),
        ("dit", "grid", False),
    ],
)
@on_ranks
def test_training_and_prediction_give_the_bits_and_the_messages_of_eager_mode(name, cut, half):
    mesh, model = cut_up(torch.ones(4, 4), (0, 1), cut).device_mesh, MODELS[name]()
    split = {"position": 2} if name == "noisy" else getattr(model, "parameter_splits", None)
    eager, captured = (dp.parallelize(copy.deepcopy(model), mesh, split=split) for _ in range(2))
    expected, sent = trained(eager, lambda function: function, cut, half)
    with replays() as count:  # one rank does not replay
        found, replayed = trained(captured, dp.capture if dist.get_rank() != 2 else lambda f: f, cut, half)
    assert sent == replayed and (len(count) >= 4 or dist.get_rank() == 2)
    for at, (got, reference) in enumerate(zip(found, expected, strict=True)):
        reference = reference.full_tensor() if isinstance(reference, dp.ShardTensor) else reference
        assert_same(got, reference, str(at), rtol=0, atol=0)


@on_ranks
def test_a_solver_writes_its_argument_and_switches_between_shapes():
    def step(u):
        u[1:-1] += 0.1 * (u[2:] + u[:-2] - 2 * u[1:-1])

    fields = [torch.randn(n, 3, dtype=torch.float64) for n in (17, 12)]
    pieces, captured = [dp.shard(u, mesh_of(4), 0) for u in fields], dp.capture(step)
    flat = pieces[0].view(3, 17)  # it holds a copy of moved rows
    with replays() as count:
        for _ in range(5):
            for whole, split in zip(fields, pieces):
                step(whole), captured(split)
    assert len(count) == 6
    assert_same(flat, fields[0].view(3, 17))
    assert_same(pieces[1], fields[1])


@pytest.mark.parametrize("is_split", [True, False])
@on_ranks
def test_a_fixed_graph_is_replayed_until_it_changes(is_split):
    mesh, layer = mesh_of(4), nn.Linear(3, 3).double()
    whole, layer = copy.deepcopy(layer), dp.parallelize(layer, mesh)

    def passes(layer, x, edges):
        source, target = edges
        out = torch.zeros_like(x).index_add_(0, target, layer(x)[source])
        out.square().sum().backward()
        return out.detach()

    def place(edges):
        return dp.shard(edges, mesh, 1, sizes=[20, 0, 13, 7]) if is_split else edges.clone()

    captured, edges = dp.capture(passes) if dist.get_rank() != 2 else passes, torch.randint(11, (2, 40))
    placed = place(edges)
    with replays() as count:
        for change in ("none", "write", "another"):
            edges = edges if change == "none" else torch.randint(11, (2, 40))
            placed = place(edges) if change == "another" else placed.copy_(place(edges))
            count.clear()
            for _ in range(4):
                x = torch.randn(11, 3, dtype=torch.float64)
                layer.zero_grad(), whole.zero_grad()
                assert_same(captured(layer, dp.shard(x, mesh, 0), placed), passes(whole, x, edges))
                assert_same(layer.weight.grad, whole.weight.grad)
            assert count or dist.get_rank() == 2


@pytest.mark.parametrize("words", ["computes", "writes"])
@on_ranks
def test_an_index_that_stays_the_same_by_chance_is_not_assumed(words):
    kept = torch.zeros(3, dtype=torch.int64)
    captured = dp.capture(lambda x, index: x[index + 0 if "computes" in words else kept.data.copy_(index)] * 1)
    x = torch.arange(9.0)
    with pytest.warns(UserWarning, match="depends on an index"):
        for index in map(torch.tensor, [[0, 4, 8]] * 4 + [[8, 1, 2]]):
            assert_same(captured(dp.shard(x, mesh_of(4), 0), index), x[index])


@on_ranks
def test_a_round_whose_result_is_kept_is_not_replayed():
    def mean(x, index):
        return torch.zeros_like(x).scatter_reduce(0, index, x, "mean")

    captured, x = dp.capture(mean) if dist.get_rank() else mean, torch.arange(9.0)
    pieces = dp.shard(x, mesh_of(4), 0)
    for index in (torch.randint(9, (9,)) for _ in range(2)):
        split = dp.shard(index, mesh_of(4), 0)
        torch.zeros_like(pieces).scatter_add(0, split, pieces)  # which makes the pattern, but not its counts
        for _ in range(4):
            assert_same(captured(pieces, split), mean(x, index))


SCALE = 2.0


class Settings:
    power = 2

    def __init__(self):
        self.shifts, self.unread = [1.0], 0


def test_whatever_the_function_reads_is_followed(monkeypatch):
    model, settings, offset = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)), Settings(), torch.zeros(3)

    def function(x, factor=1):
        return model(x).pow(settings.power) * SCALE * factor + offset + sum(settings.shifts)

    def rebind():
        nonlocal offset
        offset = torch.ones(3)

    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: monkeypatch.setattr(Settings, "power", 3),
        lambda: setattr(settings, "power", 4),
        lambda: settings.shifts.append(2.0),
        rebind,
        lambda: offset.add_(1),
        lambda: setattr(model[1], "p", 0.1),
        lambda: setattr(model[0].weight, "data", torch.randn(3, 3)),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(3))),
        lambda: model.register_forward_hook(lambda module, args, output: -output),
        model.eval,
    ]
    captured = dp.capture(function)
    with replays() as count, torch.no_grad():
        for change in (lambda: None, *changes):
            change()
            count.clear()
            for step in range(3):
                settings.unread, x = step, torch.randn(2, 3)
                with torch.random.fork_rng():
                    expected = function(x)
                assert torch.equal(captured(x), expected)
            assert count
        assert torch.equal(captured(x, 2), function(x, 2))


def unreplayable():
    log, state, numbers, array = [], types.SimpleNamespace(step=0), iter(range(99)), np.ones(1, "f4")

    def counting(x):
        state.step += 1
        return x * state.step

    def without_onednn(x):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return x * 2

    weight = torch.ones(3, requires_grad=True)
    weight.register_hook(lambda grad: setattr(state, "grad", grad))

    return {
        "changes `grad`": lambda x: (x * weight).sum().backward() or state.grad + 0,
        "reads a value": lambda x: x * x.sum().item(),
        "tolist": lambda x: x * x.tolist()[0],
        "torch.tensor([": lambda x: torch.tensor([x.sum(), x.mean()]),
        "tensor_split": lambda x: x.tensor_split((x > 0).sum()[None])[1].sum(),
        "torch.serialization": lambda x: torch.save(x, io.BytesIO()) or x * 2,
        "a shape that depends": lambda x: x[x > 0].sum(),
        "length of a list": lambda x: log.append(0) or x * len(log),
        "changes `step`": counting,
        "range_iterator": lambda x: x * next(numbers),
        "random": lambda x: x * random.random(),
        "numpy.random": lambda x: x * np.random.rand(),
        "ndarray": lambda x: x * torch.from_numpy(np.add(array, 1, out=array)),
        "manual_seed": lambda x: x * torch.manual_seed(0).initial_seed(),
        "draws from a generator": lambda x: x + torch.randn(1, generator=torch.Generator()),
        "flag of a backend": without_onednn,
        "needs a gradient": lambda x: x.clone().requires_grad_() * 2,
        "has not made": lambda x: x[1:],
    }


@pytest.mark.parametrize("words", unreplayable())
def test_what_cannot_be_replayed_runs_eagerly_with_one_warning(words):
    results = []
    for wrap in (lambda function: function, dp.capture):
        function, inputs = wrap(unreplayable()[words]), torch.linspace(-1, 2, 18).view(6, 3)
        random.seed(0), np.random.seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results.append([function(x.clone()) for x in inputs])
    assert all(map(torch.equal, *results))
    (warning,) = caught
    assert words in str(warning.message) and warning.filename == __file__


def test_recordings_are_bounded_and_a_changing_number_is_named():
    settings = Settings()
    captured = dp.capture(lambda x: x * settings.power)
    with pytest.warns(UserWarning, match="`power` changes"):
        for settings.power in range(20):
            assert captured(torch.ones(1)) == settings.power


def test_an_object_that_has_been_freed_is_not_taken_for_its_successor():
    captured = dp.capture(lambda batch: batch.x * 2)
    with warnings.catch_warnings(action="ignore"):
        assert [captured(types.SimpleNamespace(x=torch.tensor(n))).item() for n in range(12)] == [*range(0, 24, 2)]


def test_a_captured_function_within_another_is_followed():
    model = nn.Dropout(1.0)
    inner = dp.capture(model)
    outer = dp.capture(lambda x: inner(x) + 1)
    with replays() as count:
        assert [outer(torch.ones(1)).item() for _ in range(3)] == [1] * 3 and count
        model.eval()
        assert outer(torch.ones(1)).item() == 2


def test_kernels_keep_their_grad_mode_and_outer_tensors_can_be_written_under_inference_mode():
    model, total, x = nn.LSTM(4, 4), torch.zeros(()), torch.randn(3, 2, 4)

    def passes(x):
        model(x)[0].sum().backward()
        with torch.inference_mode():
            total.add_(1)

    captured, grads = dp.capture(passes), []
    with replays() as count:
        for _ in range(4):
            model.zero_grad()
            captured(x)
            grads.append(model.weight_hh_l0.grad)
    assert count and total == 4 and torch.equal(grads[0], grads[-1])


def test_the_garbage_collector_is_no_part_of_the_function():
    def function(x):
        return x * len([[] for _ in range(5000)])

    gc.callbacks.append(callback := lambda *_: time.time())
    try:
        with replays() as count:
            captured = dp.capture(function)
            assert [captured(torch.ones(1)).item() for _ in range(3)] == [5000] * 3 and count
    finally:
        gc.callbacks.remove(callback)


def test_small_constants_are_made_once_unless_they_are_written_or_returned():
    def function(x):
        table, total, mean = torch.arange(3.0).sin(), torch.zeros(3), torch.zeros(3)
        F.batch_norm(x, mean, torch.ones(3), training=True)  # its schema does not say that it writes
        return total.add_(x.sum(0) * table), mean + 1, torch.ones(2), torch.empty(3).copy_(x[0])

    captured, inputs = dp.capture(function), [torch.randn(4, 3) for _ in range(5)]
    with replays() as count:
        results = [captured(x) for x in inputs[:3]]
        results[-1][2].zero_()
        with torch.profiler.profile() as trace:
            results = [captured(x) for x in inputs]
    assert len(count) == 6 and not {"aten::sin", "aten::arange"} & {event.name for event in trace.events()}
    torch.testing.assert_close(results, list(map(function, inputs)), rtol=0, atol=0)


def test_own_generators_unmarked_writes_and_aliased_results_are_as_in_eager_mode():
    def results(wrap):
        generator, mean, variance = torch.Generator().manual_seed(0), torch.zeros(3), torch.ones(3)

        @wrap
        def function(x):
            torch.batch_norm_update_stats(x, mean, variance, 0.1)
            y = x + torch.randn(3, generator=generator)
            return y, y[0]

        *_, (y, row) = (function(torch.ones(2, 3)) for _ in range(5))
        loss = (torch.ones(3, requires_grad=True) * y).sum()
        row.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return y, mean

    with replays() as count:
        torch.testing.assert_close(results(dp.capture), results(lambda function: function), rtol=0, atol=0)
    assert count


def test_threads_do_not_share_a_buffer():
    def function(x):
        buffer = torch.empty(64, 32).copy_(x)
        return buffer + (x @ x.T).sum() * 0

    captured, inputs = dp.capture(function), [torch.full((64, 32), float(n)) for n in range(200)]
    with replays() as count, ThreadPoolExecutor(4) as threads:
        assert all(torch.equal(captured(x), x) for x in inputs[:3])
        assert all(map(torch.equal, threads.map(captured, inputs), inputs)) and count
