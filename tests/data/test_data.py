"""Reading files: which values a slab holds, how axes are understood, and what is refused."""

import argparse
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from harness import mesh_of
from numpy.testing import assert_allclose, assert_array_equal

from domain_parallel.data.batches import read_batch
from domain_parallel.data.grid import pde
from domain_parallel.data.grid.examples import Examples
from domain_parallel.data.grid.fields import Field
from domain_parallel.data.grid.source import Source
from domain_parallel.data.io.arrays import LazyArray, Limit
from domain_parallel.data.io.readers import open_arrays
from domain_parallel.data.loading import load_examples
from domain_parallel.data.slabs import Slabs
from domain_parallel.data.statistics import compute_statistics
from domain_parallel.errors import UserError
from domain_parallel.training.config.compose import load_config


def values(*shape):
    return np.random.default_rng(math.prod(shape)).normal(size=shape)


def load(*overrides):
    config = load_config(overrides)
    return load_examples(config.data, config.task)


def whole(examples):
    return examples.read(range(len(examples)), tuple(slice(0, n) for n in examples.grid))


def source(axes=None, **shapes):
    arrays = {name: LazyArray(shape, values(*shape).__getitem__) for name, shape in shapes.items()}
    return Source(Path("file.pt"), arrays, axes)


def write_netcdf(path, series, dims=("time", "lat", "lon"), **options):
    xarray.Dataset({"u": (("time", "lat", "lon"), series)}).transpose(*dims).to_netcdf(path, **options)


def write_npy(path, series):
    np.save(path, series)


WRITERS = {
    "plain.npy": write_npy,
    "fortran big-endian.npy": lambda path, series: np.save(path, np.asfortranarray(series.astype(">f8"))),
    "tensor.pt": lambda path, series: torch.save(torch.tensor(series), path),
    "dict.pt": lambda path, series: torch.save({"u": torch.tensor(series).bfloat16(), "nu": torch.ones(())}, path),
    "données [1].nc": write_netcdf,
    "lon first.nc": lambda path, series: write_netcdf(path, series, ("time", "lon", "lat")),
    "time last.nc": lambda path, series: write_netcdf(path, series, ("lat", "lon", "time")),
    "packed.nc": lambda path, series: write_netcdf(
        path,
        series,
        format="NETCDF3_CLASSIC",
        encoding={"u": {"dtype": "int16", "scale_factor": -0.25, "add_offset": 3.0, "_FillValue": -32767}},
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_slab(tmp_path, name):
    series = (values(10, 5, 7) * 8).round() / 4
    series[3, 2, 4] = np.nan
    WRITERS[name](tmp_path / name, series)
    train, _ = load("task=forecast", "task.history=2", f"data.path={tmp_path / name}")
    slab, part = train.read([3, 0], (slice(1, 4), slice(2, 7))), series[:, 1:4, 2:7]
    assert_array_equal(slab.input, [[part[t - 1], part[t - 1] - part[t - 2]] for t in (5, 2)])
    assert_array_equal(slab.target, [[part[t] - part[t - 1]] for t in (5, 2)])
    assert_array_equal(slab.offset, [[part[t - 1]] for t in (5, 2)])


def test_variables_and_levels_become_channels(tmp_path):
    u, v, dims = values(5, 3, 4, 6), values(5, 3, 4, 6) + 9, ("valid_time", "level", "latitude", "longitude")
    others = {"height": (dims[2:], values(4, 6)), "crs": ((), 0)}
    xarray.Dataset({"u": (dims, u), "v": (dims, v), **others}).to_netcdf(tmp_path / "a.nc")
    series, _ = load("task=forecast", "task.history=1", f"data.path={tmp_path}/a.nc")
    assert_array_equal(whole(series).input, np.concatenate([u, v], axis=1)[:3])
    _, pairs = load("data.inputs=[v,u]", "data.targets=v", f"data.path={tmp_path}/a.nc")
    assert_array_equal(whole(pairs).input, np.concatenate([v, u], axis=1)[4:])
    assert_array_equal(whole(pairs).target, v[4:])


def test_a_folder_of_npy_files_is_one_data_set(tmp_path):
    x, y = values(10, 6) > 0, values(10, 2, 6)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    train, test = load(f"data.path={tmp_path}")
    assert_array_equal(whole(train).input, x[:8, None])
    assert_array_equal(whole(test).target, y[8:])


@pytest.mark.parametrize(
    ("x", "y", "stated", "expected"),
    [
        ((9, 16), (9, 17, 16), None, ("nx", "ncx")),
        ((9, 8, 7), (9, 8, 7), None, ("nxx", "nxx")),
        ((9, 1, 7), (9, 1, 7), None, ("ncx", "ncx")),
        ((9, 6, 8, 7), (9, 1, 8, 7), None, ("ncxx", "ncxx")),
        ((9, 3, 8, 7), (9, 3, 8, 7), None, ("ncxx", "ncxx")),
        ((9, 6, 8, 7), (9, 6, 8, 7), None, ("nxxx", "nxxx")),
        ((9, 6, 6, 8, 7), (9, 6, 6, 8, 7), None, ("ncxxx", "ncxxx")),
        ((9, 8, 7, 3), (9, 8, 7, 1), "nxyc", ("nxxc", "nxxc")),
        ((9, 8, 3), (9, 8), {"x": "nxc", "y": "nx"}, ("nxc", "nx")),
    ],
)
def test_axes_of_regression_arrays(x, y, stated, expected):
    (given,), (wanted,) = source(stated, x=x, y=y).regression_fields([], [])
    assert (given.axes, wanted.axes) == expected


@pytest.mark.parametrize(
    ("shapes", "stated", "expected"),
    [
        ({"u": (9, 16)}, None, "tx"),
        ({"u": (9, 2, 16)}, None, "txx"),
        ({"u": (9, 2, 8, 7)}, None, "tcxx"),
        ({"u": (9, 6, 8, 7)}, "txyz", "txxx"),
        ({"x": (9, 16), "y": (9, 17, 16), "viscosity": (1, 1)}, None, "ntx"),
    ],
)
def test_axes_of_series(shapes, stated, expected):
    assert [field.axes for field in source(stated, **shapes).forecast_fields([])] == [expected]


@pytest.mark.parametrize(
    ("task", "shapes", "stated", "message"),
    [
        ("regression", {"a": (9, 8), "u": (9, 8)}, None, r"data.inputs and data.targets(?s:.*)a \(9, 8\), u \(9, 8\)"),
        ("regression", {"x": (9, 8, 8), "y": (9, 6, 6)}, None, "not clear. Set data.axes"),
        ("regression", {"x": (9, 8), "y": (7, 8)}, None, "do not fit together"),
        ("regression", {"x": (9, 8), "y": (9, 8)}, "nxy", "'nxy' does not fit x"),
        ("regression", {"x": (9, 8), "y": (9, 8)}, {"z": "nx"}, "no such field"),
        ("forecast", {"x": (9, 8), "y": (9, 8)}, None, "Name them with data.inputs"),
        ("forecast", {"u": (9, 6, 8, 7)}, None, "not clear. Set data.axes"),
        ("forecast", {"u": (9, 8)}, "nx", "needs a time axis"),
    ],
)
def test_unclear_arrays_are_refused_with_the_key_to_set(task, shapes, stated, message):
    arrays = source(stated, **shapes)
    with pytest.raises(UserError, match=message):
        arrays.forecast_fields([]) if task == "forecast" else arrays.regression_fields([], [])


@pytest.mark.parametrize("name", ["plain.npy", "tensor.pt", "time last.nc"])
def test_a_truncated_file_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name, values(30, 20, 20))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:20000])
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        open_arrays(tmp_path / name, Limit())


def test_pickled_objects_are_never_loaded(tmp_path):
    torch.save({"x": torch.ones(3, 3), "options": argparse.Namespace()}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([[{}]]))
    with pytest.raises(UserError, match="more than plain tensors"):
        open_arrays(tmp_path / "a.pt", Limit())
    with pytest.raises(UserError, match="Python objects"):
        open_arrays(tmp_path / "a.npy", Limit())


def test_the_last_fifth_is_held_out():
    fields = source(u=(20, 5)).forecast_fields([])
    assert [part.times for part in Examples.of(fields, fields, 3).split()] == [range(3, 16), range(16, 20)]
    with pytest.raises(UserError, match="too short"):
        Examples.of(fields, fields, 16).split()
    with pytest.raises(UserError, match="at least 21 frames"):
        Examples.of(fields, fields, 20)
    fields = source("ntx", u=(10, 6, 5)).forecast_fields([])
    assert [part.samples for part in Examples.of(fields, fields, 3).split()] == [range(8), range(8, 10)]


def test_a_test_file_may_have_another_resolution_but_not_other_channels(tmp_path):
    for name, shape in {"train": (5, 6, 6, 6), "coarse": (2, 3, 3, 3), "flat": (2, 6, 6)}.items():
        torch.save({"x": torch.ones(shape), "y": torch.ones(shape)}, tmp_path / f"{name}.pt")
    train, test = load(f"data.path={tmp_path}/train.pt", f"data.test_path={tmp_path}/coarse.pt")
    assert (len(train), len(test), test.grid) == (5, 2, (3, 3, 3))
    with pytest.raises(UserError, match="does not fit the training field"):
        load(f"data.path={tmp_path}/train.pt", f"data.test_path={tmp_path}/flat.pt")


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_embedded_data_solves_its_equation(dims):
    h, point = 1e-4, np.array([0.3, 0.8, 0.55])[:dims]

    def u(time, shift):
        return pde.solve(7, time, (point + shift)[:, None]).item()

    rate = (u(0.4 + h, 0) - u(0.4 - h, 0)) / (2 * h)
    transport = sum(
        -velocity * (u(0.4, step) - u(0.4, -step)) / (2 * h)
        + pde.VISCOSITY * (u(0.4, step) - 2 * u(0.4, 0) + u(0.4, -step)) / h**2
        for velocity, step in zip(pde.VELOCITY, h * np.eye(dims))
    )
    assert rate == pytest.approx(transport, abs=1e-5) and abs(rate) > 0.01


def test_a_slab_of_the_embedded_data_is_computed_alone_at_any_resolution():
    small = pde.pde_arrays(3, (4, 5))["u"].read((slice(None),) * 4)
    huge = pde.pde_arrays(3, (4_000_000, 5_000_000))["y"]
    assert_allclose(huge.read((slice(2, 3), slice(10**6, 10**6 + 2), slice(0, 3)))[0, 0, 0], small[2, -1, 1, 0])


def _statistics_and_reads(mesh):
    x = values(7, 3, 3, 6) * np.reshape([1, 1e-3, 0], (3, 1, 1)) + np.reshape([0, 1e5, 0.1], (3, 1, 1))
    x[2, 0, 1, 1:3] = np.nan, np.inf
    shapes = []

    def read(region):
        shapes.append(x[region].shape[2:])
        return x[region]

    fields = [Field("x", LazyArray(x.shape, read), "ncxx", Path("file.pt"))]
    examples, slabs = Examples.of(fields, fields), Slabs(mesh_of(**mesh))
    statistics = compute_statistics(examples, slabs)
    clean = np.where(np.isfinite(x), x, np.nan)
    assert_allclose(statistics.input.mean, np.nanmean(clean, axis=(0, 2, 3)), rtol=1e-12)
    assert_allclose(statistics.target.std, [*np.nanstd(clean, axis=(0, 2, 3))[:2], 1], rtol=1e-6)
    assert statistics.missing == pytest.approx(2 / x.size)

    batch = read_batch(examples, [4, 2, 0], slabs, statistics)
    expected = statistics.input.normalise(clean[[4, 2, 0]])
    assert_allclose(batch.input.full_tensor(), np.nan_to_num(expected), atol=1e-6)
    assert_array_equal(batch.weight.full_tensor(), ~np.isnan(expected))
    return set(shapes)


@pytest.mark.parametrize(
    ("mesh", "read"),
    [
        ({"domain": 4}, [{(1, 6)}] * 3 + [set()]),
        ({"domain": (2, 2)}, [{(2, 3)}] * 2 + [{(1, 3)}] * 2),
        ({"domain": 2, "data": 2}, [{(2, 6)}, {(1, 6)}] * 2),
    ],
)
def test_ranks_read_only_their_slabs_and_agree_on_statistics(ranks, mesh, read):
    assert ranks.run(_statistics_and_reads, mesh) == read
