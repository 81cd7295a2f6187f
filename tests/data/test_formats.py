"""The layouts that users bring give the values of a clean file, and bad files are refused."""

import json
import sys
import tracemalloc
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import torch
import zarr
from data_files import keys, load, numbers, weather, whole
from numpy.testing import assert_array_equal

from domain_parallel import cli
from domain_parallel.data.io.readers import find_files
from domain_parallel.data.io.readers.containers import classic_length
from domain_parallel.data.loading import load_examples
from domain_parallel.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:endian-ness")

REGION = (slice(1, 4), slice(2, 7), slice(0, 2))


def assert_series(examples, series, static=None):
    """`series` is (sample, time, channel, *grid), and `static` is (sample, channel, *grid). The history is 1."""
    samples, frames, *rest = series.shape
    before, after = (part.reshape(-1, *rest) for part in (series[:, :-1], series[:, 1:]))
    given = before if static is None else np.concatenate([before, static.repeat(frames - 1, 0)], 1)
    region = REGION[: len(rest) - 1]
    block = examples.read(range(len(examples)), region)
    assert_array_equal(block.input, given[:, :, *region])
    assert_array_equal(block.target, (after - before)[:, :, *region])


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def packed(dataset, path, **options):
    packing = {"dtype": "int16", "scale_factor": -0.25, "add_offset": 3.0, "_FillValue": -32767}
    dataset.to_netcdf(path, encoding=dict.fromkeys(dataset.data_vars, packing), **options)


def big_endian(dataset, path):
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in dataset.sizes.items():
            file.createDimension(dim, size)
        for name, variable in dataset.variables.items():
            stored = file.createVariable(name, ">f4", variable.dims, endian="big")
            stored[:] = np.ma.masked_invalid(variable.values)  # as NetCDF's default fill value, without an attribute


def with_scales(dataset, path):
    with h5py.File(path, "w") as file:
        for dim in dataset.dims:
            file.create_dataset(dim, data=dataset[dim].values).make_scale(dim)
        for name, variable in dataset.data_vars.items():
            file[name] = variable.fillna(1e20).values.astype("f4")
            file[name].attrs["missing_value"] = 1e20
            for axis, dim in zip(file[name].dims, variable.dims):
                axis.attach_scale(file[dim])


def upside_down(dataset):
    return dataset.isel(latitude=slice(None, None, -1))


def by_year(dataset, path):
    late = upside_down(dataset.isel(time=slice(4, None)))
    late["time"] = ("time", late.time.values / 24 - 6, {"units": "days since 2001-03-01", "calendar": "360_day"})
    late.to_netcdf(path.with_name("autumn.nc"))
    dataset.isel(time=slice(4)).to_netcdf(path.with_name("spring.nc"))


def by_variable(dataset, path):
    for name in dataset.data_vars:
        for half in range(2 if "time" in dataset[name].dims else 1):
            part = dataset[[name]].isel(time=slice(5 * half, 5 * half + 5), missing_dims="ignore")
            part.to_netcdf(path.with_name(f"{name}{half}.nc"))


WEATHER = {
    "clean.nc": lambda data, path: data.to_netcdf(path),
    "packed 3.nc": lambda data, path: packed(data, path, format="NETCDF3_64BIT", unlimited_dims=["time"]),
    "south first.nc": lambda data, path: upside_down(data).rename(time="valid_time").to_netcdf(path),
    "by attributes.nc": lambda data, path: data.rename(time="a", level="b", latitude="c", longitude="d").to_netcdf(
        path
    ),
    "big-endian.nc": big_endian,
    "netcdf.h5": lambda data, path: data.to_netcdf(path, engine="netcdf4"),
    "scales.h5": lambda data, path: with_scales(upside_down(data), path),
    "two.zarr": lambda data, path: (
        upside_down(data).transpose(..., "longitude", "latitude").to_zarr(path, zarr_format=2)
    ),
    "three [é].zarr": lambda data, path: data.to_zarr(path, encoding={"sst": {"_FillValue": -999.0}}),
    "[as]*.nc": by_year,
    "*.nc": by_variable,
}


@pytest.mark.parametrize("name", WEATHER)
def test_weather_files_give_the_values_of_a_clean_one(tmp_path, name):
    data = weather()
    WEATHER[name](data, tmp_path / name)
    series = np.concatenate([data.u, data.sst.values[:, None]], 1)[None]
    assert_series(load(tmp_path / name, 1, inputs=["height", "u", "sst"]), series, data.height.values[None, None])


def test_by_default_a_forecast_takes_every_series_and_nothing_else(tmp_path):
    data = weather().assign(bounds=(("time", "two"), np.ones((10, 2))), mean=("time", np.ones(10)), crs=0)
    data.to_netcdf(tmp_path / "a.nc")
    assert [field.name for field in load(tmp_path / "a.nc", 1).inputs] == ["sst", "u"]


def test_a_fill_value_of_nan_spares_packed_zeros_and_bytes_may_be_unsigned(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.array([[0, 2, -1]] * 2, "i2"), "y": np.array([[0, -1, 5]] * 2, "i1")})
    with h5py.File(path, "a") as file:
        file["x"].attrs.update(_FillValue=np.nan, scale_factor=-0.5, add_offset=7)
        file["y"].attrs.update(_Unsigned="true", _FillValue=5)
    block = whole(load(path))
    assert_array_equal([block.input[0, 0], block.target[0, 0]], [[7, 6, 7.5], [0, 255, np.nan]])


def test_several_fill_values_and_a_scale_in_float32_lose_no_digit(tmp_path):
    stored = np.array([[30001, -1, -2]] * 2, "i2")
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"x": stored, "y": stored}), "a") as file:
        scale, offset = np.float32([1e-4, 300])
        file["x"].attrs.update(_FillValue=-1, missing_value=[-2, -3], scale_factor=scale, add_offset=offset)
        file["y"].attrs.update(_Unsigned="true", missing_value=-2)
    block = whole(load(tmp_path / "a.h5"))
    assert_array_equal(block.input[0, 0], [30001 * float(scale) + 300, np.nan, np.nan])
    assert_array_equal(block.target[0, 0], [30001, 65535, np.nan])


def test_a_changed_byte_in_an_uncompressed_npz_file_is_found(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.ones((4, 64, 64)), y=np.ones((4, 64, 64)))
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="CRC"):
        load(path)


def test_a_grid_in_an_uncompressed_npz_file_is_not_read_whole(tmp_path):
    x = numbers(10, 100, 100)
    np.savez(tmp_path / "a.npz", x=x, y=np.asfortranarray(-x))
    block = load(tmp_path / "a.npz", limit_gb=0.0005).read([7], REGION[:2])
    assert_array_equal([block.input[0, 0], -block.target[0, 0]], [x[7, *REGION[:2]]] * 2)


@pytest.mark.parametrize("coordinates", [True, False])
def test_pdebench(tmp_path, coordinates):
    def write(name, arrays, **sizes):
        vectors = {f"{axis}-coordinate": np.arange(n) / n for axis, n in sizes.items() if coordinates}
        return write_hdf5(tmp_path / name, {**arrays, **vectors})

    u = numbers(3, 4, 6)
    assert_series(load(write("advection.hdf5", {"tensor": u}, x=6, t=5), 1), u[:, :, None])

    nu, solution = numbers(3, 5, 7), numbers(3, 1, 5, 7)
    block = whole(load(write("darcy.hdf5", {"nu": nu, "tensor": solution}, x=5, y=7)))
    assert_array_equal([block.input, block.target], [nu[:, None], solution])

    flow = numbers(2, 3, 5, 4, 7, 3)
    fields = dict(zip(["Vx", "Vy", "Vz", "density", "pressure"], np.moveaxis(flow, 2, 0)))
    assert_series(load(write("cfd.hdf5", fields, x=4, y=7, z=3, t=4), 1), flow)

    data = numbers(11, 3, 5, 7, 2)
    groups = {f"{i:04}/data": sample for i, sample in enumerate(data)}
    groups |= {
        f"{i:04}/grid/{axis}": np.arange(n) for i in range(11 * coordinates) for axis, n in zip("txy", (3, 5, 7))
    }
    assert_series(load(write_hdf5(tmp_path / "groups.h5", groups), 1), np.moveaxis(data, -1, 2))


def test_the_well(tmp_path):
    density, velocity, stress = numbers(5, 3, 5, 7), numbers(5, 3, 5, 7, 2), numbers(5, 3, 5, 7, 2, 2)
    speed, walls, slope = numbers(5, 5, 7), numbers(2, 5, 7), numbers(7)
    for i, rows in enumerate([slice(0, 2), slice(2, 5)]):
        with h5py.File(tmp_path / f"run_{9 + i}.hdf5", "w") as file:
            file.create_group("dimensions").attrs["spatial_dims"] = ["r", "phi"]
            file["dimensions"].update(time=np.arange(3) * (i + 1.0), r=np.arange(5), phi=np.arange(7))
            file["scalars/viscosity"] = np.ones(rows.stop - rows.start)
            for name, values, flags in [
                ("t0_fields/density", density[rows], (True, True, [True, True])),
                ("t1_fields/velocity", velocity[rows], (True, True, [True, True])),
                ("t2_fields/stress", stress[rows], (True, True, [True, True])),
                ("t0_fields/speed", speed[rows], (True, False, [True, True])),
                ("t0_fields/walls", walls[i], (False, False, [True, True])),
                ("t0_fields/slope", slope, (False, False, [False, True])),
                ("t0_fields/ramp", slope[None], (False, False, [False, True])),
            ]:
                file[name] = values
                file[name].attrs.update(zip(["sample_varying", "time_varying", "dim_varying"], flags))
    channels = np.concatenate([density[..., None], stress.reshape(5, 3, 5, 7, 4), velocity], -1)
    series = np.moveaxis(channels, -1, 2)
    assert_series(load(tmp_path / "*.hdf5", 1), series)
    names = ["density", "speed", "walls", "slope", "ramp"]
    examples = load(tmp_path / "*.hdf5", 1, inputs=names, periodic=["phi"])
    static = np.stack([speed, walls[[0, 0, 1, 1, 1]], *np.broadcast_to(slope, (2, 5, 5, 7))], 1)
    assert_series(examples, series[:, :, :1], static)
    assert examples.periodic == (False, True)


def test_fourcastnet(tmp_path):
    fields = numbers(7, 6, 5, 8)
    write_hdf5(tmp_path / "2015.h5", {"fields": fields[:3].astype(">f4")})
    write_hdf5(tmp_path / "2016.h5", {"fields": fields[3:]})
    examples = load(tmp_path / "20??.h5", 1, latitude_weights=True, periodic=["lon"])
    assert_series(examples, fields[None])
    assert examples.periodic == (False, True) and examples.area.argmax() == 2


def write_matlab_7_3(path, arrays):
    write_hdf5(path, {name: values.T for name, values in arrays.items()}, userblock_size=512)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


@pytest.mark.parametrize("write", [lambda *args: scipy.io.savemat(*args, do_compression=True), write_matlab_7_3])
def test_the_fno_papers_matlab_files(tmp_path, write):
    a, u = numbers(3, 5, 7), numbers(3, 5, 7, 4)
    write(tmp_path / "ns.mat", {"a": a, "u": u, "t": np.arange(4.0)[None]})
    assert_series(load(tmp_path / "ns.mat", 1), np.moveaxis(u, -1, 1)[:, :, None])
    assert_array_equal(whole(load(tmp_path / "ns.mat")).target, np.moveaxis(u, -1, 1))
    write(tmp_path / "darcy.mat", {"coeff": a, "sol": a + 1, "Kcoeff": a + 2})
    assert_array_equal(whole(load(tmp_path / "darcy.mat")).target, a[:, None] + 1)
    with pytest.raises(UserError, match="not clear. Set data.axes"):
        load(tmp_path / "darcy.mat", 1, inputs=["sol"])


def write_compressed_pt(path, arrays):
    torch.save({name: torch.tensor(values) for name, values in arrays.items()}, stored := path.with_suffix(".tmp"))
    with zipfile.ZipFile(stored) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def write_zarr(path, arrays):
    group = zarr.open_group(path, mode="w")
    for name, values in arrays.items():
        group.create_array(name, data=values)


NAMELESS = {
    "a.npz": lambda path, arrays: np.savez_compressed(path, **arrays, note=np.array([{}])),
    "a.h5": write_hdf5,
    "a.zarr": write_zarr,
    "a.mat": scipy.io.savemat,
    "compressed.pt": write_compressed_pt,
    "old.pt": lambda path, arrays: torch.save(
        {name: torch.tensor(values) for name, values in arrays.items()}, path, _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("name", NAMELESS)
def test_nameless_arrays_with_a_static_input(tmp_path, name):
    x, y, mask = numbers(4, 5, 7), numbers(4, 2, 5, 7), numbers(5, 7)
    NAMELESS[name](tmp_path / name, {"x": x, "y": y, "mask": mask})
    block = whole(load(tmp_path / name, inputs=["x", "mask"]))
    assert_array_equal(block.input, np.stack([x, [mask] * 4], 1))
    assert_array_equal(block.target, y)


def test_files_are_joined_in_a_natural_order_along_the_stated_axis(tmp_path):
    folder, series = tmp_path / "runs [1]", numbers(3, 4, 5, 7)
    folder.mkdir()
    for number, part in zip((1, 2, 10), series):
        np.save(folder / f"run{number}.npy", part)
    with pytest.raises(UserError, match="data.join=time .* data.join=samples"):
        load(folder / "run*.npy", 1)
    assert_series(load(folder / "run*.npy", 1, join="samples"), series[:, :, None])
    assert_series(load(folder / "run*.npy", 1, join="time"), series.reshape(1, 12, 1, 5, 7))
    assert find_files(folder / "run[12].npy") == [folder / "run1.npy", folder / "run2.npy"]
    (folder / "e\u0301.npy").touch()
    assert find_files(folder / "\xe9.npy")[0].samefile(folder / "e\u0301.npy")
    (folder / "run[12].npy").touch()
    assert find_files(folder / "run[12].npy") == [folder / "run[12].npy"]


def test_files_with_the_same_times_are_samples(tmp_path):
    for i in range(2):
        (weather()[["sst"]] + i).to_netcdf(tmp_path / f"{i}.nc")
    assert_series(load(tmp_path / "*.nc", 1), np.stack([weather().sst + i for i in range(2)])[:, :, None])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.isel(longitude=slice(6)), "differ in the size of the grid axes"),
        (lambda data: data.assign_coords(longitude=data.longitude - 180), "differ in the coordinate longitude"),
        (lambda data: data.isel(level=[1, 0]), "differ in the coordinate level"),
        (lambda data: data.assign(sst=data.sst.assign_attrs(units="degC")), "the units, K and degC"),
        (lambda data: data.assign_coords(time=data.time.assign_attrs(calendar="noleap")), "differ in the calendar"),
        (lambda data: data.assign_coords(time=data.time.copy(data=data.time - 24)), "overlap"),
        (lambda data: data.drop_vars("sst"), "differ in the size of the time axes"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(tmp_path, change, message):
    weather().isel(time=slice(5)).to_netcdf(tmp_path / "1.nc")
    change(weather().isel(time=slice(5, None))).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "*.nc", 1)


def test_no_forecast_reaches_across_a_gap_in_the_dates(tmp_path):
    weather(12).drop_isel(time=[5, 6]).to_netcdf(tmp_path / "a.nc")
    examples = load(tmp_path / "a.nc", 2)
    assert (examples.starts, examples.ahead(3).starts) == ([2, 3, 4, 7, 8, 9], [2, 7])


def test_an_unknown_axis_beside_a_known_grid_is_asked_about(tmp_path):
    weather().drop_vars("level").rename(level="scenario").to_netcdf(tmp_path / "a.nc")
    with pytest.raises(UserError, match=r"Set data.axes(?s:.*)holds: u \(time: 10, scenario: 2"):
        load(tmp_path / "a.nc", 1)
    assert len(load(tmp_path / "a.nc", 1, inputs=["u"], axes="tnxy")) == 2 * 9


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize(("frames", "names"), [(3, "uv"), (None, "uv"), (None, "u")])
def test_the_length_of_a_classic_netcdf_file_follows_from_its_header(tmp_path, version, frames, names):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=version) as file:
        file.title = "odd"
        file.createDimension("time", frames)
        file.createDimension("x", 5)
        for name in names:
            file.createVariable(name, "i2", ("time", "x"), fill_value=-1)[:3] = np.ones((3, 5))
    assert 0 <= (tmp_path / "a.nc").stat().st_size - classic_length(tmp_path / "a.nc") < 4  # padding


@pytest.mark.parametrize("kept", [slice(-9), slice(60), slice(0)], ids=["most", "little", "nothing"])
@pytest.mark.parametrize("name", ["a.npz", "a.h5", "a.mat", "old.pt", "3.nc", "4.nc", "a.npy"])
def test_a_truncated_file_is_refused_before_anything_is_read(tmp_path, name, kept):
    path, x = tmp_path / name, numbers(4, 5, 7)
    if name.endswith(".nc"):
        weather().to_netcdf(path, format="NETCDF4" if name == "4.nc" else "NETCDF3_CLASSIC")
    else:
        np.save(path, x) if name == "a.npy" else NAMELESS[name](path, {"x": x, "y": x})
    path.write_bytes(path.read_bytes()[kept])
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        load(path)


@pytest.mark.parametrize("name", ["a.npz", "a.mat", "compressed.pt"])
def test_a_file_that_inflates_past_the_limit_is_refused(tmp_path, name):
    NAMELESS[name](tmp_path / name, {"x": np.zeros((10, 100, 100)), "y": np.zeros((10, 100, 100))})
    with pytest.raises(UserError, match="more than data.limit_gb=0.0005"):
        load(tmp_path / name, limit_gb=0.0005)
    with pytest.raises(UserError, match="can only be read whole"):
        whole(load(tmp_path / name, limit_gb=0.001))  # each fits, but not both


@pytest.mark.parametrize(
    ("shape", "chunks", "what"),
    [
        ((5, 10**6, 10**6), (1, 8, 8), "one rank's slab of one example"),
        ((10**12, 8, 8), (1, 8, 8), "the longest axis"),
        ((5, 10**5, 10**5), (1, 20000, 20000), "a chunk of"),
    ],
)
@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_huge_declared_size_is_refused_without_taking_memory(tmp_path, name, shape, chunks, what):
    if name == "a.h5":
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("u", shape, "f4", chunks=chunks)
    else:
        zarr.create_array(tmp_path / name, shape=shape, dtype="f4", chunks=chunks)
    tracemalloc.start()
    with pytest.raises(UserError, match=f"{what}.* more than data.limit_gb=1"):
        whole(load(tmp_path / name, 1, limit_gb=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("suffix", [".h5", ".nc", ".mat"])
@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_hdf5_references_to_other_files_are_refused(tmp_path, kind, suffix):
    other = write_hdf5(tmp_path / "other.h5", {"u": numbers(4, 5)})
    with h5py.File(tmp_path / f"a{suffix}", "w") as file:
        if kind == "link":
            file["group/u"] = h5py.ExternalLink(other, "u")
        elif kind == "storage":
            file.create_dataset("u", (4, 5), "u1", external=[(other, 0, 20)])
        else:
            layout = h5py.VirtualLayout((4, 5), "f8")
            layout[:] = h5py.VirtualSource(other, "u", (4, 5))
            file.create_virtual_dataset("u", layout)
    with pytest.raises(UserError, match="refers to another file"):
        load(tmp_path / f"a{suffix}", 1)


def test_a_zarr_store_that_names_pickle_is_refused(tmp_path):
    weather().to_zarr(tmp_path / "a.zarr", zarr_format=2)
    file = tmp_path / "a.zarr" / "time" / ".zarray"
    file.write_text(json.dumps({**json.loads(file.read_text()), "filters": [{"id": "pickle"}]}))
    with pytest.raises(UserError, match="'pickle', and decoding that could run code"):
        load(tmp_path / "a.zarr", 1)


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.h5", "h5py", "hdf5"), ("a.zarr", "zarr", "zarr"), ("a.mat", "scipy.io", "matlab")]
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, name, module, extra):
    NAMELESS[name](tmp_path / name, {"x": numbers(4, 5)})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"domain-parallel\[{extra}\]"):
        load(tmp_path / name)


def test_a_test_file_must_have_the_levels_of_the_training_file(tmp_path):
    weather().to_netcdf(tmp_path / "a.nc")
    weather().assign_coords(level=[500, 700]).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(UserError, match="does not fit the training field .* the coordinate level"):
        load_examples(*keys(tmp_path / "a.nc", 1, test_path=str(tmp_path / "b.nc")))


def test_inspect_shows_the_reading_or_what_to_set(tmp_path, capsys):
    upside_down(weather()).rename(sst="a[b]\u202e").to_netcdf(path := tmp_path / "a é.nc")
    assert cli.main(["inspect", str(path), "data.periodic=lon"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    for text in [
        "[b]\\u202e (time: 10, latitude: 5, longitude: 7) [K]",
        "task=regression not possible",
        "grid 7) u (time 10, channel 2, grid 5, grid 7)",
        "not used height",
        "2001-02-25 00:00:00 to 2001-03-04 00:00:00 (360_day calendar)",
        "90 to -30 degrees_north, stored in reverse",
        "degrees_east, periodic",
        "4 to train on, 2 to test on",
    ]:
        assert text in report
    assert cli.main(["inspect", str(path), "task=regression"]) == 1
    assert "data.inputs" in capsys.readouterr().out
    assert cli.main(["inspect", str(tmp_path / "*.h5")]) == 1
    assert "matches no file" in capsys.readouterr().err
