"""A run that is killed again and again, and never resumed on the mesh that it had."""

import os
import random
import signal
import sys
import time

import pytest
from jobs import TINY, Job, assert_same_run, logged_steps, losses, saved_steps, succeed, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds a job's processes in /proc")

RUN = [*TINY, "train.epochs=50", "train.ema=0.9", "train.checkpoint_every=2"]
MESHES = ["mesh.domain=1", "mesh.domain=2", "mesh.domain=3", "mesh.domain=[2,2]", "mesh.data=2", "mesh.domain=[1,2]"]


def test_twenty_kills_end_with_the_uninterrupted_runs_losses(tmp_path):
    succeed(*RUN, f"run.dir={tmp_path}/reference")
    chance, folder, mesh, saved = random.Random(0), tmp_path / "run", None, [0]
    for kill in range(20):
        mesh = chance.choice([other for other in MESHES if other != mesh])
        sharded, logged = chance.choice(["true", "false"]), logged_steps(folder)
        with Job(*RUN, mesh, f"train.shard_parameters={sharded}", f"run.dir={folder}") as run:
            if kill % 4:  # among steps and saves
                until(lambda goal=logged + chance.randint(1, 5): logged_steps(folder) >= goal or run.ended())  # noqa: B008
                time.sleep(chance.uniform(0, 0.04))
            else:  # while it starts or resumes
                time.sleep(chance.uniform(0.2, 0.9))
            assert not run.ended(), run.stderr
            os.killpg(run.pid, signal.SIGKILL)
        assert "damaged" not in run.stderr
        saved.append(max(saved_steps(folder), default=0))
        # At worst, the checkpoint before the last one due is complete.
        assert saved[-1] >= max(saved[-2], logged_steps(folder) - 4)
        in_a_save = any(folder.glob("checkpoints/.*.partial"))
        print(f"{mesh} {sharded=}: logged {logged_steps(folder)}, saved {saved[-1]}, {in_a_save=}")
    succeed(*RUN, f"run.dir={folder}")
    assert saved[-1] >= 20
    assert_same_run(folder, tmp_path / "reference")
    pairs = list(zip(losses(folder), losses(tmp_path / "reference")))
    print(f"last losses {pairs[-1]}, largest relative difference {max(abs(a / b - 1) for a, b in pairs):.1e}")
