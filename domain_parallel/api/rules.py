"""Rules for the user's own ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._torch import private
from ..autograd.torch_function import OVERRIDES
from ..dispatch.einsum_rule import einsum_rule
from ..dispatch.plans import direct
from ..dispatch.registry import Call, OpPlan, rule
from ..dispatch.torch_dispatch import forget_plans
from ..errors import LayoutError
from ..layout.cut import Shape
from ..layout.propagation import Labels
from ..ops.pointwise import pointwise as pointwise_rule
from ..ops.stencil import stencil as stencil_rule

_TERM = r"[a-zA-Z_]*(\.\.\.)?[a-zA-Z_]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*->{_TERM}(,{_TERM})*")


def _labelled(call: Call, equation: str, terms: Sequence[str], shapes: Sequence[Shape]) -> list[Labels]:
    """Letters name dims, `_` is a dim that is needed whole, and `...` stands for dims that broadcast."""
    named: list[list[Any]] = []
    for term, shape in zip(terms, shapes, strict=False):
        head, dots, tail = term.partition("...")
        spare = len(shape) - len(head) - len(tail)
        if spare == 0 or (dots and spare > 0):
            named.append([*head, *range(-spare, 0), *tail])
    extents: dict[Any, int] = {}
    for names, shape in zip(named, shapes, strict=False):
        extents.update((name, size) for name, size in zip(names, shape, strict=False) if extents.get(name, 1) == 1)
    sizes = [pair for names, shape in zip(named, shapes, strict=False) for pair in zip(names, shape, strict=False)]
    if not len(terms) == len(named) == len(shapes) or any(n != "_" and s not in (1, extents[n]) for n, s in sizes):
        raise LayoutError(
            f"{call.op}: factors={equation!r} does not fit operands and results of shapes {list(shapes)}."
        )
    number = {name: at for at, name in enumerate(extents) if name != "_"}
    return [
        tuple(number.get(name) if size == extents[name] else None for name, size in zip(names, shape, strict=True))
        for names, shape in zip(named, shapes, strict=True)
    ]


def _by_factors(call: Call, equation: str) -> OpPlan:
    inputs, outputs = (side.split(",") for side in equation.split("->"))
    shapes = [*(spec.shape for spec in call.specs), *(form.shape for form in call.results if form)]
    labels = _labelled(call, equation, [*inputs, *outputs], shapes)
    return einsum_rule(call, labels[: len(call.specs)], labels[len(call.specs) :])


def register_rule(
    op: Any,
    handler: Callable[..., Any] | None = None,
    *,
    pointwise: bool = False,
    factors: str | None = None,
    stencil: Mapping[int, int] | None = None,
    periodic: bool = False,
) -> None:
    """Keep the operands of `op`, a `torch.library` op with a fake kernel, split. Give one of these:

    pointwise: each element of the result depends on the same element of the broadcast operands.
    factors: as an einsum, such as "...ik,kj->...ij". A letter that a result lacks is summed over; `_` is never split.
    stencil: for each dim, how far a result looks to either side, wrapping round if `periodic`. Results are shaped
        like the first operand; operands of other shapes are passed whole.
    handler: called in place of `op`, with its arguments. Here `op` may also be any function of torch.
    """
    given = [handler is not None, pointwise, factors is not None, stencil is not None]
    if sum(given) != 1 or (periodic and not stencil):
        raise TypeError("register_rule takes exactly one of a handler, pointwise, factors and stencil (with periodic)")
    target = private.op_of(op)
    if target is None:
        if handler is None or not callable(op):
            raise TypeError(f"{op!r} is not a torch.library op. Make it one with torch.library.custom_op.")
        OVERRIDES[op] = handler
    elif handler is not None:
        rule(target)(lambda call, *_, **__: direct(handler))
    elif factors is not None:
        if not _EQUATION.fullmatch(equation := factors.replace(" ", "")):
            raise ValueError(f"factors must read like 'bik,bkj->bij', not {factors!r}")
        rule(target)(lambda call, *_, **__: _by_factors(call, equation))
    elif stencil is not None:
        if not all(type(dim) is int and type(width) is int and width >= 0 for dim, width in dict(stencil).items()):
            raise ValueError(f"stencil must map dims to widths, such as {{-2: 1, -1: 1}}, not {stencil!r}")
        rule(target)(lambda call, *_, **__: stencil_rule(call, stencil, periodic))
    else:
        rule(target)(pointwise_rule)
    forget_plans()
