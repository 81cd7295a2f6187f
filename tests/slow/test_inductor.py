"""torch.compile's default backend, which builds C++. The benchmark checks all three models with it."""

import shutil

import pytest
import torch
from harness import Input
from pool import Pool
from test_compile import MODELS, check_compiled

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
