import pytest
from op_database import REFUSED, SPLIT, UNTESTED, WRONG, listed_as_split, names, sweep
from pool import Pool


@pytest.fixture
def ranks():
    """A pool of its own, since importing the database changes torch's global settings."""
    pool = Pool(4)
    yield pool
    pool.close()


def test_a_sample_of_torchs_op_database(ranks):
    results = [result for result in sweep(ranks, ranks.run(names)[0][::9], 1) if result[1] != UNTESTED]
    assert [result for result in results if result[1] == WRONG] == []
    listed = listed_as_split()  # tests/slow/test_op_table.py takes them all
    assert [result for result in results if result[0] in listed and result[1] != SPLIT] == []
    refused = [result for result in results if result[1] == REFUSED]
    assert len(results) > 60 and len(refused) <= 0.02 * len(results), refused
