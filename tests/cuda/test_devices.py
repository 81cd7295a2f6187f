"""Programs that involve the host and a GPU, and the backward pass, which torch would run on a thread of the GPU."""

import copy
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, cut_up, largest_tensor, mesh_of
from pool import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel import errors
from domain_parallel.comm import traffic


def assigned(x, index):
    x = x.clone()
    x[index] = 7.0
    return x


MIXED = {
    "a scalar": lambda x: (x * torch.tensor(2.0, device="cpu"), torch.tensor(2.0, device="cpu") - x),
    "a mask": lambda x: assigned(x, torch.arange(13, device="cpu") % 3 == 1),
    "indices": lambda x: x[:, torch.tensor([3, 0, 0], device="cpu")],
    "a copy": lambda x: x.clone().copy_(torch.arange(4.0, device="cpu")),
    "pinned": lambda x: x.cpu().pin_memory().to(x.device, non_blocking=True),
    "there and back": lambda x: (x.cpu().roll(2, 0).cumsum(0), x.cpu().sum(0).cuda() + x),
}
REFUSED = {
    "a sum": lambda x: x + torch.ones(4, device="cpu"),
    "a product": lambda x: x @ torch.ones(4, 4, device="cpu"),
    "cat": lambda x: torch.cat([x, x.cpu()]),
    "indices on the GPU": lambda x: x.cpu()[:, torch.tensor([1])],
}


@pytest.mark.parametrize("name", MIXED)
@on_ranks
def test_what_torch_takes_from_the_host(name):
    x = torch.randn(13, 4)
    with dp.strict():
        found = MIXED[name](cut_up(x, (0,), "thin"))
    for got, expected in zip(*map(torch.utils._pytree.tree_leaves, (found, MIXED[name](x))), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("name", REFUSED)
@on_ranks
def test_mixed_devices_raise_on_every_rank_even_one_that_holds_nothing(name):
    with pytest.raises(RuntimeError, match="same device"):
        REFUSED[name](cut_up(torch.randn(13, 4), (0,), "thin"))


class Program(nn.Module):
    def __init__(self, forward, *modules):
        super().__init__()
        self.forward, self.parts = forward, nn.ModuleList(modules)


@on_ranks
def test_a_factorys_tensor_stays_deferred_on_its_way_to_the_device():
    def program(x):
        rows, columns = (torch.linspace(0, 1, size, device="cpu") for size in x.shape)
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).to(x.device)
        pinned = torch.ones(x.shape[1], device="cpu").pin_memory().to(x.device, non_blocking=True)
        return x + torch.zeros(x.shape, device="cpu").to(x.device) + grid[0] * grid[1] + pinned

    x = torch.randn(400, 300)
    pieces, model = dp.shard(x, mesh_of(4), 0), dp.parallelize(Program(program), mesh_of(4))
    with largest_tensor() as largest:
        found = model(pieces)
    assert largest[0] <= x.nbytes / 2
    assert_same(found, program(x))


@on_ranks
def test_no_pointer_comes_with_the_shape_of_the_whole():
    x = cut_up(torch.randn(13, 4), (0,), "uneven")
    for export in (lambda: x.__cuda_array_interface__, x.__dlpack__, lambda: torch.from_dlpack(x), x.data_ptr):
        with pytest.raises(dp.LayoutError, match="to_local"):
            export()


@on_ranks
def test_a_gather_in_the_backward_pass_names_the_users_line():
    class Sorting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: threads.append(threading.current_thread()) or grad)

    x, threads = cut_up(torch.randn(6, 6) + 6 * torch.eye(6), (0, 1), "grid").requires_grad_(), []
    with pytest.warns(dp.GatherWarning):
        errors._warned.clear()
        loss = torch.linalg.det(Sorting.apply(x))
    with pytest.warns(dp.GatherWarning) as caught:
        errors._warned.clear()
        loss.backward()
        line = sys._getframe().f_lineno - 1
    assert {(w.filename, w.lineno) for w in caught if w.category is dp.GatherWarning} == {(__file__, line)}
    assert threads == [threading.current_thread()]


@on_ranks
def test_second_derivatives_and_recomputation_send_what_they_send_on_the_cpu():
    def run(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        for _ in range(dist.get_rank()):  # the ranks have numbered their nodes differently
            weight.sin()
        with traffic() as sent, dp.strict():
            y = checkpoint(lambda x: F.conv2d(x, weight, padding=1).tanh().chunk(2, 1)[0], x, use_reentrant=False)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            slope.square().mean().backward()
        return (sent.messages, sent.bytes, slope.placements, x.grad.sharding_shapes()), weight.grad.cpu()

    x, weight = cut_up(torch.randn(1, 2, 13, 9), (2, 3), "grid"), torch.randn(4, 2, 3, 3)
    (found, grad), (expected, reference) = run(x, weight), run(x.cpu(), weight.cpu())
    assert found == expected
    assert_same(grad, reference, rtol=1e-4, atol=1e-4)


class Atomics(torch.autograd.Function):
    """Rounds the gradient differently on each rank, as a kernel that sums by atomics does."""

    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * (1 + dist.get_rank() * 2.0**-22))


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoders, self.both = nn.ModuleList([nn.Linear(3, 4), nn.Linear(3, 4)]), nn.Parameter(torch.randn(4))

    def forward(self, x):
        conditions = torch.ones(3), torch.tensor([1.0, -2, 3])  # a factory's tensor, and a plain one
        shifts = [Atomics.apply(encode(c) * self.both) for encode, c in zip(self.encoders, conditions)]
        return (x * self.both + sum(shifts)).square().mean()


@pytest.mark.parametrize("kind", ["plain", "sharded", "copied"])
@pytest.mark.parametrize("domain, data", [(4, 1), (2, 2)])
@on_ranks
def test_replicated_parameters_stay_equal_to_the_bit(domain, data, kind):
    mesh, plain = mesh_of(domain, data), Conditioned()
    model = dp.parallelize(copy.deepcopy(plain), mesh, shard_parameters=kind == "sharded")
    model = copy.deepcopy(model) if kind == "copied" else model
    optimizers = [torch.optim.AdamW(module.parameters(), 0.01) for module in (plain, model)]
    for _ in range(4):
        x = torch.randn(4, 13, 4)
        for optimizer, loss in zip(optimizers, (plain(x), model(dp.shard(x, mesh, 1)))):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    for got, (name, expected) in zip(model.parameters(), plain.named_parameters(), strict=True):
        assert_same(got, expected, rtol=1e-4, atol=1e-4)
        own = got.grad.full_tensor() if hasattr(got, "full_tensor") else got.grad
        dist.all_gather_object(grads := [None] * 4, own.tolist())
        assert grads == [grads[0]] * 4, (name, grads)


@on_ranks
def test_one_rank_may_train_on_a_plain_tensor_by_itself():
    model = dp.parallelize(Conditioned(), mesh_of(4))
    with traffic() as sent:
        if dist.get_rank() == 0:
            model(torch.randn(13, 4)).backward()
    assert sent.messages == 0


@on_ranks
def test_explain_takes_a_model_that_names_its_device():
    model = Program(lambda x: x + torch.arange(x.shape[1], device="cuda") + torch.ones(()).cuda(), nn.Linear(1, 1))
    plan = dp.explain(model, torch.empty(40, 30, device="meta").requires_grad_(), domain=8, dim=0, quiet=True)
    assert "40x30" in str(plan)
