"""Other people's models, unmodified. They need the `physicsnemo` and `test-models` extras."""

import dataclasses
import importlib.util

import pytest
import torch
from harness import check
from jobs import losses, train
from tested_models import MODELS


def require(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed: `make test-models` runs these")


def run_model(name, cut):
    model, inputs = MODELS[name].build(1)
    with torch.no_grad():  # layers that start at zero would hide the gradients behind them
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    if MODELS[name].float32:
        inputs = [dataclasses.replace(spec, dtype=torch.float32) for spec in inputs]
    check(model, inputs, cut, relative=2e-3 if MODELS[name].float32 else None, options=MODELS[name].options)


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("name", MODELS)
def test_runs_split(ranks, name, cut):
    for package in MODELS[name].packages:
        require(package)
    ranks.run(run_model, name, cut)


COMMANDS = {
    "physicsnemo.fno": ["model=physicsnemo_fno", "model.latent_channels=8", "model.num_fno_layers=1"],
    "physicsnemo.dit": ["model=physicsnemo_dit", "model.depth=1", "task=forecast"],
    "physicsnemo.transolver": [
        "model._target_=physicsnemo.models.transolver.Transolver",
        "model.functional_dim=sample.in_channels",
        "model.out_dim=sample.out_channels",
        "model.structured_shape=sample.grid",
        "model.channels_last=true",
        *("model.unified_pos=true", "model.use_te=false", "model.n_layers=1", "model.n_hidden=16"),
    ],
    "neuralop.fno": ["model._target_=neuralop.models.FNO", "model.n_modes=[6,6]", "model.hidden_channels=8"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_trains_through_the_command(ranks, tmp_path, name):
    require(name.partition(".")[0])
    for folder, mesh in {"line": "mesh.domain=4", "grid": "mesh.domain=[2,2]"}.items():
        small = ["data.pde.grid=[20,16]", "data.pde.samples=10", "train.steps=3", f"run.dir={tmp_path / folder}"]
        output = ranks.run(train, *COMMANDS[name], mesh, *small)[0]
        assert "test RMSE" in output, output
    assert losses(tmp_path / "line") == pytest.approx(losses(tmp_path / "grid"), rel=1e-4)
