"""The user's own loss, optimizer, scheduler, dataset and callbacks; validation; and the command from Python."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray
from data_files import weather
from harness import cut_up
from jobs import TINY, assert_same_run, completed, evaluate, losses, predict, saved_steps, succeed, summary, train
from numpy.testing import assert_allclose
from pool import on_ranks

import domain_parallel as dp
from domain_parallel.errors import UserError
from domain_parallel.training.config.compose import load_config
from domain_parallel.training.tasks import losses as named
from domain_parallel.training.trained import load_run


class Uncertain(torch.nn.Module):
    """A loss that learns, and that takes a derivative of the prediction in the data's units."""

    def __init__(self, start):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(start))

    def forward(self, prediction, target, weight, batch):
        residual = batch.restore(prediction).diff(dim=2) - batch.restore(target).diff(dim=2)
        return residual.square().mean() * (-self.scale).exp() + self.scale + (prediction - target).square().mean()


class Counter:
    def __init__(self):
        self.heard = []

    def on_step(self, run, metrics):
        self.heard.append(run.step)

    def on_validation(self, run, metrics):
        self.heard.append("valid" * (metrics["valid_loss"] > 0))

    def on_end(self, run, summary):
        (run.folder / f"heard{run.rank}.json").write_text(json.dumps(self.heard))

    def state_dict(self):
        return {"heard": self.heard}

    def load_state_dict(self, state):
        self.heard = state["heard"]


class Heat(torch.utils.data.Dataset):
    def __init__(self, count, noisy=False):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.randn(6, 7, 5, generator=None if self.noisy else torch.Generator().manual_seed(index))
        return {"input": x, "target": x[:2].cumsum(1) * index, "nu": float(index), "name": f"case {index}"}


class Viscous(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x, time, nu):
        return super().forward(x) * (nu + time)[:, None, None, None]


OWN = [
    f"loss._target_={__name__}.Uncertain",
    "loss.start=0.5",
    f"callbacks={__name__}.Counter",
    "train.validate_every=2",
]
SGD = [
    "optimizer._target_=torch.optim.SGD",
    "optimizer.momentum=0.9",
    "schedule._target_=torch.optim.lr_scheduler.StepLR",
]
SGD += ["schedule.step_size=2", "schedule.gamma=0.5"]
NADAM = [
    "optimizer._target_=torch.optim.NAdam",
    "schedule._target_=torch.optim.lr_scheduler.OneCycleLR",
    "schedule.max_lr=0.1",
]
HEAT = [f"data._target_={__name__}.Heat", "data.count=10", "train.batch_size=4", "train.steps=3"]


@pytest.mark.parametrize(
    ("keys", "mesh"), [(SGD, ["mesh.data=2"]), (NADAM, ["train.shard_parameters=true"])], ids=["SGD", "NAdam"]
)
def test_own_parts_resume_on_another_mesh_as_if_unbroken(ranks, tmp_path, keys, mesh):
    keys = [*TINY, *OWN, *keys, "train.ema=0.5"]
    succeed(*keys, "train.steps=6", f"run.dir={tmp_path}/whole")
    for steps, own in ((3, mesh), (6, ["mesh.domain=[2,2]"])):
        output = ranks.run(train, *keys, *own, f"train.steps={steps}", f"run.dir={tmp_path}/parts")[0]
        assert "test RMSE" in output, output
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    for key in ("lr", "grad_norm", "valid_loss"):
        assert losses(tmp_path / "parts", key) == pytest.approx(losses(tmp_path / "whole", key), rel=1e-3)
    assert "SGD" not in str(keys) or losses(tmp_path / "parts", "lr") == [0.02] * 2 + [0.01] * 2 + [0.005] * 2
    assert json.loads((tmp_path / "parts/heard3.json").read_text()) == [1, 2, "valid", 3, 4, "valid", 5, 6, "valid"]
    assert losses(tmp_path / "parts", "time") == sorted(losses(tmp_path / "parts", "time"))


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, prediction, target, weight):
        self.calls += 1
        return named.mse(prediction, target, weight) * self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Drawing:
    def on_step(self, run, metrics):
        torch.rand(run.rank + 1)


def unweighted(prediction, target, p=2):
    return (prediction - target).abs().pow(p).mean()


def test_neither_validation_nor_a_callbacks_draws_change_the_losses(ranks, tmp_path):
    keys = [*TINY, f"loss._target_={__name__}.Annealed", "data.split={valid:0.2}", "train.steps=3"]
    succeed(*keys, "train.validate_every=99", f"run.dir={tmp_path}/plain")
    ranks.run(train, *keys, "train.validate_every=1", f"callbacks={__name__}.Drawing", f"run.dir={tmp_path}/busy")
    assert losses(tmp_path / "busy") == pytest.approx(losses(tmp_path / "plain"), rel=1e-4)


def head_only(model, **keys):
    return torch.optim.SGD(model.project.parameters(), **keys)


def filtered(params, lr):
    return torch.optim.SGD([parameter for parameter in params if parameter.requires_grad], lr)


def cosine(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10) if step else 1)


def test_an_optimizer_of_some_parameters_gets_its_rate_and_leaves_no_gradient(ranks, tmp_path):
    keys = [*TINY, *OWN[:2], f"schedule._target_={__name__}.cosine", "optimizer.lr=1e-9", "optimizer.clip=null"]
    for name in ("head_only", "filtered"):
        words = [f"optimizer._target_={__name__}.{name}", f"run.dir={tmp_path}/{name}"]
        for steps in (2, 3):
            assert "test RMSE" in (output := ranks.run(train, *keys, *words, f"train.steps={steps}")[0]), output
        assert losses(tmp_path / name, "lr") == pytest.approx(1e-9 * np.cos([0, 0.1, 0.2]), rel=1e-6, abs=0)
    assert losses(tmp_path / "head_only", "grad_norm") == pytest.approx(losses(tmp_path / "filtered", "grad_norm"))


def test_a_factored_state_of_split_weights_resumes(ranks, tmp_path):
    keys = ["model.width=4", "model.depth=1", "model.modes=3", *TINY[1:], "optimizer._target_=torch.optim.Adafactor"]
    succeed(*keys, "train.steps=3", f"run.dir={tmp_path}/whole")
    for steps, replicas in ((1, 1), (3, 2)):
        ranks.run(train, *keys, f"train.steps={steps}", f"mesh.data={replicas}", f"run.dir={tmp_path}/parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_evaluate_scores_the_dates_that_it_is_given_also_with_empty_pieces(ranks, tmp_path):
    weather(20)[["sst"]].isel(latitude=[0, 1, 2]).to_netcdf(path := tmp_path / "a.nc")
    run, dates = [TINY[0], f"run.dir={tmp_path}/run"], "data.select={time:[2001-03-01,2001-03-06]}"
    output = ranks.run(train, *run, f"data.path={path}", "task=forecast", "task.history=1", "train.steps=1")[0]
    assert "test RMSE" in output, output
    own, named_again = (ranks.run(evaluate, *run, dates, "steps=9", *more)[0] for more in ([], [f"data.path={path}"]))
    assert own == named_again and "overlap the training set" in own and "of the 9 steps" in own, own


def test_a_loaded_diffusion_model_takes_its_steps_and_any_dtype(tmp_path):
    weather(10)[["sst"]].to_netcdf(tmp_path / "a.nc")
    words = [TINY[0], "task=diffusion", "task.history=1", "task.rollout=1", "task.members=1", "task.sampler_steps=2"]
    succeed(*words, "train.steps=1", f"data.path={tmp_path}/a.nc", f"run.dir={tmp_path}/run")
    model = dp.load_model(tmp_path / "run", TINY[0], "task.sampler_steps=3").double()
    x = torch.tensor(weather(10).sst.values[:1, None])
    assert model(x).isnan().equal(x.isnan()) and model.network.module.steps == 3
    with pytest.raises(UserError, match="no key 'seed'"):
        dp.load_model(tmp_path / "run", TINY[0], "seed=1")


@pytest.mark.parametrize(
    ("word", "key", "value"),
    [
        ("+loss=l1", "loss", {"name": "l1", "weights": {"y": 2}, "_target_": None}),
        ("loss={name:l1,weights:{z:3}}", "loss", {"name": "l1", "weights": {"z": 3}, "_target_": None}),
        ("loss.weights=null", "loss", {"name": None, "weights": {}, "_target_": "a.loss"}),
        ("schedule=null", "schedule", {}),
        ("schedule={_target_:b.Rates}", "schedule", {"_target_": "b.Rates"}),
        ("callbacks=null", "callbacks", ()),
        ("+callbacks=[b.Log]", "callbacks", ({"_target_": "b.Log"},)),
        ("callbacks._target_=b.Log", "callbacks", ({"_target_": "b.Log"},)),
    ],
)
def test_the_command_line_replaces_a_files_parts(tmp_path, word, key, value):
    text = "loss: {_target_: a.loss, weights: {y: 2}}\nschedule: {_target_: a.Rates, gamma: 1}\ncallbacks: [a.Log]"
    (tmp_path / "a.yaml").write_text(text)
    assert load_config([str(tmp_path / "a.yaml"), word]).as_dict()[key] == value
    assert load_config(["loss={_target_:a.loss,p:1}"]).loss.own == {"_target_": "a.loss", "p": 1}


def test_validation_changes_no_loss_and_an_early_stop_keeps_the_best(ranks, tmp_path):
    keys = [*TINY, "optimizer.lr=3", "train.keep_checkpoints=1", "data.split={valid:0.2}", "train.ema=0.1"]
    output = ranks.run(train, *keys, "train.validate_every=1", "train.patience=2", f"run.dir={tmp_path}/a")[0]
    valid, best = losses(tmp_path / "a", "valid_loss"), summary(tmp_path / "a")["best_step"]
    assert best == 1 + np.argmin(valid) == len(valid) - 2 and "early, after 2" in output
    assert saved_steps(tmp_path / "a") == [best, best + 2]
    assert (load_run(tmp_path / "a").step, load_run(tmp_path / "a", best=False).step) == (best, best + 2)
    succeed(*keys, "train.validate_every=999", f"train.steps={best}", f"run.dir={tmp_path}/b")
    assert losses(tmp_path / "b") == pytest.approx(losses(tmp_path / "a")[:best], rel=1e-3)
    assert summary(tmp_path / "b")["test_rmse"] == pytest.approx(summary(tmp_path / "a")["test_rmse"], rel=1e-3)
    torch.testing.assert_close(*(torch.load(tmp_path / name / "weights.pt") for name in "ab"), rtol=1e-2, atol=1e-2)
    again = ranks.run(train, *keys, "train.validate_every=1", "train.patience=2", f"run.dir={tmp_path}/a")[0]
    assert "a larger train.patience" in again and len(losses(tmp_path / "a")) == best + 2


def test_a_dataset_trains_as_its_file_does_and_a_scalar_reaches_its_argument(ranks, tmp_path):
    items = [Heat(10)[index] for index in range(10)]
    np.savez(
        tmp_path / "a.npz",
        **{
            key: np.stack([item[own] for item in items]) for key, own in (("x", "input"), ("y", "target"), ("nu", "nu"))
        },
    )
    model, run = f"model._target_={__name__}.Viscous", f"run.dir={tmp_path}/own"
    output = ranks.run(train, model, *HEAT, "data.conditions=nu", "mesh.data=2", run)[0]
    assert "argument `time` gets zeros" in output and "`nu`" not in output, output
    succeed(model, *HEAT[2:], "data.conditions=nu", f"data.path={tmp_path}/a.npz", f"run.dir={tmp_path}/file")
    assert_same_run(tmp_path / "own", tmp_path / "file")
    assert "add data._target_=" in ranks.run(evaluate, run, model)[0]
    assert f"{summary(tmp_path / 'own')['test_rmse']:.4g}" in ranks.run(evaluate, run, model, HEAT[0])[0]
    assert "3 to score" in ranks.run(evaluate, run, model, HEAT[0], "data.count=3")[0]
    assert "3 to score" in ranks.run(evaluate, f"run.dir={tmp_path}/file", model, HEAT[0], "data.count=3")[0]
    loaded = dp.load_model(tmp_path / "own", model)
    x, nu = items[7]["input"][None], torch.full((1, 1, 7, 5), 7.0)
    normalised = (torch.cat([x, nu], 1) - loaded.mean) / loaded.std
    expected = loaded.network.module(normalised[:, :6].float(), 0, normalised[:, 6, 0, 0].float())
    torch.testing.assert_close(
        loaded(torch.cat([x, nu], 1)), (expected * loaded.target_std + loaded.target_mean).float()
    )
    assert "\noutput" in ranks.run(predict, run, model, HEAT[0], f"output={tmp_path}/out.nc")[0]
    assert_allclose(xarray.load_dataset(tmp_path / "out.nc").y[7], loaded(torch.cat([x, nu], 1))[0].detach(), atol=1e-4)


def test_points_validate_and_are_evaluated(ranks, tmp_path):
    keys = [
        "model=transolver",
        "model.width=8",
        "model.depth=1",
        "model.heads=2",
        "data.pde.samples=6",
        "data.pde.points=40",
    ]
    keys += [
        "loss=l1",
        "train.steps=2",
        "train.validate_every=1",
        "data.bounds={pressure:[-1,0]}",
        "data.shuffle_split=true",
    ]
    succeed(*keys, f"run.dir={tmp_path}/one")
    assert "test RMSE" in ranks.run(train, *keys, "mesh.data=2", f"run.dir={tmp_path}/four")[0]
    assert_same_run(tmp_path / "four", tmp_path / "one")
    ranks.run(evaluate, f"run.dir={tmp_path}/one", f"output={tmp_path}/scores.nc")
    assert xarray.load_dataset(tmp_path / "scores.nc").rmse.item() == pytest.approx(
        summary(tmp_path / "one")["test_rmse"], 1e-4
    )
    model = dp.load_model(tmp_path / "one")
    assert -1 <= model(torch.randn(2, len(model.inputs), 9)).min() <= 0 and model.outputs == ["pressure"]


@on_ranks
def test_the_named_losses_are_their_formulas():
    prediction, target, weight = torch.rand(3, 2, 2, 5, 4, dtype=torch.float64)
    within, error = (1, 2, 3), prediction - target
    expected = {
        named.mse: (weight * error**2).sum(within) / weight.sum(within),
        named.l1: (weight * error.abs()).sum(within) / weight.sum(within),
        named.relative_l2: ((weight * error**2).sum(within) / (weight * target**2).sum(within)).sqrt(),
    }
    for function, values in expected.items():
        with dp.strict():
            assert function(*(cut_up(t, (2, 3), "grid") for t in (prediction, target, weight))).item() == pytest.approx(
                values.mean()
            )


class Exploding(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x):
        return super().forward(x) + 1e6 * x[:, :1]


def test_a_forecast_that_diverges_says_so_and_names_stay_text(ranks, tmp_path):
    weather(12)[["sst"]].rename(sst="a\x1b[2J").to_zarr(tmp_path / "a.zarr", consolidated=False)
    words = [f"model._target_={__name__}.Exploding", f"data.path={tmp_path}/a.zarr", f"run.dir={tmp_path}/run"]
    output = ranks.run(train, *words, "task=forecast", "task.history=1", "task.rollout=1", "train.steps=1")[0]
    assert "a\\x1b[2J" in output and "\x1b" not in output
    output = ranks.run(predict, *words, "steps=12", "start=2001-03-01", f"output={tmp_path}/out.zarr")[0]
    assert "values are not finite" in output, output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["loss=huber"], "sobolev, mse, l1 or relative_l2"),
        (["loss._target_=torch.nn.MSELoss"], "cannot be called as loss(prediction, target, weight)"),
        (["loss._target_=torch.addcmul"], "torch.addcmul"),
        (["loss._target_=torch.nn.functional.mse_loss"], "its third argument is `size_average`"),
        ([f"loss._target_={__name__}.unweighted"], "its third argument is `p`"),
        (["loss.weights={q:2}"], "the outputs are: y"),
        (["loss.delta=1"], "unknown key 'loss.delta'"),
        (["optimizer._target_=torch.optim.LBFGS"], "no closure"),
        (["schedule.gamma=0.5"], "arguments of a schedule._target_"),
        (["schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"], "Set train.validate_every"),
        (["callbacks=collections.Counter"], "none of the methods"),
        ([*HEAT, "data.noisy=true"], "draws random numbers"),
        ([*HEAT, "data.conditions=nu"], "takes no conditions"),
        (["report.channels=z"], "the outputs are: y"),
        (["train.init_from=nowhere"], "holds no checkpoint"),
        (["model.width=90000"], "this machine"),
        (["model.depth=1000000000"], "at most 10,000"),
        (["data.pde.samples=1000000000000"], "at most 10,000,000"),
        (["mesh.domain=[100000,100000]"], "more than any machine has"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_the_first_step(ranks, tmp_path, words, message):
    (error,) = set(ranks.run(train, "data.pde.samples=5", "data.pde.grid=[6,5]", *words, f"run.dir={tmp_path}/run"))
    assert message in error and not (tmp_path / "run").exists()


def test_more_ranks_than_the_machine_holds_are_not_started():
    assert "do not fit on this machine" in completed("mesh.domain=1000000").stderr


NOTEBOOK = """
import torch, domain_parallel as dp
from domain_parallel.errors import UserError

def quartic(prediction, target, weight, power):
    return (prediction - target).pow(power).mean()

keys = "loss._target_=__main__.quartic loss.power=4 data.pde.samples=5 data.pde.grid=[6,5] train.steps=2".split()
folders = [dp.train(*keys, f"mesh.domain={ranks}", f"run.dir={ranks}") for ranks in (1, 2)]
x = torch.rand(1, 1, 6, 5)
torch.testing.assert_close(*(dp.load_model(folder)(x) for folder in folders), atol=1e-4, rtol=0)
try:
    dp.train("data.path=absent.nc", "mesh.domain=2")
except UserError as error:
    print("caught", error)
"""


def test_train_and_load_model_work_from_a_script_without_a_guard(tmp_path):
    (tmp_path / "cells.py").write_text(NOTEBOOK)
    done = subprocess.run([sys.executable, "cells.py"], cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "caught absent.nc does not exist" in done.stdout, done.stderr


def test_a_run_on_a_coarse_data_set_predicts_on_the_grid_of_training(ranks, tmp_path):
    weather(10)[["sst"]].to_netcdf(tmp_path / "fine.nc")
    weather(12)[["sst"]].isel(latitude=[0, 2, 4], longitude=[0, 2, 4, 6]).to_netcdf(tmp_path / "low.nc")
    run, keys = f"run.dir={tmp_path}/run", ["model.width=4", "model.depth=1", "train.steps=1"]
    output = ranks.run(train, *keys, run, f"data.path={tmp_path}/fine.nc", f"data.coarse_path={tmp_path}/low.nc")[0]
    assert "the coarse field" in output, output
    ranks.run(predict, run, f"data.path={tmp_path}/low.nc", f"output={tmp_path}/out.nc")
    error = xarray.load_dataset(tmp_path / "out.nc", decode_times=False).sst - weather(10).sst
    assert (error[8:] ** 2).mean() ** 0.5 == pytest.approx(summary(tmp_path / "run")["test_rmse"], 1e-4)
