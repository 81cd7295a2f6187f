"""The kernel of `flex_attention`: strips of scores, which the user's functions see with their global indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch import private
from ...comm.mesh import is_playing
from ...comm.redistribute import indices
from ...devices import block_size
from ...layout.cut import Box
from ...layout.ring_schedule import Tile
from ..common import accumulating
from .kernels import Attended, Kernel

Tensor = torch.Tensor
Places = tuple[Tensor, ...]  # the global indices of samples, heads, queries and keys

FEWEST_ROWS, SCORES_ON_CPU = 64, 1 << 18

_on_host = WeakIdKeyDictionary()  # see `Blocks.visited`


def _over_scores(function: private.Function, leading: int, captured: int) -> private.Function:
    """A function of one score's four indices, as one of their ranges. Its `leading` arguments have all four dims."""
    for dim in reversed(range(4)):
        own = (0 if d == dim else None for d in range(4))
        function = torch.vmap(function, (*[0] * leading, *own, *[None] * captured))
    return function


def _as_table(counts: Tensor, columns: Tensor, width: int) -> Tensor:
    """Lists of blocks, as (batch, heads, rows, columns) with true where a block is listed."""
    listed = columns.long().where(torch.arange(columns.shape[-1], device=columns.device) < counts[..., None], width)
    table = listed.new_zeros(*listed.shape[:-1], width + 1, dtype=torch.bool).scatter_(-1, listed, True)
    return table[(None,) * (4 - table.ndim)][..., :width]


class Blocks:
    """The blocks of scores that a block mask lists: those that need its function, and those that are full."""

    def __init__(self, lists: Sequence[Tensor], sizes: Sequence[int], keys: int) -> None:
        self.lists, self.sizes, width = lists, sizes, -(-keys // sizes[1])
        self.partial = _as_table(lists[0], lists[1], width)
        self.full = _as_table(lists[2], lists[3], width) if lists[2:] else torch.zeros_like(self.partial)

    @functools.cached_property
    def visited(self) -> Tensor | None:
        """The blocks that any sample and head lists, on the host. It is kept, so that a steady step need not wait."""
        if is_playing():
            return None
        stamp = [(id(tensor), private.write_count(tensor)) for tensor in self.lists]
        if _on_host.get(self.lists[0], (None,))[0] != stamp:
            _on_host[self.lists[0]] = stamp, (self.partial | self.full).flatten(0, 1).any(0).cpu()
        return _on_host[self.lists[0]][1]

    def keys_for(self, queries: range, keys: range) -> range:
        """Those of `keys` from the first to the last that any of `queries` may see."""
        if self.visited is None:
            return keys
        (height, width), first = self.sizes, keys.start // self.sizes[1]
        part = self.visited[queries.start // height : queries[-1] // height + 1, first : keys[-1] // width + 1]
        seen = (part.any(0).nonzero()[:, 0] + first).tolist()
        return range(max(seen[0] * width, keys.start), min((seen[-1] + 1) * width, keys.stop)) if seen else range(0)

    def applied(self, kept: Tensor, places: Places) -> Tensor:
        def at_places(table: Tensor) -> Tensor:
            for dim, (index, size) in enumerate(zip(places, (1, 1, *self.sizes), strict=True)):
                table = table.index_select(dim, index // size) if table.shape[dim] > 1 else table
            return table

        return at_places(self.full) | (at_places(self.partial) & kept)


@dataclass
class Modified(Kernel):
    """One call's kernel. Besides its results it fills `peaks` in the forward pass, and `grads` going back."""

    score_mod: private.Function
    mask_mod: private.Function
    mask_buffers: Sequence[object]
    blocks: Blocks | None
    buffers: Sequence[object] = ()  # what `score_mod` has captured
    peaks: Tensor | None = None  # the highest score of each of this rank's queries
    grad_lse: Tensor | None = None
    grads: dict[int, Tensor] = field(default_factory=dict)  # by the number of the buffer
    # These two are for one tile:
    box: Box = ()  # of this rank's queries
    tile: Tile = Tile(slice(0), slice(0), slice(0), False)

    def _strips(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Places]]:
        """Some rows of the tile, the columns that they may see, and the places of those scores."""
        batch, heads, (queries,) = indices(self.box[0], q.device), indices(self.box[1], q.device), self.box[2]
        keys = range(self.tile.global_keys.start, self.tile.global_keys.stop)
        height = max(FEWEST_ROWS, block_size(q.device, SCORES_ON_CPU) // k[..., 0].numel())
        for start in range(0, len(queries), height):
            rows = slice(start, start + height)
            if seen := self.blocks.keys_for(queries[rows], keys) if self.blocks else keys:
                places = batch, heads, indices((queries[rows],), q.device), indices((seen,), q.device)
                yield rows, slice(seen.start - keys.start, seen.stop - keys.start), places

    def _scores(self, products: Tensor, places: Places, buffers: Sequence[object]) -> Tensor:
        with private.indexing_under_vmap():
            scores = _over_scores(self.score_mod, 1, len(buffers))(products, *places, *buffers)
            kept = _over_scores(self.mask_mod, 0, len(self.mask_buffers))(*places, *self.mask_buffers)
        return scores.to(products.dtype).where(self.blocks.applied(kept, places) if self.blocks else kept, -math.inf)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Attended:
        q, k, v = (tensor.to(accumulating(q.dtype)) for tensor in (q, k, v))
        out, lse = torch.zeros_like(q), q.new_full(q.shape[:3], -math.inf)
        assert self.peaks is not None
        for rows, columns, places in self._strips(q, k):
            scores = self._scores(q[:, :, rows] @ k[:, :, columns].mT * scale, places, self.buffers)
            self.peaks[:, :, rows].clamp_(min=scores.amax(-1))
            lse[:, :, rows] = total = scores.logsumexp(-1)
            out[:, :, rows] = scores.softmax(-1).masked_fill_(total[..., None] == -math.inf, 0) @ v[:, :, columns]
        return out, lse

    def backward(self, grad: Tensor, *saved: Tensor, bias: Tensor | None, causal: bool, scale: float) -> list[Tensor]:
        grad, q, k, v, out, lse = (tensor.to(saved[-1].dtype) for tensor in (grad, *saved))
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        assert self.grad_lse is not None
        lse, common = lse.masked_fill(lse == -math.inf, 0), (grad * out).sum(-1) - self.grad_lse
        buffers = [
            b.detach().requires_grad_(at in self.grads) if isinstance(b, Tensor) else b
            for at, b in enumerate(self.buffers)
        ]
        for rows, columns, places in self._strips(q, k):
            products = (q[:, :, rows] @ k[:, :, columns].mT * scale).requires_grad_()
            with torch.enable_grad():
                scores = self._scores(products, places, buffers)
            weights, strip = (scores - lse[:, :, rows, None]).exp_(), grad[:, :, rows]
            grad_v[:, :, columns] += weights.mT @ strip
            if not scores.requires_grad:
                continue
            grad_scores = (strip @ v[:, :, columns].mT).sub_(common[:, :, rows, None]).mul_(weights)
            sources: list[Any] = [products, *(buffers[at] for at in self.grads)]
            of_products, *parts = torch.autograd.grad(scores, sources, grad_scores, materialize_grads=True)
            grad_q[:, :, rows] = of_products @ k[:, :, columns] * scale
            grad_k[:, :, columns] += of_products.mT @ q[:, :, rows] * scale
            for total, part in zip(self.grads.values(), parts, strict=True):
                total += part
        return [grad_q, grad_k, grad_v]
