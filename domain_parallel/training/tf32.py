"""The key `train.tf32`."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def tf32(allowed: bool | None) -> Iterator[None]:
    """Let a GPU compute float32 products and convolutions in TF32, or forbid it. None leaves torch's settings."""
    backends = () if allowed is None else (torch.backends.cuda.matmul, torch.backends.cudnn)
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            setattr(backend, "allow_tf32", allowed)  # noqa: B010
        yield
