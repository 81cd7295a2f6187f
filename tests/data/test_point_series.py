"""Time series on a fixed mesh or point set, and the graph of a mesh's cells."""

from pathlib import Path

import meshio
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from test_point_files import everything, load, read, save

from domain_parallel.data.points.frames import series_among
from domain_parallel.errors import UserError

POINTS = np.c_[np.arange(20) // 2, np.arange(20) % 2, np.zeros(20)]
QUADS = np.array([[0, 2, 3, 1]]) + 2 * np.arange(9)[:, None]
FORECAST = "task=forecast", "task.history=2"


def field(frame):
    return frame**2 + POINTS[:, 0]


def write_frames(folder, frames=range(6), points=lambda frame: POINTS):
    folder.mkdir(exist_ok=True)
    for frame in frames:
        data = {"u": field(frame), "kind": POINTS[:, 1]}
        meshio.Mesh(points(frame), [("quad", QUADS)], data).write(folder / f"flow_{5 * frame}.vtu")


def write_collection(path, frames, step):
    entries = "".join(f'<DataSet timestep="{step * frame}" file="flow_{5 * frame}.vtu"/>' for frame in frames)
    path.write_text(f'<VTKFile type="Collection"><Collection>{entries}</Collection></VTKFile>')


@pytest.mark.parametrize(
    ("names", "series"),
    [
        (["r1/p_10.vtu", "r1/p_9.5.vtu", "r2/p_1.vtu"], {"r1/p.vtu": [9.5, 10], "r2/p.vtu": [1]}),
        (["v/c_100/patch0.vtu", "v/c_20/patch0.vtu"], {"v/c_/patch0.vtu": [20, 100]}),
        (["CA_-1.vtu", "CA_-8.vtu", "p-2.vtu", "p-1.vtu"], {"CA.vtu": [-8, -1], "p.vtu": [1, 2]}),
        (["Re100.1.vtu", "Re100.10.vtu", "Re100.2.vtu"], {"Re100.vtu": [1, 2, 10]}),
        (["p_10_t0.5.vtu", "p_20_t1.vtu"], {"p__t.vtu": [0.5, 1]}),
        (["s/1e-05/w_1e-05.vtp", "s/0/w_0.vtp"], {"s/w.vtp": [0, 1e-5]}),
    ],
)
def test_files_are_ordered_by_their_numbers(names, series):
    assert {str(own.name): own.numbers for own in series_among(list(map(Path, names)))} == series


@pytest.mark.parametrize("layout", ["frames", "collection", "arrays", "repeated", "samples", "npz frames"])
def test_any_layout_gives_the_same_examples(tmp_path, layout):
    u, path = np.array([field(frame) for frame in range(6)]), tmp_path
    arrays = {"points": POINTS, "u": u, "kind": POINTS[:, 1], "cells": QUADS}
    if layout in ("frames", "collection"):
        write_frames(tmp_path)
        write_collection(tmp_path / "flow.pvd", reversed(range(6)), 0.1)
        path = tmp_path / "flow.pvd" if layout == "collection" else tmp_path
    elif layout == "npz frames":
        for frame in range(6):
            save(tmp_path / f"{frame}.npz", arrays | {"u": u[frame]})
    else:
        repeated = {"points": np.array([POINTS] * 6), "cells": np.array([QUADS] * 6), "kind": POINTS[None, :, 1:2]}
        save(tmp_path / "a.npz", arrays | {"repeated": repeated, "samples": {"u": u[None]}}.get(layout, {}))
    train, test = load(path, *FORECAST, "data.inputs=u", "data.forcings=kind")
    assert (len(train), len(test)) == (2, 2)
    block = read(test, 0, slice(4, 7))
    assert_array_equal(block.input[0], np.array([u[3], u[3] - u[2], POINTS[:, 1], *POINTS.T])[:, 4:7])
    assert_array_equal(block.target[0, 0], (u[4] - u[3])[4:7])
    assert [step.target[0, 0, 0] for step in train.ahead(2).read_steps([0], (slice(0, 1),))] == [4 - 1, 9 - 1]
    assert test.samples[0].cells.edges_into(slice(1, 3)).tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 4, 5], [1] * 4 + [2] * 6]


def test_what_never_changes_is_not_forecast(tmp_path):
    write_frames(tmp_path)
    assert load(tmp_path, *FORECAST)[0].schema[2:4] == ({}, {"u": []})
    assert load(tmp_path, *FORECAST, "data.inputs=[u,kind,normals]")[0].schema.inputs == {"kind": [], "normals": [3]}


def test_cells_are_neighbours_across_their_faces(tmp_path):
    cells = [("triangle", [[0, 1, 2], [1, 2, 3], [3, 4, 5]])]
    meshio.Mesh(POINTS, cells, cell_data={"p": [[1.0, 2, 3]]}).write(tmp_path / "a.vtu")
    edges = everything(tmp_path, "data.positions=cell_centers").samples[0].cells.edges_into
    assert edges(slice(0, 3)).tolist() == [[0, 1, 0, 1, 2], [0, 0, 1, 1, 2]] and edges(slice(3, 3)).shape == (2, 0)


def test_other_files_are_thinned_to_the_step_of_training(tmp_path):
    write_frames(tmp_path, range(9))
    write_collection(tmp_path / "coarse.pvd", range(0, 9, 2), 0.1)
    write_collection(tmp_path / "fine.pvd", range(9), 0.1)
    _, test = load(tmp_path / "coarse.pvd", *FORECAST, f"data.test_path={tmp_path / 'fine.pvd'}")
    assert_allclose(read(test, 0).target[0, 0], 16 - 4)
    assert_allclose(read(load(tmp_path / "fine.pvd", *FORECAST, "data.time_step=0.2")[0], 0).target[0, 0], 16 - 4)
    with pytest.raises(UserError, match="time step of 0.1, which is no multiple of the step of 0.2"):
        load(tmp_path / "fine.pvd", *FORECAST, f"data.test_path={tmp_path / 'coarse.pvd'}")


def test_a_missing_frame_and_a_moving_mesh_are_noticed(tmp_path):
    write_frames(tmp_path, [0, 1, 2, 4, 5])
    assert "Is one missing?" in load(tmp_path, *FORECAST)[0].example(0).warnings[0]
    write_frames(tmp_path, [3], lambda frame: POINTS + 0.1)
    with pytest.raises(UserError, match="flow_0.vtu and .*flow_15.vtu move"):
        load(tmp_path, *FORECAST)


def test_files_with_times_are_ordered_by_those(tmp_path):
    for name, frame in enumerate([2, 0, 3, 1, 4]):
        save(tmp_path / f"{name}.npz", {"points": POINTS, "u": field(frame), "time": np.array(frame / 2)})
    assert_allclose(read(load(tmp_path, *FORECAST)[0], 0).target, 4 - 1)
    save(tmp_path / "5.npz", {"points": POINTS, "u": field(0), "time": np.array(0)})
    with pytest.raises(UserError, match="some have the same time"):
        load(tmp_path, *FORECAST)


def test_named_axes_are_taken_by_their_names(tmp_path):
    u = np.random.default_rng(0).random((6, 3, 20))
    fields = {"u": (("time", "layer", "node"), u), "zeta": (("node", "time"), u[:, 0].T)}
    xarray.Dataset(fields, {"x": ("node", POINTS[:, 0]), "y": ("node", POINTS[:, 1])}).to_netcdf(tmp_path / "a.nc")
    train, _ = load(tmp_path / "a.nc", *FORECAST, "data.positions=[x,y]")
    assert_allclose(read(train, 0).target[0], (u[2] - u[1])[[0, 1, 2, 0]])


@pytest.mark.parametrize("cells", [QUADS.T, np.c_[[4] * 9, QUADS], np.c_[QUADS, [-1] * 9]])
def test_a_table_of_cells_in_other_usual_layouts(tmp_path, cells):
    save(tmp_path / "a.npz", {"points": POINTS, "y": field(0), "faces": cells})
    assert everything(tmp_path).samples[0].cells.edges_into(slice(19, 20))[0].tolist() == [16, 17, 18, 19]
