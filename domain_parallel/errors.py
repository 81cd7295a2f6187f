"""What the library raises and warns of."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .callsite import CallSite, call_site

ON_PURPOSE = "gathers on purpose"
DEBUG_HINT = "Set DOMAIN_PARALLEL_DEBUG=1 (for a training run, run.debug=true) to see each rank's op and line."


class LayoutError(ValueError):
    """Tensors, cuts or meshes that do not fit together, or an op that cannot keep its operands split."""


def needs_memory(user: object, layout: object) -> LayoutError:
    """For code that takes a raw pointer, which it would pair with the shape of the whole."""
    return LayoutError(
        f"{user} needs plain memory, not a ShardTensor ({layout}). Give the kernel x.to_local() and join its results "
        "with ShardTensor.from_local, or make it a torch.library op and call register_rule, or pass x.full_tensor()."
    )


class DivergenceError(RuntimeError):
    """The ranks do not run the same ops on the same replicated values, or one waited for another in vain."""


class UserError(Exception):
    """A fault in what the user gave, with a message that says what to do. It is shown without a traceback.

    Raise it on all ranks alike, or else inside `job.together`.
    """

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Names and units in a file can hold any."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class GatherWarning(UserWarning):
    """An op put a whole tensor on every rank."""


class _Strictness:
    depth = 0  # of the process: a backward pass may run on another thread


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Turn every `GatherWarning` into a `LayoutError`, raised before anything is sent."""
    _Strictness.depth += 1
    try:
        yield
    finally:
        _Strictness.depth -= 1


def is_strict() -> bool:
    return _Strictness.depth > 0


class Gather(NamedTuple):
    """A whole tensor that came to lie on every rank."""

    op: str
    layout: str
    nbytes: int
    reason: str
    where: CallSite


_listeners: list[Callable[[Gather], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[Gather], None]) -> Iterator[None]:
    """Hand every gather to `listener`, instead of warning or raising."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def note_gather(op: object, layout: object, nbytes: int, reason: str = ON_PURPOSE) -> bool:
    """Returns whether anyone listens."""
    if _listeners:
        _listeners[-1](Gather(str(op), str(layout), nbytes, reason, call_site()))
    return bool(_listeners)


_warned: set[tuple[str, str, int]] = set()


def report_gather(op: object, layout: object, nbytes: int, reason: str) -> None:
    """Warn once for each op and line of the user's code, or raise under `strict()`."""
    if note_gather(op, layout, nbytes, reason):
        return
    where = call_site()
    file, line = where.file, where.line
    message = (
        f"{op} {reason}, so every rank needs the whole tensor ({layout}; {nbytes:,} bytes), "
        f"at {where.place}. Use ops that stay split, cut another dim with .redistribute(), "
        "or gather on purpose with .full_tensor()."
    )
    if is_strict():
        raise LayoutError(message)
    if (str(op), file, line) not in _warned:
        warnings.warn_explicit(message, GatherWarning, file, line)
        _warned.add((str(op), file, line))
