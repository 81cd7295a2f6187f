"""Forces, area weights and forecasts on meshes, through the commands and on any device mesh."""

import re
from unittest import mock

import meshio
import numpy as np
import pandas
import pytest
import torch
import xarray
from domain_parallel.models import gno
from jobs import evaluate, losses, predict, train
from numpy.testing import assert_allclose
from test_point_runs import SMALL, one, run, summary, three  # noqa: F401

import domain_parallel as dp
from domain_parallel.data.io import vtk
from domain_parallel.training.tasks import geometries

# ruff: noqa: F811
CUBE = np.array([[x, y, z] for x in (0.0, 1) for y in (0, 1) for z in (0, 1)])
FACES = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])  # outwards
SIZES = np.array([[1, 2, 3], [2, 1, 1], [1, 1, 4], [3, 2, 1], [2, 2, 5], [1, 3, 2]]) * 1e-4


class Zero(torch.nn.Module):
    """Predicts the training mean, and so has a loss that can be worked out."""

    def __init__(self, out_channels):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(out_channels))

    def forward(self, x, positions):
        return positions[..., :1] * 0 + self.bias


class OnEdges(torch.nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, x, positions, edge_index):
        flat = super().forward(x).flatten(0, 1)
        return torch.zeros_like(flat).index_add_(0, edge_index[1], flat[edge_index[0]]).unflatten(0, x.shape[:2])


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    """The pressure 7 - x gives a force of the volume along x. The last box is inside out."""
    folder = tmp_path_factory.mktemp("boxes")
    for number, size in enumerate(SIZES):
        points, faces = CUBE * size, FACES[:, :: -1 if number == 5 else 1]
        centres = points[faces].mean(1)
        at_cells = {"cp": [7 - centres[:, 0]], "tau": [np.tile([0, 0, number + 1.0], (6, 1))]}
        meshio.Mesh(points, [("quad", faces)], {"p": 7 - points[:, 0]}, at_cells).write(folder / f"box_{number}.vtu")
    (folder / "cases.csv").write_text("run;speed\n" + "".join(f"{n};{n},5\n" for n in range(6)))
    return folder


def test_forces_and_scores_of_each_case(one, ranks, boxes, tmp_path):
    keys = [*SMALL["gno"], f"data.path={boxes}", f"data.cases={boxes / 'cases.csv'}", "data.split={test:0.5}"]
    keys += ["data.positions=cell_centers", "data.inputs=[normals,speed]", "data.targets=[cp,tau]", "train.epochs=2"]
    keys += ["data.area_weights=true", "forces.pressure=cp", "forces.shear=-tau", "forces.reference=[2,speed]"]
    run(one, train, *keys, f"run.dir={tmp_path / 'one'}")
    assert "at worst" in run(ranks, train, *keys, "mesh.data=2", f"run.dir={tmp_path / 'drawn'}")
    assert_allclose(losses(tmp_path / "drawn"), losses(tmp_path / "one"), rtol=1e-4)
    cases, alone = (pandas.read_csv(tmp_path / name / "case_scores.csv", index_col=0) for name in ("drawn", "one"))
    assert_allclose(cases.filter(regex="rmse|lift"), alone.filter(regex="rmse|lift"), rtol=1e-3)
    sizes, reference = SIZES[3:], 2 * np.arange(3.5, 6)
    areas = np.repeat(sizes.prod(1, keepdims=True) / sizes, 2, 1)
    assert_allclose(cases.true_drag, sizes.prod(1) / reference, rtol=1e-6)
    assert_allclose(cases.true_lift, -np.arange(4, 7) * areas.sum(1) / reference, rtol=1e-6)
    assert "Forces" in (tmp_path / "drawn" / "report.html").read_text()

    words = [f"run.dir={tmp_path / 'one'}", f"data.path={boxes}/box_[345].vtu"]
    assert "given by data.cases" in ranks.run(predict, *words, f"output={tmp_path / 'out'}")[0]
    words.append(f"data.cases={boxes / 'cases.csv'}")
    run(ranks, predict, *words, f"output={tmp_path / 'out'}", f"table={tmp_path / 'forces.csv'}")
    data = meshio.read(tmp_path / "out" / "box_4.vtu").cell_data
    assert_allclose(data["true_tau"][0][:, 2], 5)
    pushed = (data["cp"][0][4] - data["cp"][0][5]) * areas[1, 4]
    lifts = pandas.read_csv(tmp_path / "forces.csv").predicted_lift[1], alone.predicted_lift["box_4"]
    assert_allclose(lifts, (pushed - data["tau"][0][:, 2] @ areas[1]) / reference[1], rtol=1e-3)
    squares = np.square(data["tau"][0] - data["true_tau"][0]).mean(1)
    assert alone["rmse/tau"]["box_4"] == pytest.approx(np.average(squares, weights=areas[1]) ** 0.5, rel=1e-4)
    run(ranks, evaluate, *words, "forces.normals=inward", f"table={tmp_path / 'scores.csv'}")
    assert_allclose(pandas.read_csv(tmp_path / "scores.csv").true_drag, -alone.true_drag)


def test_the_loss_weighs_points_by_their_areas(three, tmp_path):
    draw = np.random.default_rng(0).random
    np.savez(tmp_path / "a.npz", pos=draw((20, 2)), y=(y := draw((2, 20))), size=(size := draw(20) * 1e-9))
    keys = ["model._target_=test_mesh_runs.Zero", "data.positions=pos", "loss=mse", "data.area_weights=size"]
    run(three, train, *keys, f"data.path={tmp_path / 'a.npz'}", "train.steps=1", f"run.dir={tmp_path / 'run'}")
    expected = np.average(np.square((y[0] - y[0].mean()) / y[0].std()), weights=size)
    assert_allclose(losses(tmp_path / "run"), [expected], rtol=1e-5)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"areas": np.zeros(20)}, "areas of b in .* is 0 at all points"),
        ({"normals": np.full((20, 2), np.nan)}, "b in .* has missing normals"),
        ({"normals": np.ones((20, 2))}, "b in .* is a sheet that encloses no body"),
    ],
)
def test_a_bad_test_case_is_refused_before_the_first_step(three, tmp_path, second, message):
    circle = np.c_[np.cos(angles := np.arange(20) * np.pi / 10), np.sin(angles)]
    for name, changes in (("a", {}), ("b", second)):
        np.savez(tmp_path / name, **{"pos": circle, "normals": circle, "areas": np.ones(20), "y": angles} | changes)
    keys = [*SMALL["transolver"], f"data.path={tmp_path}", "data.area_weights=true", "forces.pressure=y"]
    assert all(re.search(message, text) for text in three.run(train, *keys, f"run.dir={tmp_path / 'run'}"))
    assert not (tmp_path / "run" / "weights.pt").exists()


def counting(*words):
    """For the pool: how often a run partitions, searches and parses."""
    with (
        mock.patch.object(geometries, "partition", wraps=dp.partition) as partition,
        mock.patch.object(gno, "knn", wraps=dp.knn) as search,
        mock.patch.object(vtk, "read_mesh", wraps=vtk.read_mesh) as parse,
    ):
        output = train(*words)
    return output if "error:" in output else (partition.call_count, search.call_count, parse.call_count)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Waves on three strips, of which the first two are the same mesh."""
    folder = tmp_path_factory.mktemp("series")
    for number, (length, frames) in enumerate([(6, 5), (6, 4), (5, 6)]):
        points = np.c_[np.arange(2 * length) // 2, np.arange(2 * length) % 2, np.zeros(2 * length)] ** 1.1
        quads = np.array([[0, 2, 3, 1]]) + 2 * np.arange(length - 1)[:, None]
        for frame in range(frames):
            u = np.sin(points[:, 0] - frame / 2 + number) + points[:, 1]
            meshio.Mesh(points, [("quad", quads)], {"u": u}).write(folder / f"run{number}_{frame}.vtu")
    return folder


def test_a_fixed_geometry_is_partitioned_and_searched_once(three, series, tmp_path):
    keys = [*SMALL["gno"], f"data.path={series}/run[01]_*.vtu", "train.batch_size=3", "train.epochs=3"]
    keys += ["data.area_weights=true"]
    for partitions, searches, parses in three.run(counting, *keys, f"run.dir={tmp_path}"):
        assert (partitions, searches) == (
            1,
            1,
        ) and parses <= 2 * 9 + 3  # to open a file and for its rows; more for the first


@pytest.mark.parametrize("model", [SMALL["gno"], ["model._target_=test_mesh_runs.OnEdges", "data.positions=points"]])
def test_a_forecast_on_the_cells(one, ranks, series, tmp_path, model):
    keys = [*model, f"data.path={series}", "task=forecast", "task.history=2", "task.steps=2", "train.epochs=2"]
    assert "the cells of the mesh" in run(one, train, *keys, f"run.dir={tmp_path / 'one'}")
    run(ranks, train, *keys, "mesh.data=2", f"run.dir={tmp_path / 'more'}")
    assert_allclose(losses(tmp_path / "more"), losses(tmp_path / "one"), rtol=1e-4)
    scores = summary(tmp_path / "one")
    assert_allclose(summary(tmp_path / "more")["test_rmse_by_lead"], scores["test_rmse_by_lead"], rtol=1e-3)

    meshes = [meshio.read(series / f"run2_{frame}.vtu") for frame in range(6)]
    truth, trusted = np.array([mesh.point_data["u"] for mesh in meshes]), [own for own in model if "_target_" in own]
    words = [f"run.dir={tmp_path / 'one'}", f"data.path={series}/run2_*.vtu", "steps=2", *trusted]
    run(ranks, predict, *words, f"output={tmp_path / 'all.nc'}", "mesh.data=2")
    with xarray.open_dataset(tmp_path / "all.nc") as file:
        found = file.u.transpose("lead_time", "time", "point").values
        assert_allclose(file.x, meshes[0].points[:, 0])
    assert np.sqrt(np.mean(np.square(found[1, :3] - truth[3:]))) == pytest.approx(scores["test_rmse_by_lead"][1], 1e-3)
    assert np.sqrt(np.mean(np.square(truth[1:5] - truth[2:]))) == pytest.approx(scores["persistence_rmse"], 1e-3)

    run(ranks, predict, *words, "start=last", f"output={tmp_path / 'next'}")
    beyond = meshio.read(tmp_path / "next" / "run2_7.vtu")
    assert list(beyond.point_data) == ["u"] and beyond.cells[0].data.tolist() == meshes[0].cells[0].data.tolist()
    assert_allclose(beyond.point_data["u"], found[1, -1], atol=1e-5)
    frames = torch.tensor(np.array([np.r_[[u], meshes[0].points.T] for u in truth[4:]]))[None]
    loaded = dp.load_model(tmp_path / "one", *trusted)
    assert_allclose(loaded(frames, cells=torch.tensor(meshes[0].cells[0].data))[0, 0].detach(), found[0, -1], atol=1e-5)


def test_a_grid_is_forecast_as_points(one, three, tmp_path):
    keys = [*SMALL["transolver"], "data.positions=grid", "task=forecast", "task.steps=2", "train.steps=2"]
    keys += ["data.pde.grid=[5,4]", "data.pde.samples=2"]
    for pool, name in ((one, "one"), (three, "three")):
        run(pool, train, *keys, f"run.dir={tmp_path / name}")
    assert_allclose(losses(tmp_path / "three"), losses(tmp_path / "one"), rtol=1e-4)
    run(three, predict, f"run.dir={tmp_path / 'one'}", "steps=2", "start=last", f"output={tmp_path / 'out.nc'}")
    with xarray.open_dataset(tmp_path / "out.nc") as file:
        assert all(own.shape[-2:] == (5, 4) and np.isfinite(own).all() for own in file.data_vars.values())
