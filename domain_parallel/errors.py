"""What the library raises and warns of."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator


class LayoutError(ValueError):
    """Tensors, cuts or meshes that do not fit together, or an op that cannot keep its operands split."""


class GatherWarning(UserWarning):
    """An op put a whole tensor on every rank."""


class _Strictness:
    depth = 0  # not thread-local: on a GPU the backward pass runs in other threads


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Turn every `GatherWarning` into a `LayoutError`, raised before anything is sent."""
    _Strictness.depth += 1
    try:
        yield
    finally:
        _Strictness.depth -= 1


def _user_line() -> tuple[str, int]:
    """The innermost frame outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "domain_parallel"):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


_warned: set[tuple[str, str, int]] = set()


def report_gather(op: object, layout: object, nbytes: int, reason: str = "has no rule for this cut") -> None:
    """Warn once for each op and line of the user's code, or raise under `strict()`."""
    file, line = _user_line()
    message = (
        f"{op} {reason}, so every rank needs the whole tensor ({layout}; {nbytes:,} bytes), "
        f"at {os.path.basename(file)}:{line}. Use ops that stay split, cut another dim with .redistribute(), "
        "or gather on purpose with .full_tensor()."
    )
    if _Strictness.depth:
        raise LayoutError(message)
    if (str(op), file, line) not in _warned:
        warnings.warn_explicit(message, GatherWarning, file, line)
        _warned.add((str(op), file, line))
