import pytest
from cases import CASES
from harness import CUTS, check
from pool import Pool


def run_case(name, cut):
    build, inputs = CASES[name]
    check(build(), inputs, cut)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", CASES)
def test_same_values_and_gradients(ranks, name, cut):
    ranks.run(run_case, name, cut)


@pytest.fixture(scope="module")
def one_rank():
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.mark.parametrize("name", CASES)
def test_on_one_rank(one_rank, name):
    one_rank.run(run_case, name, ({"domain": (1, 1)}, [(1,), (1,)]))
