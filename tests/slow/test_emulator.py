"""examples/emulator from its one file: training, fine-tuning, scores and a forecast, on one rank and on 2 x 2."""

import contextlib
import json
import runpy
import shutil

import numpy as np
import pytest
import scores
import torch
import xarray
from jobs import assert_same_run, evaluate, losses, predict, succeed, summary, train, within
from numpy.testing import assert_allclose
from scipy.spatial.distance import cosine
from test_examples import ROOT

import domain_parallel as dp

SHORT = ["model.width=4", "model.depth=1", "train.steps=4", "train.validate_every=2", "task.rollout=2"]
SHORT += ["data.split={train:[2020-01-01,2020-01-05],valid:[2020-01-06,2020-01-07],test:[2020-01-08,2020-01-09]}"]
SHORT += ["train.batch_size=6"]
COMMANDS = {"train": train, "evaluate": evaluate, "predict": predict}


def stages(name):
    first, tuned = f"run.dir={name}/first", f"run.dir={name}/tuned"
    yield "train", "globe.yaml", *SHORT, first
    yield "train", "globe.yaml", *SHORT, tuned, f"train.init_from={name}/first", "task.steps=2", "optimizer.lr=0.001"
    yield "evaluate", tuned, "steps=3", f"output={name}/scores.nc"
    yield "predict", tuned, "data.path=globe.nc", "start=last", "steps=40", f"output={name}/forecast.nc"


def opened(path):
    return xarray.load_dataset(path, decode_timedelta=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = shutil.copytree(ROOT / "examples/emulator", tmp_path_factory.mktemp("example") / "emulator")
    with contextlib.chdir(root):
        runpy.run_path("make_globe.py")
    for command, *words in stages("one"):
        assert succeed(*words, command=command, cwd=root).stderr == ""
    return root


def test_a_mesh_gives_the_numbers_of_one_rank(ranks, folder):
    for command, *words in stages("four"):
        output = ranks.run(within, folder, COMMANDS[command], *words, "mesh.domain=[2,2]")[0]
        assert "error" not in output and "warning" not in output, output
    for run in ("first", "tuned"):
        assert_same_run(folder / "four" / run, folder / "one" / run)
        assert losses(folder / "four" / run, "valid_loss") == pytest.approx(
            losses(folder / "one" / run, "valid_loss"), 1e-4
        )
    xarray.testing.assert_allclose(*(opened(folder / name / "scores.nc") for name in ("one", "four")), 1e-3, 1e-5)
    one, four = (opened(folder / name / "forecast.nc") for name in ("one", "four"))
    assert all(abs(one[name] - four[name]).max() < 1e-3 * one[name].std() for name in ("z", "t2m", "tp"))


def test_the_forecast_runs_past_the_file_and_says_where_it_came_from(folder):
    found = opened(folder / "one/forecast.nc")
    assert list(found) == ["z", "t2m", "tp"] and found.z.shape == (40, 1, 2, 12, 24) and found.tp.min() == 0
    assert found.time == np.datetime64("2020-03-31T18") and found.valid_time[-1] == np.datetime64("2020-04-10T18")
    assert found.run_dir == str(folder / "one/tuned") and found.input_file == "globe.nc"
    assert found.checkpoint_step == summary(folder / "one/tuned")["best_step"]


def test_fine_tuning_starts_from_the_earlier_weights_and_statistics(folder):
    words = ["globe.yaml", *SHORT, "train.steps=1", "optimizer.lr=1e-9", "data.split={train:0.5,valid:0.01,test:0.01}"]
    succeed(*words, "train.init_from=one/first", "run.dir=still", cwd=folder)
    torch.testing.assert_close(*(torch.load(folder / run / "weights.pt") for run in ("still", "one/first")))
    assert len({(folder / run / "statistics.json").read_text() for run in ("still", "one/first")}) == 1


@pytest.mark.parametrize(
    ("word", "message"),
    [("model.width=8", "do not fit this model"), ("data.forcings=[]", "has a model for z, t2m, orography, cos_zenith")],
)
def test_an_earlier_run_that_does_not_fit_is_named(ranks, folder, word, message):
    words = ["globe.yaml", *SHORT, word, "train.init_from=one/first", "run.dir=unfit"]
    assert message in ranks.run(within, folder, train, *words)[0] and not (folder / "unfit").exists()


def by_channel(fields):
    return xarray.concat([*(fields.z.sel(level=p, drop=True) for p in (500, 850)), fields.t2m, fields.tp], "channel")


@pytest.mark.parametrize("has_table", [False, True])
def test_the_scores_are_those_of_other_libraries_on_the_written_forecasts(ranks, folder, tmp_path, has_table):
    dates, run = "data.select={time:[2020-02-01,2020-02-03]}", "run.dir=one/tuned"
    data = xarray.load_dataset(folder / "globe.nc").astype("f8").isel(time=slice(None, None, 2))
    table = data[["z", "t2m", "tp"]].groupby("time.hour").mean()
    table.roll(longitude=5, roll_coords=True).to_netcdf(tmp_path / "usual.nc")
    words = [run, "data.path=globe.nc", dates, "steps=2", "mesh.data=2"]
    printed = ranks.run(
        within, folder, evaluate, *words, f"output={tmp_path}/s.zarr", *[f"climatology={tmp_path}/usual.nc"] * has_table
    )[0]
    assert "test RMSE    z500" in printed and "relative" not in printed, printed
    ranks.run(within, folder, predict, *words, f"output={tmp_path}/f.nc")
    found, written = (
        xarray.load_dataset(tmp_path / "s.zarr", engine="zarr", decode_timedelta=False),
        opened(tmp_path / "f.nc"),
    )
    assert found.channel.values.tolist() == ["z500", "z850", "t2m", "tp"] and found.lead_time.values.tolist() == [6, 12]
    assert found.rmse.dims == ("channel", "lead_time") and found.level[1] == 850 and found.units[2] == "K"

    weights, scored = np.cos(np.radians(data.latitude)), data.sel(time=slice("2020-02-01T12", "2020-02-03"))
    for lead in range(2):
        truth = by_channel(scored).isel(time=slice(lead, None))
        model = (
            by_channel(written.isel(lead_time=lead, time=slice(truth.sizes["time"])))
            .drop_vars("valid_time")
            .assign_coords(time=truth.time)
        )
        before = by_channel(data).shift(time=lead + 1).sel(time=truth.time)
        options = {"preserve_dims": "channel", "weights": weights}
        assert_allclose(found.rmse[:, lead], scores.continuous.rmse(model, truth, **options), 1e-3)
        assert_allclose(
            found.bias[:, lead] / found.rmse[:, lead],
            scores.continuous.additive_bias(model, truth, **options) / found.rmse[:, lead].values,
            atol=1e-3,
        )
        assert_allclose(found.persistence_rmse[:3, lead], scores.continuous.rmse(before, truth, **options)[:3], 1e-3)
        usual = by_channel(table).sel(hour=truth.time.dt.hour) if has_table else by_channel(scored).mean("time")
        pairs = [
            (own - usual).transpose("channel", "time", ...).values.reshape(4, -1, 12 * 24) for own in (model, truth)
        ]
        acc = [np.mean([1 - cosine(a, b, weights.values.repeat(24)) for a, b in zip(*own)]) for own in zip(*pairs)]
        assert_allclose(found.acc[:, lead], acc, atol=1e-3)


def test_an_ensembles_scores_are_those_of_another_library(ranks, folder, tmp_path):
    words = ["task=diffusion", "task.history=1", "task.members=3", "task.sampler_steps=2", "task.rollout=1"]
    run, dates = f"run.dir={tmp_path}/drawn", "data.select={time:[2020-02-01,2020-02-01]}"
    succeed("globe.yaml", *SHORT, *words, "train.steps=2", "data.latitude_weights=false", run, cwd=folder)
    assert "Rank histograms" in (tmp_path / "drawn/report.html").read_text()
    for command in (evaluate, predict):
        ranks.run(within, folder, command, run, "data.path=globe.nc", dates, f"output={tmp_path}/{command.__name__}.nc")
    found, members = opened(tmp_path / "evaluate.nc").sel(channel="t2m"), opened(tmp_path / "predict.nc").t2m[:, :-1]
    truth = xarray.load_dataset(folder / "globe.nc").t2m.sel(time=members.time)
    assert_allclose(found.crps, scores.probability.crps_for_ensemble(members, truth, "member", method="fair"), 1e-4)
    assert_allclose(found.spread, members.var("member", ddof=1).mean() ** 0.5, 1e-4)
    assert_allclose(found.rank_histogram[0], scores.probability.rank_histogram(members, truth, "member"), atol=2e-3)


def test_the_loaded_model_rolls_out_what_predict_writes(folder):
    model, data = dp.load_model(folder / "one/tuned"), xarray.load_dataset(folder / "globe.nc")
    assert model.outputs == ["z500", "z850", "t2m", "tp"] and model.inputs[3:5] == ["orography", "cos_zenith"]
    state = torch.tensor(by_channel(data).sel(time=["2020-03-31T12", "2020-03-31T18"]).values).movedim(0, 1)[None]
    state[:, :, 3] = torch.tensor(data.orography.values)
    written = by_channel(opened(folder / "one/forecast.nc")).values
    for step, date in enumerate(["2020-03-31T18", "2020-04-01", "2020-04-01T06"]):
        with torch.no_grad():
            frame = model(state, dates=[date])
        assert_allclose(frame[0], written[:, step, 0], rtol=1e-5, atol=1e-6)
        state = torch.stack([state[:, 1], torch.cat([frame[:, :3], state[:, 1, 3:]], 1)], 1)


def test_the_examples_loss_and_its_mlflow_log_go_on_after_a_stop(folder):
    words = ["globe.yaml", *SHORT, "loss._target_=own.conserving", "loss.strength=0.1", "callbacks=own.MLflow"]
    for steps, ranks in ((2, 2), (3, 1)):
        done = succeed(*words, f"train.steps={steps}", f"mesh.domain={ranks}", "run.dir=logged", cwd=folder)
        assert "without capture" not in done.stderr
    (log,) = folder.glob("mlruns/0/*/metrics/loss")
    assert [float(line.split()[1]) for line in log.read_text().splitlines()] == losses(folder / "logged")
    assert json.loads((log.parents[1] / "artifacts/summary.json").read_text())["best_step"] == 2
