"""Tensors made from a shape alone. They have no storage until they meet a cut."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode
from torch.types import Number

from .._torch import private
from .._torch.private import Node
from ..callsite import is_ours
from ..comm.backends import CPU
from ..comm.mesh import MeshInfo
from ..dispatch import lost_cuts, saved_specs
from ..dispatch.fallback import INTO_PLAIN, is_gather, report
from ..layout.cut import Layout
from ..tensor.base import ShardTensorBase, wrap
from ..tensor.lazy import LazyShard, Recipe
from ..tensor.spec import Spec, TensorMeta, spec_of
from ..tensor.storage import ShardStorage
from .functions import to_plain

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _deferred(form: TensorMeta, lazy: LazyShard, loose: bool) -> ShardTensorBase:
    return wrap(ShardStorage(spec_of(form, lazy.layout, lazy.mesh, True, loose), None, lazy))


def constant(form: TensorMeta, fill: Number, layout: Layout, mesh: MeshInfo, loose: bool = False) -> Any:
    """A tensor full of `fill`, cut like `layout` and open to further cuts on the other mesh axes."""
    element = torch.full((), fill, dtype=form.dtype, device=form.device)

    def recipe_for(wanted: Layout) -> Recipe:
        return Recipe((), lambda: element.expand(wanted.local_shape(mesh.me)), wanted)

    if layout.has_free_axis and layout.numel > 1:
        return _deferred(form, LazyShard(mesh, layout, recipe_for), loose)
    piece = recipe_for(layout).run().clone()
    return piece if loose else wrap(ShardStorage(spec_of(form, layout, mesh), piece))


def _with_numbers(sizes: Sequence[Any]) -> Any:
    """Sizes may be held in plain tensors, which torch would read too."""

    def number(size: torch.Tensor) -> object:
        is_size = type(size) is torch.Tensor and not size.ndim and not size.is_floating_point()
        return int(size) if is_size else size

    return private.pytree.tree_map_only(torch.Tensor, number, sizes)


def _plain_if_loose(tensor: ShardTensorBase) -> torch.Tensor:
    return to_plain(tensor).detach() if tensor._value.peek().loose else tensor


def _attributes(batch: Any) -> list[object]:
    if dataclasses.is_dataclass(batch):  # it may have slots
        return [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    return [*getattr(batch, "__dict__", {}).values()]


def tensors_in(value: object, depth: int = 3) -> Iterator[torch.Tensor]:
    """The tensors in containers, and then those in a batch that is a dataclass, or an object such as PyG's `Data`."""
    leaves = private.pytree.tree_leaves(value)
    yield from (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    objects = (leaf for leaf in leaves if not isinstance(leaf, torch.Tensor | type | ModuleType | torch.nn.Module))
    if depth and (inner := [attribute for batch in objects for attribute in _attributes(batch)]):
        yield from tensors_in(inner, depth - 1)


def largest_input(arguments: object) -> Spec | None:
    specs = (leaf._value.peek() for leaf in tensors_in(arguments) if isinstance(leaf, ShardTensorBase))
    return max((spec for spec in specs if not spec.loose), key=lambda spec: spec.layout.numel, default=None)


class Factories(TorchFunctionMode):
    """Inside a parallelized `forward`, the model's own calls of `torch.zeros` and the like are deferred."""

    CONSTANTS: ClassVar[dict[Any, Any]] = {torch.zeros: 0, torch.empty: 0, torch.ones: 1, torch.full: None}
    RAMPS = (torch.arange, torch.linspace, torch.logspace)
    SETTERS = (torch.Tensor.data.__set__, torch.Tensor.grad.__set__)  # type: ignore[attr-defined, union-attr]

    def __init__(self, mesh: MeshInfo, field: Spec | None = None, resumes: Sequence[range] | None = None) -> None:
        """`field` is the model's largest input, for `dispatch.lost_cuts`.

        In a backward pass, it `resumes` the modes under which the nodes with these numbers were made.
        """
        super().__init__()
        self.mesh, self.field, self.resumes, self.used = mesh, field, resumes, False

    def __enter__(self) -> Factories:
        self.numbers = range(private.sequence_number(), 0)
        self._outer, saved_specs.state.forward = saved_specs.state.forward, self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.numbers, saved_specs.state.forward = range(self.numbers.start, private.sequence_number()), self._outer
        self._outer = None
        super().__exit__(*error)

    def cut_lost(self, outputs: object) -> None:
        """Give the outputs that have lost their cut that of the input."""
        with private.below_autograd():
            for output in tensors_in(outputs):
                if isinstance(output, ShardTensorBase) and (layout := lost_cuts.regained(output._value.peek())):
                    output._value.fresh().materialize(layout)

    def mark(self, outputs: object) -> None:
        """Let the backward pass find this mode from `outputs`, also if the whole forward pass was checkpointed."""
        with private.no_torch_function():
            for output in tensors_in(outputs):
                if (node := private.node_of(output)) is not None and private.node_number(node) in self.numbers:
                    node.metadata[saved_specs.FORWARD] = self

    def _applies(self) -> bool:
        if self.resumes is None:
            return not private.inside_functorch()
        node = private.current_node()
        return node is not None and any(private.node_number(node) in numbers for numbers in self.resumes)

    @classmethod
    def resumed(cls, mesh: MeshInfo, modes: Collection[Factories | None]) -> contextlib.AbstractContextManager[object]:
        """The mode for a backward pass, in which activation checkpointing may run parts of these forwards again."""
        numbers = [mode.numbers for mode in modes if mode and mode.used]
        return cls(mesh, resumes=numbers) if numbers else contextlib.nullcontext()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not _is_of_interest(func):
            return func(*args, **kwargs)
        if func not in self.CONSTANTS and func not in self.RAMPS:  # it reaches a tensor's memory past the dispatcher
            keep = 1 if func in self.SETTERS else 0
            if func == self.SETTERS[0] and isinstance(args[1], ShardTensorBase) and type(args[0]) in _PLAIN:
                if is_gather(spec := args[1]._value.peek()):
                    report("setting .data", spec, INTO_PLAIN)
                args = args[0], to_plain(args[1].detach())
            rest, kwargs = private.pytree.tree_map_only(ShardTensorBase, _plain_if_loose, (args[keep:], kwargs))
            return func(*args[:keep], *rest, **kwargs)
        if not self._applies():
            return func(*args, **kwargs)
        # Torch's own buffers, such as those of FSDP2, go to kernels that need storage.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        by_torch = caller.startswith("torch.") or is_ours(caller)
        special = any(kwargs.get(name) is not None for name in ("out", "layout", "names")) or kwargs.get("pin_memory")
        device = torch.empty(0, device=kwargs.get("device")).device
        if func in self.CONSTANTS and not by_torch and not special:
            args = (*_with_numbers(args[:1]), *args[1:]) if func is torch.full else _with_numbers(args)
        of_tensors = any(isinstance(arg, torch.Tensor) for arg in private.pytree.tree_leaves((args, kwargs)))
        if by_torch or special or of_tensors or kwargs.get("requires_grad") or device not in (self.mesh.device, CPU):
            return func(*args, **kwargs)
        self.used = True
        if func in self.RAMPS:  # one axis of a grid: torch computes it, so that its values are torch's to the bit
            with private.below_autograd():
                ramp = func(*args, **{**kwargs, "device": device})
            return _deferred(TensorMeta.of(ramp), LazyShard.of(self.mesh, ramp, self.mesh.whole(ramp.shape)), True)
        form = TensorMeta.of(func(*args, **{**kwargs, "device": "meta"}), device)
        fill: Any = kwargs.get("fill_value", args[-1] if args else None) if func is torch.full else self.CONSTANTS[func]
        return constant(form, fill, self.mesh.whole(form.shape), self.mesh, True)


@functools.lru_cache(maxsize=1024)
def _is_of_interest(func: private.Function) -> bool:
    is_collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
    return is_collective or func in (*Factories.CONSTANTS, *Factories.RAMPS, *Factories.SETTERS)


class BackwardZeros(private.TorchDispatchMode):
    """Defers the plain zeros, of a whole tensor's shape, that torch makes while it runs one node.

    Some derivatives start from such zeros. A custom Function gets them, `loose`, for its unused outputs.
    """

    def __init__(self, mesh: MeshInfo, loose: bool) -> None:
        super().__init__()
        self.mesh, self.loose, self.active, self.left = mesh, loose, False, 0.0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise dynamo would stand aside, and a checkpoint would recompute other ops than it first ran."""
        return True

    def attach(self, node: Node, stack: contextlib.ExitStack) -> None:
        stack.enter_context(node.register_prehook(self._before))
        stack.enter_context(node.register_hook(self._after))

    def _before(self, grads: Sequence[Any]) -> None:
        self.left = sum(grad is None for grad in grads) if self.loose else math.inf
        self.active = bool(self.left) and any(isinstance(g, ShardTensorBase) and not g._value.spec.loose for g in grads)
        self.hooks = private.saved_tensor_hooks()  # a checkpoint recomputes under others
        if self.active:
            self.__enter__()

    def _after(self, outputs: Any, grads: Any) -> None:
        if self.active:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, func: private.Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_its_zeros = func is torch.ops.aten.zeros.default and private.saved_tensor_hooks() == self.hooks
        if not is_its_zeros or not self.left or (self.mesh.outside and self.loose):
            with private.no_torch_function():  # this is torch's call, passed on, and not the user's
                return func(*args, **kwargs)
        self.left -= 1
        form = TensorMeta.of(func(*args, **{**kwargs, "device": "meta"}), kwargs.get("device") or self.mesh.device)
        layout = saved_specs.forward_layout(form.shape, self.mesh) or self.mesh.whole(form.shape)
        return constant(form, 0, layout, self.mesh, self.loose and not layout.splits)
