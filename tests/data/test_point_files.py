"""Reading and writing files of points."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from domain_parallel import cli
from domain_parallel.data.points.cloud_loading import load_clouds
from domain_parallel.data.points.cloud_writing import PointWriter
from domain_parallel.data.points.cylinder import cylinder_arrays
from domain_parallel.errors import UserError
from domain_parallel.training.config.compose import load_config


def sample(points, seed=0):
    draw = np.random.default_rng([points, seed]).random
    return {"points": draw((points, 3)), "x": draw((points, 2)), "y": draw(points)}


def save(path, arrays):
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".npz":
        stored = {name: np.asfortranarray(v).astype(">f8") if "odd" in path.name else v for name, v in arrays.items()}
        (np.savez_compressed if "odd" in path.name else np.savez)(path, **stored)
    elif path.suffix == ".pt":
        torch.save({name: torch.tensor(values) for name, values in arrays.items()}, path)
    elif path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(arrays)
    else:
        values = {name: own for name, own in arrays.items() if name != "points"}
        values["x"] = np.pad(values["x"], [(0, 0), (0, 1)]) if path.suffix == ".vtk" else values["x"]
        pytest.importorskip("meshio").Mesh(arrays["points"], [("triangle", [[0, 1, 2]])], values).write(path)


def load(path, *keys, split=True):
    config = load_config(["model=gno", f"data.path={path}", *keys])
    return load_clouds(config.data, config.task, split)


def everything(path, *keys):
    train, test = load(path, *keys, split=False)
    return replace(train, samples=[*train.samples, *test.samples])


def read(clouds, index, *region):
    return next(clouds.read_steps([index], region or (slice(0, clouds.samples[index].points),)))


@pytest.mark.parametrize("suffix", [".npz", "odd.npz", ".pt", ".h5", ".vtu", ".vtk"])
def test_any_rows_of_any_format(tmp_path, suffix):
    counts = {"car2": 9, "car10": 30, "car1": 20}
    for name, count in counts.items():
        save(tmp_path / "é [1]" / f"{name}{suffix}", sample(count))
    (tmp_path / "é [1]" / "notes.txt").write_text("no sample")
    for path in (tmp_path / "é [1]", tmp_path / "é [1]" / "car*"):
        clouds = everything(path)
        assert [cloud.points for cloud in clouds.samples] == [20, 9, 30]
        for index, rows in enumerate([slice(0, 20), slice(4, 4), slice(11, 23)]):
            arrays, block = sample(clouds.samples[index].points), read(clouds, index, rows)
            assert_array_equal(block.input[0, :2].T, arrays["x"][rows])
            assert_array_equal(block.input[0, -3:].T, arrays["points"][rows])
            assert_array_equal(block.target[0, 0], arrays["y"][rows])


@pytest.mark.parametrize("suffix", [".npz", "odd.npz", ".pt", ".h5"])
def test_a_rank_holds_only_its_rows(tmp_path, suffix):
    save(tmp_path / f"a{suffix}", {"points": np.ones((400_000, 3)), "y": np.ones(400_000)})
    clouds = everything(tmp_path)
    tracemalloc.start()
    read(clouds, 0, slice(390_000, 395_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * 4 * 8 / 8


@pytest.mark.parametrize("suffix", [".npz", "odd.npz", ".h5"])
@pytest.mark.parametrize("shared", [False, True])
def test_one_file_with_an_axis_of_samples(tmp_path, suffix, shared):
    arrays = {name: np.stack([sample(20, seed)[name] for seed in range(4)]) for name in ("points", "x", "y")}
    points = arrays["points"][0] if shared else arrays["points"]
    save(tmp_path / f"all{suffix}", arrays | {"points": points, "speed": np.arange(4.0)})
    clouds = everything(tmp_path / f"all{suffix}", "data.inputs=[speed,x]")
    block = read(clouds, 2, slice(5, 9))
    expected = np.c_[[2] * 4, arrays["x"][2, 5:9], arrays["points"][0 if shared else 2, 5:9]]
    assert len(clouds) == 4
    assert_array_equal(block.input[0].T, expected)


def test_coordinates_by_themselves_and_scalars(tmp_path):
    save(tmp_path / "a.npz", {"x": np.arange(5), "y": np.ones(5), "angle": np.array(7.0), "p": np.ones((5, 2, 2))})
    block = read(everything(tmp_path, "data.positions=[x,y]", "data.inputs=angle"), 0, slice(1, 3))
    assert block.input.tolist() == [[[7, 7], [1, 2], [1, 1]]] and block.target.shape == (1, 4, 2)


@pytest.mark.parametrize(
    ("second", "keys", "message"),
    [
        (
            {},
            ["data.targets=p"],
            r"no array 'p'. Check data.inputs and data.targets.*\n.*a.npz holds: points \(20, 3\), x",
        ),
        ({}, ["data.positions=q"], "no array 'q'. Check data.positions"),
        ({}, ["data.inputs=y", "data.targets=y"], "both given and predicted"),
        ({}, ["data.axes=nx"], "data.axes is for fields on a grid"),
        ({}, ["task=forecast"], "needs at least 5 frames"),
        ({"x": np.ones((19, 2))}, [], r"x \(19, 2\) does not fit the 20 points of points.*\n.*b.npz"),
        ({"x": np.ones((20, 3))}, [], r"has 3 channel\(s\), but 2"),
        ({"y": np.array(1.0)}, [], "no value for each point"),
        ({"points": np.ones((3, 20))}, [], r"must be \(points, dims\)"),
        ({"points": np.ones((20, 2))}, [], "have 2 coordinates"),
        ({"points": np.ones((0, 3))}, [], "points is empty"),
        ({"y": np.array([{}] * 20)}, [], "no array 'y'"),
        ({"points": np.r_[np.ones((19, 3)), [[0, np.inf, 0]]]}, [], "point 19 of b in .* no finite position"),
    ],
)
def test_faults_are_named(tmp_path, second, keys, message):
    save(tmp_path / "a.npz", sample(20))
    save(tmp_path / "b.npz", sample(20) | second)
    with pytest.raises(UserError, match=message):
        read(everything(tmp_path, *keys), 1, slice(10, 20))


def test_points_of_another_name_are_not_taken_for_a_grid(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.npz", {name: np.ones((20, 3)) for name in ("place", "x", "y")})
    with pytest.raises(UserError, match=r"data.positions=grid.\n.* holds: place \(20, 3\)"):
        load(tmp_path / "*.npz")


@pytest.mark.parametrize("suffix", [".npz", ".pt", ".h5", ".vtu", ".vtk"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    save(path := tmp_path / f"a{suffix}", sample(200))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(UserError, match=f"cannot read .*a{suffix}"):
        load(tmp_path)


def test_a_grid_as_points(tmp_path):
    values = torch.rand(5, 6, 4)
    torch.save({"x": values, "y": -values}, tmp_path / "grid.pt")
    for keys in ([], ["data.positions=grid"]):
        block = read(everything(tmp_path / "grid.pt", *keys), 1, slice(4, 5), slice(0, 4))
        expected = [values[1, 4].tolist(), [4 / 6] * 4, [0, 0.25, 0.5, 0.75]]
        assert block.input[0, :, 0].tolist() == expected
    with pytest.raises(UserError, match="as a grid: .*typo.pt does not exist"):
        load(tmp_path / "grid.pt", f"data.test_path={tmp_path / 'typo.pt'}")


def test_inspect_finds_points(tmp_path, capsys):
    for count in (20, 1200):
        save(tmp_path / f"{count}.npz", sample(count) | {"spare": np.ones(3)})
    assert cli.main(["inspect", str(tmp_path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "inputs x (2 channels) targets y not used spare points 20 to 1,200 in a sample" in shown
    assert cli.main(["inspect", str(tmp_path), "data.targets=p"]) == 1


def written(output, clouds):
    with PointWriter(output, clouds) as writer:
        for index in range(len(clouds)):
            block = read(clouds, index)
            writer.write(index, block.input[0, -3:], block.target[0])


@pytest.mark.parametrize(
    "output", ["out", "o/*.npz", "o/*.h5", "o/*.vtu", "o/*.vtp", "o/*.vtk", "o.npz", "o.pt", "o.h5", "o.nc"]
)
def test_what_is_written_reads_back(tmp_path, output):
    pytest.importorskip("meshio"), pytest.importorskip("h5py")
    for run, count in enumerate((20, 30, 5)):
        save(tmp_path / f"run{run}" / "wing.pt", sample(count))
    clouds, _ = load(tmp_path / "*" / "wing.pt")
    written(tmp_path / output, clouds)
    if output == "o.nc":
        with xarray.open_dataset(tmp_path / output) as file:
            assert file.sample.values.tolist() == ["run0_wing", "run1_wing"]
            assert file.point_count.values.tolist() == [20, 30]
            assert_array_equal(file.points[20:], sample(30)["points"])
            assert_allclose(file.y[20:], sample(30)["y"], rtol=1e-6)
    else:
        found = everything(tmp_path / output)
        assert [cloud.name for cloud in found.samples] == ["run0_wing", "run1_wing"]
        assert_array_equal(read(found, 1).input[0, -3:].T, sample(30)["points"])
        assert_allclose(read(found, 1).target[0, 0], sample(30)["y"], rtol=1e-6)
    with pytest.raises(UserError, match="already exists"):
        written(tmp_path / output, clouds)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("output", ["o.npz", "o.h5", "o.pt", "o.zarr", "*.nc"])
def test_an_interrupted_output_leaves_nothing(tmp_path, output):
    for name in "ab":
        save(tmp_path / "in" / f"{name}.npz", sample(20))
    clouds = everything(tmp_path / "in")
    with pytest.raises(KeyboardInterrupt), PointWriter(tmp_path / "out" / output, clouds) as writer:
        writer.write(0, np.ones((3, 20)), np.ones((1, 20)))
        raise KeyboardInterrupt
    assert not list((tmp_path / "out").iterdir())


def test_values_of_cells_and_names_that_are_markup(tmp_path):
    meshio = pytest.importorskip("meshio")
    points, cells = sample(5)["points"], [("triangle", [[0, 1, 2], [1, 2, 3]]), ("quad", [[0, 1, 3, 4]])]
    meshio.Mesh(points, cells, cell_data={"&lt;p&amp;": [[1.0, 2], [3.0]]}).write(tmp_path / "a.vtu")
    clouds, _ = load(tmp_path, "data.positions=cell_centers", "data.targets='<p&'", split=False)
    assert_allclose(read(clouds, 0).input[0, :, 2], points[[0, 1, 3, 4]].mean(0))
    written(tmp_path / "out.vtu", clouds)
    mesh = meshio.read(tmp_path / "out.vtu")
    assert [block.tolist() for block in mesh.cell_data["<p&"]] == [[1, 2], [3]]
    assert [block.tolist() for block in mesh.cell_data["true_<p&"]] == [[1, 2], [3]]
    assert mesh.cells[1].data.tolist() == cells[1][1]


def test_the_embedded_flow_has_no_source_and_follows_the_wall():
    arrays = {name: array.read((slice(None),)) for name, array in cylinder_arrays(3, 200_000).items()}
    wall = arrays["distance"] < 1e-4
    assert np.abs((arrays["velocity"] * arrays["normal"]).sum(1)[wall]).max() < 0.01 and wall.sum() > 10
    assert_allclose([arrays["pressure"].min(), arrays["pressure"].max()], [-3, 1], atol=0.03)
    assert arrays["positions"].min() >= 0 and arrays["positions"].max() <= 1
    near = np.argsort(np.linalg.norm(arrays["positions"] - arrays["positions"][500], axis=1))[:12]
    (ux, vx), (uy, vy), _ = np.linalg.lstsq(np.c_[arrays["positions"][near], np.ones(12)], arrays["velocity"][near])[0]
    assert abs(ux + vy) + abs(uy - vx) < 0.05 * (abs(ux) + abs(uy))
