"""An op on specs, as its rule sees it, and the table of rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._torch import private
from ..comm.mesh import MeshInfo
from ..layout.hints import Hints
from ..tensor.spec import Spec, TensorMeta
from ..tensor.storage import ShardStorage
from .meta import MetaResults, results_on_meta
from .mixed_devices import result_device

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Runs an op on its arguments. The values are those of all tensors among them, in order.
OpPlan = Callable[[Args, Kwargs, list[ShardStorage]], Any]


@dataclass(frozen=True)
class Deferring:
    """A plan that leaves its lazy operands as they are."""

    run: OpPlan

    def __call__(self, args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        return self.run(args, kwargs, values)


def _filled(args: Iterable[Any], items: Iterator[Any], kind: type) -> list[Any]:
    return [
        next(items) if isinstance(arg, kind) else _filled(arg, items, kind) if type(arg) in (list, tuple) else arg
        for arg in args
    ]


def substitute(args: Args, kwargs: Kwargs, items: Iterator[Any], kind: type = torch.Tensor) -> tuple[Args, Kwargs]:
    """Put `items` in the places of the arguments of one `kind`."""

    filled = _filled(args, items, kind)
    return tuple(filled), dict(zip(kwargs, _filled(kwargs.values(), items, kind), strict=True)) if kwargs else kwargs


class Call:
    """Plans are cached for all finite, non-zero floats alike, so a rule must not look at such a value."""

    def __init__(self, op: private.Op, args: Args, kwargs: Kwargs, specs: list[Spec], mesh: MeshInfo) -> None:
        self.op, self.specs, self.mesh = op, specs, mesh
        self.hints = Hints.merged(spec.hints for spec in specs)
        self.args, self.kwargs = substitute(args, kwargs, iter(specs))

    @functools.cached_property
    def _meta(self) -> MetaResults:
        kwargs = self.kwargs
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": torch.device("meta"), "pin_memory": None}
        args, kwargs = substitute(self.args, kwargs, (spec.form for spec in self.specs), Spec)
        return results_on_meta(self.op, args, kwargs)

    @functools.cached_property
    def results(self) -> list[TensorMeta | None]:
        """The global forms of the results. Asking raises the errors that one device would raise."""
        device = self.kwargs.get("device")
        device = result_device(self.op, self.specs) if device is None else torch.empty(0, device=device).device
        forms = [form and form._replace(device=device) for form in self._meta.forms]
        if self.op.is_view or private.written_arguments(self.op):
            return forms
        return [form and form._replace(offset=0, conj=False, neg=False) for form in forms]

    def assume(self, forms: list[TensorMeta | None]) -> None:
        """Take these for the forms of the tuple that an op without a meta kernel returns."""
        self._meta = MetaResults(forms, tuple)

    @property
    def result(self) -> TensorMeta:
        assert self.results[0] is not None
        return self.results[0]

    @property
    def returns_one(self) -> bool:
        return self._meta.container is None

    def pack(self, tensors: list[Any]) -> Any:
        """Results in the container that the op returns them in."""
        return tensors[0] if self._meta.container is None else self._meta.container(tensors)


Rule = Callable[..., OpPlan | None]  # takes a Call and the op's arguments; None means that it must gather
AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[private.Op, Rule] = {}
# Ops whose operands may lie on several meshes, so that they have no one plan. A handler takes the op and its arguments.
UNPLANNED: dict[private.Op, Callable[[private.Op, Args, Kwargs], Any]] = {}
FAMILIES: list[tuple[Callable[[private.Op], bool], Rule]] = []


def rule(*ops: Any) -> Callable[[AnyRule], AnyRule]:
    """Register a rule for ops, or for all overloads of a packet but the composite and `out=` ones."""

    def register(function: AnyRule) -> AnyRule:
        for op in ops:
            if isinstance(op, private.OpPacket):
                overloads = (getattr(op, name) for name in op.overloads())
                RULES.update(
                    (o, function) for o in overloads if not (private.out_arguments(o) or private.is_composite(o))
                )
            else:
                RULES[op] = function
        return function

    return register


def family(test: Callable[[private.Op], bool]) -> Callable[[AnyRule], AnyRule]:
    """Register a rule for every op that passes `test` and has no rule of its own."""

    def register(function: AnyRule) -> AnyRule:
        FAMILIES.append((test, function))
        return function

    return register
