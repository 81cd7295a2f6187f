"""Tensors made from a shape alone. They have no storage until they meet a cut."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from .. import compat
from ..comm.grid import Grid
from ..layout.cut import Layout
from . import history
from .carrier import wrap
from .recipe import Compute, Recipe
from .spec import Form, spec_of
from .value import Value


def _deferred(form: Form, layout: Layout, grid: Grid, compute: Compute, loose: bool) -> Any:
    return wrap(Value(spec_of(form, layout, grid, True, loose), None, Recipe(grid, layout, compute)))


def constant(form: Form, fill: Any, layout: Layout, grid: Grid, loose: bool = False) -> Any:
    """A tensor full of `fill`, cut like `layout` and open to further cuts on the other mesh axes."""
    element = torch.full((), fill, dtype=form.dtype, device=form.device)

    def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
        return element.expand(wanted.local_shape(grid.me)), wanted

    if layout.has_free_axis and layout.numel > 1:
        return _deferred(form, layout, grid, compute, loose)
    piece = compute(layout)[0].clone()
    return piece if loose else wrap(Value(spec_of(form, layout, grid), piece))


class Factories(TorchFunctionMode):
    """Inside a parallelized `forward`, the model's own calls of `torch.zeros` and the like are deferred."""

    CONSTANTS: ClassVar[dict[Any, Any]] = {torch.zeros: 0, torch.empty: 0, torch.ones: 1, torch.full: None}
    RAMPS = (torch.arange, torch.linspace, torch.logspace)
    used_on: ClassVar[set[Grid]] = set()

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    @classmethod
    def resumed(cls, grid: Grid) -> contextlib.AbstractContextManager[Any]:
        """For a backward pass, in which activation checkpointing may run parts of `forward` again."""
        return cls(grid) if grid in cls.used_on else contextlib.nullcontext()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in self.CONSTANTS and func not in self.RAMPS:
            return func(*args, **kwargs)
        # Torch's own buffers, such as those of FSDP2, go to kernels that need storage.
        by_torch = sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "domain_parallel.co"))
        special = any(kwargs.get(name) is not None for name in ("out", "layout", "names")) or kwargs.get("pin_memory")
        device = torch.empty(0, device=kwargs.get("device")).device
        of_tensors = any(isinstance(arg, torch.Tensor) for arg in compat.pytree.tree_leaves((args, kwargs)))
        if by_torch or special or of_tensors or kwargs.get("requires_grad") or device != self.grid.device:
            return func(*args, **kwargs)
        self.used_on.add(self.grid)
        if func in self.RAMPS:  # one axis of a grid: torch computes it, so that its values are torch's to the bit
            with compat.below_autograd():
                ramp = func(*args, **kwargs)
            layout = self.grid.whole(ramp.shape)
            return _deferred(Form.of(ramp), layout, self.grid, lambda wanted: (ramp, layout), True)
        form = Form.of(func(*args, **{**kwargs, "device": "meta"}), device)
        fill = kwargs.get("fill_value", args[-1] if args else None) if func is torch.full else self.CONSTANTS[func]
        return constant(form, fill, self.grid.whole(form.shape), self.grid, True)


class BackwardZeros(compat.TorchDispatchMode):
    """Some of torch's derivatives start from plain zeros of their operand's shape. It is on for these nodes only."""

    NODES = ("SplitBackward", "SplitWithSizesBackward", "UnsafeSplit", "MaxBackward0", "MinBackward0", "Topk", "Sort")

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def before_node(self, grads: Any) -> None:
        self.__enter__()

    def after_node(self, outputs: Any, grads: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.ops.aten.zeros.default:
            return func(*args, **kwargs)
        form = Form.contiguous(tuple(args[0]), kwargs["dtype"], kwargs["device"])
        layout = history.forward_layout(form.shape, self.grid) or self.grid.whole(form.shape)
        return constant(form, 0, layout, self.grid)
