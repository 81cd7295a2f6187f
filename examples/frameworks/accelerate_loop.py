"""accelerate on split samples. Run: torchrun --nproc-per-node 4 examples/frameworks/accelerate_loop.py"""

import accelerate
import torch
import torch.nn.functional as F
from torch import nn

import domain_parallel as dp

mesh = dp.init_mesh(domain=2, data=2, device_type="cpu")
dataset = torch.utils.data.TensorDataset(torch.randn(8, 3, 15, 16), torch.randn(8, 1, 15, 16))
net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 3, padding=1))

accelerator = accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(dp.parallelize(net, mesh), torch.optim.SGD(net.parameters(), lr=0.1))
loader = dp.data_loader(dataset, mesh, batch_size=2, shuffle=True)  # `prepare` would deal its batches out to the ranks

for epoch in range(2):
    for batch in loader:
        x, y = (dp.shard(tensor, mesh["domain"], dim=2) for tensor in batch)
        optimizer.zero_grad()
        accelerator.backward(loss := F.mse_loss(model(x), y))
        optimizer.step()
    accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(loss.detach(), 'mean').item():.4f}")
