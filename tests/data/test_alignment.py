"""Another file is read as the training data was, or objected to."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray
from data_files import keys, load, numbers, whole
from harness import mesh_of
from numpy.testing import assert_allclose, assert_array_equal
from test_writing import write_all

from domain_parallel.data.alignment import unusual_values
from domain_parallel.data.grid.fields import Field, units_differ
from domain_parallel.data.grid.variables import valid_times, variables_of
from domain_parallel.data.io.arrays import missing
from domain_parallel.data.loading import load_examples, load_splits, load_unlabelled
from domain_parallel.data.outline import outline_of
from domain_parallel.data.slabs import Slabs
from domain_parallel.data.statistics import compute_statistics
from domain_parallel.errors import UserError


def globe(first=0):
    coordinates = {
        "time": ("time", first + 3 * np.arange(12), {"units": "hours since 2021-01-01"}),
        "level": ("level", [250, 500, 850], {"units": "hPa"}),
        "lat": [60.0, 20, -20],
        "lon": np.arange(8) * 45.0,
    }
    return xarray.Dataset({"z": (list(coordinates), 280 + numbers(12, 3, 3, 8))}, coordinates)


def as_trained(data):
    return data.isel(time=slice(None, None, 2), level=[1, 2])


def from_180(data):
    return data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon")


def held_out(folder, other, trained=None, history=1):
    (as_trained(globe()) if trained is None else trained).to_netcdf(folder / "train.nc")
    other.to_netcdf(folder / "test.nc")
    return load_examples(*keys(folder / "train.nc", history, test_path=str(folder / "test.nc")))


ALIGNED = {
    "more levels and frames": lambda data: data,
    "frames out of phase": lambda data: xarray.concat([globe(-3 + 600).isel(time=[0]), data], "time"),
    "from 180 west": from_180,
    "westwards and south first": lambda data: from_180(data).isel(lon=slice(None, None, -1), lat=[2, 1, 0]),
    "pascals": lambda data: data.assign_coords(level=("level", data.level.values * 100, {"units": "Pa"})).isel(
        level=[2, 0, 1]
    ),
    "days": lambda data: data.assign_coords(
        time=("time", data.time.values / 24 + 1, {"units": "days since 2020-12-31"})
    ),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_other_orders_origins_and_steps_give_the_clean_files_values(tmp_path, name):
    _, test = held_out(tmp_path, ALIGNED[name](globe(600)))
    assert_array_equal(whole(test).input, as_trained(globe(600)).z[:-1])
    assert not test.warnings


def test_a_region_across_the_meridian_and_a_reversed_axis_are_aligned(tmp_path):
    region = from_180(globe()).sel(lon=slice(-90, 45))
    other = globe(600).sel(lon=[0, 45, 270, 315])
    assert_array_equal(whole(held_out(tmp_path, other, region)[1]).input, region.z[:-1])
    plane = globe().rename(lon="x", lat="y")
    _, test = held_out(tmp_path, plane.isel(x=slice(None, None, -1)), plane)
    assert_array_equal(whole(test).input, plane.z[:-1])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (globe(600).isel(lon=slice(4)), "another region .* lon runs from 0 to 135"),
        (globe(600).assign_coords(lat=[80.0, 40, 0]), "another region .* lat runs"),
        (globe(18), "2 of the 5 times .* overlap the training set"),
    ],
)
def test_what_may_be_meant_gives_a_warning(tmp_path, other, message):
    with pytest.raises(UserError, match=message):
        raise UserError(*held_out(tmp_path, other)[1].warnings)


@pytest.mark.parametrize(
    ("trained", "other", "message"),
    [
        (None, globe().isel(time=slice(None, None, 4)), "needs a time step of 6 h.* 12 h apart"),
        (None, globe().isel(level=[0, 1]), "z250, z500, and not z500, z850"),
        (globe().sel(level=500), globe().sel(level=850), "the level, 850 and 500"),
    ],
)
def test_what_cannot_be_aligned_is_refused(tmp_path, trained, other, message):
    with pytest.raises(UserError, match=message):
        held_out(tmp_path, other, trained)


def test_a_single_level_is_found_among_several(tmp_path):
    _, test = held_out(tmp_path, globe(600), globe().sel(level=500))
    assert_array_equal(whole(test).input[:, 0], globe().z[:-1, 1])


def _warnings(folder):
    (train, test), slabs = (
        load_examples(*keys(folder / "train.nc", 1, test_path=str(folder / "test.nc"))),
        Slabs(mesh_of((2, 2))),
    )
    return list(unusual_values(test, slabs, compute_statistics(train, slabs)))


@pytest.mark.parametrize(
    ("scale", "shift", "count"), [(1, 3, 0), (1, -273.15, 2), (50, -49 * 280, 2), (1e-3, 279.72, 2)]
)
def test_other_units_that_no_file_states_give_a_warning(ranks, tmp_path, scale, shift, count):
    held_out(tmp_path, globe(600) * scale + shift)
    assert [len(found) for found in ranks.run(_warnings, tmp_path)] == [count] * 4


def _persist(path, output, outline, start):
    examples = load_unlabelled(*keys(path, 1), outline, steps=3, start=start)
    write_all(output, examples, {"domain": (2, 2)}, lambda block: block.offset)


@pytest.mark.parametrize(("frames", "start"), [(slice(None), "2021-01-26T09"), ([3], None)])
def test_a_forecast_is_written_in_its_files_order_with_the_models_valid_times(ranks, tmp_path, frames, start):
    as_trained(globe()).to_netcdf(tmp_path / "train.nc")
    outline = json.loads(json.dumps(outline_of(load(tmp_path / "train.nc", 1))))
    new = ALIGNED["westwards and south first"](globe(600))
    new.isel(time=frames).rename(time="valid_time").to_netcdf(tmp_path / "new.nc")
    ranks.run(_persist, tmp_path / "new.nc", tmp_path / "out.nc", outline, start)
    found = xarray.load_dataset(tmp_path / "out.nc", decode_times=False)
    xarray.testing.assert_equal(
        found.z.isel(lead_time=0, drop=True).drop_vars("valid_time"), new.z.isel(time=[3], level=[1, 2])
    )
    assert found.valid_time.values.tolist() == [[615], [621], [627]] and found.lead_time.values.tolist() == [6, 12, 18]


def test_a_coarse_data_set_is_interpolated_to_the_targets_dates_and_grid(tmp_path):
    low = from_180(globe().assign(wind=globe().z.isel(level=0, drop=True) - 280)).isel(lat=[2, 1, 0])
    fine = (
        globe()
        .isel(time=[3, 5, 6], level=[1])
        .interp(lat=[55.0, 40, 5], lon=[10.0, 170, 200])
        .assign_coords(lon=[10.0, 170, 340])
    )
    fine = fine.assign(height=(("lat", "lon"), numbers(3, 3)))
    for name, data in {"low": low, "fine": fine, "new_low": low.isel(time=[5]), "new_height": fine[["height"]]}.items():
        data.to_netcdf(tmp_path / f"{name}.nc")
    options = {"inputs": ["height", "wind"], "targets": ["z"]}
    examples = load(tmp_path / "fine.nc", coarse_path=str(tmp_path / "low.nc"), **options)
    wrapped = xarray.concat([low, low.isel(lon=[0]).assign_coords(lon=[180.0])], "lon")
    expected = wrapped.sel(time=fine.time, level=500).interp(lat=fine.lat, lon=[10, 170, -20])
    block = whole(examples)
    assert_allclose(block.input, np.stack([expected.z, expected.wind, [fine.height] * 3], 1))
    assert_allclose(block.target[:, 0], fine.z[:, 0].values - expected.z.values, atol=1e-9)
    new = load_unlabelled(*keys(tmp_path / "new_*.nc"), json.loads(json.dumps(outline_of(examples))))
    assert_array_equal(whole(new).input, block.input[1:2])
    low.isel(lat=[0, 1]).assign_coords(lat=[-20, -10]).to_netcdf(tmp_path / "south.nc")
    with pytest.raises(UserError, match="does not cover 55 to 5"):
        load(tmp_path / "fine.nc", coarse_path=str(tmp_path / "south.nc"), **options)


def test_nameless_coarse_arrays_fill_the_same_box(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=(x := numbers(4, 3, 5)), y=numbers(4, 9, 10))
    expected = torch.nn.functional.interpolate(torch.tensor(x)[:, None], (9, 10), mode="bilinear")
    assert_allclose(whole(load(path, coarse_path=str(path))).input, expected, atol=1e-12)


def recorded(folder, trained, history=1, **data):
    trained.to_netcdf(folder / "train.nc")
    return json.loads(json.dumps(outline_of(load(folder / "train.nc", history, **data))))


@pytest.mark.parametrize("turned", ["z", "height"])
def test_each_file_of_a_glob_goes_by_its_own_longitudes(tmp_path, turned):
    data = globe().assign(height=(("lat", "lon"), numbers(3, 8)))
    outline = recorded(tmp_path, data, inputs=["z", "height"])
    for name in data:
        (from_180(data) if name == turned else data)[[name]].to_netcdf(tmp_path / f"new_{name}.nc")
    found = whole(load_unlabelled(*keys(tmp_path / "new_*.nc", 1), outline)).input
    assert_array_equal(found[0], [*data.z[-1], data.height])


@pytest.mark.parametrize(("trained", "other"), [(500, [850]), ([500], 850)])
def test_a_level_is_compared_with_an_axis_or_without(tmp_path, trained, other):
    with pytest.raises(UserError, match="the level, 850 and 500"):
        held_out(tmp_path, globe(600).sel(level=other), globe().sel(level=trained))


def test_hectopascals_come_first_among_levels_in_pascals(tmp_path):
    other = globe(600).assign_coords(level=("level", [500, 50000, 85000], {"units": "Pa"}))
    assert_array_equal(whole(held_out(tmp_path, other)[1]).input, as_trained(other).z[:-1])
    for label, name in {500: "z500", 5: "z5", 50000: "z500"}.items():
        assert load(tmp_path / "test.nc", 1, select={"level": [label]}).input_labels == [name]


@pytest.mark.parametrize(
    ("one", "other", "differ"),
    [
        ("m s**-1", "m/s", False),
        ("meter second-1", "meters/second", False),
        ("metres/s", "m s-1", False),
        ("m2/s2", "m**2 s**-2", False),
        ("kg/m2/s", "kg m-2 s-1", False),
        ("degC", "degrees_Celsius", False),
        ("degK", "Kelvin", False),
        ("degC", "K", True),
        ("m/s", "m s", True),
        ("g/kg", "kg/kg", True),
    ],
)
def test_spellings_of_units(one, other, differ):
    fields = (Field("u", replace(missing((1,)), attrs={"units": units}), "x", Path()) for units in (one, other))
    assert units_differ(*fields) == differ


def curvilinear(first=0, east=0, shape=(5, 7)):
    y, x = np.meshgrid(*(np.linspace(0, 6, n) for n in shape), indexing="ij")
    places = {"lat": (("y", "x"), 40 + y + x / 9), "lon": (("y", "x"), east + x - y / 9)}
    return xarray.Dataset({"z": (("time", "y", "x"), numbers(12, *shape))}, places | {"time": globe(first).time})


def in_hours(data, step):
    return data.assign_coords(time=("time", step * np.arange(12), {"units": "hours"}))


@pytest.mark.parametrize(
    ("trained", "other", "message"),
    [
        (curvilinear(), curvilinear(600, 360), None),
        (curvilinear(), curvilinear(600, shape=(9, 12)), None),
        (curvilinear(), curvilinear(600, 3), "another region"),
        (curvilinear(), curvilinear(600, 30, (9, 12)), "another region"),
        (curvilinear(), curvilinear(600).isel(y=slice(None, None, -1)), "another order"),
        (globe(), globe(600).assign_coords(lat=[60.0, 50, -20]), "spaced otherwise"),
        (globe(), globe(600).drop_vars("lat"), "no coordinate for lat"),
        (globe(), globe(600).isel(lon=[*range(8), 0]).assign_coords(lon=45.0 * np.arange(9)), "from 0 to 360"),
        (globe().drop_vars("lat"), globe(600).isel(lat=[2, 1, 0]), "south first"),
        (globe(), in_hours(globe(), 3), None),
        (globe(), in_hours(globe(), 6), "6 hours apart, but the model has learned steps of 3 h"),
    ],
)
def test_places_and_steps_that_cannot_be_aligned_give_a_warning(tmp_path, trained, other, message):
    warnings = held_out(tmp_path, other, trained)[1].warnings
    assert [message in text for text in warnings] == [True] if message else not warnings


def test_an_analysis_with_a_scalar_date_starts_a_forecast(tmp_path):
    outline = recorded(tmp_path, globe(), forcings=["cos_zenith"])
    globe().isel(time=4).to_netcdf(tmp_path / "new.nc")
    examples = load_unlabelled(*keys(tmp_path / "new.nc", 1), outline, steps=2)
    assert_array_equal(
        whole(examples).input[0], whole(load(tmp_path / "train.nc", 1, forcings=["cos_zenith"])).input[4]
    )
    assert valid_times(examples).values.tolist() == [[15], [18]]


def test_a_forecast_ahead_of_a_gap_takes_no_time_or_forcing_from_beyond_it(tmp_path):
    globe().isel(time=[0, 1, 2, 8, 9]).to_netcdf(tmp_path / "new.nc")
    examples = load_unlabelled(*keys(tmp_path / "new.nc", 1), recorded(tmp_path, globe()), every_window=True)
    assert variables_of(examples, None, False)[0].axes[0].coordinate.values.tolist() == [3, 6, 9, 27, 30]
    (folder := tmp_path / "forced").mkdir()
    outline = recorded(folder, globe(), forcings=["time_of_day"])
    examples = load_unlabelled(*keys(tmp_path / "new.nc", 1), outline, steps=2, every_window=True)
    assert valid_times(examples).values.tolist() == [[3, 6, 27, 30], [6, 9, 30, 33]] and examples.warnings


def test_dates_selected_by_the_name_of_their_axis_leave_the_test_file_whole(tmp_path):
    for name, first in {"train": 0, "test": 600}.items():
        globe(first).rename(time="ocean_time").to_netcdf(tmp_path / f"{name}.nc")
    options = {"select": {"ocean_time": [None, "2021-01-01"]}, "test_path": str(tmp_path / "test.nc")}
    assert list(map(len, load_examples(*keys(tmp_path / "train.nc", 1, **options)))) == [7, 11]


def test_fine_tuning_says_if_the_earlier_run_has_seen_its_test_set(tmp_path):
    globe().to_netcdf(path := tmp_path / "a.nc")
    train, _ = load_examples(*keys(path, 1))
    assert not load_splits(*keys(path, 1), like=outline_of(train)).test.warnings
    parts = load_splits(*keys(path, 1, split={"train": [0.5, 1], "test": [0, 0.5]}), like=outline_of(train))
    assert "these weights, 5 of the 5 times" in parts.test.warnings[0]


def test_a_test_file_brings_its_own_coarse_samples(tmp_path):
    for name, seed in {"train": 0, "test": 1}.items():
        np.savez(tmp_path / f"{name}.npz", x=np.full((4, 3, 5), seed), y=numbers(4, 9, 10))
    np.savez(tmp_path / "low.npz", x=numbers(4, 3, 5))
    path, test_path = str(tmp_path / "train.npz"), str(tmp_path / "test.npz")
    assert_allclose(whole(load_examples(*keys(path, coarse_path=path, test_path=test_path))[1]).input, 1)
    with pytest.raises(UserError, match="no dates by which to find its inputs"):
        load_examples(*keys(path, coarse_path=str(tmp_path / "low.npz"), test_path=test_path))


@pytest.mark.parametrize(
    ("low", "message"),
    [
        (lambda data: data, None),
        (lambda data: data.sel(level=500), None),
        (lambda data: data.sel(level=850), "the level, 500 and 850"),
        (lambda data: data.sel(level=500).transpose("time", "x", "y"), "order of the grid axes"),
    ],
)
def test_a_coarse_data_set_has_the_level_and_the_axes_of_the_fine_one(tmp_path, low, message):
    data = globe().rename(lat="y", lon="x") if message else globe()
    data.sel(level=500).to_netcdf(tmp_path / "fine.nc")
    low(data + 1).to_netcdf(tmp_path / "low.nc")
    with pytest.raises(UserError, match=message) if message else nullcontext():
        assert_allclose(whole(load(tmp_path / "fine.nc", coarse_path=str(tmp_path / "low.nc"))).target, -1)
