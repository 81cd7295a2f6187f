"""From examples to batches: weights, block means, several steps, reading ahead, and memory."""

import threading
import tracemalloc
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import xarray
from data_files import everywhere, keys, load, numbers, weather, whole
from harness import mesh_of
from numpy.testing import assert_allclose, assert_array_equal

import domain_parallel as dp
from domain_parallel.data.batches import prefetch, read_batch
from domain_parallel.data.grid.examples import Examples
from domain_parallel.data.grid.fields import Field
from domain_parallel.data.io.arrays import LazyArray
from domain_parallel.data.loading import load_examples
from domain_parallel.data.rollout import roll_out
from domain_parallel.data.slabs import Slabs
from domain_parallel.data.statistics import compute_statistics
from domain_parallel.errors import UserError
from domain_parallel.runtime import job

MESHES = [{"domain": 4}, {"domain": (2, 2)}, {"domain": 2, "data": 2}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("weather") / "a.nc"
    weather(20).to_netcdf(path)
    return path


def _weighted(path, mesh):
    examples, slabs = load(path, inputs=["u"], targets=["sst"], latitude_weights=True), Slabs(mesh_of(**mesh))
    area = -np.diff(np.sin(np.radians([90, 75, 45, 15, -15, -45])))
    values = weather(20).sst.values
    weight = np.isfinite(values) * (area / area.mean())[:, None]
    statistics = compute_statistics(examples, slabs)
    mean = np.average(np.nan_to_num(values), weights=weight)
    assert_allclose(statistics.target.mean, mean, rtol=1e-12)
    assert_allclose(statistics.target.std**2, np.average(np.nan_to_num(values - mean) ** 2, weights=weight), rtol=1e-12)
    assert_allclose(
        read_batch(examples, [3, 1, 7], slabs, statistics).weight.full_tensor()[:, 0], weight[:3], rtol=1e-6
    )


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_area_weights_reach_the_statistics_and_the_batch(ranks, path, mesh):
    ranks.run(_weighted, path, mesh)


def test_periodic_axes_go_by_name_or_number(path):
    assert load(path, 1).periodic == (False, False)
    assert load(path, 1, periodic=["Lon"]).periodic == load(path, 1, periodic=[1]).periodic == (False, True)
    with pytest.raises(UserError, match=r"latitude \(0\), longitude \(1\)"):
        load(path, 1, periodic=[2])
    with pytest.raises(UserError, match="needs a grid axis with latitudes"):
        load_examples(*keys(None, latitude_weights=True))


def test_coarse_inputs_are_block_means_of_the_known_values_in_any_slab(path):
    examples, data = load(path, coarsen=2, targets=["sst"], inputs=["height"]), weather(20)
    means = data.sst.coarsen(latitude=2, longitude=2, boundary="pad").mean().values
    expected = np.stack([means.repeat(2, 1).repeat(2, 2)[:, :5, :7], [data.height] * 20], 1)
    for region in [everywhere(examples), (slice(1, 2), slice(3, 7)), (slice(3, 3), slice(0, 7))]:
        assert_allclose(examples.read(range(20), region).input, expected[:, :, *region], rtol=1e-12)
    assert_allclose(whole(examples).target[:, 0], data.sst - expected[:, 0], atol=1e-12)
    with pytest.raises(UserError, match="give the answer away"):
        load(path, coarsen=2, inputs=["sst"])


def test_steps_stay_within_their_split(path):
    train, test = load_examples(*keys(path, 2))
    assert (train.ahead(3).starts, test.ahead(3).starts) == (range(2, 14), range(16, 18))
    with pytest.raises(UserError, match="needs 7 frames"):
        test.ahead(5)


def forced_flow(path):
    """With land, a static field, and a forcing that all samples share."""
    u = numbers(3, 9, 2, 3, 7) + np.arange(9).reshape(9, 1, 1, 1) ** 2
    u[..., 1, 2] = np.nan
    fields = {
        "u": (("sample", "time", "level", "x", "y"), u),
        "sun": (("time", "x", "y"), numbers(9, 3, 7)),
        "height": (("x", "y"), numbers(3, 7)),
    }
    xarray.Dataset(fields).to_netcdf(path)
    return u


def _rollout(path, mesh, history, u):
    one = load(path, history, inputs=["sun", "u", "height"])
    examples, slabs = one.ahead(4), Slabs(mesh_of(**mesh))
    statistics, indices = compute_statistics(examples, slabs), [5, 0, 2]
    places = [examples.place(index) for index in indices]
    same = [sample * len(one.starts) + one.starts.index(time) for sample, time in places]
    truths = iter([read_batch(one, [index + step for index in same], slabs, statistics) for step in range(4)])
    gain = torch.ones((), requires_grad=True)

    def perfect(state):
        """Is given what a single step from the true frames would be given."""
        truth = next(truths)
        assert_allclose(state.detach().full_tensor(), truth.input.full_tensor(), atol=2e-5)
        return truth.target * gain + 9 * (1 - truth.weight)

    with dp.strict():
        steps = list(roll_out(perfect, read_batch(examples, indices, slabs, statistics), history, statistics))
        (steps[-1][1] * steps[-1][0].weight).sum().backward()
    assert len(steps) == 4 and gain.grad != 0
    for ahead, (step, prediction) in enumerate(steps):
        own = (slabs.rows(3), slice(None), *slabs.region(examples.grid))
        expected = np.stack([u[sample, time + ahead] for sample, time in places])[own]
        assert_array_equal(step.slab.target + step.slab.offset, expected)
        restored = statistics.target.restore(prediction.detach().to_local().numpy()) + step.slab.offset
        assert_allclose(restored, expected, atol=1e-4)


@pytest.mark.parametrize(("mesh", "history"), list(zip(MESHES, [4, 2, 1])), ids=str)
def test_a_perfect_model_rolls_out_the_truth(ranks, tmp_path, mesh, history):
    ranks.run(_rollout, tmp_path / "a.nc", mesh, history, forced_flow(tmp_path / "a.nc"))


def _read_ahead():
    x, threads, started = numbers(6, 5, 3), set(), threading.Event()

    def read(region):
        threads.add(threading.current_thread())
        if region[0].start == 2:
            started.set()
        if region[0].start == 5 and job.rank() == 2:
            raise OSError("bad block")
        return x[region]

    fields = [Field("x", LazyArray(x.shape, read), "nxx", Path("a.h5"))]
    examples, slabs = Examples.of(fields, fields), Slabs(mesh_of(4))
    statistics = compute_statistics(replace(examples, samples=range(2)), slabs)
    threads.clear()
    with closing(prefetch(examples, [[1, 0], [2], [3]], slabs, statistics)) as batches:
        assert_allclose(next(batches).input.full_tensor(), statistics.input.normalise(x[[1, 0], None]), rtol=1e-6)
        assert started.wait(30)  # the second batch is read without being asked for
    assert len(threads) == 1 and not threads.pop().is_alive()

    assert [len(batch.input) for batch in prefetch(examples, [[0, 1], [4]], slabs, statistics)] == [2, 1]
    batches = prefetch(examples, [[4], [5], [0]], slabs, statistics)
    next(batches)
    with pytest.raises(UserError, match="on rank 2: cannot read a.h5.*bad block"):
        next(batches)
    assert not any(thread.is_alive() for thread in threads)


def test_the_next_batch_is_read_in_a_thread_whose_errors_reach_all_ranks(ranks):
    ranks.run(_read_ahead)


def _peak_in_shares(path, history):
    """The most memory that reading takes, over this rank's share of one example in float32."""
    examples, slabs = load(path, history, inputs=["u"], targets=[] if history else ["u"]), Slabs(mesh_of(4))
    examples = replace(examples, times=examples.times[:1])
    read_batch(examples, [0], slabs, compute_statistics(examples, slabs))  # loads what is imported late
    tracemalloc.start()
    tracemalloc.clear_traces()
    read_batch(examples, [0], slabs, compute_statistics(examples, slabs))
    peak = tracemalloc.get_traced_memory()[1]
    return peak / (4 * (examples.in_channels + examples.out_channels) * np.prod(examples.grid) / 4)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("name", "history"), [("a.nc", 2), ("a.zarr", 0), ("a.h5", 1)])
def test_a_ranks_memory_follows_its_share_of_a_sample(traced_ranks, tmp_path, name, history):
    u = np.ones((3, 4, 256, 256), "f4")
    data = xarray.Dataset({"u": (("time", "level", "lat", "lon"), u)})
    if name == "a.nc":
        data.to_netcdf(tmp_path / name, encoding={"u": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}})
    elif name == "a.zarr":
        data.to_zarr(tmp_path / name, encoding={"u": {"chunks": (1, 1, 64, 256)}})
    else:
        with h5py.File(tmp_path / name, "w") as file:
            file["u"] = u
    # The model's copy is one share, and the weights up to a half.
    assert max(traced_ranks.run(_peak_in_shares, tmp_path / name, history)) < 2
