"""Files as archives and simulation codes deliver them give the values of a clean one, or a message with the cause."""

import gzip
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr
from data_files import keys, load, numbers, weather, whole
from numpy.testing import assert_allclose, assert_array_equal
from test_formats import assert_series, write_hdf5

from domain_parallel import cli
from domain_parallel.data.io.dates import span_text
from domain_parallel.data.loading import load_examples, load_unlabelled
from domain_parallel.data.outline import outline_of
from domain_parallel.errors import UserError
from domain_parallel.training.tasks.grid import by_reach


@pytest.mark.parametrize("level", [lambda p: p, lambda p: [p]], ids=["scalar", "axis"])
@pytest.mark.parametrize(
    "times", [[slice(None)], [slice(4, None), slice(4)], range(10)], ids=["all", "years", "frames"]
)
def test_a_file_for_each_level_and_period(tmp_path, level, times):
    for p in (850, 500):
        for number, time in enumerate(times):
            weather()[["u"]].sel(level=level(p)).isel(time=time).to_netcdf(tmp_path / f"{1000 - p}_{number}.nc")
    assert_series(examples := load(tmp_path / "*.nc", 1), weather().u.values[None])
    assert examples.input_labels == ["u500", "u850"]


def test_a_static_field_may_have_one_date_of_its_own(tmp_path):
    weather()[["u"]].to_netcdf(tmp_path / "u.nc")
    weather()[["height"]].expand_dims(time=[-9000]).to_netcdf(tmp_path / "invariant.nc")
    examples = load(tmp_path / "*.nc", 1, inputs=["u", "height"])
    assert_series(examples, weather().u.values[None], weather().height.values[None, None])
    assert load(tmp_path / "*.nc", 1).input_labels == ["u500", "u850"]


def test_unwritten_integers_are_missing_and_zarrs_zeros_are_not(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 2), file.createDimension("x", 3)
        (sst := file.createVariable("sst", "i2", ("time", "x"))).scale_factor = 0.5
        sst[:, :2] = 4
    assert_array_equal(whole(load(tmp_path / "a.nc", 1)).input, [[[4, 4, np.nan]]])
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group.create_array("rain", data=np.eye(2), fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["time", "x"]})
    examples = load(tmp_path / "a.zarr", 1)
    assert whole(examples).input.tolist() == [[[1, 0]]] and "fill value of 0" in examples.warnings[0]


@pytest.mark.parametrize("name", ["wrfout_d01", "download.h5", "a.grib"])
@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_format_is_told_by_content(tmp_path, name, version):
    weather().to_netcdf(tmp_path / name, format=version, engine="netcdf4")
    assert_series(load(tmp_path / name, 1, inputs=["u"]), weather().u.values[None])


def test_a_download_that_is_no_data_file_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip.nc", "w") as archive:
        archive.writestr("instant\x1b[2J.nc", "")
    (tmp_path / "gzip.nc").write_bytes(gzip.compress(b"CDF"))
    (tmp_path / "page.nc").write_text("<!DOCTYPE html>")
    for name, message in {"zip": r"zip archive of instant\\x1b\[2J.nc", "gzip": "gzip", "page": "web page"}.items():
        with pytest.raises(UserError, match=message):
            load(tmp_path / f"{name}.nc", 1)


@pytest.mark.parametrize("times", ["Times", "XTIME"])
def test_wrf_files_are_joined_by_their_auxiliary_times(tmp_path, times):
    t2, p, grid = numbers(6, 5, 7), numbers(6, 2, 5, 7), ("south_north", "west_east")
    for day in (0, 1):
        own = slice(3 * day, 3 * day + 3)
        stamps = {
            "Times": ("Time", [f"2020-01-0{day + 1}_{8 * h:02}:00:00".encode() for h in range(3)]),
            "XTIME": ("Time", 480.0 * np.arange(6)[own], {"units": "minutes since 2020-01-01"}),
        }
        data = {"T2": (("Time", *grid), t2[own]), "P": (("Time", "bottom_top", *grid), p[own]), times: stamps[times]}
        xarray.Dataset(data).to_netcdf(tmp_path / f"wrfout_{9 - day}")
    assert_series(
        examples := load(tmp_path / "wrfout*", 1, inputs=["T2", "P"]), np.concatenate([t2[:, None], p], 1)[None]
    )
    assert span_text(examples.targets[0].time) == "2020-01-01 00:00:00 to 2020-01-02 16:00:00"


def test_an_oceans_counter_of_zeros_gives_way_to_its_centred_time(tmp_path):
    units = {"units": "days since 2000-01-01"}
    times = {
        "time_counter": ("time_counter", np.zeros(4), units),
        "time_centered": ("time_counter", np.arange(4.0), units),
    }
    xarray.Dataset({"sst": (("time_counter", "y", "x"), numbers(4, 5, 7))}, times).to_netcdf(tmp_path / "a.nc")
    assert_series(load(tmp_path / "a.nc", 1), numbers(4, 5, 7)[None, :, None])


@pytest.mark.parametrize("is_regular", [True, False])
def test_an_anemoi_store(tmp_path, is_regular):
    data, (north, east) = numbers(6, 2, 5, 7), np.meshgrid(60.0 - 10 * np.arange(5), np.arange(7.0), indexing="ij")
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group.attrs.update(variables=["z_500", "2t"], missing_dates=["2020-01-02T06:00:00"])
    dates = np.datetime64("2020-01-01", "s") + 21600 * np.arange(6)
    arrays = {"data": data.reshape(6, 2, 1, 35), "dates": dates, "mean": np.ones(2)}
    for name, values in (
        arrays | {"latitudes": (north + east * (not is_regular)).ravel(), "longitudes": east.ravel()}
    ).items():
        group.create_array(name, data=values)
    examples = load(tmp_path / "a.zarr", 1, forcings=["latitude"])
    assert examples.input_labels[:2] == ["2t", "z_500"] and examples.grid == ((5, 7) if is_regular else (35,))
    assert_array_equal(whole(examples).input[:, :2].reshape(4, 2, 5, 7), data[:4, ::-1])
    assert_allclose(whole(examples).input[0, 2].reshape(5, 7)[:, 0], np.sin(np.radians(north[:, 0])))


def write_grib(path, messages):
    import eccodes

    grid = {
        "Ni": 7,
        "Nj": 5,
        "iDirectionIncrementInDegrees": 10,
        "jDirectionIncrementInDegrees": 10,
        "dataDate": 20200101,
    }
    for end, (north, east) in {"First": (60, 0), "Last": (20, 60)}.items():
        grid |= {f"latitudeOf{end}GridPointInDegrees": north, f"longitudeOf{end}GridPointInDegrees": east}
    with open(path, "wb") as file:
        for own, values in messages:
            message = eccodes.codes_grib_new_from_samples(
                "regular_ll_pl_grib2" if "level" in own else "regular_ll_sfc_grib2"
            )
            for key, value in (grid | own).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, values.ravel())
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)


def test_grib_levels_and_surface_fields_go_by_their_valid_times(tmp_path):
    data, kinds = (
        280 + numbers(4, 3, 5, 7),
        [{"shortName": "msl"}, *({"shortName": "t", "level": p} for p in (850, 500))],
    )
    times = [{"dataTime": start, "step": step} for start in (0, 1200) for step in (0, 6)]
    write_grib(
        tmp_path / "era5", [(kind | time, data[t, c]) for t, time in enumerate(times) for c, kind in enumerate(kinds)]
    )
    examples = load(tmp_path / "era5", 1)
    assert examples.input_labels == ["msl", "t850", "t500"] and [path.name for path in tmp_path.iterdir()] == ["era5"]
    assert_allclose(whole(examples).input, data[:3], atol=1e-3)
    assert span_text(examples.targets[0].time) == "2020-01-01 00:00:00 to 2020-01-01 18:00:00"
    (tmp_path / "cut").write_bytes((tmp_path / "era5").read_bytes()[:-50])
    times = [{"dataTime": start, "step": step} for start in (0, 600) for step in (0, 6)]
    write_grib(tmp_path / "twice", [(kinds[0] | time, data[0, 0]) for time in times])
    for name, message in {"cut": "cannot read", "twice": "several forecasts for the same time"}.items():
        with pytest.raises(UserError, match=message):
            load(tmp_path / name, 1)


@pytest.mark.parametrize("layout", ["well", "groups", "files"])
def test_trajectories_of_unequal_lengths_are_used_whole(tmp_path, layout):
    runs = [numbers(frames, 5, 7) for frames in (3, 6, 4)]
    if layout == "groups":
        write_hdf5(tmp_path / "0.h5", {f"{i}/data": run[..., None] for i, run in enumerate(runs)})
    for i, run in enumerate(runs):
        if layout == "files":
            xarray.Dataset({"u": (("time", "x", "y"), run)}, {"time": np.arange(len(run)) / 8}).to_netcdf(
                tmp_path / f"{i}.nc"
            )
        elif layout == "well":
            with h5py.File(write_hdf5(tmp_path / f"{i}.h5", {"t0_fields/u": run[None], "scalars/nu": i}), "a") as file:
                file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
    examples = load(tmp_path / "*", 1, conditions=["nu"] * (layout == "well"))
    assert_array_equal(whole(examples).input[:, 0], np.concatenate([run[:-1] for run in runs]))
    assert layout != "well" or whole(examples).input[:, 1, 0, 0].tolist() == [0] * 2 + [1] * 5 + [2] * 3
    assert [(own.steps, len(indices)) for own, indices in by_reach(examples, 3, None)] == [(3, 4), (2, 3), (1, 3)]
    assert len(load_unlabelled(*keys(tmp_path / "*", 1), outline_of(examples), every_window=True)) == 13


def test_inspect_takes_a_configuration_and_shows_values_and_steps(tmp_path, capsys):
    weather().to_netcdf(tmp_path / "a.nc")
    (tmp_path / "a.yaml").write_text(
        f"task: forecast\ndata:\n  path: {tmp_path}/a.nc\n  time_step: 2d\ntask.history: 1"
    )
    assert cli.main(["inspect", str(tmp_path / "a.yaml"), "data.split={valid:0.2}"]) == 0
    sst, report = weather().sst[::2], capsys.readouterr().out
    assert f"sst: {sst.min():.5g} to {sst.max():.5g} K, 5.7% missing" in report and "a time step of 2 d" in report
    assert "2 to train on, 1 to validate on, 1 to test on" in report


def test_levels_that_cannot_become_channels_do_not_become_samples(tmp_path):
    for p in (500, 850):
        weather()[["u"]].sel(level=p).to_netcdf(tmp_path / f"{p}.nc")
    with pytest.raises(UserError, match="differ in the level, 850 and 500"):
        load(tmp_path / "*.nc", 1, axes="txy")
    assert len(load(tmp_path / "*.nc", 1, axes="txy", join="samples").samples) == 2


def test_variables_of_different_periods_are_selected_by_their_dates(tmp_path):
    weather()[["sst"]].isel(time=slice(8)).to_netcdf(tmp_path / "sst.nc")
    weather()[["u"]].isel(time=slice(2, None)).to_netcdf(tmp_path / "u.nc")
    train, _ = load_examples(*keys(tmp_path / "*.nc", 1, select={"time": ["2001-02-27", "2001-03-02"]}))
    assert_array_equal(whole(train).input, np.concatenate([weather().sst.values[:, None], weather().u], 1)[2:5])


def test_wrfs_latitudes_are_found_after_later_files_are_selected(tmp_path):
    dims, north = ("Time", "south_north", "west_east"), 40 + numbers(5, 7)
    for day in (0, 1):
        places = {
            "XLAT": (dims, [north] * 6, {"units": "degree_north"}),
            "XTIME": ("Time", 4.0 * np.arange(6) + 24 * day, {"units": "hours since 2020-01-01"}),
        }
        xarray.Dataset({"T2": (dims, numbers(6, 5, 7))}, places).to_netcdf(tmp_path / f"wrfout_{day}")
    select = {"time": ["2020-01-02", None]}
    train, _ = load_examples(*keys(tmp_path / "wrfout*", 1, forcings=["latitude"], select=select))
    assert_allclose(whole(train).input[0, 1], np.sin(np.radians(north)))


def test_one_grib_message_starts_a_forecast(tmp_path):
    data = 280 + numbers(4, 5, 7)
    messages = [({"shortName": "msl", "dataTime": 0, "step": 6 * t}, data[t]) for t in range(4)]
    write_grib(tmp_path / "all", messages), write_grib(tmp_path / "one", messages[2:3])
    examples = load_unlabelled(*keys(tmp_path / "one", 1), outline_of(load(tmp_path / "all", 1)))
    assert_allclose(whole(examples).input[0, 0], data[2], atol=1e-3)
    assert span_text(examples.targets[0].time) == "2020-01-01 12:00:00"


@pytest.mark.parametrize("name", ["model_level", "soilLayer"])
def test_a_file_for_each_level_without_attributes(tmp_path, name):
    for level in (1, 2):
        weather()[["sst"]].assign_coords({name: level}).to_netcdf(tmp_path / f"{level}.nc")
    assert load(tmp_path / "*.nc", 1).input_labels == ["sst1", "sst2"]


def test_an_oceans_depths_are_selected_by_their_labels(tmp_path):
    depths, values = ("deptht", np.float32([0.494025, 1.541375, 5.078224]), {"positive": "down"}), numbers(8, 3, 5, 7)
    xarray.Dataset({"t": (("time", "deptht", "y", "x"), values)}, {"deptht": depths}).to_netcdf(tmp_path / "a.nc")
    examples = load(tmp_path / "a.nc", 1, select={"level": [0.494025, 5.07822]})
    assert_array_equal(whole(examples).input[:, 0], values[:-1, ::2])


def test_hours_since_the_year_1_keep_their_calendar(tmp_path):
    for name, first, since, calendar in (
        ("a", 0, "2020-12-25", "proleptic_gregorian"),
        ("b", 737795, "1-1-1", "standard"),
    ):
        time = "time", 24 * (first + np.arange(10)), {"units": f"hours since {since}", "calendar": calendar}
        weather().assign_coords(time=time).to_netcdf(tmp_path / f"{name}.nc")
    assert span_text(load(tmp_path / "*.nc", 1).targets[0].time) == "2020-12-25 00:00:00 to 2021-01-13 00:00:00"
