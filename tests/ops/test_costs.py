"""What ops send and allocate."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import cut_up, kernels, largest_allocation, mesh_of
from pool import on_ranks
from torch import fft, nn
from torch.utils._python_dispatch import TorchDispatchMode

import domain_parallel as dp
from domain_parallel.comm import traffic, transport
from domain_parallel.dispatch import torch_dispatch

EVEN = ({"domain": 4}, [(0.25,) * 4])


class Grid(nn.Module):
    def forward(self, x):
        rows, columns = torch.meshgrid(*(torch.linspace(0, 1, n) for n in x.shape[2:]), indexing="ij")
        return x + torch.zeros(x.shape) + torch.stack([rows, columns] * 4).sin()


def weight(*shape):
    return torch.ones(shape, requires_grad=True)


LEAN = {
    "mean": lambda x: x.mean(),
    "mean of rows": lambda x: x.mean(2),
    "loss": lambda x: F.mse_loss(x, torch.ones_like(x)),
    "row and maximum": lambda x: x[:, :, 5].sum() + x.max(2).values.sum() + x.max(),
    "unused chunk": lambda x: x.split([1, 7], 1)[0],
    "variance": lambda x: x.std() + x.norm(),
    "softmax": lambda x: x.softmax(2),
    "views": lambda x: x.reshape(2, 8, 48, 64).flatten(2)[..., 1:],
    "pad": lambda x: sum(F.pad(x, (1, 2, 2, 1), mode) for mode in ("constant", "reflect", "circular")),
    "conv": lambda x: F.conv_transpose2d(F.conv2d(x, weight(8, 8, 3, 3), stride=2), weight(8, 8, 3, 3), stride=2),
    "norms": lambda x: F.layer_norm(F.group_norm(x, 2), (64, 48)),
    "product over the cut": lambda x: x.mT @ weight(64, 64),
    "modes and back": lambda x: x + weight(64, 2) @ (weight(2, 64) @ x).tanh(),
    "expanded operand": lambda x: x * weight(2, 8, 1, 1).expand(x.shape),
    "fft": lambda x: fft.irfft2(fft.rfft2(x)),
    "lone fft": lambda x: fft.irfft(fft.rfft(x.reshape(-1))),
    "random": lambda x: F.dropout(x) + torch.randn_like(x),
    "factories": Grid(),
    "nonzero": lambda x: x.sum() * (x > 3).nonzero().sum(),
}


def run_lean(name, cut):
    x = cut_up(torch.randn(2, 8, 64, 48), (2, 3), cut).requires_grad_()
    program = dp.parallelize(LEAN[name], x.device_mesh) if isinstance(LEAN[name], nn.Module) else LEAN[name]
    with dp.strict(), largest_allocation() as largest:
        program(x).sum().backward()
    assert largest[0] < x.numel() * 4


@pytest.mark.parametrize("cut", ["uneven", "grid"])
@pytest.mark.parametrize("name", LEAN)
def test_no_rank_allocates_the_whole_domain(ranks, name, cut):
    ranks.run(run_lean, name, cut)


@pytest.mark.parametrize("name", ["silu", "mish"])
@on_ranks
def test_an_activations_gradient_is_one_kernel(name):
    y = getattr(F, name)(cut_up(torch.randn(9, 4), (0,), "uneven").requires_grad_())
    y.sum().backward(retain_graph=True)  # planning runs the composite form, on meta tensors
    with kernels() as names:
        y.sum().backward()
    assert f"aten::{name}_backward" in names and "aten::sigmoid" not in names


def run_attention_memory(heads):
    q = cut_up(torch.randn(1, heads, 4096, 32), (2,), EVEN).requires_grad_()
    with dp.strict(), largest_allocation() as largest:
        F.scaled_dot_product_attention(q, q, q).sum().backward()
    assert largest[0] < q.numel() * 4


@pytest.mark.parametrize("heads", [3, 4], ids=["ring", "head exchange"])
def test_attention_builds_neither_scores_nor_all_keys(ranks, heads):
    ranks.run(run_attention_memory, heads)


def run_free_views():
    x = cut_up(torch.randn(2, 4, 15, 12), (2, 3), "grid").requires_grad_()
    with traffic() as sent:
        y = x.flatten(2).mT.reshape(-1, 4).sin().view(2, 15, 12, 4)[:, 1::2, 3].unsqueeze(0).flatten()
        y.backward(torch.ones_like(y))
    assert sent.messages == 0


def test_views_send_nothing(ranks):
    ranks.run(run_free_views)


def run_halo():
    x, kernel = cut_up(torch.randn(2, 3, 32, 10), (2,), EVEN).requires_grad_(), torch.randn(5, 3, 3, 3)
    neighbours = 1 if dist.get_rank() in (0, 3) else 2
    with traffic() as forward:
        y = F.conv2d(x, kernel, padding=1)
    with traffic() as backward:
        y.backward(torch.ones_like(y))
    assert (forward.messages, forward.bytes) == (neighbours, neighbours * 2 * 3 * 10 * 4)
    assert (backward.messages, backward.bytes) == (neighbours, neighbours * 2 * 5 * 10 * 4)
    assert y.offsets() == x.offsets()


def test_a_convolution_sends_its_halo_once_in_each_pass(ranks):
    ranks.run(run_halo)


def run_norm_messages():
    x = cut_up(torch.randn(2, 4, 32, 10), (2,), EVEN).requires_grad_()
    with traffic() as sent:
        F.group_norm(x, 2).backward(x.detach())
    assert sent.messages == 2 * 3


def test_a_norm_takes_one_round_in_each_pass(ranks):
    ranks.run(run_norm_messages)


def run_pending():
    x = cut_up(torch.ones(8, 3), (0,), EVEN)
    with traffic() as sent:
        total = x.sum(0) * 2 - x.mean(0)
        row = total.view(1, 3)
        assert sent.messages == 0 and total.placements[0].is_partial()
        assert row.tanh().shape == (1, 3) and total.tolist() == [15, 15, 15]
    assert sent.messages == 3 and total.placements[0].is_replicate()


def test_sums_stay_pending_and_resolve_once_for_all_aliases(ranks):
    ranks.run(run_pending)


def run_buckets():
    model = dp.parallelize(nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))), mesh_of(4))
    y = model(cut_up(torch.randn(9, 4), (0,), "thin"))
    with traffic() as sent:
        y.backward(torch.ones_like(y))
    assert (sent.messages, sent.bytes) == (3, 3 * 6 * 20 * 4)


def test_parameter_gradients_travel_in_one_bucket(ranks):
    ranks.run(run_buckets)


def run_solver():
    u = cut_up(torch.randn(41), (0,), "uneven")
    shapes, plans = u.sharding_shapes(), []
    torch_dispatch.forget_plans()
    for step in range(1000):
        u = F.pad(u[2:] + u[:-2] - 2 * u[1:-1], (1, 1)) * (0.1 + step / 100000) + F.pad(u, (0, 1))[1:]
        u = torch.cat([u[:1], u[2:], u[-1:]])
        plans.append(len(torch_dispatch._plans))
    assert u.sharding_shapes() == shapes and plans[2] == plans[-1]


def test_cuts_do_not_drift_and_changing_scalars_make_no_plans(ranks):
    ranks.run(run_solver)


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


STENCILS = {
    "slices": lambda u: u + F.pad(laplacian(u), (1, 1, 1, 1)),
    "in place": lambda u: u[1:-1, 1:-1].add_(laplacian(u)),
    "one term at a time": lambda u: F.pad(u[2:] - 2 * u[1:-1] + u[:-2], (0, 0, 1, 1)),
    "padded first": lambda u: u + laplacian(F.pad(u, (1, 1, 1, 1))),
    "rolls": lambda u: u.roll(1, 0) + u.roll(-1, 0) - 2 * u,
}


@pytest.mark.parametrize("name", STENCILS)
@on_ranks
def test_a_stencil_sends_one_row_to_each_neighbour(name):
    u = cut_up(torch.randn(52, 100), (0,), EVEN)
    with traffic() as sent:
        STENCILS[name](u)
    assert sent.bytes <= 102 * 4 * (1 if dist.get_rank() in (0, 3) and name != "rolls" else 2)


@on_ranks
def test_shifted_windows_move_only_the_rows_that_change_owner():
    x = dp.shard(torch.randn(1, 32, 48, 3), mesh_of((2, 2)), (1, 2))
    with traffic() as sent:
        windows = x.roll((-2, -2), (1, 2)).view(8, 4, 12, 4, 3).transpose(1, 2).reshape(-1, 16, 3)
        (windows @ windows.mT).softmax(-1) @ windows
    assert sent.bytes == (16 * 24 - 14 * 22) * 3 * 4


@on_ranks
def test_no_piece_is_copied_to_attach_a_halo():
    u = cut_up(torch.randn(1200, 256), (0,), EVEN)
    with kernels() as names:
        u[2:] + u[:-2]
    assert "aten::add" in names and "aten::copy_" not in names


class Order(transport.CommHook, TorchDispatchMode):
    """Counts the rounds during which none of the `heavy` kernels ran."""

    def __init__(self, heavy):
        TorchDispatchMode.__init__(self)
        self.heavy, self.count, self.bare, self.rounds, self.work = heavy, 0, 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if dp.ShardTensor in types:
            return NotImplemented
        if self.heavy in func.name() and not args[0].is_meta:
            self.count += 1
            named = dict(zip((argument.name for argument in func._schema.arguments), args))
            if "query" in named:
                self.work += named["query"].shape[2] * named["key"].shape[2] / (2 if named.get("is_causal") else 1)
        return func(*args, **(kwargs or {}))

    def start(self, round):
        self.rounds += 1
        return self.count, self.inner.start(round)

    def wait(self, round, handle):
        self.bare += handle[0] == self.count
        self.inner.wait(round, handle[1])


OVERLAPPED = {
    "convolution": ((2, 3, 32, 10), lambda x: F.conv2d(x, torch.ones(3, 3, 3, 3), padding=1)),
    "attention": ((1, 3, 32, 8), lambda x: F.scaled_dot_product_attention(x, x, x)),
}


@pytest.mark.parametrize("heavy", OVERLAPPED)
@on_ranks
def test_a_rank_computes_while_its_messages_travel(heavy):
    shape, function = OVERLAPPED[heavy]
    x = cut_up(torch.randn(shape), (2,), EVEN).requires_grad_()
    with Order(heavy) as order, transport.using(order):
        function(x).backward(x.detach())
    assert order.rounds and not order.bare


@on_ranks
def test_buckets_leave_before_the_backward_pass_ends():
    model = dp.parallelize(nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3))), mesh_of(4))
    y = model(cut_up(torch.randn(8, 1024), (0,), EVEN))
    with Order("mm") as order, transport.using(order):
        y.backward(y.detach())
    assert (order.rounds, order.bare) == (3, 1)


def run_causal_work():
    x = cut_up(torch.randn(1, 3, 64, 8), (2,), EVEN)
    with Order("attention") as order:
        F.scaled_dot_product_attention(x, x, x, is_causal=True)
    return order.work


def test_causal_attention_gives_all_ranks_the_same_work(ranks):
    assert ranks.run(run_causal_work) == [64 * 64 / 2 / 4] * 4


class Spectral(nn.Module):
    def forward(self, x):
        spectrum = fft.rfft2(x)
        out = torch.zeros(spectrum.shape, dtype=spectrum.dtype)
        out[..., :3, :3] = torch.einsum("bixy,io->boxy", spectrum[..., :3, :3], torch.ones(2, 2, dtype=out.dtype))
        return fft.irfft2(out)


@on_ranks
def test_a_spectral_layer_transposes_its_half_spectrum_twice_in_each_pass():
    x = cut_up(torch.randn(1, 2, 64, 62), (2,), EVEN).requires_grad_()
    model = dp.parallelize(Spectral(), x.device_mesh)
    with traffic() as sent:
        model(x).backward(x.detach())
    assert sent.bytes <= 1.05 * 4 * (2 * 16 * 24 * 8)


@on_ranks
def test_a_new_shape_evicts_no_other_plan():
    def step(rows):
        x = dp.shard(torch.ones(rows, 2), mesh_of(4), 0).requires_grad_()
        (x[1:] * x[:-1]).tanh().mean().backward()
        return len(torch_dispatch._plans)

    torch_dispatch.forget_plans()
    counts = [step(rows) for rows in (200, 201, 202, 200, 201)]
    assert counts[0] < counts[1] < counts[2] == counts[3] == counts[4]
