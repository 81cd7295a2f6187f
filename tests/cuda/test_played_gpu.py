"""`explain` plays a GPU on tensors that report the CPU. Its counts are those of a real step on the device."""

import pytest
import torch
from domain_parallel.models import FNO, DiT, UNet
from explained import played_and_real
from harness import mesh_of
from pool import on_ranks
from torch import nn

import domain_parallel as dp

MODELS = {
    "UNet": lambda: UNet(2, 2, 2, width=8, depth=2),
    "FNO": lambda: FNO(2, 2, 2, width=4, modes=3, depth=2),
    "DiT": lambda: DiT(2, 2, 2, width=16, depth=2, heads=2, patch=2),
    "DiT with a window": lambda: DiT(2, 2, 2, width=16, depth=2, heads=2, patch=2, window=3),
    "softmax": lambda: nn.Sequential(nn.Conv2d(2, 4, 1), nn.Softmax(2)),
}


@pytest.mark.standin_only
@pytest.mark.parametrize("name", MODELS)
@on_ranks
def test_launches_and_traffic_are_those_of_a_steady_step(name):
    from standin_counts import launches

    x = dp.shard(torch.randn(2, 2, 44, 36), mesh_of((2, 2)), (2, 3), ((20, 24), (20, 16)))
    play, step = played_and_real(MODELS[name](), x)
    for _ in range(2):  # the ranks are compared in these
        step()
    before = launches()
    assert (play.bytes, play.messages, play.received) == (real := step()), f"{play} against {real}"
    # Under a dispatch mode, autograd takes a few more steps in some formulas.
    assert play.launches == pytest.approx(real := launches() - before, rel=0.02), f"{play.launches} against {real}"
