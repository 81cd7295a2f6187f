"""Where ShardTensors meet plain memory, factories, hooks and failures."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import CUTS, Input, assert_same, check, cut_up, largest_allocation, mesh_of, whole
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import domain_parallel as dp
from domain_parallel import ShardTensor
from domain_parallel.comm import traffic

SQUARE = Input((9, 9), (0, 1))
TESTS = []


def on_ranks(function):
    TESTS.append(function)
    return function


class Forward(nn.Module):
    """Runs a function as a parallelized forward."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@on_ranks
def factories_replay_under_checkpointing():
    def block(x):
        rows, columns = torch.meshgrid(*(torch.linspace(n, n + 1, 9, device=x.device) for n in (0, 1)), indexing="ij")
        return (x * (rows * columns).sum() * torch.linspace(0, 1, 9, device=x.device).expand(x.shape).sin()).tanh()

    for reentrant in (False, True):
        check(Forward(lambda x, r=reentrant: checkpoint(block, x, use_reentrant=r)), [SQUARE], "grid")


@on_ranks
def rank_local_work_inside_forward_stays_local():
    def local_work(x):
        local = x.to_local() if isinstance(x, ShardTensor) else x
        pair = torch.zeros(len(local), 9, 2, dtype=x.dtype)
        pair[..., 0], pair[..., 1] = local, local * local
        return ShardTensor.from_local(pair[..., 1], x.device_mesh, x.placements) if local is not x else pair[..., 1]

    check(Forward(local_work), [SQUARE], "uneven")


@on_ranks
def factory_tensors_serve_where_plain_memory_is_needed():
    def forward(x):
        total, written, parameter = torch.ones(4), torch.zeros(4, device="cpu"), nn.Parameter(torch.tensor([0.0] * 4))
        dist.all_reduce(total)
        written.numpy()[:] = 2
        parameter.data = torch.ones(4)
        table = distribute_tensor(torch.arange(4.0), x.device_mesh, [Shard(0)]).full_tensor()
        return torch.tensor([x.sum(), *(t.detach().sum() for t in (total, written, parameter, table))])

    x = cut_up(torch.ones(9), (0,), "thin")
    assert_same(dp.parallelize(Forward(forward), x.device_mesh)(x), torch.tensor([9.0, 16, 8, 4, 6]))
    with pytest.raises(dp.LayoutError, match="needs no all_reduce"):
        dist.all_reduce(x)
    dist.all_reduce(logged := x.detach().sum())  # as Lightning's `sync_dist` does, which then divides by the ranks
    assert_same(logged, 4 * x.full_tensor().sum())


@on_ranks
def masks_and_accumulators_made_in_forward_stay_lean():
    class Pair(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x * 2, x * 3))
        backward = staticmethod(lambda ctx, a, b: a * 2 + b * 3)

    def forward(x):
        mask, total = torch.ones(x.shape), torch.zeros(64)
        mask[0], mask[:, -2:] = 0, 0.5
        total += x.mean(0)
        return Pair.apply(x * mask)[0].unbind(0)[3].sum() + (total * 2).sum() + x.mean().repeat(64, 64) * x

    field = Input((64, 64), (0, 1), dtype=torch.float32)
    check(Forward(forward), [field], "uneven", relative=1e-5)
    x = cut_up(field.make(), (0,), "uneven").requires_grad_()
    with largest_allocation() as largest:
        dp.parallelize(Forward(forward), x.device_mesh)(x).sum().backward()
    assert largest[0] < 64 * 64 * 4


@on_ranks
def pieces_in_the_graph_are_not_written_behind_its_back():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    for _ in range(2):
        left, right = (ShardTensor.from_local(piece, mesh_of(4), [Shard(0)]) for piece in (a, b))
        (left + right).mul(3).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [6, 6]
    (grad,) = torch.autograd.grad(ShardTensor.from_local(a.exp(), mesh_of(4), [Shard(0)]).mul_(2).sum(), a)
    assert_same(grad, 2 * a.exp())
    buffer = torch.ones(2)
    loss = (ShardTensor.from_local(buffer, mesh_of(4), [Shard(0)]) * a[0]).sum()
    buffer.zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


@on_ranks
def a_moved_view_refuses_to_be_stale():
    x = dp.shard(torch.ones(12, 3), mesh_of(4), 0, sizes=(2, 5, 1, 4))
    patches = x.view(4, 3, 3)
    x.to_local().zero_()
    with pytest.raises(dp.LayoutError, match="Write through the ShardTensor"):
        patches.sum()


@on_ranks
def any_part_of_the_loss_can_be_logged_alone():
    x = dp.shard(torch.ones(1, 9), mesh_of(2, 2), 1).requires_grad_()
    parts = [x.mean(), x[0, 3], x.squeeze(0).square().sum()]
    (sum(parts) / 4).backward()
    with traffic() as sent:
        assert [part.item() for part in parts] == pytest.approx([1, 1, 9])
    assert sent.messages == 0


@on_ranks
def small_types_reduce_as_on_one_device():
    x = torch.cat([torch.full((2000,), 100.0), torch.full((2000,), -100.0)]).half()
    pieces = cut_up(x, (0,), "thin")
    assert pieces.sum().item() == 0 and pieces.abs().bfloat16().mean().item() == 100
    assert (pieces.abs().sum(dtype=torch.uint8) * 0.5).item() == (x.abs().sum(dtype=torch.uint8) * 0.5).item()


@on_ranks
def norms_are_stable_far_from_zero():
    x = torch.randn(2, 4, 50).sign() + 1e5
    norms = (
        lambda t: F.group_norm(t, 2),
        lambda t: F.layer_norm(t, (50,)),
        lambda t: F.batch_norm(t, None, None, training=True),
    )
    for norm in norms:
        assert_same(norm(cut_up(x, (2,), "uneven")), norm(x.double()).float(), atol=0.02, rtol=0)


@on_ranks
def second_derivatives_pass_through_abs():
    check(lambda x: torch.autograd.grad((x.abs() * x).sin().sum(), x, create_graph=True), [SQUARE], "thin")


@on_ranks
def a_failed_backward_pass_leaves_the_ranks_in_step():
    model = dp.parallelize(nn.Linear(1100, 1100), mesh_of((2, 2))["domain0"])
    x = dp.shard(torch.ones(4, 1100), mesh_of((2, 2))["domain0"], 0).requires_grad_()
    y = x * 1
    y.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(y).sum().backward()
    model.zero_grad()
    model(x).sum().backward()
    assert_same(model.bias.grad, torch.full((1100,), 4.0))


@on_ranks
def ddp_sees_the_gradients_of_recomputed_layers():
    mesh, model, x = mesh_of(2, 2), Forward(None), torch.randn(2, 9, 4, requires_grad=True)
    model.layer = nn.Linear(4, 2)
    twin = copy.deepcopy(model.layer)
    model.function = lambda x: checkpoint(model.layer, x, use_reentrant=True)
    wrapped = nn.parallel.DistributedDataParallel(
        dp.parallelize(model, mesh["domain"]), process_group=mesh.get_group(0)
    )
    wrapped(dp.shard(x[mesh.get_coordinate()[0]], mesh["domain"], 0)).square().mean().backward()
    twin(x).square().mean().backward()
    assert_same(model.layer.weight.grad, twin.weight.grad)


@on_ranks
def dtensors_pass_through_custom_functions_and_from_submeshes():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]

    mesh, (x, w, v) = mesh_of(2, 2), torch.randn(3, 5, 5)
    plain = [w.clone().requires_grad_(), v.clone().requires_grad_()]
    split = [distribute_tensor(w, mesh, [Shard(1), Shard(0)]), distribute_tensor(v, mesh["domain"], [Replicate()])]
    for data, (a, b) in ((x, plain), (dp.shard(x, mesh, 1), [tensor.requires_grad_() for tensor in split])):
        (Product.apply(data, a.sin()) * b).square().sum().backward()
    for found, expected in zip(split, plain):
        assert_same(found.grad, expected.grad)


@on_ranks
def attention_dropout_is_dropout_of_the_weights_for_any_cut():
    q = torch.randn(2, 4, 40, 3, dtype=torch.float64)
    for cut, causal in zip(CUTS, (False, True, True)):
        results = []
        for fused in (True, False):
            pieces = cut_up(q, (2, 0), cut).requires_grad_()
            torch.manual_seed(3)
            if fused:
                out = F.scaled_dot_product_attention(pieces, pieces.sin(), pieces.cos(), None, 0.3, causal, scale=1)
            else:
                hidden = torch.ones(40, 40).triu(1).bool() & causal
                out = (
                    F.dropout((pieces @ pieces.sin().mT).masked_fill(hidden, -torch.inf).softmax(-1), 0.3)
                    @ pieces.cos()
                )
            out.square().sum().backward()
            results.append(whole(torch.stack([out, pieces.grad])))
        assert_same(*results)


@on_ranks
def dropout_replays_under_checkpointing():
    grads = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)):
        x = cut_up(torch.ones(9, 9), (0, 1), "grid").requires_grad_()
        torch.manual_seed(1)
        run(lambda x: F.dropout(x).square(), x).sum().backward()
        grads.append(whole(x.grad))
    assert torch.equal(*grads) and 0 < grads[0].count_nonzero() < 81


@on_ranks
def transformer_layers_stay_split_when_evaluating():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 19, 8)
    padding = torch.arange(19) >= torch.tensor([[19], [7]])
    with torch.inference_mode(), dp.strict():
        found = layer(cut_up(x, (1,), "thin"), src_key_padding_mask=padding)
        assert_same(found[~padding], layer(x, src_key_padding_mask=padding)[~padding], atol=1e-5, rtol=0)


@on_ranks
def each_rank_saves_and_loads_its_piece():
    x, file = torch.randn(9, 4), io.BytesIO()
    pieces = cut_up(x, (0, 1), "grid").flatten().requires_grad_()
    with traffic() as sent:
        torch.save({"state": pieces}, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["state"]
    assert sent.messages == 0 and loaded.requires_grad and loaded.placements == pieces.placements
    assert_same(loaded, x.flatten())
    files = [None] * 4
    dist.all_gather_object(files, file.getvalue())
    with pytest.raises(dp.LayoutError, match="Load it on that rank"):
        torch.load(io.BytesIO(files[dist.get_rank() - 1]))


@on_ranks
def a_second_derivative_through_attention_is_refused_and_not_dropped():
    for dropout in (0.0, 0.1):
        x = cut_up(torch.randn(1, 3, 12, 8), (2,), "uneven").requires_grad_()
        u = x.sin() + F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="not implemented"):
            torch.autograd.grad(slope.sum(), x)


@on_ranks
def sync_module_takes_the_named_rank():
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, dist.get_rank())
    dp.sync_module_over_mesh(layer, mesh_of(4), src_mesh_rank=2, verify=True)
    assert layer.weight.item() == 2


@pytest.mark.parametrize("test", TESTS)
def test_on_four_ranks(ranks, test):
    ranks.run(test)
