"""What attention holds and sends at sizes where it matters."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from domain_parallel.models import DiT
from harness import mesh_of
from pool import Pool
from torch import nn

import domain_parallel as dp


def peak_of_a_causal_layer(heads, is_split):
    x, qkv, mix = torch.randn(1, 8192, 96), nn.Linear(96, 3 * 96), nn.Linear(96, 96)
    x = dp.shard(x, mesh_of(2), 1) if is_split else x
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        out = F.scaled_dot_product_attention(
            *qkv(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4), is_causal=True
        )
        out = x + mix(out.transpose(1, 2).flatten(2))
        out.square().mean().backward()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.fixture(scope="module")
def two_ranks():
    pool = Pool(2)
    yield pool
    pool.close()


@pytest.mark.parametrize("heads", [3, 2], ids=["folded ring", "trade"])
def test_causal_attention_on_two_ranks_takes_little_over_half_the_memory(two_ranks, heads):
    split, whole = (max(two_ranks.run(peak_of_a_causal_layer, heads, is_split)) for is_split in (True, False))
    assert split < 0.6 * whole


def test_a_block_sends_no_more_on_a_thousand_ranks_than_on_sixteen():
    with torch.device("meta"):
        model, x = DiT(73, 73, 2, width=1024, depth=2, heads=16), torch.empty(1, 73, 721, 1440)
    few, many = (dp.explain(model, x, domain=(n, n), ranks=[n + 1], quiet=True).modules["blocks.1"] for n in (4, 32))
    assert many.bytes <= few.bytes and many.messages <= few.messages + 3 * (1024 // 16 - 1)
