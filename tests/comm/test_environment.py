"""What a process takes from Slurm's variables."""

import os
from unittest import mock

import pytest

from domain_parallel.comm import environment

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
STEP["SLURM_STEP_NODELIST"] = "gpu[07-09,12],big1"


def test_a_task_of_srun_gets_torchruns_variables():
    with mock.patch.dict(os.environ, STEP, clear=True):
        assert environment.is_launched()
        found = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")]
    assert found == ["5", "8", "1", "gpu07"]


@pytest.mark.parametrize(
    "change",
    [{"SLURM_STEP_ID": ""}, {"SLURM_STEP_ID": "4294967290"}, {"SLURM_NTASKS": "1"}, {"SLURM_PTY_PORT": "40000"}],
    ids=["batch script", "salloc", "one task", "srun --pty"],
)
def test_a_shell_in_an_allocation_is_no_rank(change):
    with mock.patch.dict(os.environ, STEP | change, clear=True), mock.patch.object(os, "isatty", lambda _: True):
        assert not environment.is_launched() and "RANK" not in os.environ
