"""`explain` against 16 real ranks, where collectives take the place of direct exchanges."""

import pytest
import torch
from domain_parallel.models import FNO, DiT, UNet
from explained import real_step
from harness import mesh_of
from pool import Pool
from torch import nn

import domain_parallel as dp

SHAPE = 2, 2, 22, 26
PLAYED = 0, 5, 7, 10, 15  # corners, an edge and inner ranks


class Statistics(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return y.softmax(2) + y.cumsum(3) / y.var((2, 3), keepdim=True) + y.amax(2, keepdim=True)


def dit(**options):
    return DiT(2, 2, 2, patch=2, depth=2, heads=4, **options)


# The model, the mesh, and the arguments of `parallelize`. A DiT's block of width 128 is a unit of FSDP2.
RUNS = {
    "UNet": (lambda: UNet(2, 2, 2, width=8, depth=1), ((4, 4), 1), {}),
    "cut FNO": (
        lambda: FNO(2, 2, 2, width=4, modes=4, depth=1),
        ((4, 4), 1),
        {"split": {"*spectral.weight": 0}},
    ),
    "statistics": (lambda: Statistics(2, 4, 1), ((4, 4), 1), {}),
    "DiT, sharded": (lambda: dit(width=128), ((4, 4), 1), {"shard_parameters": True}),
    "windowed DiT, sharded over data": (lambda: dit(width=128, window=3), ((2, 4), 2), {"shard_parameters": "data"}),
}


def traffic_of(name):
    build, mesh, options = RUNS[name]
    return real_step(build(), dp.shard(torch.randn(SHAPE), mesh_of(*mesh), (2, 3)), **options)()


@pytest.fixture(scope="module")
def sixteen_ranks():
    pool = Pool(16, seconds=300)
    yield pool
    pool.close()


@pytest.mark.parametrize("name", RUNS)
def test_the_bytes_and_messages_are_those_of_a_real_step(sixteen_ranks, name):
    (build, (domain, data), options), real = RUNS[name], sixteen_ranks.run(traffic_of, name)
    report = dp.explain(build(), torch.empty(SHAPE), domain=domain, data=data, device="cpu", ranks=PLAYED, **options)
    played = {rank: (play.bytes, play.messages, play.received) for rank, play in report.ranks.items()}
    assert played == {rank: real[rank] for rank in PLAYED}
