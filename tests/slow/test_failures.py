"""Real jobs that are stopped, killed or broken."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from jobs import TINY, Job, assert_same_run, completed, living, logged_steps, losses, saved_steps, succeed, until

from domain_parallel.training.checkpoint import saver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds a job's processes in /proc")

EAGER = [*TINY, "train.capture=false"]  # the model counts its steps, so a capture would warn
ENDLESS = [*EAGER, "train.epochs=10000", "mesh.domain=2"]
SHORT = [*EAGER, "train.steps=6", "train.checkpoint_every=2"]


@contextlib.contextmanager
def running(folder, *overrides, **options):
    with Job(*ENDLESS, f"run.dir={folder}", *overrides, **options) as run:
        until(lambda: logged_steps(folder) >= 2 or run.ended())
        assert not run.ended(), run.stderr
        yield run


@pytest.mark.parametrize(
    ("whom", "number", "ranks"),
    [
        ("launcher", signal.SIGTERM, 2),
        ("group", signal.SIGINT, 2),
        ("rank", signal.SIGTERM, 3),
        ("group", signal.SIGINT, 1),
    ],
)
def test_a_signal_saves_first(tmp_path, whom, number, ranks):
    with running(tmp_path, f"mesh.domain={ranks}") as run:
        os.kill(living(parent=run.pid)[-1] if whom == "rank" else run.pid * (-1 if whom == "group" else 1), number)
        assert run.wait(30) == 128 + number
    steps = len(losses(tmp_path))
    assert saved_steps(tmp_path) == [steps]
    assert run.stderr == f"stopped after step {steps}, which is saved. To resume, give run.dir={tmp_path}\n"


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    with running(tmp_path, FAULT="hang 1 3") as run:
        os.killpg(run.pid, signal.SIGINT)
        time.sleep(1.3)
        assert not run.ended()
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(10) == 130 and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("fault", "first_line"),
    [
        ("raise 2 4", "error: rank 2 failed:"),
        ("raise_among_busy 0 4", "error: rank 0 failed:"),
        ("kill 1 4", "error: rank 1 "),
        ("exit 2 4", "error: rank 2 has ended"),
        ("exit 0 4", "error: rank 0 has ended"),
        ("freeze 2 4", "error: timed out: rank 0 has heard nothing from rank 2 for 1 s"),
    ],
)
def test_one_ranks_failure_ends_the_job_and_is_shown_first(tmp_path, fault, first_line):
    with Job(*SHORT, "mesh.domain=3", "run.timeout=1", f"run.dir={tmp_path}", FAULT=fault) as run:
        assert run.wait(30) > 0
    assert run.stderr.startswith(first_line) and "gloo" not in run.stderr, run.stderr
    if fault.startswith("raise"):
        assert run.stderr.count("Traceback") == 1 and run.stderr.endswith("ValueError: the model's own fault\n")
        assert saved_steps(tmp_path) == [2]


def test_neither_a_slow_step_nor_a_suspended_job_times_out(tmp_path):
    with running(tmp_path, "train.steps=4", "run.timeout=1", FAULT="dawdle 1 3") as run:
        os.killpg(run.pid, signal.SIGSTOP)
        time.sleep(3.2)
        os.killpg(run.pid, signal.SIGCONT)
        assert run.wait() == 0, run.stderr
    assert len(losses(tmp_path)) == 4


def test_a_folder_is_locked_for_as_long_as_the_launcher_lives(tmp_path):
    with running(tmp_path, FAULT="hang 1 3") as run:
        second = completed(*ENDLESS, f"run.dir={tmp_path}")
        assert second.status == 1 and "is in use by another run (process" in second.stderr
        assert len(losses(tmp_path)) == 2
        os.kill(run.pid, signal.SIGKILL)
        run.wait(5)
    succeed(*ENDLESS, "train.steps=1", f"run.dir={tmp_path}")


def _die_in_the_second_save():
    commit = saver.Saver._commit
    saver.Saver._commit = lambda self, step, *rest: (
        commit(self, step, *rest) if step < 4 else os.killpg(0, signal.SIGKILL)
    )


def test_kills_before_the_first_checkpoint_and_in_a_save_lose_only_the_steps_since(tmp_path):
    folder, keys = tmp_path / "run", [*SHORT, f"run.dir={tmp_path}/run"]
    assert completed(*keys, FAULT="kill 0 2").status == -signal.SIGKILL and len(losses(folder)) == 1
    completed(*keys, "mesh.domain=2", prepare=_die_in_the_second_save)
    assert saved_steps(folder) == [2] and len(os.listdir(folder / "checkpoints")) == 2
    assert "after step 2" in succeed(*keys, "mesh.data=2").stdout
    succeed(*SHORT, f"run.dir={tmp_path}/reference")
    assert_same_run(folder, tmp_path / "reference")
    assert len(os.listdir(folder / "checkpoints")) == 3


def listening(pids):
    """The addresses at which processes accept connections, as the kernel writes them."""
    sockets = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(path))
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_on_one_machine_listens_on_loopback_only(tmp_path, ranks):
    with running(tmp_path, f"mesh.domain={ranks}", GLOO_SOCKET_IFNAME="meant-for-a-cluster") as run:
        addresses = listening(living(session=run.pid))
    assert addresses and set(addresses) <= {"0100007F", "00000000000000000000000001000000"}
