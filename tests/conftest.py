import os

import machine
import pytest
import torch
from hypothesis import settings
from pool import Pool
from standin import standin_build

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


def pytest_addoption(parser):
    kinds = "; ".join(f"{name}: {meaning}" for name, meaning in machine.KINDS.items())
    parser.addoption("--device", choices=machine.KINDS, default="cpu", help=f"what the ranks compute on. {kinds}")


def pytest_configure(config):
    os.environ[machine.VARIABLE] = config.getoption("device")
    if machine.kind() == "cpu":
        os.environ["DOMAIN_PARALLEL_DEVICE"] = "cpu"  # also on a machine with GPUs
    elif machine.kind() != "standin" and not torch.cuda.is_available():
        raise pytest.UsageError("torch sees no GPU here. Without one, `make test-standin` runs the same tests.")


def _runs_here(item):
    """On a device, the tests that use the pool and are not about the CPU. On the CPU, all but tests/cuda."""
    if item.path.parent.name == "cuda":
        return machine.kind() != "cpu" and not (item.get_closest_marker("standin_only") and machine.kind() != "standin")
    has_ranks = {"ranks", "nine_ranks", "one_rank"} & set(item.fixturenames)
    has_ranks = has_ranks or item.get_closest_marker("any_device")
    return machine.kind() == "cpu" or (has_ranks and not item.get_closest_marker("cpu_only"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _runs_here(item)])
    items[:] = filter(_runs_here, items)
    if machine.kind() == "standin":
        try:
            os.environ.update(standin_build.environment(devices=4))
        except standin_build.Unavailable as reason:
            for item in items:
                item.add_marker(pytest.mark.skip(reason=str(reason)))


@pytest.fixture(scope="session")
def ranks():
    pool = Pool(4)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def nine_ranks():
    """Enough for a 3 x 3 mesh, and for the paths that begin beyond eight ranks."""
    pool = Pool(9, seconds=300)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def traced_ranks():
    """Ranks that never stop tracing: `tracemalloc.stop` crashes a thread of gloo's that is waiting for the GIL."""
    pool = Pool(4)
    yield pool
    pool.close()
