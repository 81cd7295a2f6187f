"""A short, seeded run of the fuzzer. `make fuzz` is the long one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

FUZZER = Path(__file__).parents[1] / "fuzz"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer forks its ranks")


@pytest.mark.parametrize(
    ("seed", "ranks", "programs", "flags"),
    [(3, 3, 100, []), (4, 4, 80, ["--low-thresholds"]), (7, 4, 60, ["--hidden-state"]), (9, 9, 40, [])],
)
def test_random_programs_give_the_results_of_one_process(seed, ranks, programs, flags):
    options = [f"--seed={seed}", f"--ranks={ranks}", f"--programs={programs}", "--shrink=0", *flags]
    run = subprocess.run([sys.executable, FUZZER, *options], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) ok", run.stdout)[1]) > programs / 2, run.stdout
