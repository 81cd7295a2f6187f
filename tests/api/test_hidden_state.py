"""Programs whose every op is right alone, and which depend on aliases, lazy tensors or what one rank does alone."""

import copy
import gc
import pickle
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, cut_up, kernels, mesh_of
from pool import Pool, on_ranks
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel.comm import traffic, transport

pytestmark = pytest.mark.cpu_only


class Forward(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x)


def agrees(program, cut="thin", x=None):
    """As a parallelized forward, the program gives on pieces what it gives on the whole."""
    x = torch.randn(9, 6, dtype=torch.float64) if x is None else x
    pieces = cut_up(x, (0, 1), cut)
    with dp.strict(), warnings.catch_warnings():
        warnings.simplefilter("error")
        found = dp.parallelize(Forward(program), pieces.device_mesh)(pieces)
    assert_same(found, program(x.clone()))


def peak_bytes(function):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return np.cumsum([event.nbytes() for event in events]).max()


# What one rank does alone

LOOKS = {
    "tolist": lambda u: u.tolist(),
    "numpy of a view": lambda u: u[1:].numpy().sum(),
    "sum": lambda u: u.sum().item(),
    "repr": repr,
    "address": lambda u: u.data_ptr(),
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("cut", ["thin", "grid"])
@on_ranks
def test_one_rank_may_look_at_a_factorys_tensor(look, cut):
    def program(x):
        u = torch.ones(x.shape, dtype=x.dtype)
        rim = u[-1]
        if dist.get_rank() == 0:
            LOOKS[look](u)
        u[0] = 3
        doubled = u * 2
        u += x
        return u * doubled + rim

    agrees(program, cut)


@pytest.mark.parametrize("name", ["new_zeros", "repeat"])
@on_ranks
def test_one_rank_may_ask_for_the_piece_of_a_replica(name):
    def program(x):
        u = x.new_zeros(9, 6, 1) if name == "new_zeros" else x.amax().tanh().repeat(9, 6, 1) + 1
        if dist.get_rank() == 1 and isinstance(u, dp.ShardTensor):
            u.to_local()
        return u.add_(x[..., None]).sum()

    agrees(program, "grid")


@on_ranks
def test_a_cut_that_one_rank_makes_changes_no_other_tensor():
    values = torch.arange(16.0)
    u = dp.shard(values, mesh_of(4), 0)
    if dist.get_rank() == 0:
        dp.shard(torch.zeros(16), mesh_of(4), 0, sizes=(5, 4, 4, 3))
    shifted = F.pad(u[:-1], (1, 0))
    model = dp.parallelize(nn.Linear(1, 16), mesh_of(4), split={"bias": 0})
    assert shifted.sharding_shapes() == model.bias.sharding_shapes() == u.sharding_shapes()
    assert_same(shifted * u, F.pad(values[:-1], (1, 0)) * values)


@on_ranks
def test_one_rank_may_log_any_of_many_terms_and_make_scalars_of_its_own():
    values, weight = torch.randn(80, 8, 8), torch.ones(1, requires_grad=True)
    x = cut_up(values, (1,), "thin")
    for _ in range(2):
        terms = [(x[channel] * weight).square().mean() for channel in range(79)] + [(x * weight)[79, 7, 0]]
        terms += [x.abs().mean(), (x * weight).mean().detach(), (x * weight).sum((0, 1, 2), keepdim=True)]
        loss = sum(terms[1:], terms[0])
        if dist.get_rank() == 0:
            repr(terms[0] * 2)
        loss.backward()
        with traffic() as sent:
            logged = [term.item() for term in terms] if dist.get_rank() == 0 else []
        expected = [*values[:79].square().mean((1, 2)).tolist(), values[79, 7, 0].item()]
        expected += [values.abs().mean().item(), values.mean().item(), values.sum().item()]
        assert sent.messages == 0 and logged == pytest.approx(expected[: len(logged)], rel=1e-4)


@on_ranks
def test_one_rank_may_print_a_node():
    values, weight = torch.randn(8, 6), torch.ones(6, requires_grad=True)
    x = cut_up(values, (0,), "thin")
    y = x * weight.expand(8, 6)
    if dist.get_rank() == 0:
        repr(y.grad_fn)
    (y + x * weight).sum().backward()
    assert_same(weight.grad, 2 * values.sum(0))


@on_ranks
def test_one_rank_may_differentiate_a_plain_graph():
    x, weight = cut_up(torch.randn(8), (0,), "uneven").requires_grad_(), torch.ones(3, requires_grad=True)
    loss, penalty, mask = x.square().mean(), weight.sin().sum(), x > 0
    with traffic() as sent:
        if dist.get_rank() == 0:
            torch.autograd.grad(penalty, weight)
    assert sent.messages == 0
    (loss * mask).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks
def test_a_recomputation_defers_its_factories_however_many_passes_lie_between(reentrant):
    def block(x):
        return torch.zeros(x.shape, dtype=x.dtype).add_(x).sin()

    values = torch.randn(9, 6, dtype=torch.float64)
    x = cut_up(values, (0,), "thin").requires_grad_()
    model = dp.parallelize(Forward(lambda x: checkpoint(block, x, use_reentrant=reentrant)), x.device_mesh)
    other = dp.parallelize(Forward(lambda x: torch.ones(2)), x.device_mesh)
    with dp.strict():
        loss = model(x).sum()
        for _ in range(1100):
            other(x)
        loss.backward()
    assert_same(x.grad, values.cos())


@on_ranks
def test_an_optimizer_that_missed_the_sharding_of_its_parameters_refuses_to_step():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    gc.freeze()
    try:
        dp.parallelize(model, mesh_of(4), shard_parameters=True)
    finally:
        gc.unfreeze()
    with pytest.raises(dp.LayoutError, match="Make the optimizer after parallelize"):
        optimizer.step()


# Messages


def run_unequal_messages():
    rows = 3 if dist.get_rank() else 5
    x = dp.ShardTensor.from_local(torch.ones(1, rows), mesh_of(2), [Shard(0)], "chunk", (2, rows))
    with pytest.raises(dp.DivergenceError):
        x.full_tensor()
    transport.current.take()  # they do not match under NCCL either


def test_messages_of_unequal_lengths_are_an_error_and_no_data():
    pool = Pool(2, patience=3)
    try:
        pool.run(run_unequal_messages)
    finally:
        pool.close()


@pytest.mark.parametrize("sizes", [(2, 2), (4, 0), (1, 3)], ids=str)
@pytest.mark.parametrize("length", [3, 3000, 20000])
@on_ranks
def test_ranks_with_pieces_of_other_sizes_pack_the_same_sums(sizes, length):
    def program(x):
        return torch.addcmul(x.sum(0), x.mean(), x[0].mean()), torch.addcmul(x.sum((0, 1)), x.mean(), x[0].mean())

    x = torch.randn(4, 4, length, dtype=torch.float64)
    for found, expected in zip(program(dp.shard(x, mesh_of((2, 2)), (0, 1), ((2, 2), sizes))), program(x)):
        assert_same(found, expected)


@on_ranks
def test_the_users_own_message_is_not_taken_for_a_halo():
    x, kernel, letter = torch.randn(1, 1, 12, 4), torch.randn(1, 1, 3, 3), torch.zeros(4)
    pieces = cut_up(x, (2,), "uneven")
    work = dist.irecv(letter, 0) if dist.get_rank() == 1 else None
    y = F.conv2d(pieces, kernel, padding=1)
    if dist.get_rank() == 0:
        dist.send(torch.full((4,), 7.0), 1)
    assert work is None or (work.wait() and letter.tolist() == [7] * 4)
    assert_same(y, F.conv2d(x, kernel, padding=1))


# Aliases


def through_numpy(x):
    profile, u = x.mean(0), torch.zeros(x.shape, dtype=x.dtype)
    row = u[2]
    profile.numpy()[2] = 1
    array = u.numpy()
    array[2] = 5
    before = u + 1
    u[3] = 7
    array[2] += array[3]
    return x * profile + before * row + torch.from_numpy(array)


def copies(x):
    base, view, same = copy.deepcopy([x, x[2:].T, x.detach()])
    shallow = copy.copy(base)
    base.add_(1)
    return view.T + shallow[2:] * same[2:] + x[2:]


def data_from_a_reduction(x):
    bias = nn.Parameter(torch.randn(6, dtype=x.dtype))
    bias.data = -x.mean(0)
    return x + bias


def plain_operand_written_later(x):
    weight = torch.tensor([1.0, 2, 3, 4, 5, 6], dtype=x.dtype, requires_grad=True)
    scale = weight * 2
    a, b = torch.broadcast_tensors(scale, x)
    scale.mul_(2)
    return torch.autograd.grad((a * b).sum(), weight)[0]


def overlapping_write(x):
    x = x.clone()
    x[:, :-1] -= x[:, 1:]
    return x


def list_op_on_aliases(x):
    x, y = x.clone(), x * 2
    torch._foreach_add_([x[6], y[:, :-1], y[1:]], [x[0], y[:, 1:], x[1:]])
    return y


def views_of_views(x):
    x = x.clone()
    for _ in range(300):
        x = x.view(6, 9).view(9, 6).T[None][0].T.mul_(1.001)
    return x


ALIASES = [through_numpy, copies, data_from_a_reduction, plain_operand_written_later, overlapping_write, views_of_views]
ALIASES += [list_op_on_aliases]


@pytest.mark.parametrize("program", ALIASES, ids=lambda program: program.__name__)
@pytest.mark.parametrize("cut", ["thin", "grid"])
@on_ranks
def test_aliases_hold(program, cut):
    if program in (through_numpy, data_from_a_reduction) and cut == "grid":  # these need whole columns
        cut = ({"domain": (2, 2)}, [(0.6, 0.4)])
    agrees(program, cut)


@on_ranks
def test_a_loop_of_views_sends_as_much_in_every_step():
    u, counts = cut_up(torch.randn(120, 90), (0,), "uneven"), []
    for _ in range(6):
        with traffic() as sent:
            u = u.view(90, 120).mul_(1.01).view(120, 90)
        counts.append(sent.messages)
    assert len(set(counts)) == 1


@on_ranks
def test_what_cannot_be_an_alias_says_so():
    x = cut_up(torch.randn(9, 6), (0,), "thin")
    with warnings.catch_warnings(), pytest.raises(ValueError, match="read-only"):
        warnings.simplefilter("ignore", dp.GatherWarning)
        np.array(x)[0] = 1
        x.numpy()[0] = 1
    with pytest.raises(dp.LayoutError, match="full_tensor"):
        nn.Parameter(torch.zeros(6)).data = x.mean(0)
    u = x.new_zeros(9, 6, 1)
    piece = u.to_local()
    with pytest.warns(UserWarning, match="no longer shares its memory"):
        u += x[..., None]
    assert not piece.any()


@on_ranks
def test_leaves_from_factories_get_gradients_of_their_own():
    class Leaves(nn.Module):
        def forward(self, x):
            return [torch.linspace(-1, 1, 9).detach().requires_grad_() for _ in range(2)]

    a, b = dp.parallelize(Leaves(), mesh_of(4))(cut_up(torch.randn(9), (0,), "thin"))
    (a + b).sum().backward()
    a.grad.add_(1)
    assert a.grad.tolist() == [2] * 9 and b.grad.tolist() == [1] * 9


@on_ranks
def test_a_view_whose_base_was_detached_and_written_names_the_way_out():
    x = cut_up(torch.randn(9), (0,), "thin").requires_grad_()
    view = x[...]
    x.detach_().add_(1)
    with pytest.raises(dp.LayoutError, match=r"x = x.detach\(\)"):
        view.sum()


@on_ranks
def test_a_view_whose_base_was_transposed_in_place_has_no_wrong_gradient():
    values = torch.randn(6, 6, dtype=torch.float64)
    x = cut_up(values, (0,), "thin").requires_grad_()
    y = x * 2
    before = y[1]
    y.t_()
    with pytest.raises(dp.LayoutError, match="transposed or reshaped in place"):
        before.sum()
    view = (x * 2)[:]
    with pytest.raises(dp.LayoutError, match="transposed or reshaped in place"):
        view.t_()[0].mul_(3)
    base = x * 2
    flat = base.view(36)
    base.t_()
    with pytest.raises(dp.LayoutError, match="transposed or reshaped in place"):
        flat.sum()
    y[1].sum().backward()
    assert_same(x.grad, torch.zeros_like(values).index_fill(1, torch.tensor(1), 2))


@on_ranks
def test_a_view_that_was_transposed_before_its_base_got_a_gradient_has_no_wrong_one():
    values = torch.randn(6, 6, dtype=torch.float64)
    base = cut_up(values.clone(), (0,), "thin")
    view = base[:].t_()
    base[0].copy_(torch.ones(6, dtype=torch.float64, requires_grad=True))
    with pytest.raises(dp.LayoutError, match="transposed or reshaped in place"):
        view.sum()
    leaf = cut_up(values.clone(), (0,), "thin")[:, 0].unsqueeze_(1).requires_grad_()
    leaf[1:].square().sum().backward()
    assert_same(leaf.grad, 2 * values[:, :1].index_fill(0, torch.tensor(0), 0))


@on_ranks
def test_autograd_notices_a_write_to_a_piece_that_was_asked_for_after_the_forward_pass():
    x, weight = dp.shard(torch.ones(8), mesh_of(4), 0), torch.ones(1, requires_grad=True)
    loss = (x * weight).sum()
    x.to_local().mul_(2)
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


@on_ranks
def test_an_empty_result_of_a_split_tensor_has_its_whole_shape():
    assert F.pad(cut_up(torch.randn(9, 1), (0,), "uneven"), (-1, 0)).full_tensor().shape == (9, 0)


@on_ranks
def test_a_spectrum_has_torchs_strides():
    values = torch.randn(11, 5, requires_grad=True)
    assert torch.fft.rfft2(cut_up(values, (0,), "uneven").requires_grad_()).stride() == (
        torch.fft.rfft2(values.to("meta")).stride()
    )


@on_ranks
def test_what_a_model_stores_from_its_factories_is_saved_plain():
    class Caching(nn.Module):
        def forward(self, x):
            self.register_buffer("ramp", torch.linspace(0, 1, 9)[:, None] * torch.ones(6))
            self.register_buffer("total", torch.zeros(6).add_(x.sum(0)))
            return x * self.ramp

    values, plain = torch.randn(9, 6), nn.Sequential(Caching())
    model = dp.parallelize(copy.deepcopy(plain), mesh_of(4))
    plain(values), model(cut_up(values, (0,), "thin"))
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


# Pending results

HALF_SUMS = {
    "mm": lambda x: torch.full((2, 9), 4.0, dtype=x.dtype) @ x,
    "linear": lambda x: F.linear(x.T, torch.full((2, 9), 4.0, dtype=x.dtype), torch.ones(2, dtype=x.dtype)),
    "dot": lambda x: x[:, 0] @ torch.full((9,), 4.0, dtype=x.dtype),
    "view, then float": lambda x: (x.T @ torch.full((9, 2), 4.1, dtype=x.dtype)).T[0].float(),
    "pickled": lambda x: pickle.loads(pickle.dumps(x.T @ torch.full((9, 2), 4.0, dtype=x.dtype))),
    "index_add": lambda x: x.new_zeros(1, 6).index_add(0, torch.zeros(9, dtype=torch.int64), x),
    "weight of a product": lambda x: weight_gradient(lambda w: torch.full_like(x, 4) @ w, (6, 6), x),
    "weight under autocast": lambda x: weight_gradient(lambda w: F.linear(torch.full_like(x, 4), w), (6, 6), x, True),
    "weight of a convolution": lambda x: weight_gradient(
        lambda w: F.conv2d(torch.full_like(x, 4)[None], w)[0], (1, 1, 1, 1), x
    ),
}


def weight_gradient(function, shape, grad, autocast=False):
    weight = torch.ones(shape, dtype=torch.float32 if autocast else grad.dtype).requires_grad_()
    with torch.autocast("cpu", grad.dtype, enabled=autocast):
        out = function(weight)
    return torch.autograd.grad(out, weight, grad)[0]


@pytest.mark.parametrize("name", HALF_SUMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_ranks
def test_shares_of_a_half_precision_sum_neither_overflow_nor_round(name, dtype):
    x = torch.zeros(9, 6, dtype=dtype)
    x[0], x[1], x[8] = 2.0**15, 3, -(2.0**15)
    rounds = name in ("weight of a convolution", "index_add")  # one process's own kernel adds in half precision
    expected = HALF_SUMS[name](x.double()).to(dtype) if rounds else HALF_SUMS[name](x)
    assert_same(HALF_SUMS[name](cut_up(x, (0,), "thin")), expected)


@on_ranks
def test_shares_of_an_integer_sum_do_not_become_floats():
    x = torch.tensor([2**60 + 1, 0, 0, 2 - 2**60])
    assert dp.shard(x, mesh_of(4), 0).sum().float().item() == (dp.shard(x, mesh_of(4), 0).sum() / 1).item() == 3


# Lazy tensors


def field(x, steps):
    u = torch.linspace(0, 1, x.shape[0])[:, None] * torch.linspace(0, 1, x.shape[1])
    for _ in range(steps):
        u = u + (u * 1.1).sin() * 0.01
    return x + u


@on_ranks
def test_a_lazy_chain_takes_a_ranks_share_of_one_processs_memory():
    x = torch.randn(256, 256)
    model, pieces = dp.parallelize(Forward(lambda x: field(x, 100)), mesh_of(4)), dp.shard(x, mesh_of(4), 0)
    with dp.strict():
        assert peak_bytes(lambda: model(pieces)) <= 0.4 * peak_bytes(lambda: field(x, 100))
    assert_same(model(pieces), field(x, 100))


@on_ranks
def test_a_deep_network_on_coordinates_stays_split_and_has_its_gradients():
    layers = nn.Sequential(nn.Linear(2, 8), *(m for _ in range(20) for m in (nn.Tanh(), nn.Linear(8, 8)))).double()

    def program(x):
        axis = torch.linspace(0, 1, 32, dtype=x.dtype)
        out = x * layers(torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1)).sum(-1)
        return torch.autograd.grad(out.sum(), layers[0].weight)[0]

    agrees(program, "grid", torch.randn(32, 32, dtype=torch.float64))


@on_ranks
def test_a_lazy_sum_does_not_keep_all_its_plain_terms():
    def program(x):
        total = torch.zeros(x.shape)
        for _ in range(60):
            total[1:] += torch.rand(127, 128)
        return x * total

    x = dp.shard(torch.ones(128, 128), mesh_of(4), 0)
    assert peak_bytes(lambda: dp.parallelize(Forward(program), mesh_of(4))(x)) < 10 * x.numel() * 4


@on_ranks
def test_a_chain_that_is_too_long_says_so():
    x = dp.shard(torch.randn(64, 64), mesh_of(4), 0)
    with dp.strict(), pytest.raises(dp.LayoutError, match="too long a chain"):
        dp.parallelize(Forward(lambda x: field(x, 200)), mesh_of(4))(x)


@on_ranks
def test_a_lazy_tensor_that_is_used_in_every_step_is_not_computed_from_the_start():
    def program(x):
        u = torch.ones(x.shape, dtype=x.dtype)
        for _ in range(30):
            x = x + (u := u.cos())
        return x

    x = cut_up(torch.randn(9, 6), (0,), "uneven")
    with kernels() as names:
        dp.parallelize(Forward(program), x.device_mesh)(x)
    assert names.count("aten::cos") <= 35


@on_ranks
def test_nothing_that_is_cached_keeps_a_field_alive():
    def program(x):
        y = F.conv2d(x + torch.ones(x.shape), torch.ones(2, 2, 3, 3, requires_grad=True), padding=1)
        return y[0, 0, 0, 0] + torch.fft.rfft2(y).abs().mean() + y[:, :, torch.tensor([7, 1])].std(), y

    x = cut_up(torch.randn(1, 2, 8, 8), (2,), "uneven")
    for backward in (False, True):
        loss, y = dp.parallelize(Forward(program), x.device_mesh)(x)
        memory = weakref.ref(y.detach().to_local().untyped_storage())
        if backward:
            loss.backward()
        else:
            del loss
        del y
        assert memory() is None


@on_ranks
def test_autograd_notices_an_optimizers_step_between_the_passes():
    x, weight = (cut_up(torch.randn(9, 6), (0,), "thin").requires_grad_() for _ in range(2))
    loss = (x * weight).sum()
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 1.0, foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_after_a_bare_import_a_plain_program_compiles_as_one_graph():
    program = """
import torch, domain_parallel
model = torch.nn.Linear(4, 1, bias=False)
model(torch.ones(4)).backward()
clip = lambda: torch.nn.utils.clip_grad_norm_(list(model.parameters()), 1.0)
print(torch.compile(clip, backend="eager", fullgraph=True)().item())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "2.0\n", done.stderr
