"""Cuts under which all ranks finish together."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from ..errors import LayoutError


def _numbers(name: str, values: Any) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or not all(isinstance(value, numbers.Real) for value in values):
        raise LayoutError(f"balanced_sizes: {name} must be a flat list of numbers. Sum a mask over its other dims.")
    if (bad := next((value for value in values if not 0 <= value < math.inf), None)) is not None:
        raise LayoutError(f"balanced_sizes: {name} must be finite and not negative, but has {bad}.")
    return [float(value) for value in values]


def _bounds(totals: Sequence[float], speeds: Sequence[float]) -> list[int]:
    """Bounds among the blocks, whose running `totals` are given, that make the slowest part as quick as can be."""
    last = len(totals) - 1

    def earliest(limit: float) -> list[int]:
        """Where each part must begin at the earliest, if it and all after it are to take no longer than `limit`."""
        starts = [last]
        for speed in reversed(speeds):
            starts.append(bisect.bisect_left(totals, totals[starts[-1]] - limit * speed, 0, starts[-1]))
        return starts[::-1]

    low, high = 0.0, 2 * totals[-1] / max(speeds)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if earliest(middle)[0] else (low, middle)
    limit = high * (1 + 1e-9)
    # Many cuts are that quick. Take the one in which each part is nearest to its fair share of what is left.
    bounds, left = [0], list(itertools.accumulate(reversed(speeds)))[::-1]
    for speed, rest, least in zip(speeds[:-1], left, earliest(limit)[1:], strict=False):
        start = bounds[-1]
        fair = totals[start] + (totals[-1] - totals[start]) * (speed / rest if speed else 0)
        most = bisect.bisect_right(totals, totals[start] + limit * speed) - 1
        bounds.append(max(start, least, min(bisect.bisect_left(totals, fair * (1 - 1e-12)), most)))
    return [*bounds, last]


def balanced_sizes(rows: Any, ranks: Any, align: int = 1) -> tuple[int, ...]:
    """The `sizes` for `shard` with which the slowest rank finishes soonest.

    rows: their number, or a cost for each, such as the count of ocean points in it.
    ranks: their number, or a speed for each.
    align: every cut falls on a multiple of this, such as a patch size or a total stride.
    """
    for name, count, least in (("align", align, 1), ("rows", rows, 0), ("ranks", ranks, 1)):
        is_count = name == "align" or isinstance(count, numbers.Number)
        if is_count and not (isinstance(count, numbers.Integral) and int(count) >= least):
            raise LayoutError(f"balanced_sizes: {name} must be an integer of at least {least}, but is {count!r}.")
    speeds = [1.0] * int(ranks) if isinstance(ranks, numbers.Integral) else _numbers("the speeds", ranks)
    if not any(speeds):
        raise LayoutError("balanced_sizes: at least one rank needs a speed above zero.")
    costs = None if isinstance(rows, numbers.Integral) else _numbers("the costs", rows)
    extent = int(rows) if costs is None else len(costs)
    edges = [*range(0, extent, align), extent]
    totals: Sequence[float] = edges
    if costs and any(costs):
        floor = 1e-9 * sum(costs) / extent  # rows without a cost still go to ranks that work
        running = [0.0, *itertools.accumulate(cost + floor for cost in costs)]
        totals = [running[edge] for edge in edges]
    return tuple(edges[stop] - edges[start] for start, stop in itertools.pairwise(_bounds(totals, speeds)))
