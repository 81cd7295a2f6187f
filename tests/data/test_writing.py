"""Examples without targets, and predictions written slab by slab and read back by xarray."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import torch
import xarray
from data_files import keys, load, numbers, weather, whole
from harness import mesh_of
from numpy.testing import assert_array_equal

from domain_parallel.data.loading import load_unlabelled
from domain_parallel.data.outline import outline_of
from domain_parallel.data.slabs import Slabs
from domain_parallel.data.writing import PredictionWriter
from domain_parallel.errors import UserError
from domain_parallel.runtime import job


def remembered(examples):
    return json.loads(json.dumps(outline_of(examples), allow_nan=False))


def write_all(output, examples, mesh, predict, members=None):
    slabs = Slabs(mesh_of(**mesh))
    with PredictionWriter(output, examples, slabs, members) as writer:
        for start in range(0, len(examples), 3):
            indices = range(len(examples))[start : start + 3]
            blocks = examples.read_steps(indices[slabs.rows(len(indices))], slabs.region(examples.grid))
            for step, block in enumerate(blocks):
                for member in range(members or 1):
                    writer.write(indices, predict(block) + 100 * member + 10 * step, member, step)
        assert job.rank() or not os.path.exists(output)


def _write_truth(path, output, mesh):
    write_all(output, load(path, 2), mesh, lambda block: block.target + block.offset)


@pytest.mark.parametrize(
    ("name", "mesh"), [("é [1].nc", {"domain": 4}), ("a.zarr", {"domain": (2, 2)}), ("a.nc", {"domain": 2, "data": 2})]
)
def test_the_truth_is_written_as_the_input_has_it(ranks, tmp_path, name, mesh):
    data = weather(6).isel(latitude=[2, 1, 0]).transpose("time", "longitude", "latitude", "level").drop_vars("height")
    data = data.assign_coords(cell=(("longitude", "latitude"), numbers(7, 3)), crs=((), 0, {"earth_radius": 6e6}))
    data.sst.attrs["grid_mapping"] = "crs"
    if name != "a.nc":
        data["level"] = ["low", "élevé"]
    packing = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -999}
    data.to_netcdf(tmp_path / "in.nc", encoding={"sst": packing})
    ranks.run(_write_truth, tmp_path / "in.nc", tmp_path / "out" / name, mesh)
    expected = xarray.load_dataset(tmp_path / "in.nc").isel(time=slice(2, None))
    engine = "zarr" if name.endswith("zarr") else None
    xarray.testing.assert_identical(xarray.load_dataset(tmp_path / "out" / name, engine=engine), expected)
    assert os.listdir(tmp_path / "out") == [name]


def _write_ensemble(path, output, outline, every_window):
    examples = load_unlabelled(*keys(path, 2), outline, steps=3, every_window=every_window)
    write_all(output, examples, {"domain": 4}, lambda block: block.offset, members=2)


@pytest.mark.parametrize(("name", "every_window"), [("a.nc", True), ("a.zarr", False)])
def test_an_ensemble_forecast_from_a_new_file(ranks, tmp_path, name, every_window):
    weather().to_netcdf(tmp_path / "old.nc")
    (new := weather(3)).to_netcdf(tmp_path / "new.nc")
    outline = remembered(load(tmp_path / "old.nc", 2, inputs=["u", "height"]))
    ranks.run(_write_ensemble, tmp_path / "new.nc", tmp_path / name, outline, every_window)
    written = xarray.load_dataset(tmp_path / name, decode_times=False, engine=None if every_window else "zarr")
    latest = new.u[1 if every_window else 2 :]
    assert written.u.dims == ("member", "lead_time", *new.u.dims) and list(written.data_vars) == ["u"]
    assert_array_equal(written.u, [[latest + 100 * member + 10 * step for step in range(3)] for member in range(2)])
    xarray.testing.assert_identical(written.time, latest.time)
    assert (written.lead_time.values.tolist(), written.lead_time.units) == ([24, 48, 72], "hours")


def _write_inputs(path, output, outline, history=0):
    examples = load_unlabelled(*keys(path, history), outline)
    write_all(output, examples, {"domain": 2, "data": 2}, lambda block: block.input[:, [0, 0]] * [[[1]], [[2]]])


def test_a_regression_needs_only_the_inputs_and_names_its_outputs_as_in_training(ranks, tmp_path):
    weather().to_netcdf(tmp_path / "old.nc")
    (new := weather(4)[["sst"]].isel(latitude=[3, 2, 0]).transpose("time", "longitude", ...)).to_netcdf(
        tmp_path / "new.nc"
    )
    outline = remembered(load(tmp_path / "old.nc", inputs=["sst"], targets=["u"]))
    ranks.run(_write_inputs, tmp_path / "new.nc", tmp_path / "a.nc", outline)
    written = xarray.load_dataset(tmp_path / "a.nc", decode_times=False).u
    assert written.attrs == weather().u.attrs and written.level.units == "hPa"
    xarray.testing.assert_equal(written.sel(level=850, drop=True), 2 * new.sst)


def test_nameless_arrays_get_names_and_a_next_frame_its_date(ranks, tmp_path):
    torch.save({"x": torch.ones(5, 4, 6), "y": torch.ones(5, 2, 4, 6)}, tmp_path / "old.pt")
    np.save(tmp_path / "new.npy", x := numbers(4, 3, 9))
    ranks.run(_write_inputs, tmp_path / "new.npy", tmp_path / "a.nc", remembered(load(tmp_path / "old.pt")))
    written = xarray.load_dataset(tmp_path / "a.nc").y
    assert written.dims == ("sample", "channel", "grid_x", "grid_y")
    assert_array_equal(written, np.stack([x, 2 * x], 1))

    weather(6)[["u"]].to_netcdf(tmp_path / "u.nc")
    ranks.run(_write_inputs, tmp_path / "u.nc", tmp_path / "b.nc", remembered(load(tmp_path / "u.nc", 2)), 2)
    assert [str(time) for time in xarray.load_dataset(tmp_path / "b.nc").time.values] == ["2001-03-01 00:00:00"]


def test_examples_without_targets_have_the_inputs_of_those_with(tmp_path):
    weather().to_netcdf(path := tmp_path / "a.nc")
    for history, data in [(3, {"inputs": ["sst", "height"]}), (0, {"coarsen": 2})]:
        known = load(path, history, **data)
        unknown = whole(load_unlabelled(*keys(path, history, **data), remembered(known), every_window=True))
        assert_array_equal(unknown.input[: len(known)], whole(known).input)
        assert len(unknown.input) == len(known) + bool(history) and np.isnan(unknown.target).all()
    weather(2).to_netcdf(tmp_path / "short.nc")
    with pytest.raises(UserError, match="starts from 3 frames"):
        load_unlabelled(*keys(tmp_path / "short.nc", 3), remembered(load(path, 3)))


def _failures(folder):
    examples, slabs = load(folder / "in.nc", 2), Slabs(mesh_of(4))
    slab = examples.read([0], slabs.region(examples.grid)).target
    for name, message in {"in.nc": "already exists", "a.csv": ".nc or .zarr", "in.nc/a.nc": "cannot write"}.items():
        with pytest.raises(UserError, match=message), PredictionWriter(folder / name, examples, slabs):
            pytest.fail("the output was opened")
    writer = PredictionWriter(folder / "a.nc", examples, slabs)
    with pytest.raises(UserError, match="cannot write .*a.nc"), writer:
        if job.rank() == 0:
            writer.opened.close()
        writer.write([0], slab)
    with pytest.raises(KeyboardInterrupt), PredictionWriter(folder / "a.zarr", examples, slabs) as writer:
        writer.write([0], slab)
        raise KeyboardInterrupt


def test_a_failure_reaches_all_ranks_and_leaves_nothing(ranks, tmp_path):
    weather().to_netcdf(tmp_path / "in.nc")
    before = (tmp_path / "in.nc").read_bytes()
    ranks.run(_failures, tmp_path)
    assert os.listdir(tmp_path) == ["in.nc"] and (tmp_path / "in.nc").read_bytes() == before


def _peak_in_samples(output):
    data, task = keys(None, pde={"grid": [2047, 2048], "samples": 1})
    entry = {"axes": "nxx", "shape": [1, 2, 2], "dims": [], "stacked": False, "attrs": {}, "levels": {}}
    examples = load_unlabelled(data, task, {"inputs": [{"name": "x", **entry}], "targets": [{"name": "y", **entry}]})
    slabs = Slabs(mesh_of(4))
    slab = np.ones((1, 1, *(part.stop - part.start for part in slabs.region(examples.grid))), "f4")
    with PredictionWriter(output, examples, slabs) as writer:
        tracemalloc.start()
        tracemalloc.clear_traces()
        writer.write([0], slab)
        peak = tracemalloc.get_traced_memory()[1]
    return peak / (4 * np.prod(examples.grid))


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_no_rank_holds_a_whole_sample(traced_ranks, tmp_path, name):
    peaks = traced_ranks.run(_peak_in_samples, tmp_path / name)
    assert max(peaks) < (0.3 if name == "a.nc" else 0.9)  # one slab of four, and the chunks that zarr has in flight
    assert (xarray.load_dataset(tmp_path / name, engine="zarr" if name == "a.zarr" else None).y == 1).all()
