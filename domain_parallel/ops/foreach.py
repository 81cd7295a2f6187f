"""Foreach and fused ops: the rule for one tensor, mapped over lists whose elements may be of any kind and mesh.

Each element's operands are aligned on its own mesh. The pieces of all elements then take one call of the op.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch import patches, private
from ..autograd.functions import to_ranks
from ..autograd.torch_function import is_list_op
from ..comm.mesh import MeshInfo, any_meshes, mesh_info
from ..comm.redistribute import redistribute
from ..comm.reductions import identity
from ..dispatch import saved_specs
from ..dispatch.fallback import INTO_PLAIN, is_gather, report
from ..dispatch.registry import UNPLANNED, Args, Kwargs
from ..errors import LayoutError
from ..layout.hints import Hints
from ..layout.propagation import Propagator, Strategy
from ..tensor.base import ShardTensorBase, mesh_of_op, value_of, wrap, wrap_piece
from ..tensor.partial import reduce_partials
from ..tensor.placements import is_simple
from ..tensor.spec import Spec, TensorMeta, spec_of
from ..tensor.storage import ShardStorage
from .common import accumulating, aten, broadcast

Tensor = torch.Tensor
Named = dict[str, Any]

SIDE_LISTS = ("state_steps",)  # a number for each element, which takes no part in its layout


def _is_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, ShardTensorBase | DTensor)


def _mesh_of(tensor: Any) -> MeshInfo:
    return tensor._value.spec.mesh if isinstance(tensor, ShardTensorBase) else mesh_info(tensor.device_mesh)


def _is_list(arg: Any) -> bool:
    return type(arg) in (list, tuple) and len(arg) > 0


def _chosen(named: Named, places: Sequence[int]) -> Named:
    """The arguments for some of the elements."""

    def choose(name: str, arg: Any) -> Any:
        if name == "scalars" and isinstance(arg, Tensor):
            return arg[list(places)]
        return [arg[at] for at in places] if _is_list(arg) else arg

    return {name: choose(name, arg) for name, arg in named.items()}


def _run(op: private.Op, named: Named) -> Any:
    """By position where the op allows it, since `self` is no keyword."""
    first, *_ = named
    return op(named[first], **{name: arg for name, arg in named.items() if name != first})


@functools.lru_cache(maxsize=4096)
def _arranged(specs: tuple[Spec, ...], writes: bool) -> Strategy:
    shape = tuple(torch.broadcast_shapes(*(spec.shape for spec in specs)))
    inputs = [broadcast(spec.shape, shape) for spec in specs]
    problem = Propagator([spec.layout.complete for spec in specs], inputs, [shape], [broadcast(shape, shape)], "sum")
    return problem.keeping(0) if writes else problem.solve(Hints.merged(spec.hints for spec in specs), False)


class _Element:
    """The tensors at one place of the lists, of which at least one is not plain."""

    def __init__(self, op: private.Op, at: int, tensors: dict[str, Tensor]) -> None:
        self.op, self.at, self.tensors = op, at, tensors
        self.written = [name for name in private.written_arguments(op) if name in tensors]
        others = [tensor for tensor in tensors.values() if not _is_plain(tensor)]
        self.of_dtensors = not any(isinstance(tensor, ShardTensorBase) for tensor in others)
        self.mesh = _mesh_of(others[0]) if self.written or self.of_dtensors else mesh_of_op(others)
        try:
            self.values = {name: value_of(tensor, self.mesh) for name, tensor in tensors.items()}
        except LayoutError as error:
            raise LayoutError(f"{op}, element {at}: {error}") from None
        self.device, self.hints = others[0].device, Hints.merged(value.spec.hints for value in self.values.values())
        for target in (tensors[name] for name in self.written):
            if not _is_plain(target) and _mesh_of(target) is not self.mesh:
                raise LayoutError(
                    f"{op}, element {at}: it writes tensors on {self.mesh} and on {_mesh_of(target)}. Put them on one."
                )
            if isinstance(target, DTensor) and not is_simple(target):
                raise LayoutError(f"{op} cannot write a DTensor with placements {target.placements}. Redistribute it.")

    def align(self) -> None:
        """Call when no reduction is pending."""
        values, mesh = self.values, self.mesh
        for name in self.written:
            if isinstance(self.tensors[name], ShardTensorBase):
                target = values[name].fresh()
                cuts = (v.spec.layout for v in values.values() if v.spec.shape == target.spec.shape)
                wanted = None if target.spec.layout.splits else next((cut for cut in cuts if cut.splits), None)
                target.begin_write(all(value.spec.loose for value in values.values()), wanted, self.hints)
        specs = tuple(value.fresh().spec for value in values.values())
        self.plan = _arranged(specs, bool(self.written))
        self.idle = not self.plan.space.holds(mesh.me)
        self.layouts = dict(zip(values, self.plan.inputs, strict=True))
        if any(_is_plain(self.tensors[name]) for name in self.written):
            mesh.require_member(f"{self.op}, which writes a plain tensor,")
            if split := next(filter(is_gather, specs), None):
                report(self.op, split, INTO_PLAIN)
        elif self.plan.gathered is not None:
            report(self.op, specs[self.plan.gathered])
        self.pieces = {name: value.read(self.layouts[name]) for name, value in values.items()}
        for name, value in values.items():  # the kernel must not read what it has written
            if name not in self.written and any(value.overlaps(values[target]) for target in self.written):
                self.pieces[name] = self.pieces[name].clone()
        if "_fused_" in self.op.name():  # these walk through the memory of all operands in step
            self.pieces = {name: piece.contiguous() for name, piece in self.pieces.items()}

    def write_back(self) -> None:
        for name in self.written:
            value, piece, target = self.values[name].fresh(), self.pieces[name], self.tensors[name]
            if _is_plain(target):
                piece = redistribute(self.mesh, piece, self.layouts[name], value.spec.layout)
                if piece is not target:
                    target.copy_(piece)
                continue
            value.end_write(piece, self.layouts[name])
            if "_foreach_" in self.op.name():  # torch leaves this to a list op's kernel
                torch.autograd.graph.increment_version(target)

    def result(self, named: Named, piece: Tensor | None) -> Tensor:
        metas: Named = {name: [value.spec.form.meta()] for name, value in self.values.items()}
        if piece is None or not all(value.spec.form.is_contiguous for value in self.values.values()):
            chosen = _chosen(named, [self.at])
            metas |= {
                name: arg.to("meta") for name, arg in chosen.items() if isinstance(arg, Tensor) and not arg.is_cpu
            }
            form = TensorMeta.of(_run(self.op, {**chosen, **metas})[0], self.device)
        else:
            form = TensorMeta.contiguous(self.plan.outputs[0].shape, piece.dtype, piece.device)
        layout = self.plan.outputs[0]
        if piece is None:
            piece = torch.empty(layout.local_shape(self.mesh.me), dtype=form.dtype, device=form.device)
        return self.in_kind(wrap(ShardStorage(spec_of(form, layout, self.mesh, hints=self.hints), piece)))

    def in_kind(self, result: Any) -> Tensor:
        return result.to_dtensor() if self.of_dtensors else result


def _replica(op: private.Op, name: str, tensor: Any, meshes: set[MeshInfo]) -> Any:
    """A side argument, such as a step count or a scale, as a plain tensor."""
    if not isinstance(tensor, ShardTensorBase | DTensor):
        return tensor
    value = value_of(tensor, mesh := _mesh_of(tensor))
    layout, is_shared = value.spec.layout, all(other.reach <= mesh.reach for other in meshes)
    if not is_shared or (layout != layout.whole and (meshes != {mesh} or name in SIDE_LISTS)):
        raise LayoutError(
            f"{op}: `{name}` must be replicated on all ranks that use it, but lies on {mesh} ({layout}). "
            "Pass a plain tensor, or redistribute it to Replicate on a mesh of those ranks."
        )
    return value.read(layout.whole)


def _elements(op: private.Op, named: Named) -> tuple[int, dict[int, _Element]]:
    """The length of the lists, and the elements that are not plain."""
    lists = {name: arg for name, arg in named.items() if _is_list(arg)}
    if len(lengths := set(map(len, lists.values()))) != 1:
        raise RuntimeError(f"{op}: the lists must have the same number of elements, but have {sorted(lengths)}")
    operands = {name: arg for name, arg in lists.items() if isinstance(arg[0], Tensor) and name not in SIDE_LISTS}
    rows = [dict(zip(operands, row, strict=True)) for row in zip(*operands.values(), strict=True)]
    elements = {at: _Element(op, at, row) for at, row in enumerate(rows) if not all(map(_is_plain, row.values()))}
    reduce_partials(value for element in elements.values() for value in element.values.values())
    return len(rows), elements


def _is_written_and_used_again(elements: Collection[_Element]) -> bool:
    """Whether one element writes memory that another has too."""
    users = Counter(root for element in elements for root in {v.root or v for v in element.values.values()})
    written = (element.values[name] for element in elements for name in element.written)
    return any(users[value.root or value] > 1 for value in written)


def _pointwise(op: private.Op, named: Named) -> Any:
    count, elements = _elements(op, named)
    if count > 1 and _is_written_and_used_again(elements.values()):  # torch's loop lets later elements see the write
        for at in range(count):
            _pointwise(op, _chosen(named, [at]))
        return None
    meshes = {element.mesh for element in elements.values()}
    local: Named = {
        name: list(arg) if _is_list(arg) else _replica(op, name, arg, meshes) for name, arg in named.items()
    }
    for name in (name for name in SIDE_LISTS if name in named):
        for at, side in enumerate(named[name]):
            local[name][at] = _replica(op, name, side, {elements[at].mesh} if at in elements else set())
    for at, element in elements.items():
        element.align()
        for name, piece in element.pieces.items():
            local[name][at] = piece
    busy = [at for at in range(count) if at not in elements or not elements[at].idle]
    pieces = private.with_lazy_bits(_run)(op, _chosen(local, busy)) if busy else []
    for element in elements.values():
        element.write_back()
    if "found_inf" in private.written_arguments(op):
        _agree_on_overflow(local["found_inf"], list(dict.fromkeys(element.mesh for element in elements.values())))
    if private.written_arguments(op):
        return None
    results = dict(zip(busy, pieces, strict=True))
    return [elements[at].result(local, results.get(at)) if at in elements else results[at] for at in range(count)]


def everywhere(tensors: Sequence[ShardTensorBase]) -> list[Tensor | None]:
    """Small tensors as plain ones, on the ranks of all their meshes and of the latest backward pass."""
    ranks = frozenset().union(*(tensor._value.spec.mesh.reach for tensor in tensors))
    if ranks <= saved_specs.state.ranks:
        ranks = saved_specs.state.ranks
    with private.below_autograd():
        reduce_partials(tensor._value for tensor in tensors)
    return [to_ranks(tensor, ranks) for tensor in tensors]


def _agree_on_overflow(found: Tensor, meshes: Sequence[MeshInfo]) -> None:
    layouts = (mesh.whole(found.shape).with_partial(range(len(mesh.shape)), "max") for mesh in meshes)
    for flag in everywhere([wrap_piece(found.clone(), layout, mesh) for layout, mesh in zip(layouts, meshes)]):
        if flag is not None:
            found.clamp_(min=flag)


def _reducing(op: private.Op, named: Named) -> list[Tensor]:
    """`norm`, `powsum` and `max`: one call on the pieces, then one message for all elements."""
    count, elements = _elements(op, named)
    order, is_norm = named.get("ord", math.inf), op.overloadpacket is aten._foreach_norm
    reduction = "sum" if not (math.isinf(order) and (is_norm or "ord" not in named)) else "max" if order > 0 else "min"
    power = order if is_norm and order and reduction == "sum" else 1
    values = {at: element.values["self"] for at, element in elements.items()}
    pieces = [values[at].read(values[at].spec.layout) if at in values else t for at, t in enumerate(named["self"])]
    busy = [at for at in range(count) if at not in values or values[at].spec.layout.holds(values[at].spec.mesh.me)]
    if "ord" in named and not named["dtype"]:
        for at in values:
            pieces[at] = pieces[at].to(accumulating(pieces[at].dtype))
    results = dict(zip(busy, _run(op, _chosen({**named, "self": pieces}, busy)) if busy else (), strict=True))
    dtypes = {at: named.get("dtype") or value.spec.dtype for at, value in values.items()}
    dtypes = {at: dtype.to_real() if dtype.is_complex else dtype for at, dtype in dtypes.items()}
    for at, value in values.items():
        mesh, wide = value.spec.mesh, accumulating(dtypes[at])
        share = (
            results[at].to(wide) ** power
            if at in results
            else pieces[at].new_full((), identity(reduction, wide), dtype=wide)
        )
        results[at] = wrap_piece(share, mesh.whole(()).with_partial(value.spec.layout.split_axes, reduction), mesh)
    reduce_partials(results[at]._value for at in values)
    for at, element in elements.items():
        total = results[at]._value
        piece = (total.piece if power == 1 else total.piece ** (1 / power)).to(dtypes[at])
        results[at] = element.in_kind(wrap_piece(piece, total.spec.layout, element.mesh))
    return [results[at] for at in range(count)]


def _products(op: private.Op, named: Named) -> list[Tensor]:
    def adopted(tensor: Tensor) -> Tensor:
        return wrap(value_of(tensor, _mesh_of(tensor))) if isinstance(tensor, DTensor) else tensor

    return [torch.mm(adopted(a), adopted(b)) for a, b in zip(*named.values(), strict=True)]


KINDS: dict[str, Callable[[private.Op, Named], Any]] = {
    "_foreach_norm": _reducing,
    "_foreach_powsum": _reducing,
    "_foreach_max": _reducing,
    "_foreach_mm": _products,
}


def run_on_lists(op: private.Op, args: Args, kwargs: Kwargs) -> Any:
    results = KINDS.get(op.overloadpacket.__name__, _pointwise)(op, private.bind(op, args, kwargs))
    if torch.is_grad_enabled():
        tensors = [leaf for leaf in private.pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
        values = [tensor._value for tensor in tensors if isinstance(tensor, ShardTensorBase)]
        if values and any(tensor.requires_grad for tensor in tensors):
            saved_specs.record(results or args[0], [value.spec for value in values], values, results is None)
    return results


def is_mixture(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ours to handle: torch's own code fails on them."""
    if private.are_of_one_mesh(tensors) or {*map(type, tensors)} <= {Tensor, torch.nn.Parameter}:
        return False
    if any(isinstance(tensor, ShardTensorBase) for tensor in tensors):
        return True
    dtensors = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    meshes = {dtensor.device_mesh for dtensor in dtensors}
    return len(meshes) + (len(dtensors) < len(tensors)) > 1 and all(map(is_simple, dtensors))


def _has_mixture(args: Args) -> bool:
    if any_meshes() and any(isinstance(leaf, ShardTensorBase) for leaf in private.pytree.tree_leaves(args)):
        return True
    return is_mixture(args[0] if _is_list(args[0]) else next(filter(_is_list, args)))


_LIST_OPS = list(private.ops_named(is_list_op))
UNPLANNED.update(dict.fromkeys(_LIST_OPS, run_on_lists))
patches.take_over_from_dtensor(_LIST_OPS, run_on_lists, _has_mixture)
