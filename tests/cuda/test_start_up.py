"""The ways in which a job on GPUs gets its process group."""

import contextlib
import os
import socket
from pathlib import Path

import machine
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same
from pool import Pool
from torch.distributed.device_mesh import DeviceMesh

import domain_parallel as dp
from domain_parallel.autograd import grad_reducer
from domain_parallel.comm import backends, transport
from domain_parallel.runtime import job, watchdog

pytestmark = pytest.mark.skipif(not machine.has_nccl_for(4), reason="NCCL needs a GPU for each rank")


def meet_at(port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if machine.kind() == "cuda-nccl":  # each rank poses as a machine with one GPU
        os.environ["GROUP_RANK"] = os.environ["RANK"]


@pytest.fixture
def new_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.closing(Pool(4, joins=False)) as pool:
        pool.run(meet_at, port)
        yield pool


def assert_trains_on(mesh):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 2, 13, 9), torch.randn(2, 2, 3, 3, requires_grad=True)
    found, expected = (F.conv2d(t, weight, padding=1) for t in (dp.shard(x, mesh, 2), x))
    assert found.is_cuda and found.device_mesh.device_type == "cuda"
    assert_same(*(torch.autograd.grad(y.square().mean(), weight)[0] for y in (found, expected)))
    assert_same(found.cpu().roll(1, 2), expected.cpu().roll(1, 2))


def with_the_users_group(backend):
    dist.init_process_group(backend)
    assert_trains_on(dp.init_mesh())


@pytest.mark.parametrize("backend", [None, "nccl"])
def test_a_group_that_the_user_started(new_ranks, backend):
    new_ranks.run(with_the_users_group, backend)


def on_some_ranks():
    dist.init_process_group("nccl")
    mesh = DeviceMesh("cuda", [0, 1, 3])
    if mesh.get_coordinate() is not None:
        assert_trains_on(mesh)


def test_a_mesh_of_some_ranks_waits_for_no_other(new_ranks):
    new_ranks.run(on_some_ranks)


def under_srun():
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NTASKS="4", SLURM_STEP_ID="0", SLURM_JOB_ID="7")
    os.environ["SLURM_STEP_NODELIST"] = "localhost"
    torch.cuda.set_device(0)
    assert_trains_on(dp.init_mesh(domain=4))
    return dist.get_rank(), torch.cuda.current_device()


def test_plain_srun_makes_one_job_with_a_gpu_for_each_task(new_ranks):
    assert new_ranks.run(under_srun) == [(rank, rank % (torch.cuda.device_count() or 4)) for rank in range(4)]


def open_sockets():
    return sum(path.exists() and "socket" in os.readlink(path) for path in Path("/proc/self/fd").iterdir())


def sockets_for_the_heartbeat_and_the_saver():
    dp.init_mesh()
    before = open_sockets()
    heartbeat = watchdog.Heartbeat()
    job.background_group()
    return open_sockets() - before, bool(heartbeat)


def test_the_groups_beside_nccl_do_not_connect_all_pairs(new_ranks):
    counts = [count for count, _ in new_ranks.run(sockets_for_the_heartbeat_and_the_saver)]
    assert max(counts[1:]) <= 3  # each group's listener, and one to rank 0


def busy_communicators():
    """The most that have unfinished work at once, in a backward pass that sends halos and buckets."""
    del os.environ[backends.ORDER_VARIABLE]
    dist.init_process_group("nccl")
    mesh, most = dp.init_mesh(), [0]

    class Watch(transport.CommHook):
        def start(self, round):
            handle = self.inner.start(round)
            most.append(len({s.round.stream for s in self.inner._on_gpus.values() if s.works}))
            return handle

    grad_reducer.BUCKET_BYTES_ON_GPUS = 1 << 17
    model = dp.parallelize(torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(3))), mesh)
    with transport.using(Watch()):
        model(dp.shard(torch.randn(1, 64, 8, 2), mesh, 2)).sum().backward()
    return max(most)


def test_without_nccls_own_ordering_one_communicator_works_at_a_time(new_ranks):
    assert new_ranks.run(busy_communicators) == [1] * 4
