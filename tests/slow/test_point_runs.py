"""`train` and `predict` on points, on any mesh."""

import json

import numpy as np
import pytest
import torch
import xarray
from jobs import losses, predict, train
from numpy.testing import assert_allclose, assert_array_equal
from pool import Pool

SMALL = {
    "transolver": ["model=transolver", "model.width=8", "model.depth=1", "model.slices=4"],
    "gno": ["model=gno", "model.width=8", "model.depth=1", "model.neighbors=4"],
}
COUNTS = [23, 2, 23, 31, 31]  # the second leaves ranks empty, and has fewer points than neighbours


class Mean(torch.nn.Module):
    def __init__(self, in_channels, out_channels, dims):
        super().__init__()
        self.linear = torch.nn.Linear(in_channels + dims, out_channels)

    def forward(self, x, positions):
        return self.linear(torch.cat([x, positions - positions.mean(1, keepdim=True)], -1))


@pytest.fixture(scope="module")
def three():
    pool = Pool(3)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def one():
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clouds")
    for index, count in enumerate(COUNTS):
        positions, x = np.random.default_rng(index).random((2, count, 3)) * 50 + 300
        y = np.where(np.arange(count) == 5, np.nan, x[:, 0] - positions[:, 1])
        np.savez(folder / f"s{index}.npz", pos=positions, x=x, y=y, v=x[:, :2] * 2)
    return folder


def run(pool, command, *keys):
    output = pool.run(command, *map(str, keys))[0]
    assert "error:" not in output, output
    return output


def summary(folder):
    return json.loads((folder / "summary.json").read_text()) | {"waiting_share": 0}


@pytest.mark.parametrize("model", SMALL)
def test_any_mesh_gives_the_same_losses_and_predictions(one, three, ranks, files, tmp_path, model):
    keys = [*SMALL[model], f"data.path={files}", "data.targets=[y,v]", "train.batch_size=3", "train.epochs=2"]
    run(one, train, *keys, f"run.dir={tmp_path / 'one'}")
    run(three, train, *keys, f"run.dir={tmp_path / 'more'}", "train.steps=2")
    assert "resuming" in run(ranks, train, *keys, f"run.dir={tmp_path / 'more'}", "mesh.data=2")
    assert_allclose(losses(tmp_path / "more"), losses(tmp_path / "one"), rtol=1e-4)
    assert summary(tmp_path / "more") == pytest.approx(summary(tmp_path / "one"), rel=1e-3)

    new = tmp_path / "new"
    new.mkdir()
    given = np.load(files / "s4.npz")
    order = np.random.default_rng(0).permutation(COUNTS[4])
    np.savez(new / "a.npz", pos=given["pos"], x=given["x"])
    np.savez(new / "b.npz", points=given["pos"][order], x=given["x"][order])
    np.savez(new / "c.npz", pos=given["pos"][:2], x=given["x"][:2])
    words = [f"run.dir={tmp_path / 'one'}", f"data.path={new}", f"output={tmp_path / 'out'}"]
    run(ranks, predict, *words, "mesh.data=2")
    a, b = (np.load(tmp_path / "out" / name) for name in ("a.npz", "b.npz"))
    assert_array_equal(b["pos"], given["pos"][order])
    assert_allclose(b["v"], a["v"][order], rtol=1e-5)
    errors = np.concatenate([(a[name] - given[name]).ravel() for name in ("y", "v")])
    assert np.sqrt(np.nanmean(errors**2)) == pytest.approx(summary(tmp_path / "one")["test_rmse"], rel=1e-3)


def test_a_model_of_ones_own_with_sharded_parameters_and_micro_batches(one, ranks, files, tmp_path):
    keys = ["model._target_=test_point_runs.Mean", "data.positions=pos", f"data.path={files}", "train.epochs=2"]
    run(one, train, *keys, f"run.dir={tmp_path / 'one'}")
    more = ["mesh.data=2", "mesh.domain=[1,2]", "train.shard_parameters=true", "train.accumulate=2"]
    run(ranks, train, *keys, *more, f"run.dir={tmp_path / 'more'}")
    assert_allclose(losses(tmp_path / "more"), losses(tmp_path / "one"), rtol=1e-4)
    assert set(torch.load(tmp_path / "more" / "weights.pt")) == {"linear.weight", "linear.bias"}


def test_a_grid_as_points_is_predicted_on_its_grid(three, ranks, tmp_path):
    """Its neighbours tie, and must do so alike on both meshes."""
    values = torch.rand(5, 5, 4)
    torch.save({"x": values, "y": values * 2}, tmp_path / "grid.pt")
    keys = [f"data.path={tmp_path / 'grid.pt'}", f"run.dir={tmp_path / 'run'}"]
    assert "taken as scattered points" in run(three, train, *SMALL["gno"], *keys, "train.steps=1")
    run(ranks, predict, *keys, f"output={tmp_path / 'out.nc'}", "mesh.data=2")
    with xarray.open_dataset(tmp_path / "out.nc") as file:
        error = file.y.values[4] - 2 * values[4].numpy()
    assert np.sqrt(np.mean(error**2)) == pytest.approx(summary(tmp_path / "run")["test_rmse"], rel=1e-4)


def test_a_grid_as_points_is_downscaled_to_whole_values(three, tmp_path):
    torch.save({"y": (values := 100 + torch.rand(5, 4, 4))}, tmp_path / "grid.pt")
    keys = [f"data.path={tmp_path / 'grid.pt'}", f"run.dir={tmp_path / 'run'}"]
    run(three, train, *SMALL["transolver"], *keys, "data.positions=grid", "data.coarsen=2", "train.steps=1")
    run(three, predict, *keys, f"output={tmp_path / 'out.npz'}")
    error = np.load(tmp_path / "out.npz")["sample_4/y"] - values[4].flatten().numpy()
    assert np.sqrt(np.mean(error**2)) == pytest.approx(summary(tmp_path / "run")["test_rmse"], rel=1e-3)


def test_the_embedded_clouds_and_their_report(three, tmp_path):
    keys = ["data.pde.points=40", "data.pde.samples=3", "train.steps=1", f"run.dir={tmp_path / 'drawn'}"]
    run(three, train, *SMALL["gno"], *keys)
    page = (tmp_path / "drawn" / "report.html").read_text().replace("\n", "")
    assert page.count("<img") == 3 and "<td>0</td><td>17</td></tr><tr><td>1</td><td>16</td>" in page


def test_a_fault_that_one_rank_reads_stops_all(three, files, tmp_path):
    for index in range(2):
        np.savez(tmp_path / f"{index}.npz", pos=np.r_[np.eye(8, 2), [[np.nan, 0]]], y=np.ones(9))
    outputs = three.run(train, *SMALL["gno"], f"data.path={tmp_path}/*.npz", f"run.dir={tmp_path / 'run'}")
    assert all("on rank 2: point 8 of 0" in output for output in outputs)
    assert "use model=transolver or" in three.run(train, f"data.path={files}", f"run.dir={tmp_path / 'run'}")[0]
