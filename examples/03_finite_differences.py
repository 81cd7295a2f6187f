"""Heat in a plate with one hot edge. Run: torchrun --nproc-per-node 2 examples/03_finite_differences.py"""

import torch

import domain_parallel as dp


def solve(u, steps=200):
    """Written for one device. The slices exchange one row with each neighbour."""
    for _ in range(steps):
        u[0], u[-1] = 1.0, u[-2]  # a fixed temperature, and an insulated edge
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


mesh = dp.init_mesh(device_type="cpu")
plate = torch.rand(61, 40)
with dp.strict():
    u = solve(dp.shard(plate, mesh, dim=0))
print(f"mean temperature {u.mean():.4f}")

torch.testing.assert_close(u.full_tensor(), solve(plate))
print("same as on one device")
