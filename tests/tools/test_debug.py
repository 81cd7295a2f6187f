"""Ranks that diverge, with the debug mode and without, and our names in a profiler's trace."""

import contextlib
import os
import re

import pytest
import torch
import torch.distributed as dist
from domain_parallel.models import UNet
from harness import mesh_of
from pool import Pool, on_ranks
from torch import nn

import domain_parallel as dp
from domain_parallel._torch import private
from domain_parallel.comm import environment


def one_reads(x, rank):
    if rank == 0:
        print(x.mean().item())
    return (x * 2).sum().item()


def one_waits_for_a_sum(x, rank):
    mean = x.mean()
    if rank == 0:
        print(mean.item())
    dist.barrier()


def one_goes_on(x, rank):
    if rank == 3:
        x.full_tensor()


def branch(x, rank):
    return x + 1 if x.to_local().mean() > 4 else x - 1


def shapes(x, rank):
    return dp.ShardTensor.from_local(
        torch.ones(2, 3 + rank // 2), x.device_mesh, x.placements, "chunk", (8, 3 + rank // 2)
    ).sin()


def whole_differs(x, rank):
    return dp.shard(torch.ones(8) + (rank == 1), x.device_mesh, 0)


def operand_differs(x, rank):
    return x * torch.tensor([1, 1, 1 + 1e-3 * (rank == 2)])


DIVERGING = {
    one_reads: r"rank 0: aten.mean at test_debug.py:\d+: print\(x.mean\(\).item\(\)\).*ranks 1-3: aten.mul.* return",
    one_waits_for_a_sum: r"rank 0: item at test_debug.py.*ranks 1-3: torch.distributed.barrier at test_debug.py",
    one_goes_on: r"ranks 0-2: the end of the debug block.*rank 3: full_tensor at test_debug.py",
    branch: r"ranks 0, 1: aten.sub.*ranks 2, 3: aten.add",
    shapes: r"ranks 0, 1: aten.sin.*shape \(8, 3\).*ranks 2, 3: aten.sin.*shape \(8, 4\)",
    whole_differs: r"should be replicated.*ranks 0, 2, 3: shard at.*rank 1: shard at",
    operand_differs: r"operand 'other'.*should be replicated.*rank 2: aten.mul",
}


@pytest.mark.parametrize("program", DIVERGING, ids=lambda program: program.__name__)
@on_ranks
def test_all_ranks_raise_and_show_each_ranks_op_and_line(program):
    x = dp.shard(torch.arange(8.0)[:, None].repeat(1, 3), mesh_of(4), 0)
    with pytest.raises(dp.DivergenceError) as caught, dp.debug():
        program(x, dist.get_rank())
    assert re.search(DIVERGING[program], str(caught.value), re.DOTALL), caught.value
    assert x.sum().item() == 84  # nothing was sent out of step


@on_ranks
def test_programs_that_agree_pass():
    mesh = mesh_of(2, data=2)
    with dp.debug():
        model = dp.parallelize(UNet(2, 2, 2, width=4, depth=1), mesh)
        x = dp.shard(torch.randn(3, 2, 9, 5), mesh, 2, (8, 1))
        (loss := model(x).square().mean()).backward()
        if dist.get_rank() == 1:
            assert (2 * loss).item() > 0 and x.detach()[:, 0].to_local().numel() and repr(x)
        dp.explain(model, x, ranks=[0], quiet=True) if dist.get_rank() == 0 else None
        own = dp.shard(torch.ones(5 + mesh.get_local_rank("data")), mesh["domain"], 0)  # each replica has its program
        for _ in range(1 + mesh.get_local_rank("data")):
            assert own.sum().item() == len(own)


def wait_in_vain():
    x = dp.shard(torch.ones(1, 1, 8), dp.init_mesh(), 2)
    os.environ[environment.TIMEOUT_VARIABLE] = "0.2"
    environment.timeout.cache_clear()
    if dist.get_rank():
        private.default_store().wait(["gave up"])
    with pytest.raises(dp.DivergenceError) if dist.get_rank() == 0 else contextlib.suppress(RuntimeError) as caught:
        nn.functional.conv1d(x, torch.ones(1, 1, 3))
    private.default_store().set("gave up", "")
    return caught and str(caught.value)


def test_a_time_out_names_the_op_and_the_debug_mode():
    pool = Pool(2)  # a time-out breaks the connection for good
    try:
        message = pool.run(wait_in_vain)[0]
    finally:
        pool.close()
    assert re.match(r"rank 0 timed out while it waited for rank 1 in aten.convolution at test_debug.py:\d+", message)
    assert "DOMAIN_PARALLEL_DEBUG=1" in message


@on_ranks
def test_messages_have_names_in_a_trace():
    x, layer = dp.shard(torch.ones(1, 1, 16), mesh_of(4), 2), nn.Conv1d(1, 1, 3, padding=1)
    with torch.autograd.profiler.profile() as profile:
        layer(x).sum().item()
    names = {event.name() for event in profile.kineto_results.events()}
    assert {f"domain_parallel::{what} exchange (aten.convolution)" for what in ("start", "wait")} <= names
    assert "domain_parallel::wait exchange (item)" in names
