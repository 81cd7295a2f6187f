"""Neighbourhood attention against dense attention under a mask."""

import functools
import math
import random

import machine
import pytest
import torch
import torch.nn.functional as F
from domain_parallel.models import DiT
from harness import Input, assert_same, check, cut_up
from pool import on_ranks
from test_costs import Order
from torch.testing import assert_close

import domain_parallel as dp
from domain_parallel.comm import traffic, transport
from domain_parallel.ops.attention import tiles


def reached(extent, size, dilation, periodic):
    mask = torch.zeros(extent, extent)
    for row in range(extent):
        if periodic:
            keys = [(row + (step - size // 2) * dilation) % extent for step in range(size)]
        else:  # the nearest of the rows on the query's lattice, the earlier one of two
            keys = sorted(range(row % dilation, extent, dilation), key=lambda key: (abs(key - row), key))[:size]
        mask[row, keys] = 1
    return mask


def dense(q, k, v, sizes, dilations, periodic, scale=None):
    mask = functools.reduce(torch.kron, map(reached, q.shape[1:-2], sizes, dilations, periodic)).bool()
    flat = (tensor.flatten(1, -3).transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*flat, mask, scale=scale).transpose(1, 2).reshape(v.shape)


def random_window(seed):
    draw, dims = random.Random(seed), seed % 3 + 1
    grid = [draw.randint(2, (90, 22, 9)[dims - 1]) for _ in range(dims)]
    sizes = [draw.randint(1, min(n, 7)) for n in grid]
    dilations = [draw.randint(1, min(n // size, 4)) for n, size in zip(grid, sizes)]
    return grid, (sizes, dilations, [draw.random() < 0.4 for _ in grid])


def with_gradients(function, operands, *options, **more):
    operands = [tensor.detach().requires_grad_() for tensor in operands]
    out = function(*operands, *options, **more)
    return out, *torch.autograd.grad(out.sin().sum(), operands)


def test_values_and_gradients_are_those_under_a_mask(monkeypatch):
    monkeypatch.setattr(tiles, "ELEMENTS_ON_CPU", 20_000)
    for seed in range(45):
        grid, window = random_window(seed)
        operands = [torch.randn(2, *grid, 3, width, dtype=torch.float64) for width in (4, 4, 3 + seed % 4)]
        options = {"scale": 0.3} if seed % 2 else {}
        assert_close(*(with_gradients(f, operands, *window, **options) for f in (dp.neighborhood_attention, dense)))


@pytest.mark.parametrize("cut", ["uneven", "thin", "grid"])
@on_ranks
def test_any_cut_gives_the_same(cut):
    for seed in range(12):
        grid, window = random_window(seed)
        operands = torch.randn(3, 2, *grid, 2, 4, dtype=torch.float64)
        dims = (1 + seed % 2, 2 - seed % 2)  # a grid of one axis is also cut along its heads
        with dp.strict():
            found = with_gradients(dp.neighborhood_attention, [cut_up(t, dims, cut) for t in operands], *window)
        for got, expected in zip(found, with_gradients(dense, operands, *window)):
            assert_same(got, expected, f"{grid}, {window}")


@pytest.mark.parametrize("dims", [[(1, 2), (2, 1), ()], [(), (1,), (0, 2)], [(4,), (4,), (4,)]], ids=str)
@on_ranks
def test_operands_may_be_cut_differently_or_plain(dims):
    inputs = [Input((2, 9, 8, 2, 4), own, reverse=at == 1) for at, own in enumerate(dims)]
    check(lambda q, k, v: dp.neighborhood_attention(q, k, v, (3, 4), (2, 1), (False, True)), inputs, "grid")


def run_with_neighbours_all_round():
    cut = {"domain": (3, 3)}, [(0.45, 0.05, 0.5), (0.3, 0.4, 0.3)]
    for window in ((3, 1, False), ((5, 4), (1, 2), True)):
        inputs = [Input((2, 40, 60, 2, 4), (1, 2))] * 3
        check(lambda q, k, v, window=window: dp.neighborhood_attention(q, k, v, *window), inputs, cut)


def test_neighbours_all_round(nine_ranks):
    nine_ranks.run(run_with_neighbours_all_round)


@pytest.mark.cpu_only
@on_ranks
def test_inner_tiles_are_worked_on_while_the_halo_travels():
    window, operands = ([5, 3], [1, 1], [False, True]), torch.randn(3, 1, 128, 10, 2, 4, dtype=torch.float64)
    pieces = [cut_up(tensor, [1], ({"domain": 4}, [(0.25,) * 4])) for tensor in operands]
    with pytest.MonkeyPatch.context() as patch, Order("attention") as order, transport.using(order):
        patch.setattr(tiles, "SMALLEST_BATCH", 0)
        found = with_gradients(lambda *qkv: dp.neighborhood_attention(*qkv, *window), pieces)
    assert order.rounds - order.bare == 3
    for got, expected in zip(found, with_gradients(dense, operands, *window)):
        assert_same(got, expected)


@on_ranks
def test_only_the_halo_travels():
    q, k, v = (cut_up(torch.randn(1, 80, 10, 1, 8), [1], "uneven").requires_grad_() for _ in range(3))
    with traffic() as forward:
        out = dp.neighborhood_attention(q, k, v, 5, periodic=True)
    with traffic() as backward:
        out.backward(torch.ones_like(out))
    assert forward.bytes == 2 * 4 * (10 * 8 * 4) and backward.bytes == 2 * forward.bytes
    assert (forward.messages, backward.messages) == (2, 4)
    assert out.sharding_shapes() == q.sharding_shapes()


def test_the_backward_pass_keeps_no_copy_of_the_keys():
    q, k, v = (torch.randn(1, 20, 20, 2, 8, requires_grad=True) for _ in range(3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        dp.neighborhood_attention(q, k, v, 9)
    assert sum(saved) == 4 * q.numel() + math.prod(q.shape[:-1])


def test_autocast_and_an_empty_batch():
    operands = torch.randn(3, 2, 12, 7, 2, 8)
    with torch.autocast(machine.device(), torch.bfloat16):
        out, *grads = with_gradients(dp.neighborhood_attention, operands, 3)
    assert out.dtype == torch.bfloat16
    assert_close([out.float(), *grads], with_gradients(dp.neighborhood_attention, operands, 3), atol=0.1, rtol=0.05)
    assert dp.neighborhood_attention(*operands[:, :0], 3).shape == (0, 12, 7, 2, 8)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 9, 4), (3,), r"\(batch, \*grid, heads, width\)"),
        ((1, 9, 5, 2, 4), (3, 2), "needs 6 points along grid axis 1"),
        ((1, 9, 5, 2, 4), ((3, 3, 3),), "kernel_size must be .* each of the 2 grid axes"),
        ((1, 9, 5, 2, 4), (3, 0), "dilation must be a whole number above 0"),
        ((1, 9, 5, 2, 4), (3, 1, [0, 1]), "periodic must be True or False"),
    ],
)
def test_bad_arguments_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        dp.neighborhood_attention(*torch.zeros(3, *shape), *options)


def dit(dims, **options):
    torch.manual_seed(0)
    model = DiT(2, 3, dims, patch=2, width=12, depth=2, heads=2, **options)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def test_a_dit_whose_window_covers_the_grid_is_the_global_one():
    x = torch.randn(2, 2, 13, 8)
    assert_close(dit(2, window=7, dilation=2)(x), dit(2)(x))


@pytest.mark.parametrize(("periodic", "tokens"), [((), [0, 1, 2, 3, 4, 5]), ((True,), [0, 1, 2, 3, 17, 18, 19])])
def test_a_dit_reaches_as_far_as_its_windows(periodic, tokens):
    x = torch.randn(1, 2, 40, requires_grad=True)
    dit(1, window=3, dilation=2, periodic=periodic)(x)[..., 0].sum().backward()
    reach = x.grad.view(2, 20, 2).any(0).any(1).nonzero().flatten().tolist()
    assert reach == tokens


@pytest.mark.parametrize("cut", ["thin", "grid"])
@on_ranks
def test_a_dit_with_windows_on_pieces(cut):
    check(dit(2, window=3, dilation=2, periodic=[False, True]), [Input((2, 2, 21, 14), (2, 3))], cut)


def test_the_cost_of_a_dit_with_windows_is_linear_in_the_grid():
    def cost(side):
        with torch.autograd.profiler.profile(record_shapes=True, profile_memory=True) as profile:
            dit(2, window=5)(torch.zeros(1, 2, side, side)).sum().backward()
        kernels = [e.input_shapes for e in profile.function_events if e.name.endswith("flash_attention_for_cpu")]
        allocated = sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())
        return sum(math.prod(q[:3]) * k[2] for q, k, *_ in kernels), allocated

    (scores, allocated), (more_scores, more_allocated) = cost(48), cost(144)
    assert more_scores == 9 * scores > 0 and more_allocated < 9.5 * allocated
