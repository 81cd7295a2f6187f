"""Every way in which a plain DTensor can meet a ShardTensor, above all as a gradient."""

import copy

import pytest
import torch
import torch.distributed as dist
from domain_parallel.models.dit import DiT
from harness import CUTS, assert_same, cut_up, whole
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor

import domain_parallel as dp


def as_dtensor(tensor):
    """The same values as a DTensor that is cut in its last dims; a plain tensor in the run on one device."""
    if not isinstance(tensor, dp.ShardTensor):
        return tensor
    mesh = tensor.device_mesh
    placements = [Shard(tensor.ndim - 2 + axis) for axis in range(mesh.ndim)]
    return distribute_tensor(tensor.full_tensor().detach(), mesh, placements, src_data_rank=None)


class ReturnsDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return as_dtensor(grad * 2)


class PlainLoss(torch.autograd.Function):
    """Its output and the gradient that it takes are plain, so the backward pass starts outside the library."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return whole(x.square().sum())

    @staticmethod
    def backward(ctx, grad):
        return as_dtensor(2 * ctx.saved_tensors[0] * grad)


def tokens(x):
    return x.sin().flatten(2).mT.reshape(2, -1, 3)


def by_argument(y):
    y.backward(gradient=as_dtensor(y.detach().cos()))


def by_function(y):
    ReturnsDTensor.apply(y).square().sum().backward()


def by_hook(y):
    y.register_hook(lambda grad: as_dtensor(grad * 3))
    y.square().sum().backward()


def by_node_hooks(y):
    z = y.tanh()
    z.grad_fn.register_prehook(lambda grads: (as_dtensor(grads[0]),))
    z.grad_fn.register_hook(lambda grads, _: (as_dtensor(grads[0]),))
    (z * y).sum().backward()


def by_module_hook(y):
    layer = torch.nn.Tanh()
    layer.register_full_backward_hook(lambda _, grads, __: (as_dtensor(grads[0]),))
    (layer(y) * y).sum().backward()


def with_two_consumers(y):
    (y.cos() + ReturnsDTensor.apply(y) + y * ReturnsDTensor.apply(y)).square().sum().backward()


def with_a_plain_loss(y):
    loss = whole((ReturnsDTensor.apply(y) + y).square().mean())
    assert type(loss) is torch.Tensor
    loss.backward()


def with_a_plain_function(y):
    (PlainLoss.apply(y) + PlainLoss.apply(y.cos())).backward()


def on_either_side(y):
    other = as_dtensor(y.detach().cos())
    (other * y + y.sin() / (other + 2) - torch.cat([other, y]).mean(0)).square().sum().backward()


def through_a_dtensor(y):
    z = y.to_dtensor() if isinstance(y, dp.ShardTensor) else y
    whole(z.sin()).square().sum().backward()


WAYS = [
    by_argument,
    by_function,
    by_hook,
    by_node_hooks,
    by_module_hook,
    with_two_consumers,
    with_a_plain_loss,
    with_a_plain_function,
    on_either_side,
    through_a_dtensor,
]


def run_way(way, cut, grid):
    x = torch.randn(2, 3, *grid, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(3, 1, 1, dtype=torch.float64, requires_grad=True)
    pieces, replica = cut_up(x, (2, 3), cut).requires_grad_(), weight.detach().requires_grad_()
    way(tokens(x * weight))
    with dp.strict():
        way(tokens(pieces * replica))
    assert type(replica.grad) is torch.Tensor and pieces.grad.sharding_shapes() == pieces.sharding_shapes()
    assert_same(pieces.grad, x.grad)
    assert_same(replica.grad, weight.grad)


# On four ranks, 35 tokens are cut 9/9/9/8 and 5 tokens 2/2/1/0.
@pytest.mark.parametrize("grid", [(7, 5), (5, 1)], ids=["indivisible", "empty chunk"])
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("way", WAYS)
def test_dtensor_gradients(ranks, way, cut, grid):
    ranks.run(run_way, way, cut, grid)


def run_dit(way, cut, parameters):
    model = DiT(in_channels=2, out_channels=2, dims=2, width=16, depth=2, heads=2, patch=2).double()
    for parameter in model.parameters():  # adaLN-Zero starts with gradients of zero
        torch.nn.init.normal_(parameter, std=0.2)
    x = torch.randn(2, 2, 9, 7, dtype=torch.float64)
    pieces = cut_up(x, (2, 3), cut)
    mesh, parallel = pieces.device_mesh, copy.deepcopy(model)
    dp.parallelize(distribute_module(parallel, mesh) if parameters == "dtensor" else parallel, mesh)
    way(model(x))
    with dp.strict():
        way(parallel(pieces))
    for (name, expected), found in zip(model.named_parameters(), parallel.parameters()):
        assert expected.grad is None or type(found.grad) is (DTensor if parameters == "dtensor" else torch.Tensor)
        assert_same(found.grad, expected.grad, name)


@pytest.mark.parametrize("parameters", ["plain", "dtensor"])
@pytest.mark.parametrize("cut", ["thin", "grid"])
@pytest.mark.parametrize("way", [by_argument, with_two_consumers, with_a_plain_loss])
def test_through_a_whole_dit(ranks, way, cut, parameters):
    ranks.run(run_dit, way, cut, parameters)


def run_split_parameters(cut):
    x, table = torch.randn(2, 9, 5, dtype=torch.float64), torch.randn(9, 5, dtype=torch.float64, requires_grad=True)
    pieces = cut_up(x, (1, 2), cut)
    placements = [Shard(0)] * pieces.device_mesh.ndim
    parameter = torch.nn.Parameter(distribute_tensor(table.detach(), pieces.device_mesh, placements))
    for _ in range(2):
        ((table + x).tanh() @ table.T).square().sum().backward()
        ((parameter + pieces).tanh() @ parameter.T).square().sum().backward()
    assert type(parameter.grad) is DTensor and list(parameter.grad.placements) == placements
    assert_same(parameter.grad, table.grad)


@pytest.mark.parametrize("cut", CUTS)
def test_split_dtensor_parameters_get_dtensor_gradients(ranks, cut):
    ranks.run(run_split_parameters, cut)


def run_other_placements():
    x = torch.randn(6, 5, dtype=torch.float64)
    pieces = cut_up(x, (0, 1), "grid").requires_grad_()
    mesh, share = pieces.device_mesh, torch.full((30,), dist.get_rank() + 1.0, dtype=torch.float64)
    for placements, expected in [([Partial(), Partial()], 10), ([Partial("avg"), Partial()], 5)]:
        (grad,) = torch.autograd.grad(pieces.view(-1), pieces, DTensor.from_local(share, mesh, placements))
        assert grad.sharding_shapes() == pieces.sharding_shapes()
        assert_same(grad, torch.full_like(x, expected))
    pieces.register_hook(as_dtensor)
    pieces.view(-1).backward(distribute_tensor(x.view(-1), mesh, [Replicate(), Shard(0)]))
    assert pieces.grad.sharding_shapes() == pieces.sharding_shapes()
    assert_same(pieces.grad, x)
    assert_same(dp.ShardTensor.from_dtensor(pieces.to_dtensor()), x)


def test_partial_and_replicated_dtensors(ranks):
    ranks.run(run_other_placements)


def run_miscut():
    mesh = cut_up(torch.ones(8), (0,), "uneven").device_mesh
    miscut = DTensor.from_local(torch.ones([1, 3, 1, 3][dist.get_rank()]), mesh, [Shard(0)], shape=(8,), stride=(1,))
    with pytest.raises(dp.LayoutError, match="cut like torch.chunk"):
        dp.ShardTensor.from_dtensor(miscut)


def test_a_dtensor_that_is_not_cut_in_chunks_is_refused(ranks):
    ranks.run(run_miscut)
