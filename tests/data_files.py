"""Small data sets, and a quick way to load them."""

import functools
from types import SimpleNamespace

import numpy as np
import xarray

from domain_parallel.data.loading import load_examples
from domain_parallel.training.checkpoint.resume import describe
from domain_parallel.training.config.compose import load_config

GLOBE = ("time", "level", "latitude", "longitude")


def numbers(*shape, seed=0):
    """Quarters, which every type and packing in these tests holds exactly."""
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * 8).round() / 4


def weather(frames=10):
    u, surface = numbers(frames, 2, 5, 7), numbers(frames, 5, 7)
    surface[:, 1, 2:4] = np.nan
    coordinates = {
        "time": ("time", 24.0 * np.arange(frames), {"units": "hours since 2001-02-25", "calendar": "360_day"}),
        "level": ("level", [500, 850], {"units": "hPa"}),
        "latitude": ("latitude", [90.0, 60, 30, 0, -30], {"units": "degrees_north"}),
        "longitude": ("longitude", np.arange(7) * 50.0, {"units": "degrees_east"}),
    }
    fields = {
        "u": (GLOBE, u, {"units": "m s-1", "long_name": "Wind <é>"}),
        "sst": (("time", *GLOBE[2:]), surface, {"units": "K"}),
        "height": (GLOBE[2:], numbers(5, 7), {"units": "m"}),
    }
    return xarray.Dataset(fields, coordinates)


@functools.cache
def _defaults():
    return describe(load_config([]), {})["config"]["data"]


def keys(path, history=0, **data):
    """The `data` and `task` sections, without the time that hydra takes."""
    pde = SimpleNamespace(**_defaults()["pde"] | data.pop("pde", {}))
    section = _defaults() | {"path": path and str(path), "pde": pde} | data
    return SimpleNamespace(**section), SimpleNamespace(history=history)


def load(path, history=0, **data):
    """All examples of a file."""
    return load_examples(*keys(path, history, test_path=str(path), **data))[1]


def everywhere(examples):
    return tuple(slice(0, n) for n in examples.grid)


def whole(examples):
    return examples.read(range(len(examples)), everywhere(examples))
