"""Runs of the `train` command for tests: on the pool's ranks, or as real jobs that skip the seconds of importing."""

import contextlib
import functools
import hashlib
import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import domain_parallel as dp
from domain_parallel import cli
from domain_parallel.errors import UserError
from domain_parallel.runtime import job
from domain_parallel.training.evaluate import run as evaluate_on_rank
from domain_parallel.training.predict import run as predict_on_rank
from domain_parallel.training.report import page

# Sizes that the ranks do not divide, and epochs of 5, 5, 5 and 1 examples.
TINY = ["model._target_=jobs.Net", "data.pde.grid=[7,5]", "data.pde.samples=20", "train.batch_size=5"]
TINY += ["optimizer.lr=0.02"]


class Net(torch.nn.Module):
    """Has all that makes state hard to restore: random draws, buffers, and tied, frozen and unused parameters.

    The variable FAULT, such as `raise 1 4`, makes rank 1 fail in the fourth step that it takes.
    """

    def __init__(self, in_channels, out_channels, dropout=0.2, norm=True):
        super().__init__()
        nn = torch.nn
        self.lift = nn.Conv2d(in_channels, 3, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), (nn.BatchNorm2d if norm else nn.Identity)(3), nn.Tanh())
            for _ in range(2)
        )
        self.blocks[1].append(nn.Dropout(dropout))
        self.project, self.unused = nn.Conv2d(3, out_channels, 1), nn.Linear(1, 1)
        self.tied = self.project
        self.lift.bias.requires_grad_(False)
        self.register_buffer("mask", torch.tensor([-torch.inf]))
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        kind, *where = os.environ.get("FAULT", "none").split()
        if where == [str(job.rank()), str(self.steps)]:
            FAULTS[kind]()
        if kind == "raise_among_busy" and where[1] == str(self.steps):
            time.sleep(100)
        x = self.lift(x)
        for block in self.blocks:
            x = x + block(x)
        return self.project(x)


def _raise():
    raise ValueError("the model's own fault")


FAULTS = {
    "raise": _raise,
    "raise_among_busy": _raise,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "dawdle": lambda: [time.sleep(0.1) for _ in range(28)],
    "hang": lambda: time.sleep(100),
}


def _quick(overrides):
    """Drawing takes longer than all the rest of a tiny run, so only runs in a folder with `drawn` in its name draw."""
    return (
        mock.patch.object(page, "png", lambda _: b"")
        if not any("drawn" in word for word in overrides)
        else contextlib.nullcontext()
    )


def train(*overrides, command=lambda words: cli.train_all(cli.parse(["train", *words]))):
    """For the pool: what a run prints, or its error."""
    with dp.strict(), contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            with _quick(overrides):
                command(list(overrides))
        except UserError as error:
            return f"error: {error}"
    return output.getvalue()


def predict(*words):
    return train(*words, command=predict_on_rank)


def evaluate(*words):
    return train(*words, command=evaluate_on_rank)


def within(folder, command, *words):
    with contextlib.chdir(folder):
        return command(*words)


def losses(folder, key="loss"):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line[key] for line in lines if key in line]


def summary(folder):
    """Without the one figure that is timed."""
    found = json.loads((folder / "summary.json").read_text())
    assert 0 <= found.pop("waiting_share") < 1
    return found


def assert_same_run(folder, reference, tolerance=1e-4):
    assert losses(folder) == pytest.approx(losses(reference), rel=tolerance)
    assert summary(folder) == {key: pytest.approx(value, rel=tolerance) for key, value in summary(reference).items()}


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-????????"))


def logged_steps(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def reseal(path):
    names = sorted(set(os.listdir(path)) - {"SHA256SUMS"})
    lines = [f"{hashlib.sha256((path / name).read_bytes()).hexdigest()}  {name}\n" for name in names]
    (path / "SHA256SUMS").write_text("".join(lines))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not in {seconds} s"
        time.sleep(0.002)


def living(*, session=None, parent=None):
    """The ids of the processes in a session, or of a process's children."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, its_parent, _, its_session = path.read_text().rpartition(")")[2].split()[:4]
            if state != "Z" and (int(its_session) == session or int(its_parent) == parent):
                found.append(int(path.parent.name))
    return sorted(found)


def _preload():
    import matplotlib.figure  # noqa: F401
    import torch._dynamo

    torch.set_num_threads(1)
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))  # or autograd's threads race to renew the pool
    start = torch.multiprocessing.start_processes
    torch.multiprocessing.start_processes = functools.partial(start, start_method="fork")


@functools.cache
def _nursery():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload)


def _fork(overrides, logs, environment, prepare, cwd):
    if pid := os.fork():
        until(lambda: os.getsid(pid) == pid)
        return pid
    status = 70
    try:
        os.setsid()
        for descriptor in (1, 2):
            os.dup2(os.open(f"{logs}/{descriptor}", os.O_WRONLY | os.O_APPEND), descriptor)
        os.environ.update(environment)
        os.chdir(cwd)
        if prepare:
            prepare()
        with _quick(overrides):
            status = cli.main(list(overrides))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


class Job:
    """The command in a session of its own. As a context, it ends what is left of it."""

    def __init__(self, *overrides, prepare=None, command="train", cwd=".", **environment):
        self._logs, self.status = tempfile.TemporaryDirectory(), None
        for name in "12":
            Path(self._logs.name, name).touch()
        self.pid = _nursery().submit(_fork, (command, *overrides), self._logs.name, environment, prepare, cwd).result()

    @property
    def stdout(self):
        return Path(self._logs.name, "1").read_text()

    @property
    def stderr(self):
        return Path(self._logs.name, "2").read_text()

    def ended(self):
        if self.status is None:
            pid, status = _nursery().submit(os.waitpid, self.pid, os.WNOHANG).result()
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def wait(self, seconds=60):
        """The exit status, once no process of the job is left."""
        until(lambda: time.sleep(0.02) or (self.ended() and not living(session=self.pid)), seconds)
        return self.status

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if living(session=self.pid):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def completed(*overrides, **options):
    with Job(*overrides, **options) as run:
        run.wait()
    return run


def succeed(*overrides, **options):
    run = completed(*overrides, **options)
    assert run.status == 0, run.stderr
    return run
