"""The only code that calls torch.distributed."""

from .transport import traffic

__all__ = ["traffic"]
