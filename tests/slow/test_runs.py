"""Whole runs: on the pool's ranks where that is enough, and through the command where the launch itself matters."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray
from jobs import assert_same_run, losses, predict, succeed, summary, train
from matplotlib.image import imread
from test_training import OWN, TWENTY_STEPS

from domain_parallel.data.loading import load_examples
from domain_parallel.training.config.compose import load_config
from domain_parallel.training.model import build_model

SMALL = {
    "fno": ["model=fno", "model.width=8", "model.depth=1", "model.modes=4"],
    "dit": ["model=dit", "task=forecast", "task.rollout=2", "model.width=16", "model.depth=1", "model.heads=2"],
}


def command(*arguments, launcher=(), **environment):
    return subprocess.run(
        [sys.executable, *launcher, "-m", "domain_parallel", "train", *arguments],
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture(scope="module", params=SMALL)
def one_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one") / "drawn rün [bold] $x^{ ${y}"
    overrides = [*SMALL[request.param], *TWENTY_STEPS, "train.checkpoint_every=15"]
    result = succeed(*overrides, f"run.dir={folder}")
    assert result.stderr == ""
    return overrides, folder, result.stdout


@pytest.mark.parametrize("mesh", [["mesh.domain=[2,2]"], ["mesh.data=2", "mesh.domain=2"]], ids=" ".join)
def test_losses_do_not_depend_on_the_mesh(ranks, one_rank, tmp_path, mesh):
    overrides, reference, _ = one_rank
    outputs = ranks.run(train, *overrides, *mesh, f"run.dir={tmp_path}")
    assert "test RMSE" in outputs[0] and outputs[1:] == [""] * 3
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("one_rank", ["fno"], indirect=True)
def test_the_command_starts_its_own_ranks(one_rank, tmp_path):
    overrides, reference, _ = one_rank
    result = command(*overrides, "mesh.domain=3", f"run.dir={tmp_path}", FORCE_COLOR="1", TERM="xterm")
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    assert "(5+5+4) x 11" in result.stdout and "━" in result.stdout
    assert_same_run(tmp_path, reference)


def test_the_run_folder(one_rank):
    overrides, folder, output = one_rank
    assert str(folder / "prediction.png") in output and "step 20/20" in output
    assert imread(folder / "prediction.png").std() > 0.1
    assert len(losses(folder)) == 20 and np.mean(losses(folder)[-4:]) < np.mean(losses(folder)[:4])
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-00000015", "step-00000020"]
    assert load_config([f"{folder}/config.yaml"]) == load_config([*overrides, "mesh.domain=1", f"run.dir={folder}"])


def test_the_exported_weights_give_the_summarys_scores_on_whole_samples(one_rank):
    _, folder, _ = one_rank
    config = load_config([f"{folder}/config.yaml"])
    _, test = load_examples(config.data, config.task)
    model, statistics = build_model(config, test), json.loads((folder / "statistics.json").read_text())
    model.load_state_dict(torch.load(folder / "weights.pt", weights_only=True))

    block = test.read(range(len(test)), tuple(slice(0, n) for n in test.grid))
    mean, std, out_mean, out_std = (
        np.array(statistics[side][name])[:, None, None] for side in ("input", "target") for name in ("mean", "std")
    )
    output = model(torch.tensor((block.input - mean) / std).float()).detach().numpy()
    error, truth = (
        a.reshape(len(test), -1) for a in (output * out_std + out_mean - block.target, block.target + block.offset)
    )
    expected = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "test_relative_l2": np.mean(np.linalg.norm(error, axis=1) / np.linalg.norm(truth, axis=1)),
        "test_rmse": np.sqrt(np.mean(error**2)),
    }
    assert {key: summary(folder)[key] for key in expected} == pytest.approx(expected, rel=1e-4)


SAMPLED = [*SMALL["fno"], "task=diffusion", "task.members=2", "task.sampler_steps=1", "task.rollout=2"]


@pytest.mark.parametrize("model", [SMALL["dit"], [*SAMPLED, "task.history=6"]], ids=["dit", "diffusion"])
@pytest.mark.parametrize(
    "case",
    [
        ["data.pde.grid=[19]", "mesh.data=2"],
        ["data.pde.grid=[3,9]", "train.batch_size=1"],
        ["data.pde.grid=[6,5,7]", "mesh.domain=[2,1,2]"],
    ],
    ids=" ".join,
)
def test_one_and_three_dims_and_more_ranks_than_rows(ranks, tmp_path, model, case):
    output = ranks.run(train, *model, *case, "data.pde.samples=5", "train.steps=2", f"run.dir={tmp_path}")[0]
    assert "test RMSE" in output, output
    assert np.isfinite(np.hstack([*losses(tmp_path), *summary(tmp_path).values()])).all()
    mesh = [word for word in case if word.startswith("mesh.")]
    output = ranks.run(predict, f"run.dir={tmp_path}", f"output={tmp_path}/out.nc", "start=last", *mesh)[0]
    assert "\noutput " in output and np.isfinite(xarray.load_dataset(tmp_path / "out.nc").u).all()


def test_a_forecast_with_missing_values_beats_persistence(ranks, tmp_path):
    time, latitude, longitude = np.ogrid[:30, :6, :9]
    sea = 280 + np.sin(0.6 * time + latitude + longitude / 2)
    sea[:, :2, :4] = np.nan
    dataset = xarray.Dataset({"t$_{$": (("time", "lat", "lon"), sea, {"units": "[/K]"})}, {"lat": np.arange(6)})
    dataset.to_netcdf(tmp_path / "sea.nc", encoding={"t$_{$": {"_FillValue": 1e20}})
    keys = ["task=forecast", "train.epochs=8", f"data.path={tmp_path}/sea.nc", f"run.dir={tmp_path}"]
    output = ranks.run(train, *SMALL["fno"], *keys)[0]
    persistence = np.sqrt(np.nanmean(np.diff(sea, axis=0)[23:] ** 2))
    assert "14.8% of the values" in output and f"persistence: {persistence:.4g} [/K]" in output
    assert len(losses(tmp_path)) == 8 * 3 and summary(tmp_path)["test_rmse"] < persistence / 2


def test_ranks_under_torchrun_fail_with_one_message(tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    result = command("mesh.domain=3", f"run.dir={tmp_path}", launcher=[*torchrun, "--local-addr=127.0.0.1"])
    assert result.returncode != 0 and result.stderr.count("but the job has 2") == 1
    assert "trainer.py" not in result.stderr


@pytest.mark.parametrize("model", [OWN, ["model=unet", "model.width=4", "model.depth=2"]], ids=["own", "unet"])
def test_other_models_train_alike_on_any_mesh(ranks, tmp_path, model):
    for name, mesh in {"line": "mesh.data=1", "batch": "mesh.data=2"}.items():
        output = ranks.run(train, *model, *TWENTY_STEPS[:-1], "train.steps=5", mesh, f"run.dir={tmp_path / name}")[0]
        assert "test RMSE" in output, output
    assert losses(tmp_path / "line") == pytest.approx(losses(tmp_path / "batch"), rel=1e-4)
