"""`data_loader`: the same batches within a domain, other ones for each replica, and no draw from the process."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import mesh_of
from pool import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

import domain_parallel as dp

pytestmark = pytest.mark.cpu_only


def augmented(index):
    return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


class Samples(data.Dataset):
    label = "mine"

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return augmented(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        yield from map(augmented, range(worker.id, 9, worker.num_workers) if worker else range(9))


def mixed(samples):
    return torch.stack(samples) + torch.rand(4) * (torch.arange(4) > 0)


def labelled(worker):
    assert type(data.get_worker_info().dataset) in (Samples, Stream)


def epochs(dataset, mesh, **options):
    """Two epochs' rows on every rank, whose own generators differ and stay as they were."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(dist.get_rank())
    if options.get("num_workers"):
        options |= {"multiprocessing_context": "fork", "worker_init_fn": labelled}
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    loader = dp.data_loader(dataset, mesh, 2, collate_fn=mixed, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(torch.multiprocessing.current_process()._config, "daemon", False)  # so that it may have workers
        dist.all_gather_object(found := [None] * 4, torch.stack([torch.cat(list(loader)) for _ in range(2)]))
    assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
    assert (before[1] == np.random.get_state()[1]).all()
    return found


@pytest.mark.parametrize("kind", [Samples, Stream])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=["none", "two", "lasting"]
)
@on_ranks
def test_a_domain_shares_its_samples_and_replicas_divide_them(kind, options):
    first, same, second, also = epochs(kind(), mesh_of(2, 2), shuffle=kind is Samples, **options)
    assert torch.equal(first, same) and torch.equal(second, also) and first.shape == second.shape == (2, 4, 4)
    for rows in torch.cat([first, second], 1):
        assert len(rows[:, 0].unique()) == (7 if kind is Samples else 8)
    assert not torch.isin(first[0, :, 1:], first[1]).any() and not torch.isin(first[..., 1:], second).any()
    if kind is Samples:
        assert not torch.equal(first[0, :, 0], first[1, :, 0])
        assert torch.equal(epochs(kind(), mesh_of(2, 2)["domain"], shuffle=True)[0], first)


@on_ranks
def test_without_replicas_all_ranks_get_all_samples_and_an_epoch_can_be_repeated():
    found = epochs(Samples(), mesh_of((2, 2)))
    assert all(torch.equal(rows, found[0]) for rows in found) and found[0][1, :, 0].tolist() == [*range(7)]
    loader = dp.data_loader(Samples(), mesh_of(4), None, shuffle=True, seed=3)
    first, second = torch.stack(list(loader)), torch.stack(list(loader))
    loader.sampler.set_epoch(1)
    assert torch.equal(torch.stack(list(loader)), second) and not torch.equal(first, second)
    assert len(loader) == 7 and loader.dataset.label == "mine"
    for options in ({"sampler": [1]}, {"seed": -1}, {"in_order": False}):
        with pytest.raises(ValueError, match=next(iter(options))):
            dp.data_loader(Samples(), mesh_of(4), **options)


class Batches(Samples):
    def __getitems__(self, indices):
        return {"indices": indices, "label": self.label}


class CountedStream(Stream):
    def __len__(self):
        return 9


@on_ranks
def test_the_loader_stands_for_the_users_dataset():
    mesh, replica = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "domain")), dist.get_rank() // 2
    loader = dp.data_loader(Batches(), mesh, 3, collate_fn=lambda batch: batch)
    loader.dataset.label = "changed"
    assert next(iter(loader)) == {"indices": [*range(replica, 6, 2)], "label": "changed"}
    assert loader.dataset[5][0] == 5 and list(loader.sampler)[:3] == [*range(replica, 6, 2)]
    loader = dp.data_loader(CountedStream(), mesh, 3)
    assert len(loader) == len(list(loader)) == 2
