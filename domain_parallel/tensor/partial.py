"""Completing several pending reductions at once."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..comm.collectives import DIRECT_BYTES, Share, all_gather_coalesced, fold
from .storage import ShardStorage


def reduce_partials(values: Iterable[ShardStorage], limit: int = DIRECT_BYTES) -> None:
    """One message serves all but those whose shares, of all ranks together, exceed `limit` bytes.

    The choice looks at layouts alone. By its own pieces, a rank could choose other messages than its peers.
    """
    values = list(values)
    roots = [root for root in dict.fromkeys(value.root or value for value in values) if root.spec.layout.partial]

    def is_small(root: ShardStorage) -> bool:
        layout = root.spec.layout
        shares = math.prod(layout.mesh[axis] for axis in layout.partial)
        return layout.largest_numel * root.spec.piece_dtype.itemsize * shares <= limit

    if len(small := list(filter(is_small, roots))) > 1:
        small = [root for root in small if root.piece.numel()]  # an empty one is empty on all ranks that share it
        gathered = all_gather_coalesced([Share(root.spec.mesh, root.spec.layout.partial, root.piece) for root in small])
        for root, shares in zip(small, gathered, strict=True):
            root.complete(fold(shares, root.spec.layout.reduction))
    for root in roots:
        root.reduce_partial()
    for value in values:
        value.fresh()
