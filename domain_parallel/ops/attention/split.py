"""One call of attention on ShardTensors: from its operands to the plain tensors that a rank attends with, and back."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ...comm.mesh import MeshInfo
from ...comm.redistribute import RedistributePlan
from ...devices import is_cpu
from ...layout.cut import Box, Coordinate, Layout, Shape
from ...layout.hints import Hints
from ...layout.propagation import project_result
from ...layout.ring_schedule import TOKENS, WIDTH, Ring
from ...layout.transfer import box_shape
from ...tensor.base import ShardTensorBase, wrap_piece
from ...tensor.spec import Spec, TensorMeta, with_hints
from ..common import accumulating, broadcast, piece_of
from .kernels import Attended, Kernel
from .masks import Mask
from .modified import Modified
from .ring import RingAttention
from .scores import Scores
from .trade import Trade

Tensor = torch.Tensor

# Beyond so many elements in a piece, memory matters more than the count of messages: operands are traded one at a
# time, and keys go round in laps. All ranks must agree on that, so it does not depend on their devices' memory.
LARGE_ON_CPU, LARGE_ON_GPU = 1 << 17, 1 << 24
MOST_LAPS = 8
FEWEST_KEYS_ON_CPU, FEWEST_KEYS_ON_GPU = 512, 4096  # in a lap's block: with fewer, merging results would take long


@functools.lru_cache(maxsize=256)
def _planned(
    mesh: MeshInfo, q: Layout, k: Layout, causal: bool, ordered: bool, may_trade: bool, on_cpu: bool
) -> tuple[Ring, Trade, int]:
    """The ring, the trade before it, and the number of its laps."""
    ring = Ring(q, k, mesh.me, causal, ordered, may_trade)
    large, fewest_keys = (LARGE_ON_CPU, FEWEST_KEYS_ON_CPU) if on_cpu else (LARGE_ON_GPU, FEWEST_KEYS_ON_GPU)
    is_large = ring.k.numbered.largest_numel > large
    laps = min(k.shape[TOKENS] // ring.groups // fewest_keys, MOST_LAPS) if is_large and ring.groups > 1 else 1
    return ring, Trade(mesh, ring, together=not is_large), max(laps, 1)


@functools.lru_cache(maxsize=256)
def _mask_plan(mesh: MeshInfo, ring: Ring, source: Layout) -> tuple[RedistributePlan, Shape]:
    """The move of a mask to the heads and the queries that the ranks attend with, and this rank's shape after it."""

    def wants(coordinate: Coordinate) -> Box | None:
        box = ring.box(ring.q, coordinate)
        rows = (runs if size > 1 else (range(1),) for runs, size in zip(box or (), source.shape))
        return box and (*rows, (range(source.shape[WIDTH]),))

    mine = wants(mesh.me)
    return RedistributePlan(mesh, source, wants), box_shape(mine) if mine else (0,) * 4


class SplitAttention:
    """For operands with these `specs`: those of q, k, v and perhaps a mask. The result has `form`.

    If the ring `trades`, both passes take and give the traded plain tensors; otherwise ShardTensors.
    """

    def __init__(
        self,
        mesh: MeshInfo,
        specs: Sequence[Spec],
        form: TensorMeta,
        causal: bool,
        scale: float,
        kernel: Kernel,
        may_trade: bool,
    ) -> None:
        q, k, _, *masks = specs
        self.mesh, self.form, self.hints = mesh, form, Hints.merged(spec.hints for spec in specs)
        ordered = bool(masks) or isinstance(kernel, Scores | Modified)
        self.learns_mask = getattr(kernel, "learns_mask", False)
        ring, self.trade, laps = _planned(mesh, q.layout, k.layout, causal, ordered, may_trade, is_cpu(form.device))
        self.ring, self.passes = ring, RingAttention(mesh, ring, laps, kernel, scale)
        self.sides = ring.q, ring.k, ring.k

    def _piece(self, tensor: Tensor, layout: Layout) -> Tensor:
        piece = piece_of(tensor, layout, self.mesh)
        return piece if piece.stride(-1) == 1 else piece.contiguous()

    def _wrapped(self, piece: Tensor, layout: Layout, form: TensorMeta | None = None) -> Tensor:
        tensor = wrap_piece(piece, layout, self.mesh, form)
        tensor._value.spec = with_hints(tensor._value.spec, self.hints)
        return tensor

    def _gradients(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        return list(map(self._wrapped, pieces, (self.ring.q.home, self.ring.k_gradient, self.ring.k_gradient)))

    def for_heads(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Trade q, k and v, or the result's gradient."""
        sides = self.sides[: len(tensors)]
        return self.trade.for_heads(sides, [self._piece(t, side.home) for t, side in zip(tensors, sides, strict=True)])

    def gradients_for_tokens(self, grads: Sequence[Tensor]) -> list[Tensor]:
        return self._gradients(self.trade.for_tokens(self.sides, grads))

    def result_for_tokens(self, results: Sequence[Tensor]) -> list[Tensor]:
        (out,) = self.trade.for_tokens(self.sides[:1], results)
        return [self._wrapped(out, self.ring.q.home, self.form)]

    def _mask_layout(self, mask: Tensor) -> Layout:
        """Cut like the queries, and pending over the cuts that it is broadcast along, as its gradient is."""
        q, shape = self.ring.q.home, tuple(mask.shape)
        return project_result(q, broadcast(shape, (*q.shape[:WIDTH], -1)), shape, "sum")

    def _read_mask(self, mask: Tensor | None, q: Tensor) -> Mask | None:
        if mask is None:
            return None
        is_at_hand = self.ring.trades and not isinstance(mask, ShardTensorBase)
        layout = self.mesh.whole(mask.shape) if is_at_hand else self._mask_layout(mask).complete
        piece = piece_of(mask, layout, self.mesh)[(None,) * (4 - mask.ndim)]
        if self.ring.trades:
            plan, shape = _mask_plan(self.mesh, self.ring, layout)
            piece = plan.start(piece).assemble(shape)
        return Mask(piece, q.dtype) if q.numel() else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Attended:
        ring = self.ring
        if ring.trades:
            return self.passes.forward(q, k, v, self._read_mask(mask, q))
        q, k, v = (self._piece(tensor, side.home) for tensor, side in zip((q, k, v), self.sides, strict=True))
        out, lse = self.passes.forward(q, k, v, self._read_mask(mask, q))
        return self._wrapped(out, ring.q.home, self.form), self._wrapped(lse, ring.rows)

    def backward(self, tensors: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
        """Takes the result's gradient, and the operands and results of `forward`."""
        ring, q, k = self.ring, self.ring.q.home, self.ring.k.home
        if not ring.trades:
            tensors = list(map(self._piece, tensors, (q, q, k, k, q, ring.rows)))
        rows = self._read_mask(mask, tensors[1])
        if mask is None or not self.learns_mask:
            grads = self.passes.backward(tensors, rows, None)
            return grads if ring.trades else self._gradients(grads)
        layout, dtype = self._mask_layout(mask), self.form.dtype
        at_home = layout.local_shape(self.mesh.me)
        plan, shape = _mask_plan(self.mesh, ring, layout.complete) if ring.trades else (None, at_home)
        grad_mask = tensors[1].new_zeros(shape, dtype=accumulating(dtype))
        grads = self.passes.backward(tensors, rows, grad_mask)
        if plan:
            return [*grads, self._wrapped(plan.return_sums(grad_mask, at_home).to(dtype), layout)]
        return [*self._gradients(grads), self._wrapped(grad_mask.to(dtype), layout)]
