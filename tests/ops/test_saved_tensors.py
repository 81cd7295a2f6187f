"""What torch lets a program overwrite before the backward pass, it may overwrite here."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, cut_up
from pool import on_ranks

HEADS = (2, 3, 9, 4)
# The shapes of the queries, the keys and the values, and a function that gives the options.
CALLS = {
    "two dims": ([(9, 6)] * 3, dict),
    "three dims": ([(2, 9, 4)] * 3, lambda: {"is_causal": True}),
    "five dims": ([(2, *HEADS)] * 3, dict),
    "narrow values": ([HEADS, HEADS, (2, 3, 9, 2)], dict),
    "keys of one sample": ([HEADS, (1, 3, 9, 4), (1, 3, 9, 4)], dict),
    "dropout": ([HEADS] * 3, lambda: {"dropout_p": 1e-12}),
    "learned bias": ([HEADS] * 3, lambda: {"attn_mask": torch.randn(9, 9, dtype=torch.float64, requires_grad=True)}),
    "bias in three dims": ([HEADS] * 3, lambda: {"attn_mask": torch.randn(3, 9, 9, dtype=torch.float64)}),
}


def attention_then_writes(name, place):
    torch.manual_seed(0)
    shapes, options = CALLS[name]
    leaves = [place(torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]
    (q, k, v), options = (leaf * 2 for leaf in leaves), options()
    out = F.scaled_dot_product_attention(q, k, v, **options)
    out.mul_(q.add_(k.neg_())[..., :1])
    if "attn_mask" in options:
        options["attn_mask"].detach().zero_()
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def by_tokens(tensor):
    return cut_up(tensor, (tensor.ndim - 2,), "thin")


@pytest.mark.parametrize("name", CALLS)
@on_ranks
def test_attention_that_torch_does_not_fuse_leaves_its_result_and_operands_free(name):
    expected = attention_then_writes(name, torch.clone)
    for got, reference in zip(attention_then_writes(name, by_tokens), expected, strict=True):
        assert_same(got, reference)


@on_ranks
def test_a_boolean_mask_may_be_reused_before_the_backward_pass():
    def gradient(x):
        mask = torch.ones(9, 9, dtype=torch.bool).tril()
        out = F.scaled_dot_product_attention(x.requires_grad_(), x, x, mask)
        mask.fill_(True)
        return torch.autograd.grad(out.square().sum(), x)[0]

    x = torch.randn(HEADS, dtype=torch.float64)
    assert_same(gradient(by_tokens(x)), gradient(x))


@pytest.mark.cpu_only
@on_ranks
def test_attention_that_torch_fuses_saves_its_result_without_a_copy():
    x = torch.randn(HEADS, dtype=torch.float64)
    for q in (by_tokens(x), x):
        out = F.scaled_dot_product_attention(q.requires_grad_(), q, q).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
