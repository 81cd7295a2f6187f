"""torch.compile's default backend, which builds C++. The benchmark checks all three models with it."""

import re
import shutil

import pytest
import torch
from harness import Input, mesh_of
from pool import Pool
from test_compile import MODELS, check_compiled
from torch import nn

import domain_parallel as dp

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


@pytest.fixture(scope="module")
def two_ranks():
    pool = Pool(2, seconds=900)
    yield pool
    pool.close()


def run_model():
    field = Input((2, 2, 14, 10), (2,), dtype=torch.float32)
    check_compiled(MODELS["fno"](), ({"domain": 2}, [(0.35, 0.65)]), field, backend="inductor")


def test_same_values_and_gradients(two_ranks):
    two_ranks.run(run_model)


def kernels_between_start_and_wait():
    mesh = mesh_of(2)
    layers = nn.Conv2d(4, 4, 3, padding=1), nn.GELU(), nn.Conv2d(4, 4, 3, padding=1)
    model, x = torch.compile(dp.parallelize(nn.Sequential(*layers), mesh)), dp.shard(torch.randn(1, 4, 16, 8), mesh, 2)
    for _ in range(2):  # the ranks are compared in these passes
        model(x).sum().backward()
    with torch.profiler.profile() as trace:
        model(x).sum().backward()
    letters = {"domain_parallel::start": "(", "domain_parallel::wait": ")", "aten::convolution": "c"}
    letters["aten::convolution_backward"] = "b"
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    return "".join(letters.get(event.name.split()[0], "") for event in events)


def test_halos_travel_while_compiled_code_convolves(two_ranks):
    for order in two_ranks.run(kernels_between_start_and_wait):
        assert re.fullmatch(r"(\(c\)c){2}\(\)(\(b+\)b+){2}\(\)", order)  # the sum and the bucket overlap nothing
