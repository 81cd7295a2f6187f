"""Attention from a few rows of scores at a time, for what fused kernels lack: dropout by global index, and the
gradient of a mask. The backward pass builds the scores again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...devices import block_size
from ..common import accumulating
from ..random_bits import Key, random_bits, with_chance
from .kernels import Attended, Kernel
from .masks import part_of

Tensor = torch.Tensor

FEWEST_ROWS, SCORES_ON_CPU = 16, 1 << 14


@dataclass
class Scores(Kernel):
    dropout: float = 0.0
    key: Key = 0
    learns_mask: bool = False
    # These two are for one tile:
    counters: tuple[Tensor, Tensor] | None = None  # their sum is the global index of each score
    grad_bias: Tensor | None = None  # the gradient of the mask is added to it

    def _strips(
        self, q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """For each strip of queries, its scores and the factor that dropout gives their weights."""
        height = max(FEWEST_ROWS, block_size(q.device, SCORES_ON_CPU) // k[..., 0].numel())
        for start in range(0, q.shape[2], height):
            rows = slice(start, start + height)
            scores = (q[:, :, rows] * scale) @ k.mT
            if bias is not None:
                scores += part_of(bias, rows)
            if causal:
                scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu_(start + 1), -math.inf)
            kept: Tensor | float = 1.0 if self.dropout < 1 else 0.0
            if self.counters and 0 < self.dropout < 1:
                bits = random_bits(self.key, self.counters[0][:, :, rows], self.counters[1])
                kept = with_chance(bits, 1 - self.dropout).to(scores.dtype).div_(1 - self.dropout)
                del bits
            yield rows, scores, kept

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Attended:
        q, k, v = (tensor.to(accumulating(q.dtype)) for tensor in (q, k, v))
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
        for rows, scores, kept in self._strips(q, k, bias, causal, scale):
            lse[:, :, rows] = total = scores.logsumexp(-1)
            out[:, :, rows] = scores.softmax(-1).masked_fill_(total[..., None] == -math.inf, 0).mul_(kept) @ v
        return out, lse

    def backward(self, grad: Tensor, *saved: Tensor, bias: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
        grad, q, k, v, out, lse = (tensor.to(saved[-1].dtype) for tensor in (grad, *saved))
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        for rows, scores, kept in self._strips(q, k, bias, causal, scale):
            weights, strip = scores.sub_(lse[:, :, rows, None]).exp_(), grad[:, :, rows]
            grad_v += (weights * kept).mT @ strip
            grad_scores = (strip @ v.mT).mul_(kept).sub_((strip * out[:, :, rows]).sum(-1, keepdim=True)).mul_(weights)
            grad_q[:, :, rows] = grad_scores @ k * scale
            grad_k += grad_scores.mT @ q[:, :, rows] * scale
            if self.grad_bias is not None:
                part = part_of(self.grad_bias, rows)
                part += grad_scores.sum_to_size(part.shape)
        return [grad_q, grad_k, grad_v]
