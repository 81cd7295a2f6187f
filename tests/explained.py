"""A real training step beside the one that `explain` plays. It runs on the ranks."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

import domain_parallel as dp
from domain_parallel.comm import traffic


@contextlib.contextmanager
def all_traffic():
    """`traffic()`, with the collectives of FSDP2 too."""

    def counted(call):
        def collective(self, output_tensor, input_tensor, **options):
            meter.bytes += input_tensor.nbytes
            meter.received += output_tensor.nbytes
            meter.messages += 1
            return call(self, output_tensor, input_tensor, **options)

        return collective

    with contextlib.ExitStack() as stack:
        meter = stack.enter_context(traffic())
        for kind in (DefaultAllGather, DefaultReduceScatter):
            stack.enter_context(mock.patch.object(kind, "__call__", counted(kind.__call__)))
        yield meter


def real_step(model, x, **options):
    """Parallelize the model. The result takes a step, and gives the bytes sent, the messages and the bytes received."""
    optimizer = torch.optim.AdamW(dp.parallelize(model, x.device_mesh, **options).parameters(), fused=True)

    def step():
        with all_traffic() as meter:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return meter.bytes, meter.messages, meter.received

    return step


def played_and_real(model, x, **options):
    """This rank's part of what `explain` says, and its `real_step`."""
    report = dp.explain(model, x, ranks=[dist.get_rank()], quiet=True, **options)
    return report.ranks[dist.get_rank()], real_step(model, x, **options)
