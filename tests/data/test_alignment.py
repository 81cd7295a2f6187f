"""Another file is read as the training data was, or objected to."""

import json

import numpy as np
import pytest
import torch
import xarray
from data_files import keys, load, numbers, whole
from harness import mesh_of
from numpy.testing import assert_allclose, assert_array_equal
from test_writing import write_all

from domain_parallel.data.alignment import unusual_values
from domain_parallel.data.loading import load_examples, load_unlabelled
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
