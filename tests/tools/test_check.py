"""`check` on the ranks of a job, and on ranks of its own."""

import pytest
import torch
import torch.distributed as dist
from domain_parallel.models import DiT
from harness import mesh_of
from pool import on_ranks
from torch import nn

import domain_parallel as dp


def piece(x):
    return x.to_local() if isinstance(x, dp.ShardTensor) else x


def like(local, x):
    return dp.ShardTensor.from_local(local, x.device_mesh, x.placements) if isinstance(x, dp.ShardTensor) else local


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gain * self.function(x)


class LocalGain(Apply):
    def forward(self, x):
        return like(piece(x) * self.gain, x)


def net(middle):
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(inplace=True), nn.Sequential(middle), nn.Conv2d(3, 2, 1))


def fail_on_rank_2(x):
    if isinstance(x, dp.ShardTensor) and dist.get_rank() == 2:
        raise ValueError("a fault")
    return x


def wrong_slope(x):
    return x + 0.01 * like(piece(x).flip(2) - piece(x).flip(2).detach(), x)


FAULTS = {
    "value": (lambda: Apply(lambda x: like(piece(x).softmax(2), x)), "its output differs"),
    "gradient": (lambda: Apply(wrong_slope), "the gradient of its input differs"),
    "parameter": (lambda: LocalGain(None), "the gradient of parameter 2.0.gain differs"),
    "exception": (lambda: Apply(fail_on_rank_2), "on rank 2, it raises ValueError: a fault"),
    "local scalar": (lambda: Apply(lambda x: x - piece(x).mean()), "should be replicated"),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks
def test_the_first_module_that_differs_is_named(fault):
    build, text = FAULTS[fault]
    verdict = dp.check(net(build()), torch.randn(2, 2, 19, 6), quiet=True)
    assert not verdict and verdict.module == "2.0" and text in verdict.finding, verdict


@on_ranks
def test_models_that_are_right_agree_and_stay_as_they_were():
    mesh_of(4)
    torch.manual_seed(dist.get_rank())  # the first rank's weights count
    model = net(
        nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.5), Apply(lambda x: x.flatten().cummax(0).values.view(x.shape)))
    )
    state = torch.get_rng_state()
    verdict = dp.check(model, dp.shard(torch.ones(2, 2, 9, 6).cumsum(2), mesh_of(4), 2, (4, 0, 1, 4)), quiet=True)
    assert verdict and "random" in str(verdict) and "cummax" in verdict.gathers[0].op, verdict
    assert torch.equal(state, torch.get_rng_state()) and model[2][0][0].num_batches_tracked == 0
    assert model[0].weight.grad is None and model[0].weight.dtype == torch.float32
    model = DiT(2, 2, 2, depth=1, width=8, conditions=1)
    verdict = dp.check(model, torch.randn(2, 2, 17, 9), torch.randn(2, 1), domain=(2, 2), quiet=True)
    assert verdict and not verdict.gathers, verdict


def test_it_starts_ranks_of_its_own(capsys):
    class Local(nn.Module):  # no other process could import it
        def forward(self, x):
            return like(piece(x).cumsum(2), x)

    verdict = dp.check(net(Local()), torch.randn(1, 2, 9, 5))
    assert verdict.module == "2.0" and "2.0 (Local): its output differs" in capsys.readouterr().out
    assert not dist.is_initialized()
    with pytest.raises(dp.LayoutError, match="must name dims"):
        dp.check(Local(), torch.randn(3, 3), dim=5)
