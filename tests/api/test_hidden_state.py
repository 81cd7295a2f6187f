"""Programs whose every op is right alone, and which went wrong through state that only some ranks had."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_same, cut_up, mesh_of
from pool import on_ranks

import domain_parallel as dp

pytestmark = pytest.mark.cpu_only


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
