"""Other people's models, unmodified. They need the `physicsnemo` and `test-models` extras."""

import importlib
import importlib.util

import pytest
import torch
from harness import Input, check
from jobs import losses, train

IMAGE = Input((2, 3, 32, 24), (2, 3))
SMALL = {"in_channels": 3, "out_channels": 2}

# name: the class or factory, its arguments, and the inputs
MODELS = {
    "physicsnemo FNO": (
        "physicsnemo.models.fno.FNO",
        {**SMALL, "latent_channels": 6, "num_fno_layers": 2, "num_fno_modes": 4, "padding": 3},
        [IMAGE],
    ),
    "physicsnemo FNO 3-D": (
        "physicsnemo.models.fno.FNO",
        {**SMALL, "dimension": 3, "latent_channels": 4, "num_fno_layers": 1, "num_fno_modes": 3, "padding": 2},
        [Input((1, 3, 13, 10, 8), (2, 4))],
    ),
    "physicsnemo AFNO": (
        "physicsnemo.models.afno.AFNO",
        {**SMALL, "inp_shape": [32, 24], "patch_size": [2, 2], "embed_dim": 8, "depth": 2, "num_blocks": 2},
        [IMAGE],
    ),
    "physicsnemo DiT": (
        "physicsnemo.models.dit.DiT",
        {**SMALL, "input_size": (32, 24), "patch_size": (4, 4), "hidden_size": 16, "depth": 2, "num_heads": 2},
        [IMAGE, Input((2,))],
    ),
    "physicsnemo UNet": (
        "physicsnemo.models.unet.UNet",
        {**SMALL, "model_depth": 2, "feature_map_channels": [4, 4, 8, 8]},
        [Input((1, 3, 20, 12, 8), (2, 3))],
    ),
    "physicsnemo SongUNet": (
        "physicsnemo.models.diffusion_unets.SongUNet",
        {**SMALL, "img_resolution": 32, "model_channels": 16, "channel_mult": [1, 2], "num_blocks": 1, "dropout": 0},
        [Input((2, 3, 32, 32), (2, 3)), Input((2,))],
    ),
    "physicsnemo Transolver": (
        "physicsnemo.models.transolver.Transolver",
        {"functional_dim": 2, "out_dim": 1, "embedding_dim": 3, "n_layers": 2, "n_hidden": 16, "use_te": False},
        [Input((2, 51, 2), (1, 0)), Input((2, 51, 3), (1, 0))],
    ),
    "neuraloperator FNO": (
        "neuralop.models.FNO",
        {**SMALL, "n_modes": (6, 6), "hidden_channels": 6, "n_layers": 2, "domain_padding": 0.1},
        [IMAGE],
    ),
    "timm ResNet": (
        "timm.create_model",
        {"model_name": "resnet10t", "num_classes": 5},
        [Input((2, 3, 96, 80), (2, 3))],
    ),
    "timm ViT": (
        "timm.models.VisionTransformer",
        {"img_size": (32, 24), "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5},
        [IMAGE],
    ),
}


def require(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed: `make test-models` runs these")


def run_model(name, cut):
    target, options, inputs = MODELS[name]
    module, _, attribute = target.rpartition(".")
    model = getattr(importlib.import_module(module), attribute)(**options)
    with torch.no_grad():  # layers that start at zero would hide the gradients behind them
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    if "FNO" in name or "Song" in name or "DiT" in name:  # these make float32 tensors whatever their weights are
        check(model, [Input(spec.shape, spec.dims, dtype=torch.float32) for spec in inputs], cut, relative=2e-3)
    else:
        check(model, inputs, cut)


@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("name", MODELS)
def test_runs_split(ranks, name, cut):
    require(MODELS[name][0].partition(".")[0])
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
