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
    """Sends nothing. It writes each round into the graph, as an effect that starts it and one that waits for it."""

    def start(self, round: transport.Round) -> tuple[Action, str]:
        forms, bare = describe([buffer for _, buffer in round.receives]), round._replace(sends=(), receives=())
        to, sources = ([peer for peer, _ in messages] for messages in (round.sends, round.receives))
        under_way: list[tuple[transport.Work, list[Tensor]]] = []

        def start(*tensors: Tensor) -> list[Tensor]:
            # Once this has returned, a compiler may use the memory of its operands for something else.
            copies = {id(tensor): tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors}
            sends, results = [(peer, copies[id(tensor)]) for peer, tensor in zip(to, tensors)], _buffers(forms)
            under_way.append((transport.Work(bare._replace(sends=sends, receives=[*zip(sources, results)])), results))
            return []

        def wait() -> list[Tensor]:
            work, results = under_way.pop()
            work.wait()
            return results

        effect()(register(start), describe([]), None, [tensor for _, tensor in round.sends])
        return wait, forms

    def wait(self, round: transport.Round, handle: tuple[Action, str]) -> None:
        _, *results = effect()(register(handle[0]), handle[1], None, [])
        for (_, buffer), result in zip(round.receives, results, strict=True):
            buffer.copy_(result)
