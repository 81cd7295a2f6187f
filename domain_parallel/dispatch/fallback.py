"""The last resort: gather the operands, run the op whole, and split its results again."""

from __future__ import annotations

from typing import Any

import torch

from .._torch import private
from ..comm.redistribute import redistribute
from ..errors import LayoutError, report_gather
from ..layout.cut import Layout, Shape
from ..tensor.base import ShardTensorBase, wrap_piece
from ..tensor.partial import reduce_partials
from ..tensor.spec import Spec, TensorMeta, copy_form
from ..tensor.storage import ShardStorage
from .mixed_devices import result_device
from .registry import Args, Call, Kwargs, OpPlan, substitute
from .replica_draws import replica_draws

NO_RULE = "has no rule for this cut"
INTO_PLAIN = "writes split data into a plain tensor"


def report(op: object, spec: Spec, reason: str = NO_RULE) -> None:
    report_gather(op, spec.layout, spec.nbytes, reason)


def is_gather(spec: Spec) -> bool:
    """Whether ranks that hold a part, or none of a dim that is cut, would come to hold the whole."""
    cuts = [split for split in spec.layout.splits if split.dim is not None and split.parts > 1]
    return any(spec.shape[split.dim] > 1 for split in cuts if split.dim is not None)


def _whole(value: ShardStorage) -> torch.Tensor:
    """With the global order of dims in memory, from which the strides of results follow."""
    tensor, form = value.read(value.spec.layout.whole), copy_form(value.spec.form)
    if tensor.stride() == form.strides:
        return tensor
    return tensor.new_empty_strided(form.shape, form.strides).copy_(tensor)


def layout_like(shape: Shape, sources: list[Layout]) -> Layout:
    """Cut a result like the operands, on the dims that kept their extent."""
    layout = Layout(sources[0].mesh, shape)
    for source in sources:
        for split in source.splits:
            if split.dim is not None:
                same_place = (split.dim + len(shape) - len(source.shape), split.dim)
                dims = [dim for dim, size in enumerate(shape) if size == source.shape[split.dim]]
                dims.sort(key=lambda dim: dim not in same_place)
                layout = layout.refined_by(split.on(dim) for dim in dims if not layout.splits_on(dim))
    return layout


def _nothing(call: Call, sources: list[Layout]) -> Any:
    """The results on a rank outside the mesh, which knows shapes only."""
    try:
        forms = call.results
    except NotImplementedError:
        call.mesh.require_member(f"{call.op}, whose result depends on the data,")
        raise
    empty = torch.empty(0, device=result_device(call.op, call.specs))
    return call.pack([f and wrap_piece(empty.to(f.dtype), layout_like(f.shape, sources), call.mesh, f) for f in forms])


def _collective(call: Call) -> OpPlan:
    """torch.distributed writes its buffers without saying so, and perhaps later."""
    completes = call.op.overloadpacket.__name__ == "allreduce_"  # as loggers call it on a loss. All ranks take part.
    for spec in call.specs:
        if spec.layout.splits or (spec.layout.partial and not completes):
            raise LayoutError(
                f"{call.op} cannot take a ShardTensor ({spec.layout}). It stands for the whole tensor already, so a "
                "loss needs no all_reduce. To send this rank's piece, pass .to_local()."
            )

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        reduce_partials(values)
        args, kwargs = substitute(args, kwargs, (value.expose() for value in values))
        return call.op(*args, **kwargs)

    return run


def fallback(call: Call) -> OpPlan:
    op, mesh = call.op, call.mesh
    if op.namespace == "c10d":
        return _collective(call)
    sources = sorted((spec.layout for spec in call.specs), key=lambda layout: -layout.numel)
    largest = max(filter(is_gather, call.specs), key=lambda spec: spec.nbytes, default=None)
    loose = all(spec.loose for spec in call.specs)
    if torch.Tag.inplace_view in op.tags or op.is_view:
        raise LayoutError(f"{op} is not supported on a ShardTensor ({sources[0]}). Use it on .full_tensor().")

    def split_again(result: Any) -> Any:
        if loose or not isinstance(result, torch.Tensor) or result.layout != torch.strided:
            return result
        result = result.clone() if result.is_conj() or result.is_neg() else result
        layout = layout_like(tuple(result.shape), sources)
        piece = redistribute(mesh, result, layout.whole, layout)
        return wrap_piece(piece.clone() if layout.splits else piece, layout, mesh, TensorMeta.of(result))

    def run(args: Args, kwargs: Kwargs, values: list[ShardStorage]) -> Any:
        named = private.bind(op, args, kwargs)
        written = private.pytree.tree_leaves([named.get(name) for name in private.written_arguments(op)])
        if largest is not None:
            into_plain = any(tensor is not None and not isinstance(tensor, ShardTensorBase) for tensor in written)
            report(op, largest, INTO_PLAIN if into_plain else NO_RULE)
        if mesh.outside:
            return _nothing(call, sources) if not written else written[0]
        tensors = [leaf for leaf in private.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        targets = {id(tensor): tensor for tensor in written if isinstance(tensor, ShardTensorBase)}
        for target in targets.values():
            target._value.fresh().begin_write(loose)
        wholes = {
            id(tensor): _whole(value.fresh()) if isinstance(tensor, ShardTensorBase) or tensor.is_conj() else tensor
            for tensor, value in zip(tensors, values, strict=True)
        }
        wholes.update((key, wholes[key].clone()) for key in targets)
        args, kwargs = substitute(args, kwargs, (wholes[id(tensor)] for tensor in tensors))
        with replica_draws(op, mesh, values):
            results = op(*args, **kwargs)
        for key, target in targets.items():
            layout = target._value.fresh().spec.layout
            if wholes[key].shape != layout.shape:
                raise LayoutError(f"{op} cannot resize a ShardTensor ({layout}). Call it without out=.")
            target._value.end_write(wholes[key], layout.whole)
        originals = {id(wholes[id(tensor)]): tensor for tensor in written if tensor is not None}
        return private.pytree.tree_map(lambda r: originals[id(r)] if id(r) in originals else split_again(r), results)

    return private.with_lazy_bits(run)
