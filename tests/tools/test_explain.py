"""`explain` against real runs, the choice of a mesh, and balanced cuts."""

import copy
import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from domain_parallel.models import FNO, DiT, UNet
from explained import played_and_real
from harness import mesh_of
from hypothesis import given, settings
from hypothesis import strategies as st
from pool import on_ranks
from torch import nn

import domain_parallel as dp
from domain_parallel.comm import traffic
from domain_parallel.tools import dry_run


class Factorising(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)

    def forward(self, x):
        y = torch.linalg.qr(self.conv(x).flatten(0, 2)).Q.reshape(2, -1, 9, 8)
        return y * x.full_tensor().mean()


class Half(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.MaxPool2d(2))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.utils.checkpoint.checkpoint(self.layers, x + torch.arange(x.shape[-1]), use_reentrant=False)
        return torch.fft.rfft2(y.float()).abs()


class Conditioned(nn.Linear):
    def forward(self, x):
        return x * super().forward(torch.ones(8))


# The model, its input's shape, the mesh, and the cut.
RUNS = {
    "unet": (lambda: UNet(3, 3, 2, depth=2), (2, 3, 131, 96), (4, 1), 2, (50, 0, 41, 40)),
    "fno": (lambda: FNO(3, 3, 2), (3, 3, 95, 64), (2, 2), 2, (40, 55)),
    "dit": (lambda: DiT(3, 3, 2, heads=2, depth=2), (1, 3, 130, 96), ((2, 2), 1), (2, 3), ((61, 69), (40, 56))),
    "half": (Half, (2, 3, 129, 96), (4, 1), 2, None),
    "gathering": (Factorising, (2, 3, 129, 96), (4, 1), 2, None),
}


def peak_of(step):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.filterwarnings("ignore::domain_parallel.GatherWarning")
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", RUNS)
@on_ranks
def test_bytes_are_those_of_a_real_run_and_memory_is_near(name):
    build, shape, mesh, dim, sizes = RUNS[name]
    model, x = dp.parallelize(build(), mesh_of(*mesh)), dp.shard(torch.randn(shape), mesh_of(*mesh), dim, sizes)
    state = torch.get_rng_state()
    with traffic() as sent:
        plan = dp.explain(model, x, ranks=[dist.get_rank()], quiet=True).ranks[dist.get_rank()]
    assert sent.messages == 0 and torch.equal(state, torch.get_rng_state())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with traffic() as sent:
        step()
    assert (plan.bytes, plan.messages, plan.received) == (sent.bytes, sent.messages, sent.received)
    resting = x.to_local().nbytes + 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert plan.resting_bytes == pytest.approx(resting, rel=0.02, abs=2000)
    # Now and then gloo's own thread frees a buffer, which the profiler then counts to the end.
    assert plan.peak_bytes == pytest.approx(resting + min(peak_of(step) for _ in range(5)), rel=0.15)


@pytest.mark.cpu_only
@on_ranks
def test_sharded_parameters_are_held_and_sent_as_by_fsdp2():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)), nn.Linear(512, 3))
    x = dp.shard(torch.randn(90, 512), mesh_of(4), 0, (40, 0, 20, 30))
    plan, step = played_and_real(model, x, shard_parameters=True)
    assert (plan.bytes, plan.messages, plan.received) == step()
    resting = x.to_local().nbytes + 3 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    assert plan.resting_bytes == pytest.approx(resting, rel=0.02)
    assert plan.peak_bytes == pytest.approx(resting + min(peak_of(step) for _ in range(3)), rel=0.25), plan


def test_the_device_decides_which_gradients_are_averaged():
    model, x, sent = Conditioned(8, 8), torch.empty(40, 8, device="meta"), {}
    for device in (None, "cuda", "cpu"):
        report = dp.explain(model, x, domain=4, device=device, quiet=True)
        sent[device] = report.ranks[0].by_op["parameter gradients"]
    assert sent[None] == sent["cuda"] > sent["cpu"] == 0
    with pytest.raises(dp.LayoutError, match='"cuda" or "cpu"'):
        dp.explain(model, x, device="tpu")


def test_repeated_ops_count_as_if_played(monkeypatch):
    model, x = DiT(3, 3, 2, heads=2, depth=3), torch.empty(1, 3, 44, 24, device="meta")
    figures = []
    for threshold in (1, math.inf):
        monkeypatch.setattr(dry_run, "LONG_OP", threshold)
        play = dp.explain(model, x, domain=(5, 2), ranks=[3], quiet=True).ranks[3]
        figures.append((*play.counts, play.peak_bytes, play.accounts["blocks.2"].bytes, play.device_seconds))
    assert figures[0] == pytest.approx(figures[1], rel=1e-9)


def test_a_thousand_ranks_on_a_sample_that_no_machine_holds(capsys):
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Conv3d(4, 64, 3, padding=1), nn.GELU()), torch.empty(1, 4, 4096, 4096, 4096)
    report = dp.explain(model, x, domain=(16, 8, 8))
    piece = 256 * 512 * 512
    assert report.modules["0"].activation_bytes == piece * 64 * 4 and report.modules["0"].imbalance == 1
    assert report.modules["0"].messages == 2 * 26 and report.modules["1"].bytes == 0
    assert report.ranks[0].bytes < report.bytes and not dist.is_initialized()
    assert "1,024 ranks" in capsys.readouterr().out and next(model.parameters()).is_meta


def test_gathers_are_listed_with_their_lines_and_the_page_keeps_text_as_text(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>", Factorising())
    before = copy.deepcopy(model.state_dict())
    with dp.strict():
        report = dp.explain(model, torch.randn(2, 3, 9, 8), sizes=(3, 6), page=tmp_path / "page.html", quiet=True)
    lines = {gather.op: gather.where.source for gather in report.gathers}
    assert lines["full_tensor"] == "return y * x.full_tensor().mean()"
    assert {line for op, line in lines.items() if op != "full_tensor"} == {
        "y = torch.linalg.qr(self.conv(x).flatten(0, 2)).Q.reshape(2, -1, 9, 8)"
    }
    assert report.modules["<script>.conv"].imbalance == pytest.approx(6 / 4.5) and "test_explain.py:" in str(report)
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;.conv" in page and "rank 1: 3:9" in page and "http" not in page
    torch.testing.assert_close(model.state_dict(), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_what_depends_on_values_is_refused_or_said():
    x = torch.randn(2, 3, 8, 8)
    with pytest.raises(dp.LayoutError, match=r"no values.*test_explain.py"):
        dp.explain(lambda x: x[x > 0], x)
    with pytest.raises(dp.LayoutError, match="no values"):
        dp.explain(lambda x: torch.zeros(3).add_(x.to_local().sum()).tolist(), x)
    assert "depends on the data: aten.gather at test_explain.py" in str(dp.explain(lambda x: x.gather(2, x.long()), x))
    assert "made up for test_explain.py" in str(dp.explain(lambda x: x / x.max().item(), x, quiet=True))
    cached = functools.cache(lambda: torch.ones(2048, 2048))
    dp.explain(lambda x: x * F.linear(torch.ones(2048), cached()).sum(), x, domain=1, quiet=True)
    with pytest.raises(RuntimeError, match="explain made"):
        cached().sum()
    assert torch.ones(2).tolist() == [1, 1]


def test_the_choice_follows_the_link_the_memory_and_the_patch():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 4, 4), nn.Conv2d(8, 8, 3, padding=1)), torch.empty(1, 8, 4008, 4008)
    choose = functools.partial(dp.choose_mesh, model, ranks=16, quiet=True)
    narrow = choose(x, hardware=dp.Hardware(bandwidth=1e6, latency=0))
    assert (narrow[0].pieces, narrow[0].align) == ((4, 4), 4) and narrow[0].sizes[0] == (1004, 1004, 1000, 1000)
    assert [option.seconds for option in narrow] == sorted(option.seconds for option in narrow)
    nothing = choose(x, dim=2, hardware=dp.Hardware(memory=1e6))
    assert not nothing and nothing.unfit and "None fits in 1 MB" in str(nothing)
    assert choose(x.expand(2, -1, -1, -1), ranks=2, hardware=dp.Hardware(bandwidth=1e6))[0].data == 2


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 7]), max_size=9),
    st.lists(st.sampled_from([0, 0.5, 1, 3]), min_size=1, max_size=4).filter(any),
    st.integers(1, 3),
)
def test_no_aligned_cut_beats_the_balanced_one(costs, speeds, align):
    def slowest(bounds):
        loads = [sum(costs[start:stop]) for start, stop in itertools.pairwise(bounds)]
        return max(load / speed if speed else math.inf if load else 0 for load, speed in zip(loads, speeds))

    sizes = dp.balanced_sizes(costs, speeds, align)
    bounds, edges = [0, *itertools.accumulate(sizes)], [*range(0, len(costs), align), len(costs)]
    assert len(sizes) == len(speeds) and min(sizes) >= 0 and bounds[-1] == len(costs) and set(bounds) <= set(edges)
    others = itertools.combinations_with_replacement(edges, len(speeds) - 1)
    assert slowest(bounds) == pytest.approx(min(slowest([0, *inner, len(costs)]) for inner in others))


def test_balanced_cuts_of_plain_counts_and_bad_input():
    assert dp.balanced_sizes(10, 4) == (3, 3, 2, 2) and dp.balanced_sizes(721, [1, 0.5], align=8) == (480, 241)
    assert dp.balanced_sizes(torch.tensor([[1, 1], [0, 1], [0, 0], [1, 0]]).sum(1), 2) == (1, 3)
    for bad in ((-1, 2), (4, 0), ([1, math.nan], 2), (4, [0, 0]), (torch.ones(2, 2), 2), (4, 2, 0), (4.5, 2)):
        with pytest.raises(dp.LayoutError, match="balanced_sizes"):
            dp.balanced_sizes(*bad)


def test_a_field_made_from_few_coefficients_is_cut_along_both_axes():
    """With a fixed piece, a rank's memory must not grow with the ranks along either axis."""

    def peak(side):
        x = torch.empty(1, 3, 180 * side, 360 * side, device="meta")
        model = FNO(3, 3, 2, depth=2, width=64, modes=16)
        return dp.explain(model, x, domain=(side, side), ranks=[0], quiet=True).ranks[0].peak_bytes

    assert peak(16) < 1.1 * peak(2)
