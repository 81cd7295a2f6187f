"""The code round a model: losses and solvers, batches that are objects, unusual buffers, and saving from one rank."""

import copy
import dataclasses
import types

import pytest
import torch
import torch.distributed as dist
from harness import Input, assert_same, check, mesh_of
from pool import on_ranks
from torch import nn

import domain_parallel as dp


def integrate(x):
    solution = torch.empty(torch.tensor(3), *x.shape, dtype=x.dtype)
    for step in range(3):
        solution[step] = x = x.sin()
    return solution * torch.zeros(x.shape, dtype=x.dtype).scatter_(0, x.argmax(0, keepdim=True), 1)


@on_ranks
def test_deferred_keeps_a_solver_split():
    def program(x):
        if not isinstance(x, dp.ShardTensor):
            return integrate(x)
        with dp.deferred(x.device_mesh):
            return integrate(x)

    check(program, [Input((3, 9, 7), (1, 2))], "grid")
    assert type(torch.zeros(2)) is torch.Tensor


@dataclasses.dataclass(slots=True)
class Batch:
    fields: dict


class TakesBatch(nn.Module):
    def forward(self, batch):
        return integrate(batch.fields["u"])


@pytest.mark.parametrize("kind", [Batch, types.SimpleNamespace])
@on_ranks
def test_the_mesh_is_found_in_a_batch_that_is_an_object(kind):
    def program(x):
        model = dp.parallelize(TakesBatch(), x.device_mesh) if isinstance(x, dp.ShardTensor) else TakesBatch()
        return model(kind(fields={"u": x}))

    check(program, [Input((3, 9, 7), (1, 2))], "thin")


@on_ranks
def test_expanded_and_sparse_buffers_get_the_first_ranks_values():
    def buffers(rank):
        dense = torch.eye(3).roll(rank, 0) * (rank + 1)
        return {"expanded": dense[:1].expand(5, 3), "coo": dense.to_sparse(), "csr": dense.to_sparse_csr()}

    model = nn.Module()
    for name, buffer in buffers(dist.get_rank()).items():
        model.register_buffer(name, buffer)
    dp.parallelize(model, mesh_of(4))
    for name, expected in buffers(0).items():
        assert_same(model.get_buffer(name).to_dense(), expected.to_dense())
    model.coo = torch.eye(3)[: 3 - dist.get_rank() % 2].diag().diag().to_sparse().sparse_resize_((3, 3), 2, 0)
    with pytest.raises(dp.LayoutError, match="the modules differ.*coo"):
        dp.parallelize(model, mesh_of(4))


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks
def test_the_full_state_dict_is_plain_and_on_the_first_rank(sharded):
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 9))
    parallel = dp.parallelize(
        copy.deepcopy(model), mesh_of((2, 2)), split={"0.weight": (0, 1)}, shard_parameters=sharded
    )
    with dp.strict():
        state = dp.full_state_dict(parallel)
    assert list(state) == (list(model.state_dict()) if dist.get_rank() == 0 else [])
    for name, tensor in state.items():
        assert type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
        assert torch.equal(tensor, model.state_dict()[name].cpu())
