import pytest
from hypothesis import settings
from pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = Pool(4)
    yield pool
    pool.close()
