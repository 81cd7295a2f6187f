"""The trainer's parts, and runs that cannot start. Whole runs are in slow/test_runs.py."""

import errno
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from harness import mesh_of
from jobs import TINY, completed, train

from domain_parallel import cli
from domain_parallel.comm.mesh import playing
from domain_parallel.data.slabs import Slabs
from domain_parallel.errors import UserError
from domain_parallel.runtime import job, launcher, watchdog
from domain_parallel.training import lock
from domain_parallel.training.config.compose import load_config
from domain_parallel.training.report import pictures
from domain_parallel.training.schedule import Schedule, batches
from domain_parallel.training.tasks.losses import sobolev_norm

# Sizes that neither the ranks nor the patches divide, and for the FNO a last batch of one.
TWENTY_STEPS = ["data.pde.grid=[14,11]", "data.pde.samples=20", "train.batch_size=5", "train.steps=20"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.domain=3"], "make 3 rank(s), but the job has 4"),
        (["mesh.domain=[2,2]", "data.pde.grid=[16]"], "Use mesh.domain=4"),
        (["data.path=no such [file].pt"], "no such [file].pt does not exist"),
        (["model=dit", "model.heads=5"], "heads=5, width=64"),
        ([f"run.dir={__file__}/run", "data.pde.samples=2"], "cannot write to run.dir"),
    ],
)
def test_a_run_that_cannot_start_fails_alike_on_all_ranks_and_leaves_nothing(ranks, tmp_path, overrides, message):
    (error,) = set(ranks.run(train, f"run.dir={tmp_path}/run", *overrides))
    assert error.startswith("error: ") and message in error
    assert os.listdir(tmp_path) == []


def _train_on_own_file(folder):
    return train(f"data.path={folder}/{job.rank()}.npy", "task=forecast", f"run.dir={folder}/run")


def test_files_that_differ_between_ranks_are_refused(ranks, tmp_path):
    for rank in (0, 1, 3):
        np.save(tmp_path / f"{rank}.npy", np.ones((20, 8)))
    (error,) = set(ranks.run(_train_on_own_file, tmp_path))
    assert "on rank 2: " in error and "2.npy does not exist" in error
    np.save(tmp_path / "2.npy", np.ones((20, 9)))
    (error,) = set(ranks.run(_train_on_own_file, tmp_path))
    assert "do not fit together" in error and "rank 2 reads array (time 20, grid 9)" in error


def _train_with_own_steps(folder):
    return train(*TINY, f"train.steps={1 + job.rank() // 2}", f"run.dir={folder}")


def test_keys_that_differ_between_ranks_are_refused(ranks, tmp_path):
    (error,) = set(ranks.run(_train_with_own_steps, tmp_path))
    assert "train.steps is 1 on rank 0, but 2 on rank 2" in error


def test_own_ranks_fail_with_one_message(tmp_path):
    result = completed("mesh.domain=2", f"data.path={tmp_path}/missing.nc", f"run.dir={tmp_path}")
    assert result.status == 1
    assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("model.patch=2", "unknown key 'model.patch'"),
        ("+extra=1", "unknown key"),
        ("model=gnn", "Choose from: custom, dit, fno"),
        ("model=null", "Choose from: custom, dit, fno"),
        ("task=[regression,forecast]", "Choose from: diffusion, forecast, regression"),
        ("train.epochs=0", "at least 1, but is 0"),
        ("train.steps=many", "but is 'many'"),
        ("train.steps={a:1}", "train.steps must be"),
        ("seed=null", "seed must be"),
        ("seed=1,2", "seed=1,2"),
        ("mesh.domain=[2,0]", "such as 4 or [2,2]"),
        ("mesh.domain=[2,", "cannot parse"),
        ("optimizer.lr=nan", "above 0"),
        ("optimizer.clip=0", "above 0, or null"),
        ("train.precision=fp16", "fp32 or bf16"),
        ("train.ema=1", "between 0 and 1"),
        ("train.shard_parameters=2", "true or false"),
        ("run.timeout=0", "seconds from 1"),
        ("data.test_path=a.pt", "needs data.path"),
        ("run.dir=", "is empty"),
        ("--epochs", "not of the form key=value"),
    ],
)
def test_a_wrong_key_or_value_is_explained(capsys, monkeypatch, override, message):
    monkeypatch.setattr(launcher, "launch", lambda *args: pytest.fail("the run was started"))
    assert cli.main(["train", override]) == 1
    assert message in capsys.readouterr().err


def test_help_shows_the_keys_of_the_chosen_model(capsys):
    assert cli.main(["train", "model=dit", "--help"]) == 0
    assert "patch: 4" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["a b/é[1],(2)=${x}.nc", "2019", "'quoted path'"])
def test_paths_stay_text(text):
    assert load_config([f"data.path={text}"]).data.path == text.strip("'")


def test_an_epoch_has_every_example_once_in_an_order_from_the_seed():
    def epochs(seed):
        stream = batches(10, 4, seed)
        return [[index for _ in range(3) for index in next(stream)] for _ in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert epochs(0) == [first, second] != epochs(1)


def test_the_learning_rate_warms_up_and_decays():
    rates = [Schedule(0.1, 1000).learning_rate(step) for step in (1, 50, 501, 1000)]
    assert rates == pytest.approx([0.002, 0.1, 0.05, 0], abs=1e-3) and min(rates) > 0


def test_the_loss_is_a_mean_of_sobolev_norms_with_a_finite_gradient_at_zero():
    error = torch.tensor([[[[1.0, 3.0]]], [[[0.0, 0.0]]]], requires_grad=True)
    options = torch.ones(2, 1, 1, 2), (False, False)
    assert sobolev_norm(error, 0, *options).item() == pytest.approx(5**0.5 / 2)
    loss = sobolev_norm(error, 2, *options)
    loss.backward()
    assert loss.item() == pytest.approx(3 / 2) and error.grad.isfinite().all()


def _thumbnails():
    fields = np.random.default_rng(0).normal(size=(3, 700, 5, 3))
    region = Slabs(mesh_of((2, 1, 2))).region(fields.shape[1:])
    return np.array_equal(pictures.thumbnails(fields[:, *region], region, fields.shape[1:]), fields[:, ::3, :, 1])


def test_the_picture_is_put_together_from_subsampled_slabs(ranks):
    assert all(ranks.run(_thumbnails))


class OwnModel(torch.nn.Module):
    def __init__(self, in_channels, widths, kernel=1):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(in_channels, widths[0], kernel, padding="same"),
            torch.nn.BatchNorm2d(widths[0]),
            torch.nn.Conv2d(*widths, 1),
        )
        self.unused = torch.nn.Linear(1, 1)

    def forward(self, x, time):
        return self.layers(x + time[:, None, None, None])


OWN = ["model._target_=test_training.OwnModel", "model.widths=[4,sample.out_channels]", "+model.kernel=3"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model=custom"], "must name a class"),
        (["model._target_=no_such.Model"], "cannot import"),
        ([*OWN, "model.colour=1"], "unexpected keyword argument 'colour'"),
        ([*OWN, "model.widths=[4,3]"], "the model returned (5, 3, 14, 11)"),
    ],
)
def test_a_target_that_does_not_fit_is_explained(ranks, tmp_path, overrides, words):
    outputs = ranks.run(train, *overrides, *TWENTY_STEPS, f"run.dir={tmp_path}")
    assert all(words in output for output in outputs), outputs


def _threads_left_by_a_heartbeat():
    before = set(threading.enumerate())
    watchdog.Heartbeat().finish(watchdog.FINISHED)
    return [thread.name for thread in set(threading.enumerate()) - before]


def test_no_thread_that_holds_a_process_group_outlives_the_job(ranks):
    assert ranks.run(_threads_left_by_a_heartbeat) == [[]] * 4


def test_a_lock_keeps_a_second_run_out_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RELEASE", 0)
    (tmp_path / lock.NAME).write_text("left by a run that was killed" * 9)
    with lock.locked(tmp_path) as text:
        with pytest.raises(UserError, match=f"another run .process {os.getpid()} on"), lock.locked(tmp_path):
            pass
        assert lock.is_visible(tmp_path, text)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_a_warning(tmp_path, capsys, number):
    with mock.patch("fcntl.flock", side_effect=OSError(number, "no locks")), lock.locked(tmp_path) as text:
        assert lock.is_visible(tmp_path, text)
    assert "cannot be locked" in capsys.readouterr().err and not any(tmp_path.iterdir())


def _fail_in_a_dry_run():
    if job.rank() == 1:
        with playing(5, (7,), ("domain",)), pytest.raises(UserError, match="^mine$"), job.together():
            raise UserError(job.collect("mine")[job.rank()])
    return job.collect(job.rank())


def test_a_dry_run_tells_the_real_ranks_nothing(ranks):
    assert ranks.run(_fail_in_a_dry_run) == [[0, 1, 2, 3]] * 4
