"""An existing model, made parallel by two lines. Run: torchrun --nproc-per-node 2 examples/02_existing_model.py"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import domain_parallel as dp

mesh = dp.init_mesh(device_type="cpu")
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1, padding_mode="circular"),
    nn.BatchNorm2d(16),
    nn.GELU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 1, 3, padding=1),
    nn.Upsample(size=(45, 64), mode="bilinear"),
)
sample, target = torch.randn(2, 3, 45, 64), torch.randn(2, 1, 45, 64)
reference = copy.deepcopy(model)
F.mse_loss(reference(sample), target).backward()

model = dp.parallelize(model, mesh)
x, y = dp.shard(sample, mesh, dim=2), dp.shard(target, mesh, dim=2)
with dp.strict():  # an op that needed the whole sample would raise
    F.mse_loss(model(x), y).backward()

torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
print("same as on one device")
