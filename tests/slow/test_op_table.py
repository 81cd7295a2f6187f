"""The ops that docs/op-table.md lists as staying split still do. `make op-table` renews the list."""

import pytest
from op_database import SPLIT, listed_as_split, names, sweep
from pool import Pool


@pytest.fixture
def ranks():
    """A pool of its own, since importing the database changes torch's global settings."""
    pool = Pool(4)
    yield pool
    pool.close()


def test_no_listed_op_has_begun_to_gather(ranks):
    known = ranks.run(names)[0]
    listed = [name for name in listed_as_split() if name in known]  # another release of torch may lack a few
    assert len(listed) > 500
    assert [result for result in sweep(ranks, listed, 2) if result[1] != SPLIT] == []
