"""What a steady step asks of the host: no wait for the device, no copy to it, and few launches."""

import machine
import pytest
import torch
import torch.nn.functional as F
from domain_parallel.models import FNO, DiT, UNet
from harness import cut_up, mesh_of
from jobs import train
from pool import on_ranks

import domain_parallel as dp

needs_nccl = pytest.mark.skipif(not machine.has_nccl_for(4), reason="gloo copies messages through the host")

MODELS = {
    "FNO": lambda: FNO(2, 2, 2, width=4, modes=3, depth=1),
    "UNet": lambda: UNet(2, 2, 2, width=8, depth=2),
    "UNet on a torus": lambda: UNet(2, 2, 2, width=8, depth=1, periodic=[True, True]),
    "DiT": lambda: DiT(2, 2, 2, width=16, depth=1, heads=2, patch=2),
    "DiT with a window": lambda: DiT(2, 2, 2, width=16, depth=1, heads=2, patch=2, window=3, periodic=[False, True]),
}


@needs_nccl
@pytest.mark.parametrize("name", MODELS)
@on_ranks
def test_a_steady_step_never_waits(name):
    model = dp.parallelize(MODELS[name](), mesh_of((2, 2)))
    optimizer, x = torch.optim.AdamW(model.parameters()), cut_up(torch.randn(2, 2, 22, 18), (2, 3), "grid")
    for _ in range(3):
        with machine.syncs() as found:
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.mse_loss(model(F.dropout(x, 0.1)), x + torch.randn_like(x))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    assert found == []
    with machine.syncs() as found:
        loss.item()
    assert len(found) == 1, "the count sees no sync"


def syncs_of_a_run(*keys):
    with machine.syncs() as found:
        output = train(*keys)
    assert "error" not in output, output
    return len(found)


@needs_nccl
@pytest.mark.parametrize(
    "keys",
    [
        ["model=fno", "model.modes=2", "train.accumulate=2", "train.ema=0.9"],
        ["model=unet", "task=forecast", "task.steps=2", "task.rollout=1", "mesh.data=2"],
        ["model=dit", "model.heads=2", "task=diffusion", "task.members=2", "task.sampler_steps=1"],
    ],
    ids=" ".join,
)
def test_the_trainer_waits_once_a_step(ranks, tmp_path, keys):
    keys = [*keys, "model.width=8", "model.depth=1", "data.pde.grid=[12,8]", "data.pde.samples=10"]
    _, short, long = (
        ranks.run(syncs_of_a_run, *keys, "train.batch_size=4", f"train.steps={steps}", f"run.dir={tmp_path}/{at}")
        for at, steps in enumerate((3, 3, 8))
    )
    assert [b - a for a, b in zip(short, long)] == [5] * 4


WORK = {
    "dropout": (lambda x: F.dropout(x, 0.1), (1, 4, 1000, 500), 50),
    "attention by heads": (lambda q: F.scaled_dot_product_attention(q, q, q), (1, 8, 900, 8), 40),
    "attention with dropout": (lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.1), (1, 3, 900, 8), 600),
    "neighbourhood attention": (lambda q: dp.neighborhood_attention(q, q, q, 7), (1, 48, 128, 2, 8), 70),
}


@pytest.mark.standin_only
@pytest.mark.parametrize("name", WORK)
@on_ranks
def test_launches_do_not_follow_the_size_of_a_cpus_cache(name):
    from standin_counts import launches

    program, shape, most = WORK[name]
    x = dp.shard(torch.randn(shape), mesh_of(4), 2).requires_grad_()
    for _ in range(2):
        before = launches()
        program(x).sum().backward()
    assert launches() - before <= most
