"""Completing several pending reductions at once."""

from __future__ import annotations

from collections.abc import Iterable

from ..comm.collectives import DIRECT_BYTES, are_few, peers_along
from ..comm.reductions import Share, all_reduce_coalesced
from .storage import ShardStorage


def reduce_partials(values: Iterable[ShardStorage], limit: int = DIRECT_BYTES) -> None:
    """One message serves all but those of which a rank would receive more than `limit` bytes.

    The choice looks at layouts alone. By its own pieces, a rank could choose other messages than its peers.
    """
    values = list(values)
    roots = [root for root in dict.fromkeys(value.root or value for value in values) if root.spec.layout.partial]

    def is_small(root: ShardStorage) -> bool:
        layout = root.spec.layout
        shares = len(peers_along(root.spec.mesh, layout.partial)) if are_few(root.spec.mesh, layout.partial) else 1
        return layout.largest_numel * root.spec.piece_dtype.itemsize * shares <= limit

    if len(small := list(filter(is_small, roots))) > 1:
        small = [root for root in small if root.piece.numel()]  # an empty one is empty on all ranks that share it
        shares = [Share(r.spec.mesh, r.spec.layout.partial, r.piece, r.spec.layout.reduction) for r in small]
        for root, total in zip(small, all_reduce_coalesced(shares), strict=True):
            root.complete(total)
    for root in roots:
        root.reduce_partial()
    for value in values:
        value.fresh()
