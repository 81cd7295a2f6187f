"""Whole state from split weights and back, and buffers that `forward` assigns, also under DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import assert_same, mesh_of, mesh_on
from pool import on_ranks
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import domain_parallel as dp

MESHES = {
    "thin": lambda: (mesh_of(4), {"dim": 0, "sizes": (3, 0, 1, 3)}),
    "grid": lambda: (mesh_of((2, 2)), (0, 1)),
    "replicas": lambda: (mesh_of(2, 2)["domain"], 1),
    "without the first": lambda: (mesh_on(2, 3), 0),
}


def stepped(model, steps=1, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().cos()
        optimizer.step()
    return optimizer


def models(way):
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    mesh, cut = MESHES[way]()
    return model, dp.parallelize(copy.deepcopy(model), mesh, split={"0.weight": cut})


@pytest.mark.parametrize("way", MESHES)
@on_ranks
def test_full_state_is_plain_wherever_it_is_asked_for(way):
    model, parallel = models(way)
    for offload in (True, False, None):
        options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=offload)
        state = dp.full_state_dict(parallel) if offload is None else dcp.get_model_state_dict(parallel, options=options)
        expected = model.state_dict() if offload is False or dist.get_rank() == 0 else {}
        assert all(type(tensor) is torch.Tensor and (tensor.is_cpu or offload is False) for tensor in state.values())
        assert_close(dict(state), dict(expected), check_device=False)


@pytest.mark.cpu_only
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("way", ["thin", "grid", "replicas"])
@on_ranks
def test_full_state_loads_into_split_weights_and_training_goes_on(way, broadcast):
    (model, parallel), (_, other) = models(way), models(way)
    options = dcp.StateDictOptions(full_state_dict=True, cpu_offload=broadcast)
    weights, moments = dcp.get_state_dict(parallel, stepped(parallel), options=options)
    options = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    optimizer = torch.optim.Adam(other.parameters(), 0.1)
    dcp.set_model_state_dict(other, weights, options=options)
    dcp.set_optimizer_state_dict(other, optimizer, moments, options=options)
    stepped(other, optimizer=optimizer), stepped(model, 2)
    assert other[0].weight.sharding_shapes() == parallel[0].weight.sharding_shapes()
    for name, expected in model.state_dict().items():
        assert_same(other.state_dict()[name], expected, name)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.position = nn.Linear(3, 3), nn.Parameter(torch.randn(9, 3))
        self.register_buffer("last", torch.zeros(2, 9, 3))
        self.register_buffer("level", torch.zeros(3))

    def forward(self, x):
        y = self.linear(x + self.position) + self.last - self.level
        self.last, self.level = y.detach().tanh(), 0.9 * self.level + 0.1 * y.detach().mean((0, 1))
        return y


@pytest.mark.cpu_only
@pytest.mark.parametrize("calls_before", [0, 1])
@on_ranks
def test_buffers_assigned_in_forward_under_an_outer_ddp(calls_before):
    plain, mesh, x = Remembers(), mesh_of(4), torch.randn(2, 9, 3)
    inner = dp.parallelize(copy.deepcopy(plain), mesh, split={"position": 0})
    model = nn.Sequential(inner)
    for step in range(3):
        model = DistributedDataParallel(model) if step == calls_before else model
        model(dp.shard(x, mesh, 1, (4, 0, 1, 4))).square().mean().backward()
        plain(x).square().mean().backward()
    for found, expected in zip(inner.parameters(), plain.parameters(), strict=True):
        assert_same(found.grad, expected.grad)
    assert_close(dict(dp.full_state_dict(inner)), dict(plain.state_dict()) if dist.get_rank() == 0 else {})
