"""What a compiler must neither drop nor reorder: messages and random draws. Each is one opaque op in a graph."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..comm import transport

Tensor = torch.Tensor
Action = Callable[..., Sequence[Tensor]]

_actions: list[Action] = []


def _perform(number: int, forms: str, token: Tensor | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty(1, device="cpu"), *(result.contiguous() for result in _actions[number](*tensors))]


def _unset(number: int, forms: str, token: Tensor | None, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty(1, device="cpu"), *_buffers(forms)]


def _buffers(forms: str) -> list[Tensor]:
    return [torch.empty(shape, dtype=getattr(torch, dtype), device=on) for shape, dtype, on in json.loads(forms)]


def describe(tensors: Sequence[Tensor]) -> str:
    """As text, so that it is part of what a compiler's cache is keyed by."""
    return json.dumps([(list(t.shape), str(t.dtype).removeprefix("torch."), str(t.device)) for t in tensors])


@functools.cache
def effect() -> Any:
    """The op. It takes the token that the one before it gave, and gives the next ahead of its results."""
    name = "domain_parallel::effect"
    torch.library.define(name, "(int number, str forms, Tensor? token, Tensor[] tensors) -> Tensor[]")
    torch.library.impl(name, "CompositeExplicitAutograd", _perform)
    torch.library.register_fake(name, _unset)
    return torch.ops.domain_parallel.effect.default


def register(action: Action) -> int:
    _actions.append(action)
    return len(_actions) - 1


class Recorder(transport.Transport):
    """Sends nothing. It writes each round into the graph, as an effect that waits for its messages."""

    def start(self, round: transport.Round) -> None:
        buffers = [buffer for _, buffer in round.receives]
        forms, bare = describe(buffers), round._replace(sends=(), receives=())
        to, sources = ([peer for peer, _ in messages] for messages in (round.sends, round.receives))

        def action(*tensors: Tensor) -> list[Tensor]:
            sends, results = list(zip(to, map(Tensor.contiguous, tensors))), _buffers(forms)
            transport.Work(bare._replace(sends=sends, receives=list(zip(sources, results)))).wait()
            return results

        _, *results = effect()(register(action), forms, None, [tensor for _, tensor in round.sends])
        for buffer, result in zip(buffers, results, strict=True):
            buffer.copy_(result)

    def wait(self, round: transport.Round, handle: None) -> None:
        pass
