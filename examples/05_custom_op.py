"""A stencil written in NumPy. Run: torchrun --nproc-per-node 2 examples/05_custom_op.py"""

import numpy as np
import torch

import domain_parallel as dp


@torch.library.custom_op("example::laplacian", mutates_args=(), device_types="cpu")
def laplacian(u: torch.Tensor) -> torch.Tensor:
    field = u.detach().numpy()
    return torch.from_numpy(sum(np.roll(field, shift, axis) for shift in (-1, 1) for axis in (0, 1)) - 4 * field)


laplacian.register_fake(torch.empty_like)
laplacian.register_autograd(lambda ctx, grad: laplacian(grad))  # the operator is symmetric
dp.register_rule(laplacian, stencil={0: 1, 1: 1}, periodic=True)

mesh = dp.init_mesh(device_type="cpu")
whole = torch.randn(31, 20, requires_grad=True)
u = dp.shard(whole.detach(), mesh, dim=0).requires_grad_()
with dp.strict():
    laplacian(u).square().sum().backward()

laplacian(whole).square().sum().backward()
torch.testing.assert_close(u.grad.full_tensor(), whole.grad)
print("same as on one device")
