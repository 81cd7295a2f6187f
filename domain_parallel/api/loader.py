"""A DataLoader that gives the ranks of a domain the same batches, and data-parallel replicas different ones."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import data

from ..comm.mesh import mesh_info

Seed = tuple[int, ...]


class _Seeded(NamedTuple):
    """A sample or a batch, with the seed for what is drawn for it."""

    item: Any
    seed: Seed


class _Index(int):
    """It takes a sample's seed to the worker, and is an index to the tools that read a sampler."""

    seed: Seed


class _Draws:
    """A state of the generators that datasets draw from: torch's on the CPU, NumPy's and Python's."""

    def __init__(self, seed: Seed) -> None:
        first, second, third = np.random.SeedSequence(seed).generate_state(3).tolist()
        own = torch.Generator("cpu").manual_seed(first)
        self._states: Any = own.get_state(), np.random.RandomState(second).get_state(), random.Random(third).getstate()

    def _swap(self) -> None:
        states, self._states = self._states, (torch.get_rng_state(), np.random.get_state(), random.getstate())
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The process gets its own states back, so that loading without workers leaves the model's draws alone."""
        self._swap()
        try:
            yield
        finally:
            self._swap()


class _Sampler(data.DistributedSampler):
    """Each pass is a new epoch, unless `set_epoch` names it. Lightning leaves a sampler of this base in place."""

    def __iter__(self) -> Iterator[_Index]:
        epoch, indices = self.epoch, super().__iter__()
        self.epoch += 1
        for index in map(_Index, indices):
            index.seed = self.seed, epoch, int(index)
            yield index


class _Wrapper:
    """`loader.dataset` has the public attributes of the user's dataset, to read and to set."""

    _dataset: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._dataset, name, value)


class _Samples(_Wrapper, data.Dataset):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, _Index):  # the program looks at a sample
            return self._dataset[key]
        with _Draws(key.seed).in_use():
            return _Seeded(self._dataset[int(key)], key.seed)

    def __getitems__(self, keys: Sequence[Any]) -> Any:
        if not getattr(self._dataset, "__getitems__", None):
            return [self[key] for key in keys]
        if not isinstance(keys[0], _Index):
            return self._dataset.__getitems__(keys)
        with _Draws(keys[0].seed).in_use():
            return _Seeded(self._dataset.__getitems__(list(map(int, keys))), keys[0].seed)


class _Stream(_Wrapper, data.IterableDataset):
    """Every rank reads the whole stream with the same draws, and keeps its replica's share of each full round."""

    def __init__(self, dataset: Any, replica: int, replicas: int, seed: int) -> None:
        self._dataset, self._replica, self._replicas, self._seed, self._passes = dataset, replica, replicas, seed, 0

    def __len__(self) -> int:
        return len(self._dataset) // self._replicas

    def __iter__(self) -> Iterator[_Seeded]:
        worker, self._passes = data.get_worker_info(), self._passes + 1
        seed = (worker.seed if worker else self._seed, self._passes)  # a worker has a copy of this, and a new seed
        with (draws := _Draws(seed)).in_use():
            samples = iter(self._dataset)
        for number in itertools.count():
            with draws.in_use():
                round = list(itertools.islice(samples, self._replicas))
            if len(round) < self._replicas:
                return
            yield _Seeded(round[self._replica], (*seed, number, self._replica))


def _collated(collate: Callable[[Any], Any], batch: _Seeded | list[_Seeded]) -> Any:
    samples, first = (batch.item, batch) if isinstance(batch, _Seeded) else ([one.item for one in batch], batch[0])
    with _Draws((*first.seed, 1)).in_use():
        return collate(samples)


def _started(own: Callable[[int], None], worker: int) -> None:
    """Let the user's `worker_init_fn` find the user's dataset."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset._dataset)  # it is frozen
    own(worker)


def _replica_in(mesh: DeviceMesh) -> tuple[int, int]:
    """This rank's replica, and their number. Beside axes named "domain...", any other is one of replicas."""
    info, names = mesh_info(mesh), mesh.mesh_dim_names or ()
    if info.data_axis is not None:
        return info.me[info.data_axis], info.shape[info.data_axis]
    if 0 < len(domain := tuple(name for name in names if name.startswith("domain"))) < len(names):
        info = mesh_info(mesh[domain])
    return info.replica, info.replicas


def data_loader(
    dataset: data.Dataset,
    mesh: DeviceMesh,
    batch_size: int | None = 1,
    shuffle: bool = False,
    *,
    seed: int = 0,
    **options: Any,
) -> data.DataLoader:
    """A `DataLoader` whose batches are the same on the ranks of a domain, and each data-parallel replica's own.

    It yields plain, whole samples, for `shard`. What the dataset and `collate_fn` draw from the global generators of
    torch, NumPy and Python follows from `seed`, the epoch and the sample's index, in a worker or not. `batch_size` is
    that of one replica, and all replicas get equally many batches. Other `options` are those of `DataLoader`.
    """
    mesh_info(mesh).require_member("loading a replica's samples")
    if taken := [name for name in ("sampler", "batch_sampler", "generator") if options.pop(name, None) is not None]:
        raise ValueError(f"data_loader chooses the samples itself, so it takes no {taken[0]}. Use shuffle and seed.")
    if type(seed) is not int or seed < 0:
        raise ValueError(f"data_loader: seed must be an integer, not negative and the same on all ranks, not {seed!r}.")
    if not options.get("in_order", True):
        raise ValueError("data_loader: with in_order=False the ranks of a domain would get different batches.")
    replica, replicas = _replica_in(mesh)
    if isinstance(dataset, data.IterableDataset):
        seeded: data.Dataset = _Stream(dataset, replica, replicas, seed)
        options["shuffle"] = shuffle  # which torch refuses
    else:
        seeded = _Samples(dataset)
        options["sampler"] = _Sampler(seeded, replicas, replica, shuffle, seed, options.get("drop_last", False))
    if options.get("worker_init_fn"):
        options["worker_init_fn"] = functools.partial(_started, options["worker_init_fn"])
    usual = data.default_convert if batch_size is None else data.default_collate
    options["collate_fn"] = functools.partial(_collated, options.get("collate_fn") or usual)
    return data.DataLoader(seeded, batch_size, generator=torch.Generator("cpu").manual_seed(seed), **options)
