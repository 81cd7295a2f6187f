"""Levels, regions, dates and time steps by label; splits; the roles of fields; and computed forcings."""

import numpy as np
import pytest
import xarray
from data_files import keys, load, numbers, weather, whole
from numpy.testing import assert_allclose, assert_array_equal

from domain_parallel.data.io.arrays import AxisValues
from domain_parallel.data.io.dates import as_dates, continued, text_of
from domain_parallel.data.loading import load_examples, load_splits, load_unlabelled
from domain_parallel.data.outline import outline_of
from domain_parallel.errors import UserError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Twenty days from 2001-02-25, in a calendar of 360 days."""
    weather(20).to_netcdf(path := tmp_path_factory.mktemp("weather") / "a.nc")
    return path


def splits(path, history=2, validates=False, **data):
    return load_splits(*keys(path, history, **data), validates)


def test_a_selection_is_xarrays(path):
    select = {"level": [850], "lat": [0, 60], "longitude": [-70, 60], "time": ["2001-02-27", "2001-03"]}
    train, _, test = splits(path, 0, inputs=["u"], targets=["u"], select=select, time_step="2d")
    expected = weather(20).u.sel(level=[850], latitude=[60, 30, 0], longitude=[300, 0, 50])[2::2]
    assert_array_equal(np.concatenate([whole(train).input, whole(test).input]), expected)
    assert train.input_labels == ["u850"] and train.targets[0].array.coordinate(3).values.tolist() == [-60, 0, 50]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({}, [(2, 16), None, (16, 20)]),
        ({"validates": True}, [(2, 12), (12, 16), (16, 20)]),
        ({"split": {"valid": 0.1}}, [(2, 14), (14, 16), (16, 20)]),
        ({"split": {"train": 0.5, "valid": 0.2}}, [(2, 10), (10, 14), (14, 20)]),
        ({"split": {"train": [0.5, 1], "test": [0, 0.25]}}, [(12, 20), None, (2, 5)]),
        ({"split": {"valid": ["2001-03-01", "2001-03-04"]}}, [(2, 6), (6, 10), (10, 20)]),
        ({"split": {"train": [None, "2001-02"], "test": [20010310, 2001]}}, [(2, 6), None, (15, 20)]),
    ],
)
def test_splits_go_by_shares_or_by_dates_with_both_ends(path, data, expected):
    assert [part and (part.times.start, part.times.stop) for part in splits(path, **data)] == expected


def test_shuffled_samples_are_each_in_one_split():
    parts = splits(None, 0, split={"valid": 0.1}, shuffle_split=True)
    assert [len(part) for part in parts] == [70, 10, 20] and parts.test.samples != list(range(80, 100))
    assert sorted(sample for part in parts for sample in part.samples) == list(range(100))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"select": {"level": [700]}}, "has: 500, 850"),
        ({"select": {"depth": 1}}, "the axes of the fields are"),
        ({"select": {"time": [1990, 1991]}}, "runs from 2001-02-25"),
        ({"select": {"time": ["March", None]}}, "must be a date such as"),
        ({"time_step": "36h"}, "needs a time step of 36 h, or one that divides it, but .* 1 d apart"),
        ({"time_step": "often"}, "a duration such as 6h"),
        ({"split": {"train": [2001, "2001-03-05"], "valid": ["2001-03-05", "2001-03-08"]}}, "overlap"),
        ({"split": {"train": 0.9, "test": 0.2}}, "at most 1"),
        ({"split": {"train": [2001, 2001]}}, "too short to leave any example for the test split"),
        ({"shuffle_split": True}, "is for samples"),
        ({"forcings": ["moon"]}, "nor among those computed"),
        ({"conditions": ["height"]}, "has a grid"),
    ],
)
def test_labels_that_do_not_fit_are_explained(path, data, message):
    with pytest.raises(UserError, match=message):
        splits(path, **data)


def test_forcings_are_only_given_and_diagnostics_only_predicted(tmp_path):
    data = weather(8).assign(rain=weather(8).sst * 2 + 1, co2=("time", np.arange(8.0)))
    data.to_netcdf(tmp_path / "a.nc")
    examples = load(tmp_path / "a.nc", 2, forcings=["sst", "co2"], diagnostics=["rain"]).ahead(2)
    assert examples.input_labels == ["u500", "u850", "u500 change 1", "u850 change 1", "sst", "co2"]
    first, second = examples.read_steps([0], (slice(0, 5), slice(0, 7)))
    assert_array_equal(first.input[0, 4:], [data.sst[1], np.ones((5, 7))])
    assert_array_equal((second.target + second.offset)[0], [*data.u[3], data.rain[3]])
    assert_array_equal(second.target[0, 2], data.rain[3])


def test_a_forecast_runs_as_far_as_its_forcings(tmp_path):
    weather(12).to_netcdf(tmp_path / "old.nc")
    outline = outline_of(load(tmp_path / "old.nc", 2, forcings=["sst", "cos_zenith"]))
    weather(12)[["u"]].isel(time=slice(3, 6)).to_netcdf(tmp_path / "new_u.nc")
    weather(12)[["sst"]].to_netcdf(tmp_path / "new_sst.nc")
    examples = load_unlabelled(*keys(tmp_path / "new_*.nc", 2), outline, steps=7)
    sst, sun = examples.given_parts(0, (slice(0, 5), slice(0, 7)), step=6)
    assert_array_equal(sst.values[0], weather(12).sst[11])
    assert_array_equal(
        sun.values,
        load(tmp_path / "old.nc", forcings=["cos_zenith"], inputs=["u"], targets=["u"])
        .read([11], (slice(0, 5), slice(0, 7)))
        .input[0, 2:],
    )
    with pytest.raises(UserError, match="sst .* ends too soon for 8 steps"):
        load_unlabelled(*keys(tmp_path / "new_*.nc", 2), outline, steps=8)


@pytest.mark.parametrize("curvilinear", [False, True])
def test_the_sun_stands_where_the_almanac_has_it(tmp_path, curvilinear):
    """At noon in Greenwich on 21 June its declination is 23.44 degrees, and on 3 November it is 16.4 minutes early."""
    times = np.array(["2021-06-21T12:02", "2021-11-03T11:43:36"], "M8[s]")
    latitude, longitude = xarray.DataArray([-15.1, 23.44, 90], dims="y"), xarray.DataArray([0.0, 90, 180], dims="x")
    places = xarray.broadcast(latitude, longitude) if curvilinear else (latitude, longitude)
    data = xarray.Dataset(
        {"a": (("time", "y", "x"), numbers(2, 3, 3))}, dict(zip(("time", "lat", "lon"), (times, *places)))
    )
    (data if curvilinear else data.swap_dims(y="lat", x="lon")).to_netcdf(tmp_path / "a.nc")
    forcings = ["cos_zenith", "time_of_day", "day_of_year", "latitude"]
    found = whole(load(tmp_path / "a.nc", inputs=["a"], targets=["a"], forcings=forcings)).input
    found = found if curvilinear else found[:, :, ::-1]
    assert_allclose(found[0, 1, 1:], [[1, 0.158, 0], [0.398] * 3], atol=3e-3)
    assert_allclose(found[1, 1, 0, :2], [1, 0.068], atol=5e-3)
    assert_allclose(found[0, 2:4, 0], [[0, -1, 0], [-1, 0, 1]], atol=1e-2)  # noon, evening and midnight
    assert_allclose(np.arctan2(*found[0, 4:6, 0, 0]), 2 * np.pi * 171.5 / 365, atol=1e-3)
    assert_allclose(found[0, 6, :, 0], np.sin(np.radians(latitude)))


@pytest.mark.parametrize(
    ("values", "attrs", "following"),
    [
        ([20200227, 20200228], {}, "2020-03-01 00"),
        ([2020123112, 2020123118], {}, "2021-01-01 06"),
        ([202010, 202011], {}, "2021-01-01 00"),
        ([2019364, 2019365], {}, "2020-01-02 00"),
        ([20190130, 20190131], {"units": "day"}, "2019-02-02 00"),
        (np.float32([62500, 62500 + 1 / 24]), {"units": "days since 1850-01-01"}, "2021-02-13 03:00:00"),
        ([20200130.5, 20200131.0], {"units": "day as %Y%m%d.%f"}, "2020-02-01 00"),
        ([20200227, 20200228], {"calendar": "noleap"}, "2020-03-02 00"),
        (["2020-01-31", "2020-02-29"], {}, "2020-04-30 00"),
        (["2020-01-01", "2020-01-29"], {}, "2020-03-25 00"),
    ],
)
def test_dates_in_digits_go_on_by_the_calendar(values, attrs, following):
    time = as_dates(AxisValues(np.array(values), attrs))
    assert text_of(time, continued(time, np.array([3]))[0]).startswith(following)


def test_counts_of_iterations_are_no_dates():
    assert not any(as_dates(AxisValues(np.array(own))).is_dated for own in ([0, 1], [2000, 2001], [200000, 200100]))


def test_scalars_beside_the_fields_are_repeated_on_the_grid(tmp_path):
    x, nu = numbers(6, 5), np.arange(6.0)
    np.savez(tmp_path / "a.npz", x=x, y=numbers(6, 4, 5), nu=nu, column=nu[:, None], constant=[[3.0]])
    block = whole(load(tmp_path / "a.npz", inputs=["x", "column", "constant"], conditions=["nu"]))
    assert_array_equal(block.input, np.stack(np.broadcast_arrays(x, nu[:, None], 3, nu[:, None]), 1))
    train, _ = load_examples(*keys(tmp_path / "a.npz", 1, inputs=["y", "nu"]))
    assert_array_equal(whole(train).input[:, 1, 0], nu[:4].repeat(3))
