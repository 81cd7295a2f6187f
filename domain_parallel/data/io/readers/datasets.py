"""The user's own map-style dataset, as arrays with an axis of samples."""

import functools
import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....errors import UserError
from ..arrays import FILE_LOCK, REAL, UNNAMED, Arrays, LazyArray, Region

FORMS = "an array, a pair of an input and a target, or a dict of arrays"
USUAL_NAMES = {"input": "x", "target": "y"}


def dataset_arrays(dataset: Any, name: str, is_series: bool) -> Arrays:
    """Make an array of each entry of the items. With `is_series`, those of the most axes begin with the time."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise UserError(f"{name} must have __getitem__, and a __len__ above 0.")

    @functools.lru_cache(maxsize=1)  # an example is read in parts
    def item(index: int) -> dict[str, np.ndarray]:
        try:
            with FILE_LOCK:
                return _entries(dataset[index], name)
        except UserError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise UserError(f"item {index} of {name} cannot be read: {type(error).__name__}: {error}") from error

    before = _random_state()
    first, is_drawing = item(0), _random_state() != before
    if is_drawing or not all(np.array_equal(v, item.__wrapped__(0)[k], equal_nan=True) for k, v in first.items()):
        raise UserError(
            f"{name} draws random numbers for an item, so the ranks would hold pieces of different samples. "
            "Draw from a generator of its own that is seeded with the index."
        )

    def as_array(key: str) -> LazyArray:
        def block(index: int, region: Region) -> np.ndarray:
            if (values := item(index).get(key)) is None or values.shape != first[key].shape:
                raise UserError(f"item {index} of {name} has no {key} of shape {first[key].shape}, as item 0 has.")
            return values[region]

        def read(region: Region) -> np.ndarray:
            return np.stack([block(index, region[1:]) for index in range(len(dataset))[region[0]]])

        return LazyArray((len(dataset), *first[key].shape), read)

    # Torch's custom puts the channels first. Where no entry has room for them, the shapes decide, as for a file.
    arrays, most = {key: as_array(key) for key in first}, max(values.ndim for values in first.values())
    if most < 3 and not is_series:
        return arrays
    full = "t" * is_series + "c" * (most > 2 + is_series) + "x" * 3
    grid = next(values.shape for values in first.values() if values.ndim == most)[full.index("x") :]

    def with_axes(array: LazyArray) -> LazyArray:
        on_grid = "x" * len(grid) * (array.shape[1:][-len(grid) :] == grid)
        leading = full[: full.index("x")] if len(array.shape) > most else "c" * (len(array.shape) - 1 - len(on_grid))
        names = {"t": "time", "c": "channel"}
        dims = [names[letter] + "_2" * (letter in leading[:at]) for at, letter in enumerate(leading)]
        dims += [f"grid_{axis}" for axis, _ in zip("xyzw", on_grid)]
        return LazyArray(array.shape, array.read, ("sample", *dims), f"n{leading}{on_grid}")

    return {key: with_axes(array) for key, array in arrays.items()}


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _entries(item: Any, name: str) -> dict[str, np.ndarray]:
    if isinstance(item, Mapping):
        named = {USUAL_NAMES.get(key, key) if not {"x", "y"} & item.keys() else key: v for key, v in item.items()}
    elif isinstance(item, tuple | list) and len(item) <= 2:
        named = dict(zip("xy", item))
    else:
        named = {UNNAMED: item}
    arrays = {str(key): _as_numpy(value) for key, value in named.items()}
    if not (numbers := {key: values for key, values in arrays.items() if values.dtype.kind in REAL}):
        raise UserError(f"an item of {name} must be {FORMS}, but is a {type(item).__name__}.")
    return numbers


def _as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value, object if isinstance(value, tuple | list) else None)
