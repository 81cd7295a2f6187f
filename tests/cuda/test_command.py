"""`train` and `predict` on two ranks with GPUs, against the same jobs on CPUs."""

import json
import os

import machine
import pytest
import torch
import xarray
from jobs import completed, losses, succeed
from numpy.testing import assert_allclose

GRID_MODELS = {
    "fno": ["model=fno", "model.modes=3"],
    "unet": ["model=unet"],
    "dit": ["model=dit", "model.heads=2", "model.patch=2"],
}
TASKS = {
    "regression": [],
    "forecast": ["task=forecast", "task.history=2", "task.steps=2", "task.rollout=2"],
    "diffusion": ["task=diffusion", "task.members=2", "task.sampler_steps=2"],
}
RUNS = {f"{model}, {task}": GRID_MODELS[model] + TASKS[task] for model in GRID_MODELS for task in TASKS}
RUNS |= {
    "dit with a window": [*GRID_MODELS["dit"], "model.window=3", "data.pde.grid=[32,16]"],
    "transolver": ["model=transolver", "model.slices=4", "data.pde.points=50"],
    "gno": ["model=gno", "model.neighbors=4", "data.pde.points=50"],
    "sharded": ["model=unet", "train.shard_parameters=true", "train.activation_checkpointing=true", "train.ema=0.9"],
}
SMALL = ["data.pde.grid=[14,11]", "data.pde.samples=10", "model.width=8", "model.depth=1", "train.batch_size=4"]
SMALL += ["train.steps=6", "mesh.domain=2", "train.tf32=false"]


def run_on(device, folder, *keys):
    job = succeed(*SMALL, *keys, f"run.dir={folder}", DOMAIN_PARALLEL_DEVICE=device)
    assert f"2 on {device}" in job.stdout and "warn" not in job.stderr.lower(), job.stdout + job.stderr
    return folder


def rmse(folder):
    return json.loads((folder / "summary.json").read_text())["test_rmse"]


@pytest.mark.parametrize("name", RUNS)
def test_the_losses_and_scores_are_the_cpus(tmp_path, name):
    on_cpu, on_gpu = (run_on(device, tmp_path / device, *RUNS[name]) for device in ("cpu", "cuda"))
    assert_allclose(losses(on_gpu), losses(on_cpu), rtol=1e-3)
    assert_allclose(rmse(on_gpu), rmse(on_cpu), rtol=1e-3)


def test_a_forecast_on_the_cells_of_a_mesh_with_area_weights(tmp_path):
    arrays = {"pos": torch.rand(21, 2), "u": torch.randn(12, 21), "areas": torch.rand(21)}
    torch.save(arrays | {"cells": torch.arange(19)[:, None] + torch.arange(3)}, tmp_path / "mesh.pt")
    keys = "model=gno", "task=forecast", "task.steps=2", "data.area_weights=true", f"data.path={tmp_path}/mesh.pt"
    on_cpu, on_gpu = (run_on(device, tmp_path / device, *keys) for device in ("cpu", "cuda"))
    assert_allclose([*losses(on_gpu), rmse(on_gpu)], [*losses(on_cpu), rmse(on_cpu)], rtol=1e-3)


def test_a_run_moves_between_devices(tmp_path):
    xarray.Dataset({"u": (("time", "y", "x"), torch.randn(20, 14, 11).numpy())}).to_netcdf(tmp_path / "u.nc")
    keys = [*GRID_MODELS["dit"], *TASKS["forecast"], f"data.path={tmp_path}/u.nc"]
    reference = run_on("cpu", tmp_path / "reference", *keys)
    for device, steps in (("cuda", 2), ("cpu", 4), ("cuda", 6)):
        moved = run_on(device, tmp_path / "moved", *keys, f"train.steps={steps}")
    assert_allclose(losses(moved), losses(reference), rtol=1e-3)
    for device in ("cpu", "cuda"):
        words = f"run.dir={moved}", keys[-1], f"output={tmp_path}/{device}.nc", "mesh.domain=2"
        succeed(*words, command="predict", DOMAIN_PARALLEL_DEVICE=device)
    xarray.testing.assert_allclose(*(xarray.load_dataset(tmp_path / f"{d}.nc") for d in ("cpu", "cuda")), atol=1e-2)


def test_bfloat16_follows_float32(tmp_path):
    keys = RUNS["dit with a window"]
    exact, rounded = (run_on("cuda", tmp_path / kind, *keys, f"train.precision={kind}") for kind in ("fp32", "bf16"))
    assert_allclose(losses(rounded), losses(exact), rtol=3e-2)
    assert losses(rounded) != losses(exact)


class Reporting(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x):
        print("tf32", torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, flush=True)
        return super().forward(x)


@pytest.mark.parametrize("key, flags", [("null", "False True"), ("true", "True True"), ("false", "False False")])
def test_tf32_is_a_key(tmp_path, key, flags):
    keys = "model._target_=test_command.Reporting", "data.pde.samples=5", "train.steps=1", f"train.tf32={key}"
    printed = succeed(*keys, f"run.dir={tmp_path}/run").stdout
    assert {line for line in printed.splitlines() if line.startswith("tf32")} == {f"tf32 {flags}"}


def one_gpu():
    if machine.kind() == "standin":
        torch.cuda.device_count = lambda: 1


def test_more_ranks_than_gpus_fall_back_to_the_cpu_with_one_warning(tmp_path):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = completed(*SMALL, f"run.dir={tmp_path}/run", prepare=one_gpu, CUDA_VISIBLE_DEVICES=first)
    assert job.status == 0 and "2 on cpu" in job.stdout, job.stderr
    assert job.stderr.count("warning: this job runs on CPUs, because its 2 ranks have only 1 GPU") == 1
