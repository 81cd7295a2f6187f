"""Whole programs whose ranks diverge, and `check` from a script."""

import os
import re
import subprocess
import sys

from jobs import TINY, completed
from torch import nn

from domain_parallel.runtime import job

ONE_READS = """
import torch, domain_parallel as dp
x = dp.shard(torch.ones(4), dp.init_mesh(), 0)
mean = x.mean()
if torch.distributed.get_rank() == 0:
    print(mean.item())
"""

UNGUARDED = """
import torch, domain_parallel as dp
class Net(torch.nn.Conv1d):
    def forward(self, x):
        return super().forward(x).softmax(2)
print("start")
assert dp.check(Net(1, 2, 3), dp.shard(torch.randn(1, 1, 9), dp.init_mesh(), 2))
"""


def run_script(folder, text, *launcher, **environment):
    (folder / "script.py").write_text(text)
    command = [sys.executable, *launcher, str(folder / "script.py")]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=200)


def test_the_variable_catches_a_rank_that_has_reached_the_end(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"
    run = run_script(tmp_path, ONE_READS, *torchrun, DOMAIN_PARALLEL_DEBUG="1", GLOO_SOCKET_IFNAME="lo")
    assert run.returncode and "rank 0: item at script.py:6: print(mean.item())" in run.stderr, run.stderr
    assert "rank 1: the end of the program" in run.stderr


def test_check_from_a_script_that_has_a_process_group_and_no_main_guard(tmp_path):
    run = run_script(tmp_path, UNGUARDED)
    assert run.returncode == 0 and run.stdout.count("start") == 1 and "on 2 ranks" in run.stdout, run.stderr


class OneWaits(nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x):
        if job.rank():
            job.collect(None)
        return super().forward(x) - x.max().item()


def test_a_run_whose_ranks_wait_for_each_other_ends_and_says_where(tmp_path):
    keys = [*TINY, "model._target_=test_divergence.OneWaits", "mesh.domain=2", "run.timeout=1", f"run.dir={tmp_path}"]
    run = completed(*keys)
    assert run.status == 1 and "run.debug=true" in run.stderr, run.stderr
    assert re.search(r"rank 0: waits in item at test_divergence.py.*\n  rank 1: waits in collect at", run.stderr)
