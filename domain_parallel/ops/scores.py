"""Attention from a few rows of scores at a time, for what fused kernels lack: dropout by global index, and the
gradient of a mask. The backward pass builds the scores again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .common import accumulating
from .random import unit

Tensor = torch.Tensor
Counters = tuple[Tensor, Tensor]

FEWEST_ROWS, FEWEST_SCORES = 16, 1 << 14


@dataclass
class Scores:
    dropout: float
    key: int
    learns_mask: bool

    def _strips(
        self, counters: Counters, q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """For each strip of queries, its scores and the factor that dropout gives their weights."""
        height = max(FEWEST_ROWS, FEWEST_SCORES // k[..., 0].numel())
        for start in range(0, q.shape[2], height):
            rows = slice(start, start + height)
            scores = (q[:, :, rows] * scale) @ k.mT
            if bias is not None:
                scores += bias[:, :, rows]
            if causal:
                scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu_(start + 1), -math.inf)
            kept: Tensor | float = 1.0 if self.dropout < 1 else 0.0
            if 0 < self.dropout < 1:
                survives = unit(counters[0][:, :, rows] + counters[1], self.key) < 1 - self.dropout
                kept = survives.to(scores.dtype).div_(1 - self.dropout)
            yield rows, scores, kept

    def forward(
        self, counters: Counters, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        q, k, v = (tensor.to(accumulating(q.dtype)) for tensor in (q, k, v))
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
        for rows, scores, kept in self._strips(counters, q, k, bias, causal, scale):
            lse[:, :, rows] = total = scores.logsumexp(-1)
            out[:, :, rows] = scores.softmax(-1).masked_fill_(total[..., None] == -math.inf, 0).mul_(kept) @ v
        return out, lse

    def backward(
        self,
        counters: Counters,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        bias: Tensor | None,
        causal: bool,
        scale: float,
        grad_bias: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """The gradient of the mask is added to `grad_bias`."""
        grad, q, k, v, out = (tensor.to(lse.dtype) for tensor in (grad, q, k, v, out))
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        for rows, scores, kept in self._strips(counters, q, k, bias, causal, scale):
            weights, strip = scores.sub_(lse[:, :, rows, None]).exp_(), grad[:, :, rows]
            grad_v += (weights * kept).mT @ strip
            grad_scores = (strip @ v.mT).mul_(kept).sub_((strip * out[:, :, rows]).sum(-1, keepdim=True)).mul_(weights)
            grad_q[:, :, rows] = grad_scores @ k * scale
            grad_k += grad_scores.mT @ q[:, :, rows] * scale
            if grad_bias is not None:
                part = grad_bias if bias is None or grad_bias.shape[2] < bias.shape[2] else grad_bias[:, :, rows]
                part += grad_scores.sum_to_size(part.shape)
        return grad_q, grad_k, grad_v
