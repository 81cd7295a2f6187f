"""Other packages' classes of split tensors, which `interop` lists here so that we adopt them as we do a DTensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Convert = Callable[[torch.Tensor], Any]


class Kind(NamedTuple):
    adopt: Convert  # one of theirs as a ShardTensor in the same memory; differentiable
    for_gradient_of: Callable[[torch.Tensor], Convert]  # what gives a gradient the kind and the cut of one of theirs
    package: str  # where their custom Functions are defined, whose nodes pass on tensors of their kind


KINDS: dict[type[torch.Tensor], Kind] = {}


def kind_of(tensor: object) -> Kind | None:
    if KINDS:
        for cls, kind in KINDS.items():
            if isinstance(tensor, cls):
                return kind
    return None


def is_theirs(module: str) -> bool:
    return any(module.startswith(kind.package) for kind in KINDS.values())
