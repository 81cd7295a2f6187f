"""Losses, rollouts, diffusion and `predict`: against NumPy on whole fields, and against one process."""

import contextlib
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from data_files import weather
from harness import cut_up, mesh_of
from jobs import TINY, assert_same_run, losses, predict, reseal, succeed, summary, train
from numpy.testing import assert_allclose, assert_array_equal
from pool import on_ranks

import domain_parallel as dp
from domain_parallel import cli
from domain_parallel.training.config.compose import load_config
from domain_parallel.training.tasks import diffusion
from domain_parallel.training.tasks.build import open_task
from domain_parallel.training.tasks.losses import mean_square, sobolev_norm
from domain_parallel.training.tasks.scores import crps
from domain_parallel.training.tasks.spectra import spectra

FNO = ["model=fno", "model.width=4", "model.depth=1", "model.modes=2"]
DIT = ["model=dit", "model.width=8", "model.depth=1", "model.heads=2", "model.patch=2"]
UNET = ["model=unet", "model.width=8", "model.depth=1"]
GLOBE = ["data.periodic=longitude", "data.latitude_weights=true", "train.steps=3", "train.batch_size=3"]
SAMPLER = ["task=diffusion", "task.members=2", "task.sampler_steps=2"]
RUNS = {
    "regression": [*FNO, "data.inputs=[u,height]", "data.targets=sst"],
    "forecast": [*FNO, "task=forecast", "task.history=2", "task.steps=2", "data.inputs=[sst,u,height]"],
    "downscaling": [*UNET, *SAMPLER, "data.coarsen=2", "data.targets=sst"],
    "ensemble": [*DIT, *SAMPLER, "task.rollout=2", "task.test_examples=2"],
}
AREA = -np.diff(np.sin(np.radians([90, 75, 45, 15, -15, -45])))[:, None]


def opened(path):
    return xarray.load_dataset(path, decode_times=False, decode_timedelta=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "weather.nc"
    weather(15).to_netcdf(path)
    return path


@pytest.fixture(scope="module")
def run_of(data, tmp_path_factory):
    """The folder of a run in one process, which holds its `predicted.nc` for the same file."""
    root = tmp_path_factory.mktemp("runs")

    def folder_of(name):
        if not (folder := root / name).exists():
            words = [f"run.dir={folder}", f"data.path={data}"]
            succeed(*RUNS[name], *GLOBE, *words)
            succeed(*words, f"output={folder}/predicted.nc", command="predict")
        return folder

    return folder_of


def predicted(ranks, folder, path, output, *keys):
    printed = ranks.run(predict, f"run.dir={folder}", f"data.path={path}", f"output={output}", *keys)
    assert "\noutput " in printed[0] and printed[1:] == [""] * 3, printed[0]
    return opened(output)


@on_ranks
def test_the_losses_weigh_points_skip_missing_ones_and_wrap_round():
    error, weight = torch.randn(2, 2, 5, 4, dtype=torch.float64), torch.rand(2, 2, 5, 4, dtype=torch.float64)
    weight[:, 0, 1:3, 0] = 0
    e, w = error.numpy(), weight.numpy()
    squares = (w * e**2).sum((1, 2, 3))
    rows = (np.minimum(w, np.roll(w, 1, 2)) * (e - np.roll(e, 1, 2)) ** 2).sum((1, 2, 3))
    columns = (np.minimum(w[..., 1:], w[..., :-1]) * np.diff(e) ** 2).sum((1, 2, 3))
    expected = np.sqrt((squares + 3 * (rows + columns)) / w.sum((1, 2, 3))).mean()
    sobolev_norm(error.requires_grad_(), 3, weight, (True, False)).backward()
    assert not error.grad[weight == 0].any()
    for cut in ("thin", "grid"):
        pieces, weights = cut_up(error, (2, 3), cut).requires_grad_(), cut_up(weight, (2, 3), cut)
        with dp.strict():
            (loss := sobolev_norm(pieces, 3, weights, (True, False))).backward()
        assert loss.item() == pytest.approx(expected)
        torch.testing.assert_close(pieces.grad.full_tensor(), error.grad)
        assert mean_square(pieces, weights).item() == pytest.approx((squares / w.sum((1, 2, 3))).mean())
        assert sobolev_norm(pieces, 3, weights * 0, (True, False)).item() < 1e-5


@pytest.mark.parametrize(
    ("name", "training", "predicting"),
    [
        ("regression", "mesh.domain=4", "mesh.data=2"),
        ("forecast", "mesh.domain=[2,2]", "mesh.domain=4"),
        ("downscaling", "mesh.data=2", "mesh.domain=[1,4]"),
        ("ensemble", "mesh.domain=[2,2]", "mesh.data=2"),
    ],
)
def test_losses_scores_and_samples_are_those_of_one_process(ranks, data, run_of, tmp_path, name, training, predicting):
    reference = run_of(name)
    output = ranks.run(train, *RUNS[name], *GLOBE, f"data.path={data}", training, f"run.dir={tmp_path}")[0]
    assert "test RMSE" in output, output
    assert_same_run(tmp_path, reference)
    found = predicted(ranks, reference, data, tmp_path / "out.zarr", predicting, "train.batch_size=16")
    xarray.testing.assert_allclose(found, opened(reference / "predicted.nc"), atol=1e-4)
    assert found.sst.units == "K" and found.sst.dims[-3:] == ("time", "latitude", "longitude")
    assert_array_equal(found.latitude, weather().latitude)


def test_a_regression_predicts_for_a_file_without_targets_and_its_scores_follow_the_area(ranks, run_of, tmp_path):
    weather(15).drop_vars("sst").to_netcdf(tmp_path / "new.nc")
    found = predicted(ranks, run_of("regression"), tmp_path / "new.nc", tmp_path / "ünï [1].nc", "train.batch_size=16")
    error = (found.sst - weather(15).sst).values[12:]
    expected = np.sqrt(np.nansum(AREA * error**2) / (AREA * np.isfinite(error)).sum())
    assert list(found) == ["sst"] and summary(run_of("regression"))["test_rmse"] == pytest.approx(expected, rel=1e-4)


def test_errors_by_lead_time_are_those_of_the_written_rollout(ranks, data, run_of, tmp_path):
    found = predicted(ranks, run_of("forecast"), data, tmp_path / "out.nc", "steps=3", "train.batch_size=16")
    assert found.lead_time.values.tolist() == [24, 48, 72] and found.u.dims[:3] == ("lead_time", "time", "level")

    def channels(fields):
        return np.concatenate([fields.sst.values[..., None, :, :], fields.u.values], -3)

    def rmse(error):
        return np.sqrt(np.nansum(AREA * error**2) / (AREA * np.isfinite(error)).sum())

    truth, rollout, scores = channels(weather(15)), channels(found), summary(run_of("forecast"))
    # The test split is the last three frames. The first forecast for it starts from frame 11, which is example 10.
    model = [rmse(rollout[lead, 10 : 13 - lead] - truth[12 + lead :]) for lead in range(3)]
    persistence = [rmse(truth[11 : 14 - lead] - truth[12 + lead :]) for lead in range(3)]
    assert scores["test_rmse_by_lead"] == pytest.approx(model, rel=1e-4)
    assert scores["persistence_rmse_by_lead"] == pytest.approx(persistence)
    assert scores["test_rmse"] == scores["test_rmse_by_lead"][0]
    assert_array_equal(np.isnan(found.sst[2, -1]), np.isnan(weather(15).sst[-1]))


def _loss_of_a_constant(path):
    task = open_task(load_config([*RUNS["forecast"], "train.gradient_weight=0", f"data.path={path}"]), mesh_of(4))
    (batch,) = task.read([[0]])
    blank = task.blank(2, lambda shape: torch.empty(shape, device="meta"))
    assert task.criterion()(torch.nn.Conv2d(7, 3, 1, device="meta"), blank).requires_grad
    return task.criterion()(lambda x: x[:, :3] * 0 + 0.5, batch).item()


def test_a_forecast_trains_on_the_mean_over_its_steps(ranks, data):
    frames = np.concatenate([weather(15).sst.values[:, None], weather(15).u.values], 1)
    expected = np.mean([np.sqrt(np.nanmean((frames[1] + 0.5 * step - frames[1 + step]) ** 2)) for step in (1, 2)])
    assert ranks.run(_loss_of_a_constant, data) == pytest.approx([expected] * 4, rel=1e-5)


def test_crps_is_the_fair_estimate_and_scores_the_written_samples(run_of):
    members, truth = np.random.default_rng(0).normal(size=(5, 7)), np.arange(7) / 7
    pairs = np.abs(members[:, None] - members).sum((0, 1)) / (2 * 5 * 4)
    assert_allclose(crps(members, truth), np.abs(members - truth).mean(0) - pairs)
    assert_allclose(crps(members[:1], truth), np.abs(members[0] - truth))
    samples, truth = opened(run_of("downscaling") / "predicted.nc").sst.values[:, 12:], weather(15).sst.values[12:]
    expected = np.nansum(AREA * crps(samples, truth)) / (AREA * np.isfinite(truth)).sum()
    assert summary(run_of("downscaling"))["test_crps"] == pytest.approx(expected, rel=1e-4)
    assert np.nanmean(np.abs(samples[0] - samples[1])) > 0.1


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.8, 0.5), (-0.9, 0.1)])
def test_the_sampler_turns_noise_into_the_distribution_of_an_ideal_network(mean, std):
    def velocity(x, angle):
        cos, sin = math.cos(angle), math.sin(angle)
        denoised = mean + cos * std**2 * (x - cos * mean) / (cos**2 * std**2 + sin**2)
        return (denoised - cos * x) / sin

    noise = torch.linspace(-2, 2, 5)
    for steps, tolerance in ((12, 0.15), (48, 0.03)):
        found = diffusion.sample(velocity, noise, steps)
        torch.testing.assert_close(found, mean + std * noise, atol=tolerance * std, rtol=0)


def test_diffusion_learns_the_mean_and_the_spread(tmp_path):
    x, noise = torch.randn(2, 160, 32, generator=torch.Generator().manual_seed(0))
    torch.save({"x": x, "y": x + 0.4 * noise}, tmp_path / "pairs.pt")
    keys = ["model._target_=test_tasks.Pointwise", "task=diffusion", "train.batch_size=64", "train.epochs=75"]
    succeed(*keys, "optimizer.lr=0.03", f"data.path={tmp_path}/pairs.pt", f"run.dir={tmp_path}")
    assert summary(tmp_path)["test_spread"] == pytest.approx(0.4, rel=0.15)
    assert summary(tmp_path)["test_crps"] == pytest.approx(0.4 / math.sqrt(math.pi), rel=0.15)


class Pointwise(torch.nn.Sequential):
    def __init__(self, in_channels):
        super().__init__(torch.nn.Conv1d(in_channels, 32, 1), torch.nn.GELU(), torch.nn.Conv1d(32, 1, 1))


def test_another_seed_gives_other_samples_and_a_diffusion_run_resumes(ranks, data, run_of, tmp_path):
    keys = ["start=last", "steps=2", "task.members=1"]
    first, other = (
        predicted(ranks, run_of("ensemble"), data, tmp_path / f"{i}.nc", f"seed={i}", *keys) for i in (0, 1)
    )
    assert first.u.shape == (1, 2, 1, 2, 5, 7) and np.abs(first.u - other.u).mean() > 0.1
    assert_allclose(first.u[0, 0, 0], opened(run_of("ensemble") / "predicted.nc").u[0, -1], atol=1e-4)
    for steps in (1, 3):
        succeed(*RUNS["ensemble"], *GLOBE, f"data.path={data}", f"train.steps={steps}", f"run.dir={tmp_path}/run")
    assert losses(tmp_path / "run") == pytest.approx(losses(run_of("ensemble")), rel=1e-5)


def test_a_coarse_file_is_refined_to_the_grid_of_training(ranks, run_of, tmp_path):
    folder, coarse = run_of("downscaling"), weather(15)[["sst"]].coarsen(latitude=2, longitude=2, boundary="pad").mean()
    coarse.to_netcdf(tmp_path / "coarse.nc")
    found = predicted(ranks, folder, tmp_path / "coarse.nc", tmp_path / "fine.nc", "train.batch_size=16")
    xarray.testing.assert_allclose(found, opened(folder / "predicted.nc"), atol=1e-4)
    coarse.isel(time=[0], longitude=[0, 1]).to_netcdf(tmp_path / "part.nc")
    words = [f"run.dir={folder}", f"data.path={tmp_path}/part.nc", f"output={tmp_path}/out.nc"]
    assert "Add coarse=true" in ranks.run(predict, *words)[0]
    assert predicted(ranks, folder, tmp_path / "part.nc", tmp_path / "out.nc", "coarse=true").sst.shape == (2, 1, 6, 4)


def test_the_manuals_plain_pytorch_gives_what_predict_writes(tmp_path):
    page = Path(__file__).parents[2] / "docs/command/prediction.md"
    (code,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    x = torch.rand(5, 6, 7, generator=torch.Generator().manual_seed(0))
    torch.save({"x": x, "y": 3 + x.cumsum(1)}, tmp_path / "train.pt")
    torch.save({"x": x}, tmp_path / "new.pt")
    run = f"run.dir={tmp_path}/runs/darcy"
    succeed(run, f"data.path={tmp_path}/train.pt", "train.steps=2")
    succeed(run, f"data.path={tmp_path}/new.pt", f"output={tmp_path}/out.nc", command="predict")
    with contextlib.chdir(tmp_path):
        exec(code, names := {})
    assert_allclose(names["y"][:, 0], opened(tmp_path / "out.nc").y, atol=1e-4)


def test_predict_runs_only_a_class_that_the_user_names(ranks, tmp_path):
    succeed(*TINY, "train.steps=1", "data.pde.samples=2", f"run.dir={tmp_path}")
    words = [f"run.dir={tmp_path}", f"output={tmp_path}/out.nc"]
    assert "add model._target_=jobs.Net" in ranks.run(predict, *words)[0]
    assert "cannot change" in ranks.run(predict, *words, TINY[0], "model.dropout=0")[0]
    assert re.search("ranks +2 on", succeed(*words, TINY[0], "mesh.domain=2", command="predict").stdout)
    assert opened(tmp_path / "out.nc").y.shape == (2, 7, 5)


def test_a_class_that_is_slipped_into_a_checkpoint_is_not_built(ranks, data, run_of, tmp_path):
    folder = Path(shutil.copytree(run_of("regression"), tmp_path / "run"))
    (path,) = folder.glob("checkpoints/*/checkpoint.json")
    record = json.loads(path.read_text())
    record["config"]["model"] |= {"_target_": "os.mkdir", "path": str(tmp_path / "ran")}
    path.write_text(json.dumps(record))
    reseal(path.parent)
    (error,) = set(ranks.run(predict, f"run.dir={folder}", f"data.path={data}", f"output={tmp_path}/out.nc"))
    assert "only code that you name" in error and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("output={run}/predicted.nc", "already exists"),
        ("output=out.txt", "End it in .nc or .zarr"),
        ("run.dir={run}/nothing", "holds no checkpoint"),
        ("data.path=null", "predict needs data.path"),
        ("steps=2", "only a forecast"),
        ("coarse=true", "no data.coarsen"),
        ("task.members=3", "task.members is not for"),
    ],
)
def test_a_prediction_that_cannot_be_made_is_explained_on_all_ranks(ranks, data, run_of, tmp_path, word, message):
    words = [f"run.dir={run_of('regression')}", f"data.path={data}", f"output={tmp_path}/out.nc"]
    (error,) = set(ranks.run(predict, *words, word.format(run=run_of("regression"))))
    assert message in error and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run.dir=a"], "predict needs output"),
        (["runs/a"], "not of the form key=value"),
        (["train.epochs=2"], "has no key 'train.epochs'"),
        (["run.dir=a", "output=b.nc", "steps=0"], "steps must be"),
        (["run.dir=a", "output=b.nc", "start=first"], "all or last"),
    ],
)
def test_a_wrong_key_of_predict_is_explained_before_any_rank_starts(capsys, words, message):
    assert cli.main(["predict", *words]) == 1 and message in capsys.readouterr().err


def _spectra():
    task = open_task(load_config(["data.pde.grid=[8,7]", "data.periodic=0"]), mesh_of((1, 2), 2))
    fields, slabs = np.random.default_rng(0).normal(size=(2, 3, 8, 7)), task.slabs
    found = spectra(fields[:, slabs.rows(3), *slabs.region((8, 7))], 3, slabs, task.test)
    three = np.stack([*fields, fields[1] - fields[0]])
    assert_allclose(found[0].power.sum(1), three.var(2).mean((1, 2)))  # Parseval
    windowed = (three - three.mean((2, 3), keepdims=True)) * np.hanning(8)[:7] * np.sqrt(8 / 3)
    assert_allclose(found[1].power, 2 * (np.abs(np.fft.rfft(windowed) / 7) ** 2).mean((1, 2))[:, 1:])


def test_spectra_of_slabs_are_those_of_the_whole_fields(ranks):
    ranks.run(_spectra)
