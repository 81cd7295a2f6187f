"""Ops that only CUDA dispatches to."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchgen
import yaml
from harness import Input, assert_same, check, cut_up, mesh_of
from pool import on_ranks
from torch import nn

import domain_parallel as dp
from domain_parallel.dispatch.registry import FAMILIES, RULES

ROWS = Input((13, 4), (0,), dtype=torch.float32)

# Why an op has no rule. If one is called by its name after all, it gathers, with a warning.
WITHOUT_A_RULE = {
    "conv": "chosen inside aten.convolution, which has a rule",
    "attention|mem_eff": "chosen inside scaled_dot_product_attention, which is overridden",
    "(cudnn|miopen).*(batch_norm|rnn|ctc_loss|dropout_state)": "cuDNN is off while a ShardTensor goes through these",
    "_fused_dropout|batch_norm_gather_stats$": "torch no longer calls them",
    "cudnn_affine_grid": "torch no longer calls it, and it takes no field",
    "_fused_rms_norm": "rms_norm is overridden",
    "_philox": "they take keys, not fields",
    "cslt|semi_structured|mixed_dtypes|int4pack|grouped_mm|scaled_mm_v2": "sparse, quantised or grouped weights",
}


def cuda_only_ops():
    for entry in yaml.load(
        Path(torchgen.__path__[0], "packaged/ATen/native/native_functions.yaml").read_text(), yaml.CSafeLoader
    ):
        backends = ",".join(entry.get("dispatch", ()))
        if re.search(r"\bCUDA\b", backends) and not re.search(r"\bCPU\b|Composite", backends):
            name, _, overload = entry["func"].split("(")[0].partition(".")
            if not overload.endswith("out"):
                yield getattr(getattr(torch.ops.aten, name), overload or "default")


def test_each_op_of_torchs_list_has_a_rule_or_a_reason():
    ops = list(cuda_only_ops())
    open_ops = [op.name() for op in ops if op not in RULES and not any(test(op) for test, _ in FAMILIES)]
    assert len(ops) > 60 and [name for name in open_ops if not re.search("|".join(WITHOUT_A_RULE), name)] == []


class Recurrent(nn.Module):
    """Runs a module from its default state, and then from that result. Plain tensors go through the CPU's ops."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        device = "cuda" if isinstance(x, dp.ShardTensor) else "cpu"
        weights = {name: parameter.to(device) for name, parameter in self.module.named_parameters()}
        state = torch.func.functional_call(self.module, weights, x.to(device))
        state = state[1] if isinstance(self.module, nn.RNNBase) else state
        results = torch.func.functional_call(self.module, weights, (x.to(device).cos(), state))
        return [result.cuda() for result in torch.utils._pytree.tree_leaves(results)]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cell", ["GRUCell", "LSTMCell", "RNNCell"])
@on_ranks
def test_recurrent_cells_stay_split(cell, bias):
    check(Recurrent(getattr(nn, cell)(4, 5, bias)), [ROWS], "thin", relative=1e-4)


@pytest.mark.parametrize("layer", ["GRU", "LSTM", "RNN"])
@on_ranks
def test_recurrent_layers_stay_split_along_their_batch(layer):
    inputs = [Input((3, 13, 4), (1,), dtype=torch.float32)]
    check(Recurrent(getattr(nn, layer)(4, 5, 2, bidirectional=True)), inputs, "thin", relative=1e-4)


@pytest.mark.parametrize("own_samples", [False, True])
@on_ranks
def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch(own_samples):
    mesh, x, plain = mesh_of(2, 2), torch.randn(4, 3, 9, 5) + torch.arange(9.0)[:, None], nn.BatchNorm2d(3)
    synced = dp.parallelize(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), mesh)
    rows = slice(2 * (replica := mesh.get_coordinate()[0]), 2 * replica + 2) if own_samples else slice(None)
    pieces = dp.shard(x[rows], mesh["domain"] if own_samples else mesh, 2, (7, 2)).requires_grad_()
    (expected := plain(x.requires_grad_())).sin().mean().backward()
    with dp.strict():
        (found := synced(pieces)).sin().mean().backward()
    assert_same(found, expected[rows])
    assert_same(pieces.grad, x.grad[rows] * (2 if own_samples else 1))
    for name in ("weight", "bias"):
        assert_same(getattr(synced, name).grad, getattr(plain, name).grad, name)
    for name, buffer in plain.named_buffers():
        assert_same(synced.get_buffer(name), buffer, name)


@pytest.mark.parametrize("axis", ["domain", "data"])
@on_ranks
def test_sync_batch_norm_over_one_axis_counts_each_point_once(axis):
    mesh, x, plain = mesh_of(2, 2), torch.randn(2, 3, 5), nn.BatchNorm1d(3)
    synced, own = nn.SyncBatchNorm(3, process_group=mesh.get_group(axis)), x.chunk(2)[mesh.get_coordinate()[0]]
    synced(dp.shard(own, mesh["domain"], 2))
    plain(own if axis == "domain" else x)
    assert_same(synced.running_var, plain.running_var)


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
@on_ranks
def test_products_with_an_output_dtype(dims):
    a, b, bias = torch.randn(9, 16).bfloat16(), torch.randn(16, 8).bfloat16(), torch.randn(9, 8)
    products = (
        lambda a: torch.mm(a, b, torch.float32),
        lambda a: torch.bmm(a[None], b[None], torch.float32),
        lambda a: torch.addmm(bias, a, b, torch.float32, alpha=2),
        lambda a: torch.baddbmm(bias[None], a[None], b[None], torch.float32, beta=3),
    )
    for product in products:
        for cut in ("thin", "grid"):
            with dp.strict():
                found = product(cut_up(a, dims, cut))
            assert_same(found, product(a), rtol=1e-4, atol=1e-4)


@on_ranks
def test_float8_products_stay_split():
    if torch.cuda.get_device_capability() < (8, 9):
        return
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((23, 32), (16, 32)))
    scales = torch.tensor(0.5), torch.tensor(3.0)
    with dp.strict():
        found = torch._scaled_mm(cut_up(a, (0,), "thin"), b.T, *scales, out_dtype=torch.float32)
    assert_same(found, 1.5 * a.float() @ b.float().T, rtol=1e-2, atol=1e-2)


@on_ranks
def test_record_stream_marks_the_piece():
    x, stream, marked = cut_up(torch.randn(13, 4), (0,), "uneven"), torch.cuda.Stream(), []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if dp.ShardTensor in types:
                return NotImplemented
            marked.append((op, args[0].data_ptr()))

    with dp.strict(), Watch():
        x.record_stream(stream)
    assert marked == [(torch.ops.aten.record_stream.default, x.to_local().data_ptr())]


@on_ranks
def test_the_gradient_of_log_sigmoid_may_come_in_another_cut():
    field, elsewhere = (Input((13, 9), dims, dtype=torch.float32) for dims in ((0, 1), (1, 0)))
    check(lambda x, y: y * nn.functional.logsigmoid(x), [field, elsewhere], "thin", relative=1e-5)


@on_ranks
def test_draws_follow_the_devices_generator_and_not_the_cut():
    draws = []
    for cut in ("thin", "grid", "uneven"):
        torch.cuda.manual_seed(5)
        ones = cut_up(torch.ones(300, 70), (0, 1), cut)
        draws.append([nn.functional.dropout(ones, 0.25).full_tensor(), torch.randn_like(ones).full_tensor()])
        assert not torch.equal(torch.randn_like(ones).full_tensor(), draws[-1][1])
    assert all(torch.equal(*pair) for other in draws[1:] for pair in zip(draws[0], other))
    assert (draws[0][0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert [value.item() for value in torch.std_mean(draws[0][1])] == pytest.approx([1, 0], abs=0.03)
    dist.all_gather_object(sums := [None] * 4, draws[0][1].sum().item())
    assert len(set(sums)) == 1


@on_ranks
def test_a_generator_of_the_cpu_gives_the_cpus_draw():
    x = cut_up(torch.empty(300, 70), (0, 1), "grid")
    on_gpu, on_cpu = (t.uniform_(generator=torch.Generator().manual_seed(1)).full_tensor() for t in (x, x.cpu()))
    assert torch.equal(on_gpu.cpu(), on_cpu)
