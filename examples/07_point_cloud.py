"""Message passing on a point cloud. Run: torchrun --nproc-per-node 2 examples/07_point_cloud.py"""

import torch

import domain_parallel as dp


class Layer(torch.nn.Module):
    """Written for one device."""

    def __init__(self, width):
        super().__init__()
        self.message = torch.nn.Linear(width, width)

    def forward(self, x, edges):
        messages = self.message(x[edges[0]] - x[edges[1]]).tanh()
        return x + torch.zeros(x.shape).index_add_(0, edges[1], messages)


mesh = dp.init_mesh(device_type="cpu")
layer = dp.parallelize(Layer(8), mesh)
points, features = torch.rand(3000, 3), torch.randn(3000, 8)

with dp.strict():
    part = dp.partition(points, mesh)  # each rank gets a compact region
    near = part.apply(points)
    edges = dp.radius_search(near, near, 0.08).flip(0)  # from each neighbour to its query
    result = part.restore(layer(part.apply(features), edges))
print(f"{part}: this rank holds {edges.to_local().shape[1]} of {edges.shape[1]} edges")

torch.testing.assert_close(result.full_tensor(), layer(features, dp.radius_search(points, points, 0.08).flip(0)))
print("same as on one device")
