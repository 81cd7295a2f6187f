"""The conv net, parallelised by hand on plain tensors, as its author would without a library. Rows are cut evenly."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


def _swap(sent: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give each of these ranks a tensor, and take one like it."""
    sent = {peer: tensor.contiguous() for peer, tensor in sent.items() if 0 <= peer < dist.get_world_size()}
    received = {peer: torch.empty_like(tensor) for peer, tensor in sent.items()}
    ops = [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in received.items()]
    for work in dist.batch_isend_irecv(ops + [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sent.items()]):
        work.wait()
    return received


def total(tensor: Tensor) -> Tensor:
    """Among few ranks this is quicker than gloo's all-reduce."""
    peers = (peer for peer in range(dist.get_world_size()) if peer != dist.get_rank())
    return sum(_swap(dict.fromkeys(peers, tensor)).values(), tensor)


class _WithHalo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        me, zeros = dist.get_rank(), torch.zeros_like(x[:, :, :1])
        rows = _swap({me - 1: x[:, :, :1], me + 1: x[:, :, -1:]})
        return torch.cat([rows.get(me - 1, zeros), x, rows.get(me + 1, zeros)], 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        me, inner = dist.get_rank(), grad[:, :, 1:-1]
        for peer, row in _swap({me - 1: grad[:, :, :1], me + 1: grad[:, :, -1:]}).items():
            (inner[:, :, :1] if peer < me else inner[:, :, -1:]).add_(row)
        return inner


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        rows = x.reshape(len(x), groups, -1)
        count = rows.shape[2] * dist.get_world_size()
        mean, square = total(torch.stack([rows.sum(2), torch.linalg.vector_norm(rows, dim=2).square()])) / count
        rstd = (square - mean.square() + eps).rsqrt()
        gain = rstd[..., None] * weight.view(groups, -1)
        shift = bias.view(groups, -1) - mean[..., None] * gain
        ctx.save_for_backward(x, weight, mean, rstd, gain)
        return (x * gain.view(len(x), -1, 1, 1)).add_(shift.view(len(x), -1, 1, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd, gain = ctx.saved_tensors
        grad, (batch, groups), shape = grad.contiguous(), mean.shape, (*gain.shape, -1)
        assert batch == 1, "the kernel's sums would mix the samples"
        sizes = batch, len(weight), x[0, 0].numel(), groups
        _, *sums = torch.ops.aten.native_group_norm_backward(grad, x, mean, rstd, weight, *sizes, [False, True, True])
        count = x.numel() // groups * dist.get_world_size()
        slope, level = total((torch.stack(sums).view(2, *gain.shape) * gain).sum(3)) / -count
        slope = slope * rstd
        grad_x = (grad.view(shape) * gain[..., None]).addcmul_(x.view(shape), slope[..., None, None])
        return grad_x.add_((level - slope * mean)[..., None, None]).view(x.shape), *sums, None, None


class ConvNet(nn.Sequential):
    """Takes the layers of the plain net."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                x = F.conv2d(_WithHalo.apply(x), layer.weight, layer.bias, padding=(0, 1))
            elif isinstance(layer, nn.GroupNorm):
                x = _GroupNorm.apply(x, layer.weight, layer.bias, layer.num_groups, layer.eps)
            else:
                x = layer(x)
        return x

    def average_gradients(self) -> None:
        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        flat = total(torch.cat([grad.flatten() for grad in grads])) / dist.get_world_size()
        for grad, part in zip(grads, flat.split([grad.numel() for grad in grads])):
            grad.copy_(part.view_as(grad))
