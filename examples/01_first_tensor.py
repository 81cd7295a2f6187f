"""A first sharded tensor. Run: torchrun --nproc-per-node 2 examples/01_first_tensor.py"""

import torch

import domain_parallel as dp

mesh = dp.init_mesh(device_type="cpu")  # all ranks along one axis; they now draw the same random numbers
whole = torch.randn(101, 8)
x = dp.shard(whole, mesh, dim=0)
print(f"rank {mesh.get_rank()} holds {len(x.to_local())} of {len(x)} rows, from row {x.offsets(0)}")

standardised = (x - x.mean(0)) / x.std(0)  # the statistics are those of all rows
torch.testing.assert_close(standardised.full_tensor(), (whole - whole.mean(0)) / whole.std(0))
print("same as on one device")
