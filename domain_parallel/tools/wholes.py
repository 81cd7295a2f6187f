"""The large tensors that every rank holds whole, although no op gathers them."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..api import module_state
from ..api.auto_split import domain_size, large_tensors
from ..autograd.factories import largest_input, tensors_in
from ..tensor.base import ShardTensorBase
from .text import size_text

MOST_LINES = 8
LARGE_OUTPUT = 1 / 4  # of the model's largest input


class Whole(NamedTuple):
    name: str
    shape: tuple[int, ...]
    nbytes: int


def _is_whole(tensor: Tensor) -> bool:
    if not isinstance(tensor, ShardTensorBase):
        return True
    spec = tensor._value.peek()
    return not (spec.layout.splits or spec.deferred)


def _named_inputs(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    names = [p.name for p in inspect.signature(model.forward).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for name, value in (*zip([*names, *range(len(names), len(args))], args), *kwargs.items()):
        yield from ((f"input {name}", tensor) for tensor in tensors_in(value))


def watch_wholes(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], with_parameters: bool = True
) -> list[Whole]:
    """List the model's tensors and inputs that are as large as the domain. A call adds the outputs of its modules.

    It hooks the model for good, so give it a copy.
    """
    field = largest_input((args, kwargs))
    if field is None or math.isinf(size := domain_size(field)):
        return []
    found: list[Whole] = []

    def note(name: str, tensor: Tensor) -> None:
        found.append(Whole(name, tuple(tensor.shape), tensor.numel() * tensor.itemsize))

    def note_outputs(name: str, module: nn.Module, args: object, output: object) -> None:
        for tensor in tensors_in(output):
            is_new = all(whole.shape != tensor.shape or not whole.name.startswith("output") for whole in found)
            if is_new and _is_whole(tensor) and tensor.numel() >= max(size, LARGE_OUTPUT * field.layout.numel):
                note(f"output of {name or 'the model'}", tensor)

    for name, tensor in _named_inputs(model, args, kwargs):
        if _is_whole(tensor) and tensor.numel() >= size:
            note(name, tensor)
    for name, tensor in large_tensors(model, size, of_layers=field.layout.numel):
        if with_parameters or not isinstance(tensor, nn.Parameter):
            note(name, tensor)
    for name, module in module_state.owners(model):
        module.register_forward_hook(functools.partial(note_outputs, name))
    return found


def wholes_text(wholes: Sequence[Whole], cut: Sequence[str]) -> list[str]:
    """Lines on what `split="auto"` has cut, and on the largest of what stays whole."""
    lines = ['Cut by split="auto":', *(f"  {line}" for line in cut)] if cut else []
    if wholes:
        ranked = sorted(wholes, key=lambda whole: -whole.nbytes)
        lines.append('Whole on every rank (shard() cuts an input, and split="auto" the tensors of a model):')
        lines += (f"  {w.name}: {'x'.join(map(str, w.shape))}, {size_text(w.nbytes)}" for w in ranked[:MOST_LINES])
        if rest := ranked[MOST_LINES:]:
            lines.append(f"  and {len(rest)} more, of {size_text(sum(whole.nbytes for whole in rest))} together")
    return lines
