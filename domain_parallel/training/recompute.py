"""Activation checkpointing for any model: its blocks keep only their inputs, and run again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import nn
from torch.utils.checkpoint import checkpoint

from ..errors import UserError

LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of lists that are made of layers themselves. A single layer has nothing to drop."""
    for child in module.children():
        if isinstance(module, LISTS) and any(True for _ in child.children()) and not isinstance(child, LISTS[:2]):
            yield child
        else:
            yield from blocks(child)


@contextlib.contextmanager
def spare_buffers(block: nn.Module) -> Iterator[None]:
    """Keep the second run from counting in a batch norm's statistics."""
    buffers = [(layer, *named) for layer in block.modules() for named in layer.named_buffers(recurse=False)]
    for layer, name, buffer in buffers:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)


def recompute_blocks(model: nn.Module) -> None:
    """Checkpoint each block's `forward` in place, since a wrapper would change the names of the weights."""
    found = set(blocks(model))
    if not found:
        raise UserError(
            "train.activation_checkpointing finds no blocks in this model: modules of several layers, in an "
            "nn.ModuleList, nn.ModuleDict or nn.Sequential. Leave it off, and call torch.utils.checkpoint in the model."
        )
    for block in found:
        block.forward = functools.partial(run, block, block.forward)


def run(block: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    contexts = contextlib.nullcontext(), spare_buffers(block)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts)
