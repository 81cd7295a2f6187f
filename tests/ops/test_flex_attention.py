"""`flex_attention`, whose functions must see global indices."""

from unittest import mock

import pytest
import torch
from harness import Input, assert_same, check, cut_up
from pool import on_ranks
from torch.nn.attention import flex_attention as flex

import domain_parallel as dp

pytestmark = [pytest.mark.cpu_only]

BATCH, HEADS, QUERIES, KEYS = 2, 4, 37, 45
DOCUMENTS = torch.arange(KEYS) // 11


def near(b, h, q, k):
    """The last queries of one head see no key."""
    return (DOCUMENTS[q] == DOCUMENTS[k]) & (q - k < 6 + b) & ((h != 1) | (q < 30))


def attend(q, k, v, table, at):
    def score_mod(score, b, h, i, j):
        return score.tanh() * (b + 2) + table[h, (i - j).abs()] + at[j]

    mask = flex.create_block_mask(near, BATCH, HEADS, QUERIES, KEYS, "cpu", BLOCK_SIZE=8)
    options = {"BACKEND": "AUTO", "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": True}
    # Torch refuses gradients and the highest scores on the CPU, but has them.
    with (
        mock.patch.object(flex, "_validate_device"),
        mock.patch.object(flex, "_apply_kernel_options", lambda *_: options),
    ):
        out, aux = flex.flex_attention(
            q, k, v, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(True, True)
        )
    return out, aux.lse.nan_to_num(0, 0, 0), aux.max_scores.detach()


@pytest.mark.parametrize(("cut", "dims"), [("thin", (2,)), ("grid", (1, 2))])
@on_ranks
def test_values_and_gradients(cut, dims):
    shapes = (BATCH, HEADS, QUERIES, 8), (BATCH, 2, KEYS, 8), (BATCH, 2, KEYS, 5)
    operands = [Input(shape, dims) for shape in shapes]
    found = check(attend, [*operands, Input((HEADS, KEYS)), Input((KEYS,), (0,))], cut)
    assert found["output 0"].to_local().numel() < found["output 0"].numel()


@on_ranks
def test_when_compiled_it_follows_the_lists_of_blocks():
    q, k, v = torch.randn(3, 1, 2, 300, 8, dtype=torch.float64)
    rows = torch.arange(5, dtype=torch.int32)
    columns = torch.stack([rows, (rows + 2) % 5], -1)[None, None].repeat(1, 1, 1, 3)[..., :5]
    counts = torch.tensor([[[2, 1, 0, 2, 1]]], dtype=torch.int32)
    mask = flex.BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=64, seq_lengths=(300, 300))
    dense = mask.to_dense().bool().repeat_interleave(64, -1).repeat_interleave(64, -2)[..., :300, :300]
    with dp.strict(), pytest.warns(UserWarning, match="no fused kernel"):
        found = torch.compile(flex.flex_attention)(*(cut_up(t, (2,), "thin") for t in (q, k, v)), block_mask=mask)
    assert_same(found, torch.nn.functional.scaled_dot_product_attention(q, k, v, dense))


@on_ranks
def test_a_captured_tensor_as_large_as_the_operands_is_a_gather():
    q, bias = (cut_up(torch.randn(1, 1, 20, n), (2,), "thin") for n in (8, 20))
    with dp.strict(), pytest.raises(dp.LayoutError, match="score_mod"):
        flex.flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[b, h, i, j])


@on_ranks
def test_a_captured_step_runs_eagerly_and_says_so():
    step, q = dp.capture(lambda q: flex.flex_attention(q, q, q)), torch.randn(1, 1, 20, 8)
    with pytest.warns(UserWarning, match="eagerly, because it calls flex_attention"):
        results = [step(cut_up(q * scale, (2,), "thin")) for scale in (3, 2, 1)]
    assert_same(results[-1], torch.nn.functional.scaled_dot_product_attention(q, q, q))
