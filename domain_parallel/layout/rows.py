"""Layouts for ops that fetch or write the rows of a table at the places that an index names."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .cut import Layout, Split
from .recut import Habits, place


def covering(layout: Layout, axes: Iterable[int], dims: Sequence[int], habits: Habits, sole: bool = True) -> Layout:
    """Split `dims` over those of `axes` that still replicate: as the user has cut such an extent, or else evenly.

    Where they have no rows to give, the first part holds the tensor, if `sole`.
    """
    axes = set(axes)
    if axes <= layout.used_axes:
        return layout
    for dim in sorted(dims, key=lambda dim: -layout.shape[dim]):
        usual = habits.suggest(Layout(layout.mesh, (layout.shape[dim],)).with_partial(layout.used_axes)).splits
        if usual and not layout.splits_on(dim):
            layout = layout.refined_by(split.on(dim) for split in usual[:1] if set(split.axes) <= axes)
    if not (free := tuple(sorted(axes - layout.used_axes))):
        return layout
    first = Split(free, None, (0, *[1] * math.prod(layout.mesh[axis] for axis in free)))
    return place(layout, free, dims) or layout.refined_by([first] * sole)
