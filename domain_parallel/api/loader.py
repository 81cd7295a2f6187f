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
    """An index or a sample, with the seed for what is drawn for it."""

    item: Any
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

    def __iter__(self) -> Iterator[_Seeded]:  # type: ignore[override]
        epoch, indices = self.epoch, super().__iter__()
        self.epoch += 1
        yield from (_Seeded(index, (self.seed, epoch, index)) for index in indices)


class _Wrapper:
    """`loader.dataset` has the public attributes of the user's dataset."""

    dataset: Any

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.dataset, name)


class _Samples(_Wrapper, data.Dataset):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: _Seeded) -> _Seeded:
        with _Draws(key.seed).in_use():
            return key._replace(item=self.dataset[key.item])

    def __getitems__(self, keys: Sequence[_Seeded]) -> list[_Seeded]:
        if not getattr(self.dataset, "__getitems__", None):
            return [self[key] for key in keys]
        with _Draws(keys[0].seed).in_use():
            samples = self.dataset.__getitems__([key.item for key in keys])
        return [key._replace(item=sample) for key, sample in zip(keys, samples, strict=True)]


class _Stream(_Wrapper, data.IterableDataset):
    """Every rank reads the whole stream with the same draws, and keeps its replica's share of each full round."""

    def __init__(self, dataset: Any, replica: int, replicas: int, seed: int) -> None:
        self.dataset, self.replica, self.replicas, self.seed, self.passes = dataset, replica, replicas, seed, 0

    def __iter__(self) -> Iterator[_Seeded]:
        worker, self.passes = data.get_worker_info(), self.passes + 1
        seed = (worker.seed if worker else self.seed, self.passes)  # a worker has a copy of this, and a new seed
        with (draws := _Draws(seed)).in_use():
            samples = iter(self.dataset)
        for number in itertools.count():
            with draws.in_use():
                round = list(itertools.islice(samples, self.replicas))
            if len(round) < self.replicas:
                return
            yield _Seeded(round[self.replica], (*seed, number, self.replica))


def _collated(collate: Callable[[Any], Any], batch: _Seeded | list[_Seeded]) -> Any:
    samples, first = (batch.item, batch) if isinstance(batch, _Seeded) else ([one.item for one in batch], batch[0])
    with _Draws((*first.seed, 1)).in_use():
        return collate(samples)


def _started(own: Callable[[int], None], worker: int) -> None:
    """Let the user's `worker_init_fn` find the user's dataset."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # it is frozen
    own(worker)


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
    info = mesh_info(mesh)
    info.require_member("loading a replica's samples")
    if taken := [name for name in ("sampler", "batch_sampler", "generator") if options.pop(name, None) is not None]:
        raise ValueError(f"data_loader chooses the samples itself, so it takes no {taken[0]}. Use shuffle and seed.")
    if type(seed) is not int or seed < 0:
        raise ValueError(f"data_loader: seed must be an integer, not negative and the same on all ranks, not {seed!r}.")
    if not options.get("in_order", True):
        raise ValueError("data_loader: with in_order=False the ranks of a domain would get different batches.")
    axis = info.data_axis
    replica, replicas = (info.replica, info.replicas) if axis is None else (info.me[axis], info.shape[axis])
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
