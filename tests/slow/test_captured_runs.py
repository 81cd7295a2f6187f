"""The command replays its steps, and that changes no bit of a run."""

import pytest
import torch
import xarray
from data_files import weather
from jobs import TINY, losses, predict, summary, train
from test_capture import replays
from test_tasks import GLOBE, RUNS, opened

POINTS = ["model=transolver", "model.width=8", "model.depth=1", "model.slices=4", "data.positions=grid"]
KEYS = {
    "regression": ["mesh.domain=4", "train.accumulate=2", "train.precision=bf16"],
    "forecast": ["mesh.domain=[2,2]", "train.ema=0.5"],
    "downscaling": ["mesh.data=2", "train.activation_checkpointing=true"],
    "ensemble": ["mesh.domain=4"],
}


def counted(command, *keys):
    with replays() as count:
        return command(*keys), len(count)


@pytest.mark.parametrize("name", [*KEYS, "points"])
def test_capture_changes_no_loss_score_or_prediction(ranks, tmp_path, name):
    weather(15).to_netcdf(path := tmp_path / "weather.nc")
    keys = [*RUNS[name], *GLOBE[:2], *KEYS[name]] if name in KEYS else [*POINTS, "data.inputs=u", "data.targets=sst"]
    keys += [f"data.path={path}", "train.steps=7", "train.batch_size=2"]
    for capture in ("true", "false"):
        folder, switch = tmp_path / capture, f"train.capture={capture}"
        printed, count = ranks.run(counted, train, *keys, switch, f"run.dir={folder}")[0]
        assert "test RMSE" in printed and "warning" not in printed, printed
        assert count >= 3 if capture == "true" else not count
        printed, count = ranks.run(counted, predict, f"run.dir={folder}", f"data.path={path}", f"output={folder}.nc")[0]
        assert "\noutput " in printed and "warning" not in printed, printed
        assert count >= 3 if capture == "true" else not count
    assert losses(tmp_path / "true") == losses(tmp_path / "false")
    assert summary(tmp_path / "true") == summary(tmp_path / "false")
    xarray.testing.assert_equal(opened(tmp_path / "true.nc"), opened(tmp_path / "false.nc"))


class Scaled(torch.nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x):
        return super().forward(x) / x.abs().max().item()


def test_the_first_rank_names_the_line_that_keeps_a_model_eager(ranks, tmp_path):
    keys = (
        *TINY,
        "model._target_=test_captured_runs.Scaled",
        "train.steps=4",
        "train.batch_size=1",
        f"run.dir={tmp_path}",
    )
    first, *others = ranks.run(train, *keys)
    assert first.count("without capture") == 1 and "x.abs().max().item()" in first and "test RMSE" in first, first
    assert others == [""] * 3
