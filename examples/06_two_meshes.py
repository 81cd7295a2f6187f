"""A fine grid on all ranks feeds a coarse model on some. Run: torchrun --nproc-per-node 4 examples/06_two_meshes.py"""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

import domain_parallel as dp

FINE, COARSE = 1024, 16


class FineToCoarse(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.GELU())
        self.coarse = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.GELU(), nn.Conv1d(8, 1, 1))
        self.restriction = nn.Parameter(torch.eye(COARSE).repeat_interleave(FINE // COARSE, 0) * COARSE / FINE)

    def forward(self, x, product=torch.matmul):
        return self.coarse(product(self.fine(x), self.restriction))


mesh = dp.init_mesh()
few = DeviceMesh(mesh.device_type, list(range(max(mesh.size() // 2, 1))))  # every rank makes it, inside or not


def onto_few(features, restriction):
    """All ranks send their blocks in turn. Those of `few` add up the products, each for its own cells."""
    return dp.matmul(features, restriction, few, [Shard(2)])


reference = FineToCoarse().to(mesh.device_type)
signal = torch.sin(torch.linspace(0, 20, FINE) + 6 * torch.rand(4, 1, 1)).to(mesh.device_type)
model = dp.parallelize(copy.deepcopy(reference), mesh, split={"restriction": 0})  # it is as large as the fine grid

loss = model(dp.shard(signal, mesh, dim=2), onto_few).square().mean()
loss.backward()  # all ranks get the loss and the gradients, those of the coarse model too

reference(signal).square().mean().backward()
torch.testing.assert_close(model.coarse[0].weight.grad, reference.coarse[0].weight.grad)
torch.testing.assert_close(model.restriction.grad.full_tensor(), reference.restriction.grad)
role = "only sends" if few.get_coordinate() is None else "runs the coarse model"
print(f"rank {mesh.get_rank()} {role}: loss {loss.item():.6f}, gradients same as on one device")
