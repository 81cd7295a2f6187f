"""Attention on a GPU's fused kernels: their strides, their masks, and the choice among them."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import Input, assert_same, check, cut_up, kernels, largest_tensor
from pool import on_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel

import domain_parallel as dp

attend = F.scaled_dot_product_attention
TOKENS = 37
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def above_diagonal(value):
    return torch.full((TOKENS, TOKENS), value).triu(1)


LEAST = torch.finfo(torch.bfloat16).min
MASKS = {
    "bool": lambda: above_diagonal(1) == 0,
    "-inf": lambda: above_diagonal(-math.inf),
    "-1e9": lambda: above_diagonal(-1e9),
    "the least float": lambda: above_diagonal(LEAST),
    "padding": lambda: torch.arange(TOKENS) < torch.tensor([30, 3]).view(2, 1, 1, 1),
    "padding on the left": lambda: (torch.arange(TOKENS) < torch.tensor([30, 3]).view(2, 1, 1, 1)) * LEAST,
    "of queries": lambda: torch.randn(TOKENS, 1),
    "heads last": lambda: torch.randn(TOKENS, TOKENS, 3).permute(2, 0, 1)[None],
    "expanded": lambda: torch.randn(TOKENS).expand(2, 3, TOKENS, TOKENS),
}


def operands(heads=3, width=16):
    """Three heads go round the ring, and four are traded."""
    return [Input((2, heads, TOKENS, width), (2, 0), reverse=at == 1, dtype=torch.float32) for at in range(3)]


def against_the_formula(dtype, backend, mask=None, **options):
    """A program that takes `backend` for ShardTensors, and the unfused form in float32 for plain tensors."""

    def program(*inputs):
        is_split = isinstance(inputs[0], dp.ShardTensor)
        rounded = [t if t is None or t.dtype == torch.bool else t.to(dtype) for t in (*inputs, mask)]
        if not is_split:
            rounded = [t if t is None or t.dtype == torch.bool else t.float() for t in rounded]
        with sdpa_kernel(backend if is_split else SDPBackend.MATH):
            return attend(*rounded, **options).float()

    return program


def fused_kernels_in(names):
    return {kernel for kernel in KERNELS for name in names if name.endswith(f"_{kernel}_attention")}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_ranks
def test_each_kernel_that_is_asked_for_runs_in_both_passes(kernel, dtype):
    for heads, width, causal, cut in ((3, 16, False, "thin"), (3, 64, True, "uneven"), (4, 12, True, "grid")):
        program = against_the_formula(dtype, KERNELS[kernel], is_causal=causal)
        with kernels() as names:
            check(program, operands(heads, width), cut, relative=4 * torch.finfo(dtype).eps)
        assert cut == "thin" or fused_kernels_in(names) == {kernel}
        assert cut == "thin" or f"aten::_scaled_dot_product_{kernel}_attention_backward" in names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks
def test_by_default_the_kernel_is_the_one_that_torch_takes(dtype):
    q = torch.randn(2, 3, TOKENS, 64, dtype=dtype)
    for mask in (None, MASKS["bool"]()):
        expected = SDPBackend(torch._fused_sdp_choice(q, q, q, mask))
        with kernels() as found:
            attend(*[cut_up(q, (2,), "uneven")] * 3, mask)
        assert [KERNELS[kernel] for kernel in fused_kernels_in(found)] == [expected]


@pytest.mark.parametrize("name", MASKS)
@on_ranks
def test_masks_of_any_convention_and_shape(name):
    trials = [(torch.float32, "efficient", "thin"), (torch.bfloat16, "cudnn", "uneven")]
    for dtype, kernel, cut in [*trials, (torch.float16, "efficient", "uneven")]:
        program = against_the_formula(dtype, KERNELS[kernel], MASKS[name]())
        check(program, operands(), cut, relative=max(4 * torch.finfo(dtype).eps, 1e-4))


@pytest.mark.parametrize("value", [-math.inf, LEAST])
@on_ranks
def test_a_row_that_is_masked_whole_gives_what_the_formula_gives(value):
    mask = above_diagonal(value).index_fill(0, torch.tensor([0, 20]), value)
    for dtype, kernel in ((torch.float32, "efficient"), (torch.bfloat16, "cudnn")):
        program = against_the_formula(dtype, KERNELS[kernel], mask)
        check(program, operands(), "uneven", relative=max(4 * torch.finfo(dtype).eps, 1e-4))


@on_ranks
def test_a_mask_in_float32_is_not_rounded_to_the_operands_dtype():
    q, mask = torch.randn(2, 3, TOKENS, 16).bfloat16(), torch.randn(TOKENS, TOKENS) + 300
    expected = attend(*[q.float()] * 3, mask - 300).bfloat16()
    for device in ("cuda", "cpu"):
        found = attend(*[cut_up(q, (2,), "uneven").to(device)] * 3, mask.to(device))
        assert_same(found, expected.to(device), rtol=0, atol=0.04)


@pytest.mark.parametrize("kernel", KERNELS)
@on_ranks
def test_nothing_is_quadratic_in_the_tokens(kernel):
    q = cut_up(torch.randn(1, 3, 2048, 8, dtype=torch.bfloat16), (2,), "uneven").requires_grad_()
    with sdpa_kernel(KERNELS[kernel]), largest_tensor() as largest:
        attend(q, q, q, (torch.arange(2048) < 2000).view(1, 1, 1, -1)).sum().backward()
    assert largest[0] <= 2 * q.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks
def test_neighbourhood_attention_on_full_tiles(dtype):
    def program(x):
        q = x.to(dtype) if isinstance(x, dp.ShardTensor) else x.to(dtype).float().cpu()
        return dp.neighborhood_attention(q, q, q, 3).float().cuda()

    inputs = [Input((2, 32, 16, 4, 16), (1, 2), dtype=torch.float32)]
    check(program, inputs, "grid", relative=max(8 * torch.finfo(dtype).eps, 1e-4))
