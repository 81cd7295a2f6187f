"""Saving, resuming, and what is refused."""

import functools
import json
import os
import pickle
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import mesh_of
from jobs import TINY, Net, assert_same_run, completed, contents, losses, reseal, saved_steps, succeed, summary, train
from torch.distributed.tensor import Shard, distribute_tensor

import domain_parallel as dp
from domain_parallel.errors import UserError
from domain_parallel.runtime import job
from domain_parallel.training import lock
from domain_parallel.training.checkpoint import saver
from domain_parallel.training.checkpoint.store import Checkpoint
from domain_parallel.training.schedule import batches
from domain_parallel.training.trained import load_run

RUN = [*TINY, "train.ema=0.8", "train.checkpoint_every=2", "train.steps=7"]
NEWEST = "checkpoints/step-00000007"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    succeed(*RUN, f"run.dir={folder}")
    return folder


@pytest.fixture
def folder(reference, tmp_path):
    """A finished run of one's own."""
    return Path(shutil.copytree(reference, tmp_path / "run"))


def refusal(ranks, folder, *overrides):
    before = contents(folder)
    (error,) = set(ranks.run(train, *RUN, f"run.dir={folder}", *overrides))
    assert error.startswith("error: ") and contents(folder) == before
    return error


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_run_goes_on_over_other_meshes_as_if_never_stopped(ranks, reference, tmp_path):
    keys = [*RUN, f"run.dir={tmp_path}"]
    ranks.run(train, *keys, "train.steps=1", "mesh.domain=[2,2]")
    ranks.run(train, *keys, "train.steps=3", "mesh.data=2", "train.shard_parameters=true")
    with open(tmp_path / "metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 4, "loss": 9.0}\n{"step": 5, "lo')
    succeed(*keys, "train.steps=5", "mesh.domain=3", "train.shard_parameters=true")
    assert "after step 5" in succeed(*keys, "train.keep_checkpoints=2").stdout
    assert_same_run(tmp_path, reference)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-00000006", "step-00000007"]


def test_a_finished_run_is_not_trained_again(ranks, folder, reference):
    (folder / "summary.json").unlink()  # as if killed while it was scored
    output = ranks.run(train, *RUN, "train.steps=3", f"run.dir={folder}")[0]
    assert "already, at step 7" in output and "training " not in output.replace("training mean", "")
    assert contents(folder / "checkpoints") == contents(reference / "checkpoints")
    assert_same_run(folder, reference)


def test_conflicting_keys_are_named(ranks, folder):
    error = refusal(ranks, folder, "seed=1", "train.ema=null", "model.dropout=0", "train.steps=9", "mesh.data=2")
    assert [line.split()[0] for line in error.splitlines()[1:-1]] == ["model.dropout", "seed", "train.ema"]
    assert "seed was 0, and is now 1" in error


def test_statistics_are_the_stored_ones_and_other_sizes_are_refused(ranks, tmp_path):
    frames = np.random.default_rng(0).normal(size=(20, 6, 5))
    keys, folder = ["task=forecast", f"data.path={tmp_path}/frames.npy", "data.axes=txy"], tmp_path / "run"
    for steps in (1, 2):
        np.save(tmp_path / "frames.npy", frames * steps)
        ranks.run(train, *RUN, *keys, f"train.steps={steps}", f"run.dir={folder}")
        assert load_run(folder).step == steps
        assert load_run(folder).statistics.input.std[0] == pytest.approx(frames[3:15].std())
    np.save(tmp_path / "frames.npy", frames[:15])
    assert "examples was 12, and is now 8" in refusal(ranks, folder, *keys)


DAMAGE = {
    "flipped": flip,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json", "SHA256SUMS"])
def test_any_damage_to_any_file_is_noticed(folder, capsys, name, damage):
    DAMAGE[damage](folder / NEWEST / name)
    assert load_run(folder).step == 6
    assert "step-00000007 is damaged" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_set_aside_and_its_steps_are_taken_again(ranks, folder, reference):
    flip(folder / NEWEST / "__0_0.distcp")
    outputs = ranks.run(train, *RUN, f"run.dir={folder}")
    assert "warning: " in outputs[0] and "after step 6" in outputs[0] and outputs[1:] == [""] * 3
    assert (folder / f"{NEWEST}.damaged/.metadata").exists() and saved_steps(folder) == [4, 6, 7]
    assert_same_run(folder, reference)


def test_with_no_intact_checkpoint_nothing_is_changed(ranks, folder):
    for path in folder.glob("checkpoints/*/checkpoint.json"):
        path.unlink()
    assert "every checkpoint" in refusal(ranks, folder)
    shutil.rmtree(folder / "checkpoints")
    assert "no checkpoint to go on from" in refusal(ranks, folder)


def test_a_newer_format_is_refused(ranks, folder):
    (folder / "checkpoints/step-00000004/checkpoint.json").write_text('{"format_version": 2}')
    assert "format version 2" in refusal(ranks, folder, "train.steps=20")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "weights.pt", "checkpoints"])
def test_other_peoples_files_are_not_overwritten(ranks, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"holds {name}" in refusal(ranks, tmp_path)


def _train_in_own_folder(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "VISIBLE", 0.2)
        return train(*RUN, f"run.dir={folder}/node{job.rank() // 2}/run")


def test_nodes_that_share_no_file_system_are_told_at_the_start(ranks, tmp_path):
    (error,) = set(ranks.run(_train_in_own_folder, tmp_path))
    assert "on rank 2" in error and "all nodes share" in error and os.listdir(tmp_path) == []


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_in_the_index_is_run(folder, capsys):
    (folder / NEWEST / ".metadata").write_bytes(pickle.dumps(Touch(folder / "ran")))
    reseal(folder / NEWEST)
    assert load_run(folder).step == 6
    assert "not part of a checkpoint" in capsys.readouterr().err and not (folder / "ran").exists()


def save(folder, step, state, finite=()):
    with saver.Saver(folder, 3, {}) as writer:
        writer.save(step, state, finite)
        writer.wait()
    return folder / f"step-{step:08d}"


def _extra_state(folder):
    assert Checkpoint(save(folder, 1, {"extra": {"a": [1, "b"]}})).read_whole("") == {"extra": {"a": [1, "b"]}}
    with pytest.raises(UserError, match="more than plain values"):
        Checkpoint(save(folder, 2, {"extra": Touch(folder / "ran")})).read_whole("")


def test_no_code_in_a_modules_extra_state_is_run(ranks, tmp_path):
    ranks.run(_extra_state, tmp_path)
    assert not (tmp_path / "ran").exists()


def _cut_state(folder):
    mesh, whole = mesh_of((4,)), torch.arange(24.0).view(3, 8)
    cut = {"a": dp.shard(whole, mesh, 1, (1, 0, 5, 2)), "b": distribute_tensor(whole, mesh, [Shard(0)])}
    saved = Checkpoint(save(folder, 1, cut))
    state = {"a": distribute_tensor(whole * 0, mesh, [Shard(0)]), "b": dp.shard(whole * 0, mesh, 1, (5, 0, 1, 2))}
    saved.read_into(state)
    for tensor in (*saved.read_whole("").values(), *(tensor.full_tensor() for tensor in state.values())):
        assert torch.equal(tensor, whole)
    with pytest.raises(UserError, match="not finite"):
        save(folder, 2, {"a": 1 / cut["a"]}, finite={"a"})


def test_cut_tensors_are_written_by_their_owners_and_read_in_any_cut(ranks, tmp_path):
    ranks.run(_cut_state, tmp_path)
    assert os.listdir(tmp_path) == ["step-00000001"]
    assert [path.stat().st_size > 0 for path in tmp_path.glob("*/*.distcp")] == [True] * 4


def _slow_disk(folder):
    weights, go, write = torch.zeros(3), threading.Event(), saver.Writer.write_data
    with pytest.MonkeyPatch.context() as patch, saver.Saver(folder, 3, {}) as writer:
        patch.setattr(saver.Writer, "write_data", lambda *args: go.wait(30) and write(*args))
        writer.save(1, {"weights": weights})
        weights += 1
        assert job.collect(list(folder.glob("step-*"))) == [[]] * 4
        go.set()
        writer.wait()
    return Checkpoint(folder / "step-00000001").read_whole("")["weights"].tolist()


def test_training_goes_on_while_a_copy_is_written(ranks, tmp_path):
    assert ranks.run(_slow_disk, tmp_path) == [[0, 0, 0]] * 4


def _train_with_little_room(rank, size, *overrides):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size if job.rank() == rank else before[0], before[1]))
    try:
        return train(*overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_takes_no_more_spoils_no_checkpoint(ranks, folder):
    before, keys = contents(folder / "checkpoints"), [*RUN, f"run.dir={folder}", "train.keep_checkpoints=1"]
    (error,) = set(ranks.run(_train_with_little_room, 0, 9000, *keys, "train.steps=40"))
    assert "cannot write the checkpoint" in error and "File too large" in error
    assert contents(folder / "checkpoints") == before
    (error,) = set(ranks.run(_train_with_little_room, 0, 1500, *keys, "train.steps=70", "train.checkpoint_every=99"))
    assert "cannot write to run.dir" in error and contents(folder / "checkpoints") == before
    ranks.run(train, *keys, "train.steps=8")
    assert len(losses(folder)) == 8 and saved_steps(folder) == [8]


def test_a_diverging_run_stops_and_without_a_checkpoint_may_begin_again(ranks, reference, tmp_path):
    assert "not finite at step 2" in ranks.run(train, *RUN, "optimizer.lr=1e30", f"run.dir={tmp_path}")[0]
    assert np.isfinite(losses(tmp_path)).all() and saved_steps(tmp_path) == []
    ranks.run(train, *RUN, f"run.dir={tmp_path}")
    assert_same_run(tmp_path, reference)


def test_the_exported_weights_are_the_average_and_load_into_the_users_class(reference, tmp_path):
    steps = []
    for step in (1, 2, 3):
        succeed(*RUN, f"train.steps={step}", f"run.dir={tmp_path}")
        steps.append(Checkpoint(tmp_path / f"checkpoints/step-{step:08d}").read_whole("model.module."))
    weights = torch.load(tmp_path / "weights.pt", weights_only=True)
    for name in ("lift.weight", "project.weight", "tied.weight"):
        first, second, third = (step[name] for step in steps)
        torch.testing.assert_close(weights[name], (0.64 * first + 0.8 * second + third) / 2.44)
    assert {type(value) for value in weights.values()} == {torch.Tensor}
    Net(weights["lift.weight"].shape[1], len(weights["project.bias"])).load_state_dict(weights)
    stored = json.loads((tmp_path / "statistics.json").read_text())
    assert stored["target"]["std"] == load_run(reference).statistics.target.std.tolist()


def test_scores_are_those_of_the_average(reference, tmp_path):
    succeed(*RUN, "train.ema=null", f"run.dir={tmp_path}")
    assert losses(tmp_path) == losses(reference)
    assert summary(tmp_path)["test_rmse"] != pytest.approx(summary(reference)["test_rmse"], rel=1e-3)


def test_a_folder_without_a_run_cannot_be_loaded(tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        load_run(tmp_path)


def test_a_restart_by_torchrun_finds_the_default_folder_or_is_told_why_not(tmp_path):
    options = {"prepare": functools.partial(os.chdir, tmp_path), "TORCHELASTIC_MAX_RESTARTS": "1"}
    assert "give run.dir" in completed(*RUN, TORCHELASTIC_RUN_ID="none", **options).stderr
    succeed(*RUN, "train.steps=1", TORCHELASTIC_RUN_ID="a/b", **options)
    assert "after step 1" in succeed(*RUN, TORCHELASTIC_RUN_ID="a/b", **options).stdout
    assert os.listdir(tmp_path / "runs") == ["custom-regression-a_b"]


@pytest.mark.parametrize("taken", [0, 2, 3, 7])
def test_batches_go_on_from_any_step(taken):
    whole, rest = batches(10, 4, 0), batches(10, 4, 0, taken)
    assert [next(whole) for _ in range(taken + 5)][taken:] == [next(rest) for _ in range(5)]


class Annotated(torch.nn.Conv2d):
    """Notes a function in its `state_dict`, as neuraloperator's models do."""

    def __init__(self, in_channels, out_channels, plain=True):
        super().__init__(in_channels, out_channels, 1)
        self.extra = {"calls": 0} if plain else torch.nn.functional.gelu

    def state_dict(self, **options):
        (state := super().state_dict(**options))["arguments"] = {"activation": torch.nn.functional.gelu}
        return state

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_notes_in_a_state_dict_are_left_out_and_unreadable_state_is_refused_at_once(ranks, tmp_path):
    keys = [f"model._target_={__name__}.Annotated", *TINY[1:], f"run.dir={tmp_path}"]
    assert "holds more than plain values" in ranks.run(train, *keys, "model.plain=false")[0]
    assert not list(tmp_path.iterdir())
    for steps in (1, 2):
        assert "test RMSE" in ranks.run(train, *keys, f"train.steps={steps}")[0]
    assert torch.load(tmp_path / "weights.pt", weights_only=True).keys() == {"weight", "bias", "_extra_state"}
