"""The only code that calls torch.distributed."""

from .wire import traffic

__all__ = ["traffic"]
