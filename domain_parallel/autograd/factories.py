"""Tensors made from a shape alone. They have no storage until they meet a cut."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from .._torch import private
from ..comm.backends import CPU
from ..comm.mesh import MeshInfo
from ..dispatch import saved_specs
from ..layout.cut import Layout
from ..tensor.base import ShardTensorBase, wrap
from ..tensor.lazy import Compute, LazyShard
from ..tensor.spec import TensorMeta, spec_of
from ..tensor.storage import ShardStorage
from .functions import to_plain

_OWN_PACKAGES = [f"domain_parallel.{name}" for name in ("_torch", "autograd", "comm", "dispatch", "replay", "tensor")]


def _deferred(form: TensorMeta, layout: Layout, mesh: MeshInfo, compute: Compute, loose: bool) -> Any:
    return wrap(ShardStorage(spec_of(form, layout, mesh, True, loose), None, LazyShard(mesh, layout, compute)))


def constant(form: TensorMeta, fill: Any, layout: Layout, mesh: MeshInfo, loose: bool = False) -> Any:
    """A tensor full of `fill`, cut like `layout` and open to further cuts on the other mesh axes."""
    element = torch.full((), fill, dtype=form.dtype, device=form.device)

    def compute(wanted: Layout) -> tuple[torch.Tensor, Layout]:
        return element.expand(wanted.local_shape(mesh.me)), wanted

    if layout.has_free_axis and layout.numel > 1:
        return _deferred(form, layout, mesh, compute, loose)
    piece = compute(layout)[0].clone()
    return piece if loose else wrap(ShardStorage(spec_of(form, layout, mesh), piece))


def _plain_if_loose(tensor: ShardTensorBase) -> torch.Tensor:
    return to_plain(tensor).detach() if tensor._value.peek().loose else tensor


class Factories(TorchFunctionMode):
    """Inside a parallelized `forward`, the model's own calls of `torch.zeros` and the like are deferred."""

    CONSTANTS: ClassVar[dict[Any, Any]] = {torch.zeros: 0, torch.empty: 0, torch.ones: 1, torch.full: None}
    RAMPS = (torch.arange, torch.linspace, torch.logspace)
    SETTERS = (torch.Tensor.data.__set__, torch.Tensor.grad.__set__)  # type: ignore[attr-defined, union-attr]
    _spans: ClassVar[deque[range]] = deque(maxlen=1024)  # autograd's numbers of the nodes made under the mode

    def __init__(self, mesh: MeshInfo, resuming: bool = False) -> None:
        super().__init__()
        self.mesh, self.resuming, self.start, self.used = mesh, resuming, private.sequence_number(), False

    def __exit__(self, *error: Any) -> None:
        if self.used:
            self._spans.append(range(self.start, private.sequence_number()))
        super().__exit__(*error)

    def _applies(self) -> bool:
        if not self.resuming:
            return not private.inside_functorch()
        node = private.current_node()
        return node is not None and any(private.node_number(node) in span for span in reversed(self._spans))

    @classmethod
    def resumed(cls, mesh: MeshInfo) -> contextlib.AbstractContextManager[Any]:
        """For a backward pass, in which activation checkpointing may run parts of `forward` again."""
        return cls(mesh, resuming=True) if cls._spans else contextlib.nullcontext()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not _is_of_interest(func):
            return func(*args, **kwargs)
        if func not in self.CONSTANTS and func not in self.RAMPS:  # it reaches a tensor's memory past the dispatcher
            keep = 1 if func in self.SETTERS else 0
            rest, kwargs = private.pytree.tree_map_only(ShardTensorBase, _plain_if_loose, (args[keep:], kwargs))
            return func(*args[:keep], *rest, **kwargs)
        if not self._applies():
            return func(*args, **kwargs)
        # Torch's own buffers, such as those of FSDP2, go to kernels that need storage.
        by_torch = sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", *_OWN_PACKAGES))
        special = any(kwargs.get(name) is not None for name in ("out", "layout", "names")) or kwargs.get("pin_memory")
        device = torch.empty(0, device=kwargs.get("device")).device
        of_tensors = any(isinstance(arg, torch.Tensor) for arg in private.pytree.tree_leaves((args, kwargs)))
        if by_torch or special or of_tensors or kwargs.get("requires_grad") or device not in (self.mesh.device, CPU):
            return func(*args, **kwargs)
        self.used = True
        if func in self.RAMPS:  # one axis of a grid: torch computes it, so that its values are torch's to the bit
            with private.below_autograd():
                ramp = func(*args, **{**kwargs, "device": device})
            layout = self.mesh.whole(ramp.shape)
            return _deferred(TensorMeta.of(ramp), layout, self.mesh, lambda wanted: (ramp, layout), True)
        form = TensorMeta.of(func(*args, **{**kwargs, "device": "meta"}), device)
        fill = kwargs.get("fill_value", args[-1] if args else None) if func is torch.full else self.CONSTANTS[func]
        return constant(form, fill, self.mesh.whole(form.shape), self.mesh, True)


@functools.lru_cache(maxsize=1024)
def _is_of_interest(func: Any) -> bool:
    is_collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
    return is_collective or func in (*Factories.CONSTANTS, *Factories.RAMPS, *Factories.SETTERS)


class BackwardZeros(private.TorchDispatchMode):
    """Defers the plain zeros, of a whole tensor's shape, that torch makes while it runs one node.

    The derivatives in NODES start from such zeros. A custom Function gets them, `loose`, for its unused outputs.
    """

    NODES = ("Split", "UnsafeSplit", "MaxBackward0", "MinBackward0", "Topk", "Sort", "Kthvalue", "Median", "Mode")

    def __init__(self, mesh: MeshInfo, loose: bool) -> None:
        super().__init__()
        self.mesh, self.loose, self.active, self.left = mesh, loose, False, 0.0

    def attach(self, node: Any, stack: contextlib.ExitStack) -> None:
        stack.enter_context(node.register_prehook(self._before))
        stack.enter_context(node.register_hook(self._after))

    def _before(self, grads: Sequence[Any]) -> None:
        self.left = sum(grad is None for grad in grads) if self.loose else math.inf
        self.active = bool(self.left) and any(isinstance(g, ShardTensorBase) and not g._value.spec.loose for g in grads)
        if self.active:
            self.__enter__()

    def _after(self, outputs: Any, grads: Any) -> None:
        if self.active:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.ops.aten.zeros.default or not self.left or (self.mesh.outside and self.loose):
            with private.no_torch_function():  # this is torch's call, passed on, and not the user's
                return func(*args, **kwargs)
        self.left -= 1
        form = TensorMeta.of(func(*args, **{**kwargs, "device": "meta"}), kwargs.get("device") or self.mesh.device)
        layout = saved_specs.forward_layout(form.shape, self.mesh) or self.mesh.whole(form.shape)
        return constant(form, 0, layout, self.mesh, self.loose and not layout.splits)
