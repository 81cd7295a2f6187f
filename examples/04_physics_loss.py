"""A loss with second derivatives, on split points. Run: torchrun --nproc-per-node 2 examples/04_physics_loss.py"""

import copy

import torch
from torch import nn

import domain_parallel as dp


def poisson_residual(model, points):
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    laplacian = sum(torch.autograd.grad(slope[:, i].sum(), points, create_graph=True)[0][:, i] for i in range(2))
    return (laplacian + torch.sin(torch.pi * points).prod(1)).square().mean()


def train(model, points):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        loss = poisson_residual(model, points.requires_grad_())
        loss.backward()
        optimizer.step()
    return loss.item()


mesh = dp.init_mesh(device_type="cpu")
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
reference, points = copy.deepcopy(model), torch.rand(1001, 2)
with dp.strict():
    loss = train(dp.parallelize(model, mesh), dp.shard(points, mesh, dim=0))
print(f"residual {loss:.5f}")

torch.testing.assert_close(loss, train(reference, points), rtol=1e-4, atol=0)
print("same as on one device")
